"""Stock kernels for sm90."""

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.spec import GemmSpec

TARGET = "sm_90a"


def check_spec(spec: GemmSpec) -> None:
    raise UnsupportedError("there are no stock kernels for sm90")
