"""Judges a GEMM from its traced tensors, before lowering has fixed their strides. Nothing here adds a guard."""

from collections.abc import Sequence
from typing import Any, cast

import torch

from cutlass_backend import log
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import specs
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.operands import Strided, broadcast_of, dtype_of, layout_of
from cutlass_backend.spec import Layout

_UNKNOWN = 4096  # stands in for a size that depends on data


def value(node: Any) -> torch.Tensor:
    return cast(torch.Tensor, node.meta["val"])


def check_activations(a: torch.Tensor) -> None:
    """Raises UnsupportedError if we could multiply these by no kind of weight."""
    gpu_of(a.device)
    if dtype_of(a.dtype).bytes != 2:
        raise UnsupportedError(f"the activations are {a.dtype}; our kernels take bf16 or fp16")


def check_mm(a: torch.Tensor, b: torch.Tensor) -> None:
    """Raises UnsupportedError, with the reason, if lowering is going to decline `a @ b`."""
    specs.product(matrix(a), matrix(b), out_dtype=a.dtype)


def is_served(a: torch.Tensor, b: torch.Tensor) -> bool:
    try:
        check_mm(a, b)
    except UnsupportedError:
        return False
    return True


def matrix(x: torch.Tensor) -> specs.Matrix:
    # A symbol is neither 0 nor 1, whatever its hint.
    size, stride = ([each if isinstance(each, int) else None for each in xs] for xs in (x.shape, x.stride()))
    strided = Strided(hints(x.shape), hints(x.stride()), *hints([x.storage_offset()]))
    return specs.Matrix(x.device, x.dtype, strided.size, broadcast_of(size, stride), lambda: strided)


def read_layout(name: str, x: torch.Tensor, preferred: Layout) -> Layout:
    """Raises UnsupportedError unless TMA can read the matrix."""
    (offset,) = hints([x.storage_offset()])
    return layout_of(name, hints(x.shape), hints(x.stride()), offset, preferred, x.element_size())


def log_declined(op: str, operands: Sequence[torch.Tensor], reason: object) -> None:
    shapes = ", ".join("x".join(map(str, x.shape)) for x in operands)
    log.info(f"declined {op}({shapes}): {reason}")


def hints(numbers: Sequence[int | torch.SymInt]) -> list[int]:
    return [(x.node.hint or _UNKNOWN) if isinstance(x, torch.SymInt) else x for x in numbers]
