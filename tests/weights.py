"""Packed weights and quantised models to test with."""

import copy

import torch
from torch import nn

import cutlass_backend
from cutlass_backend.weights.packed import PackedWeight


def random_weight(n, k, *, bits=8, fp8=False, group_size=None, zeros=None, shuffled=False, dtype=torch.float32):
    """A packed weight, and its values in float64."""
    limit = 2 ** (bits - 1)
    codes = torch.randint(-limit, limit, (n, k), dtype=torch.int8)
    codes = codes.to(torch.float8_e4m3fn) if fp8 else codes
    group = torch.arange(k) // (group_size if group_size and group_size > 0 else k)
    shape = n, int(group[-1]) + 1
    scales = ((torch.rand(shape) + 0.5) / limit).half()
    sides = {"points": torch.randint(-limit, limit + 1, shape), "offsets": torch.randn(shape).half()}
    sides = {zeros: sides[zeros]} if zeros else {}
    points, offsets = (sides.get(name, torch.zeros(shape)).double()[:, group] for name in ("points", "offsets"))
    order = torch.randperm(k) if shuffled else torch.arange(k)
    exact = torch.empty(n, k, dtype=torch.float64)
    exact[:, order] = (codes.double() - points) * scales.double()[:, group] + offsets
    packed = PackedWeight.from_codes(codes, scales, dtype=dtype, bits=bits, group_size=group_size, order=order, **sides)
    return packed, exact


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 20, bias=False))


def quantized_mlp(weights, dtype=torch.float32, **how):
    model = mlp().to(dtype)
    cutlass_backend.quantize_(model, weights, **how)
    return model


def dense_twin(model):
    twin = copy.deepcopy(model)
    for layer in twin.modules():
        if isinstance(getattr(layer, "weight", None), PackedWeight):
            layer.weight = nn.Parameter(layer.weight.dequantize())
    return twin


def stack(depth, width, device="cpu"):
    layers = (nn.Linear(width, width, bias=False, dtype=torch.bfloat16, device=device) for _ in range(depth))
    return nn.Sequential(*layers)
