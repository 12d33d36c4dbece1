"""Runs one given kernel."""

import torch

from cutlass_backend.errors import SpecError, require_type
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.launcher import Launcher
from cutlass_backend.runtime.operands import TORCH_DTYPES
from cutlass_backend.runtime.quantized import CODE_DTYPES
from cutlass_backend.spec import GemmSpec, Kernel
from cutlass_backend.spec.sparsity import metadata_shape


def run(kernel: Kernel, a: torch.Tensor, b: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
    """`epilogue(a @ b, *inputs)` on exactly this kernel, without autograd. It never falls back.

    A quantised `b` is followed by its scales and zeros, and a sparse one by its metadata.
    """
    require_type("kernel", kernel, Kernel)
    spec, weights = kernel.spec, kernel.spec.weights
    if len(inputs) != spec.side_operands + len(spec.epilogue.inputs):
        sides = f"the weight takes {spec.side_operands} more operands, " if spec.side_operands else ""
        raise SpecError(f"{sides}the epilogue takes {len(spec.epilogue.inputs)} inputs, and {len(inputs)} were given")
    if a.dim() != 2 or b.dim() != 2 or b.shape[0] != spec.b_rows(a.shape[1]):
        raise SpecError(f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    (m, k), n = a.shape, b.shape[1]

    _check_type("a", a, CODE_DTYPES[spec.operands] if spec.operands else TORCH_DTYPES[spec.dtype], a.device)
    _check_type("b", b, CODE_DTYPES[weights.dtype] if weights else a.dtype, a.device)
    broadcast = []
    for x, (name, dtype, shape) in zip(inputs, _expected_inputs(spec, m, n, k), strict=True):
        _check_type(name, x, dtype, a.device)
        try:
            broadcast.append(x.expand(shape))
        except RuntimeError:
            raise SpecError(f"{name} is {list(x.shape)}, which does not broadcast to {shape}") from None

    gpu_of(a.device)
    out = a.new_empty(m, n, dtype=TORCH_DTYPES[spec.dtype])
    Launcher(kernel, a.get_device())(a, b, *broadcast, out=out)
    return out


def _expected_inputs(spec: GemmSpec, m: int, n: int, k: int) -> list[tuple[str, torch.dtype, list[int]]]:
    expected = [("the metadata", torch.uint8, list(metadata_shape(n, k)))] if spec.sparse else []
    if (weights := spec.weights) and weights.scale_dtype:
        names = ("the matrix of scales", "the matrix of zeros")[: weights.side_operands]
        expected += [(name, TORCH_DTYPES[weights.scale_dtype], [weights.groups(k), n]) for name in names]
    for node in spec.epilogue.inputs:
        down, across = node.broadcast.varies
        expected.append((f"input {node.index}", TORCH_DTYPES[node.dtype], [m if down else 1, n if across else 1]))
    return expected


def _check_type(name: str, x: torch.Tensor, dtype: torch.dtype, device: torch.device) -> None:
    if x.dtype != dtype or x.device != device:
        raise SpecError(f"{name} is {x.dtype} on {x.device}; the kernel takes {dtype} on {device}")
