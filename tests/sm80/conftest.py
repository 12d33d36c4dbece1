import pytest

from cutlass_backend.spec import Arch
from tests.gpu.suite import enter


@pytest.fixture(autouse=True)
def _sm80(request, monkeypatch):
    enter(Arch.SM80, request, monkeypatch)
