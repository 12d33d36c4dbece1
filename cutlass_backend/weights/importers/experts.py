"""Joins the layers that a checkpoint stores for each expert into one weight, and changes no value."""

from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.weights.formats import PITCH, SCALES_AND_ZEROS
from cutlass_backend.weights.packed import PackedWeight


def stack_experts(layers: dict[str, PackedWeight], experts: int) -> PackedWeight:
    """A weight with the rows of all the layers, of which each expert has as many in turn. Raises UnsupportedError."""
    (first_name, first), *_ = layers.items()
    for name, weight in layers.items():
        if (weight.packing, weight.codes.dtype) != (first.packing, first.codes.dtype):
            raise UnsupportedError(
                f"its experts must share a format, but {first_name} is {first.describe()} "
                f"and {name} is {weight.describe()}"
            )
    weights, n = list(layers.values()), len(first)
    parts = {"codes": torch.cat([weight.codes for weight in weights])}
    dtype = reduce(torch.promote_types, {weight.scales.dtype for weight in weights})
    for name in SCALES_AND_ZEROS:
        if any(name in weight.parts for weight in weights):  # zero points that are all zero were dropped
            by_group = [weight.parts.get(name, torch.zeros_like(weight.scales))[:, :n].to(dtype) for weight in weights]
            parts[name] = functional.pad(torch.cat(by_group, 1), (0, -n * len(weights) % PITCH))
    if any("order" in weight.parts for weight in weights):
        parts["order"] = _orders(layers, experts)
    return PackedWeight(parts, replace(first.packing, n=n * len(weights)), first.dtype)


def _orders(layers: dict[str, PackedWeight], experts: int) -> Tensor:
    """Act-order sorts columns by their inputs, which an expert's gate and up layers share."""
    names, first = list(layers), next(iter(layers.values()))
    identity = torch.arange(first.shape[1], dtype=torch.int32, device=first.device)
    orders = torch.stack([weight.parts.get("order", identity) for weight in layers.values()])
    orders = orders.view(experts, -1, len(identity))
    for expert, piece in (orders != orders[:, :1]).any(2).nonzero()[:1].tolist():
        gate = expert * orders.shape[1]
        raise UnsupportedError(f"{names[gate]} and {names[gate + piece]} run as one GEMM, but differ in their g_idx")
    return orders[:, 0].contiguous()
