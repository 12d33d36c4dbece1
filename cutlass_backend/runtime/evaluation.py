"""What a spec's weights, prologue and epilogue mean, in torch."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch.nn import functional

from cutlass_backend.runtime import compressed
from cutlass_backend.spec import Accumulator, Broadcast, Call, Constant, Epilogue, GemmSpec, Input, NormWeight, Store
from cutlass_backend.spec.epilogue import ROUNDINGS
from cutlass_backend.spec.formats import SCALE_BLOCK
from cutlass_backend.spec.functions import FUNCTIONS

# Those that are not one function of torch's.
_COMPOSITES: dict[str, Callable[..., torch.Tensor]] = {
    "where": lambda condition, x, y: torch.where(condition != 0, x, y),
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "to_bf16": torch.Tensor.bfloat16,
    "to_fp16": torch.Tensor.half,
}


def _in_torch(name: str) -> Callable[..., torch.Tensor]:
    torch_name = FUNCTIONS[name].torch or name
    function = _COMPOSITES.get(name) or getattr(torch, torch_name, None) or getattr(functional, torch_name)
    return lambda x, *others: function(x, *others).to(x.dtype)


TORCH_FUNCTIONS = {name: _in_torch(name) for name in FUNCTIONS}
T = TypeVar("T")


def dense_weight(spec: GemmSpec, k: int, b: torch.Tensor, *extras: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The [K, N] matrix that `b` and its scales, zeros or metadata stand for."""
    if spec.weights:
        return compressed.dequantize(spec.weights, k, b, *extras, dtype=dtype)
    if spec.block_scaled:
        return block_scaled(b, extras[0].repeat_interleave(SCALE_BLOCK, 1)[:, : b.shape[1]], 0, dtype)
    if spec.sparse:
        b = compressed.decompress(b.t().to(dtype), compressed.positions_in(spec, extras[0], b.shape[1], k), k).t()
    return b.to(dtype)


def block_scaled(codes: torch.Tensor, scales: torch.Tensor, k_axis: int, dtype: torch.dtype) -> torch.Tensor:
    """The values of FP8 codes that have a scale for each block along K."""
    wide = torch.promote_types(dtype, torch.float32)
    return (codes.to(wide) * scales.repeat_interleave(SCALE_BLOCK, k_axis).narrow(k_axis, 0, codes.shape[k_axis])).to(
        dtype
    )


class Activations(NamedTuple):
    """What a prologue makes of `a`, in the spec's dtype."""

    rows: torch.Tensor
    sum: torch.Tensor | None  # with the residual


def normalize(
    spec: GemmSpec,
    a: torch.Tensor,
    operands: Sequence[torch.Tensor],
    wide: torch.dtype = torch.float32,
    functions: Mapping[str, Callable[..., torch.Tensor]] = TORCH_FUNCTIONS,
) -> Activations:
    """The steps of a prologue before any quantising, computed in `wide`."""
    prologue = spec.prologue
    if not prologue or prologue.eps is None:
        return Activations(a, None)
    rounded, x = functions[ROUNDINGS[spec.dtype]], a.to(wide)
    if prologue.adds_residual:
        x = rounded(x + operands[prologue.has_weight].to(wide))
    y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + prologue.eps)
    if prologue.has_weight:
        weight = operands[0].to(wide)
        y = rounded(y) if prologue.weight is NormWeight.AFTER_ROUNDING else y
        y = y * (1 + weight if prologue.weight is NormWeight.PLUS_ONE else weight)
    return Activations(rounded(y).to(a.dtype), x.to(a.dtype) if prologue.adds_residual else None)


def prologue_result(
    spec: GemmSpec, a: torch.Tensor, operands: Sequence[torch.Tensor], wide: torch.dtype
) -> Activations:
    """The rows that the weight multiplies. Those that were quantised are in `wide`, and have their scales again."""
    rows, total = normalize(spec, a, operands, wide)
    if spec.weights and spec.quantizes_activations:
        codes, scales = compressed.scale_rows(rows, dtype := compressed.CODE_DTYPES[spec.weights.dtype])
        rows = codes.to(dtype).to(wide) * scales
    return Activations(rows, total)


def rows_of_input(broadcast: Broadcast, x: torch.Tensor, rows: torch.Tensor, m: int) -> torch.Tensor:
    """What these rows of the result read of an input that broadcasts over a part of M."""
    count = x.shape[0]
    return x[rows // ((m + count - 1) // count) if broadcast is Broadcast.RUNS else rows % count]


def activate(x: torch.Tensor, activation: str | None) -> torch.Tensor:
    return TORCH_FUNCTIONS[activation](x) if activation else x


def evaluate(
    epilogue: Epilogue,
    acc: torch.Tensor | Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    functions: Mapping[str, Callable[..., torch.Tensor]] = TORCH_FUNCTIONS,
) -> torch.Tensor:
    """An epilogue's result, in the dtype of the accumulators. Stores are written to any matrices after the inputs."""
    accumulators = [acc] if isinstance(acc, torch.Tensor) else acc
    stores = inputs[len(epilogue.inputs) :]

    def visit(node: Epilogue, *operands: torch.Tensor) -> torch.Tensor:
        match node:
            case Accumulator(index):
                return accumulators[index]
            case Constant(value):
                return accumulators[0].new_full((), value)
            case Input(index, broadcast) if broadcast.is_partial:
                m, x = accumulators[0].shape[0], inputs[index]
                return rows_of_input(broadcast, x, torch.arange(m, device=x.device), m).to(accumulators[0].dtype)
            case Input(index):
                return inputs[index].to(accumulators[0].dtype)
            case Call(function):
                return functions[function](*operands)
            case Store(index) if stores:
                stores[index].copy_(operands[0])
        return operands[0]

    return fold(epilogue, visit)


def fold(epilogue: Epilogue, visit: Callable[..., T]) -> T:
    """Visits each distinct node once, with its operands' results, and keeps none after its last use."""
    steps = {node: node.operands if isinstance(node, Call | Store) else () for node in epilogue.nodes()}
    last_user = {operand: node for node, operands in steps.items() for operand in operands}
    results: dict[Epilogue, T] = {}
    for node, operands in steps.items():
        results[node] = visit(node, *(results[operand] for operand in operands))
        for operand in operands:
            if last_user[operand] is node:
                results.pop(operand, None)
    return results[epilogue]
