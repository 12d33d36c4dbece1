import pytest

from cutlass_backend.cli.gpu import require_gpu
from cutlass_backend.errors import UnsupportedError


@pytest.fixture(autouse=True)
def _hopper(monkeypatch):
    try:
        require_gpu()
    except UnsupportedError as reason:
        pytest.skip(f"needs an sm90 GPU: {reason}")
    import torch

    torch.manual_seed(0)
    monkeypatch.setenv("CUTLASS_BACKEND_CANDIDATES", "2")  # enough for a race
