from importlib.util import find_spec

import pytest


@pytest.fixture(autouse=True)
def _vllm(monkeypatch, tmp_path):
    """Importing vLLM patches torch, so nothing does that until one of these tests runs."""
    if not find_spec("vllm"):
        pytest.skip("needs vLLM; scripts/test-vllm installs it")
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "vllm"))
