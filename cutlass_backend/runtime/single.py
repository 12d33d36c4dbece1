"""`cutlass_backend.run`: checks the tensors for one given kernel, and launches it."""

from collections.abc import Sequence
from itertools import combinations

import torch

from cutlass_backend.errors import SpecError, require_type
from cutlass_backend.kernels import Kernel
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.launcher import Launcher
from cutlass_backend.runtime.operands import empty_output, output_size, size_of, torch_dtype
from cutlass_backend.spec import GemmSpec, Problem
from cutlass_backend.spec.tensors import TensorSpec, n_of, tensors_of

_OVERLAPS = 1  # at::MemOverlap::Yes


def run(kernel: Kernel, a: torch.Tensor, b: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
    """`epilogue(a @ b, *inputs)` on exactly this kernel, without autograd. It never falls back.

    A quantised `b` is followed by its scales and zeros, and a sparse one by its metadata. `GemmSpec` gives the
    order of all operands. The last are the matrices that the epilogue stores, which the caller allocates apart
    from every other operand.
    """
    operands, out = prepare(kernel, [a, b, *inputs])
    Launcher(kernel, a.get_device())(*operands, out=out)
    return out


def problem_of(operands: Sequence[torch.Tensor], *, batched: bool = False, grouped: bool = False) -> Problem:
    """The sizes that `a` and the first weight give."""
    for x in operands:
        require_type("each operand", x, torch.Tensor)
    if [x.dim() for x in operands[:2]] != [2 + batched, 2 + (batched or grouped)]:
        shapes = " by ".join(str(list(x.shape)) for x in operands[:2])
        wanted = "a matrix and a stack of matrices" if grouped else f"two {'batches of ' * batched}matrices"
        raise SpecError(f"cannot multiply {shapes}; {wanted} are needed")
    a, b, *_ = operands
    return Problem(
        a.shape[-2], b.shape[-1], a.shape[-1], len(b if grouped or len(a) == 1 else a) if batched or grouped else 1
    )


def prepare(kernel: Kernel, operands: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], torch.Tensor]:
    """The operands, checked and broadcast, and an empty output."""
    require_type("kernel", kernel, Kernel)
    spec = kernel.spec
    problem = problem_of(operands, batched=spec.batched, grouped=spec.grouped)
    problem = problem._replace(n=n_of(spec, problem.n))
    roles, a = tensors_of(spec, problem), operands[0]
    if len(operands) != len(roles):
        raise SpecError(f"{_describe_operands(spec, roles)}, and {len(operands) - 2} were given")

    if spec.has_offsets:
        *groups, m, _ = output_size(spec, operands)
        problem = Problem(m, problem.n, problem.k, *groups or [problem.batches])
        roles = tensors_of(spec, problem, len(a))

    broadcast = []
    for x, role in zip(operands, roles, strict=True):
        size = (len(x), role.shape[1]) if role.has_any_rows and x.dim() == 2 and len(x) else size_of(role)
        if role.name.partition("_")[0] == "b" and x.shape[-2:] != role.shape:
            wanted = f"; {role.title} must be {list(size)}" if spec.gated or spec.parts else ""
            raise SpecError(f"cannot multiply {list(a.shape)} by {list(x.shape)}{wanted}")
        _check_type(role.title, x, torch_dtype(role.element), a.device)
        if role.is_written and (x.shape != size or torch._debug_has_internal_overlap(x) == _OVERLAPS):
            raise SpecError(f"{role.title} is written, so it must be {list(size)} and not broadcast")
        try:
            broadcast.append(x.expand(size))
        except RuntimeError:
            raise SpecError(f"{role.title} is {list(x.shape)}, which does not broadcast to {list(size)}") from None
    _check_stores_are_apart(operands, roles)
    gpu_of(a.device)
    return broadcast, empty_output(spec, problem, a.device)


def _check_stores_are_apart(operands: Sequence[torch.Tensor], roles: Sequence[TensorSpec]) -> None:
    """Refuses a store in place: tiles at an edge overlap, so one would read what its neighbour had written."""
    for (x, role), (y, later) in combinations(zip(operands, roles, strict=True), 2):
        if later.is_written and x.numel() and y.numel() and _may_overlap(x, y):
            raise SpecError(f"{later.title} is written, so it cannot share memory with {role.title}")


def _may_overlap(x: torch.Tensor, store: torch.Tensor) -> bool:
    """False if one tensor ends before the other begins, or lies in the gaps between its rows."""
    start = x.data_ptr() - store.data_ptr()
    if not -_span(x) < start < _span(store):
        return False
    pitch = store.stride(-2) * store.element_size()
    return not (pitch and _span(store, pitch) <= start % pitch <= pitch - _span(x, pitch))


def _span(x: torch.Tensor, pitch: int | None = None) -> int:
    """The bytes that a tensor spans, or with a pitch, that each of its rows does."""
    steps = ((size - 1, stride * x.element_size()) for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.element_size() + sum(count * step for count, step in steps if not pitch or step % pitch)


def _describe_operands(spec: GemmSpec, roles: Sequence[TensorSpec]) -> str:
    if spec.gated or spec.parts or spec.epilogue.stores or spec.row_operands or spec.prologue:
        return f"after a and b the kernel takes {len(roles) - 2} operands ({', '.join(x.name for x in roles[2:])})"
    extras = f"the weight takes {spec.b.extra_tensors} more operands, " if spec.b.extra_tensors else ""
    return f"{extras}the epilogue takes {len(spec.epilogue.inputs)} inputs"


def _check_type(name: str, x: torch.Tensor, dtype: torch.dtype, device: torch.device) -> None:
    if x.dtype != dtype or x.device != device:
        raise SpecError(f"{name} is {x.dtype} on {x.device}; the kernel takes {dtype} on {device}")
