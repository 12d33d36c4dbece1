"""Judges a GEMM from its traced tensors, before lowering has fixed their strides."""

import torch

from cutlass_backend import families
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.operands import dtype_of, layout_of
from cutlass_backend.spec import GemmSpec, Layout, Problem

_UNKNOWN = 4096  # stands in for a size that depends on data


def check_mm(a: torch.Tensor, b: torch.Tensor) -> None:
    """Raises UnsupportedError, with the reason, if lowering is going to decline `a @ b`. Adds no guards."""
    (m, k), (_, n) = _hints(a.shape), _hints(b.shape)
    families.check(GemmSpec(dtype_of(a.dtype)), Problem(m, n, k), gpu_of(a.device))
    for name, x in (("a", a), ("b", b)):
        layout_of(name, _hints(x.shape), _hints(x.stride()), 0, Layout.ROW)


def _hints(numbers: tuple[int | torch.SymInt, ...]) -> list[int]:
    return [(x.node.hint or _UNKNOWN) if isinstance(x, torch.SymInt) else x for x in numbers]
