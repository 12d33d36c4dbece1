"""Stock kernels for sm80."""

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.spec import GemmSpec

TARGET = "sm_80"


def check_spec(spec: GemmSpec) -> None:
    raise UnsupportedError("there are no stock kernels for sm80")
