"""The ops that have a name on the command line."""

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.spec.epilogue import linear_epilogue
from cutlass_backend.spec.gemm import GemmSpec
from cutlass_backend.spec.tags import DType, WeightType
from cutlass_backend.spec.weights import usual_format

OPS = ("dense", "int8", "int4", "fp8", "sparse")


def usual_spec(op: str, dtype: DType, *, bias: bool = False, activations: str | None = None) -> GemmSpec:
    """A linear layer, with the weight that `quantize_` or `sparsify_` makes by default. Raises UnsupportedError."""
    if activations and op not in (activations, "sparse"):
        raise UnsupportedError(f"--activations {activations} needs --op {activations}")
    if activations:
        raise UnsupportedError(f"this release has no kernels for {activations} activations; leave out --activations")
    weights = None if op in ("dense", "sparse") else usual_format(WeightType(op), dtype)
    return GemmSpec(dtype, epilogue=linear_epilogue(dtype if bias else None), weights=weights, sparse=op == "sparse")
