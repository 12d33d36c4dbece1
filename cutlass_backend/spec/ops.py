"""The ops that have a name on the command line."""

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.spec.epilogue import linear_epilogue, scaled_linear_epilogue
from cutlass_backend.spec.formats import usual_format
from cutlass_backend.spec.gemm import GemmSpec
from cutlass_backend.spec.tags import Arch, DType, Family, Tag, WeightType


class Op(Tag):
    DENSE = "dense"
    INT8 = "int8"
    INT4 = "int4"
    FP8 = "fp8"
    SPARSE = "sparse"


OPS = tuple(map(str, Op))


def usual_spec(
    op: str,
    dtype: DType,
    *,
    bias: bool = False,
    activations: str | None = None,
    target: tuple[Arch, Family | None] = (Arch.SM90, None),
) -> GemmSpec:
    """A linear layer, with the weight that `quantize_` or `sparsify_` makes by default. Raises UnsupportedError.

    For the one `target` that cannot read that 2:4 weight, it has torch's.
    """
    is_sparse = op == "sparse"
    if activations and op not in (activations, "sparse"):
        raise UnsupportedError(f"--activations {activations} needs --op {activations}")
    if activations:
        epilogue = scaled_linear_epilogue(dtype, dtype, dtype if bias else None)
        return GemmSpec(dtype, epilogue=epilogue, sparse=is_sparse, operands=activations)
    weights = None if op in ("dense", "sparse") else usual_format(WeightType(op), dtype)
    epilogue = linear_epilogue(dtype, dtype if bias else None)
    return GemmSpec(
        dtype,
        epilogue=epilogue,
        weights=weights,
        sparse=is_sparse,
        semi_structured=is_sparse and target == (Arch.SM80, Family.STOCK),
    )
