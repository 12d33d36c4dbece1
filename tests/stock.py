import pytest

from cutlass_backend.errors import ToolchainError
from cutlass_backend.jit import locate


def _has_nvcc():
    try:
        return bool(locate.nvcc_version())
    except ToolchainError:
        return False


needs_nvcc = pytest.mark.skipif(not _has_nvcc(), reason="needs nvcc")
