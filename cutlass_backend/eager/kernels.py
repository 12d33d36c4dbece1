"""Runs one given kernel."""

import torch

from cutlass_backend.errors import SpecError, require_type
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.launcher import Launcher
from cutlass_backend.runtime.operands import TORCH_DTYPES
from cutlass_backend.spec import Kernel


def run(kernel: Kernel, a: torch.Tensor, b: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
    """`epilogue(a @ b, *inputs)` on exactly this kernel, without autograd. It never falls back."""
    require_type("kernel", kernel, Kernel)
    spec = kernel.spec
    nodes = spec.epilogue.inputs
    if len(inputs) != len(nodes):
        raise SpecError(f"the epilogue takes {len(nodes)} inputs, and {len(inputs)} were given")
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
        raise SpecError(f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    m, n = a.shape[0], b.shape[1]

    expected = {"a": (a, spec.dtype), "b": (b, spec.dtype)}
    expected |= {f"input {node.index}": (x, node.dtype) for x, node in zip(inputs, nodes, strict=True)}
    for name, (x, dtype) in expected.items():
        if x.dtype != TORCH_DTYPES[dtype] or x.device != a.device:
            raise SpecError(f"{name} is {x.dtype} on {x.device}; the kernel takes {dtype} on {a.device}")

    broadcast = []
    for x, node in zip(inputs, nodes, strict=True):
        down, across = node.broadcast.varies
        shape = [m if down else 1, n if across else 1]
        try:
            broadcast.append(x.expand(shape))
        except RuntimeError:
            raise SpecError(f"input {node.index} is {list(x.shape)}, which does not broadcast to {shape}") from None

    gpu_of(a.device)
    out = a.new_empty(m, n)
    Launcher(kernel, a.get_device())(a, b, *broadcast, out=out)
    return out
