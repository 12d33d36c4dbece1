"""Runs one given kernel."""

from collections.abc import Sequence

import torch

from cutlass_backend.errors import SpecError, require_type
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.launcher import Launcher
from cutlass_backend.runtime.operands import TORCH_DTYPES, torch_dtype
from cutlass_backend.spec import Kernel, Problem
from cutlass_backend.spec.operands import operands_of


def run(kernel: Kernel, a: torch.Tensor, b: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
    """`epilogue(a @ b, *inputs)` on exactly this kernel, without autograd. It never falls back.

    A quantised `b` is followed by its scales and zeros, and a sparse one by its metadata.
    """
    operands, out = prepare(kernel, [a, b, *inputs])
    Launcher(kernel, a.get_device())(*operands, out=out)
    return out


def problem_of(operands: Sequence[torch.Tensor]) -> Problem:
    for x in operands:
        require_type("each operand", x, torch.Tensor)
    if len(operands) < 2 or operands[0].dim() != 2 or operands[1].dim() != 2:
        raise SpecError(
            f"cannot multiply {' by '.join(str(list(x.shape)) for x in operands[:2])}; two matrices are needed"
        )
    return Problem(operands[0].shape[0], operands[1].shape[1], operands[0].shape[1])


def prepare(kernel: Kernel, operands: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], torch.Tensor]:
    """The operands, checked and broadcast, and an empty output."""
    require_type("kernel", kernel, Kernel)
    spec, problem = kernel.spec, problem_of(operands)
    roles, (a, b, *inputs) = operands_of(spec, problem), operands
    if len(operands) != len(roles):
        sides = f"the weight takes {spec.side_operands} more operands, " if spec.side_operands else ""
        raise SpecError(f"{sides}the epilogue takes {len(spec.epilogue.inputs)} inputs, and {len(inputs)} were given")
    if b.shape != roles[1].shape:
        raise SpecError(f"cannot multiply {list(a.shape)} by {list(b.shape)}")

    broadcast = []
    for x, role in zip(operands, roles, strict=True):
        _check_type(role.title, x, torch_dtype(role.element), a.device)
        try:
            broadcast.append(x.expand(role.shape))
        except RuntimeError:
            raise SpecError(
                f"{role.title} is {list(x.shape)}, which does not broadcast to {list(role.shape)}"
            ) from None
    gpu_of(a.device)
    return broadcast, a.new_empty(problem.m, problem.n, dtype=TORCH_DTYPES[spec.dtype])


def _check_type(name: str, x: torch.Tensor, dtype: torch.dtype, device: torch.device) -> None:
    if x.dtype != dtype or x.device != device:
        raise SpecError(f"{name} is {x.dtype} on {x.device}; the kernel takes {dtype} on {device}")
