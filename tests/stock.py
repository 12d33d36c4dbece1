import pytest

from cutlass_backend.errors import ToolchainError
from cutlass_backend.jit import locate


def _has_nvcc():
    try:
        return bool(locate.nvcc_version())
    except ToolchainError:
        return False


HAS_NVCC = _has_nvcc()
needs_nvcc = pytest.mark.skipif(not HAS_NVCC, reason="needs nvcc")
