"""Quantised and 2:4 weights and models to test with."""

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


def two_of_four(n, k, dtype=torch.float32, device="cpu"):
    """Groups have each pattern of two non-zeros or fewer, and about half of the zeros are -0.0."""
    patterns = torch.tensor([[i >> place & 1 for place in range(4)] for i in range(16) if i.bit_count() <= 2])
    mask = patterns[torch.randint(len(patterns), (n, (k + 3) // 4))].flatten(1)[:, :k]
    return (torch.randn(n, k) * mask).to(device, dtype)


def layer_of(weight, bias=True):
    layer = nn.Linear(1, weight.shape[0], bias, weight.device, weight.dtype)
    layer.weight, layer.in_features = nn.Parameter(weight), weight.shape[1]
    return layer.requires_grad_(False)


def sparse_layer(dense, bias=True, prune=False):
    layer = layer_of(dense, bias)
    cutlass_backend.sparsify_(layer, prune)
    return layer


def sparse_mlp(dtype=torch.float32):
    model = mlp().to(dtype)
    cutlass_backend.sparsify_(model, prune=True)
    return model


def dense_twin(model):
    twin = copy.deepcopy(model)
    for layer in twin.modules():
        if isinstance(getattr(layer, "weight", None), PackedWeight):
            layer.weight = nn.Parameter(layer.weight.to_dense())
    return twin


def stack(depth, width, device="cpu"):
    layers = (nn.Linear(width, width, bias=False, dtype=torch.bfloat16, device=device) for _ in range(depth))
    return nn.Sequential(*layers)


SCALED_KINDS = ["int8", "fp8", "fp8 2:4"]


def scale_(model, kind):
    """Quantises weights and activations."""
    if kind.endswith("2:4"):
        cutlass_backend.sparsify_(model, prune=True)
    codes = kind.split()[0]
    cutlass_backend.quantize_(model, codes, activations=codes)
    return model


def with_rounded_tokens(layer, x):
    """What such a layer should give, in float64."""
    largest = {"int8": 127, "fp8": 448}[layer.weight.activations]
    scales = x.double().abs().amax(-1, keepdim=True) / largest
    codes = x.double() / scales
    codes = codes.round() if largest == 127 else codes.to(torch.float8_e4m3fn).double()
    bias = None if layer.bias is None else layer.bias.double()
    return nn.functional.linear(codes * scales, layer.weight.dequantize(torch.float64), bias)


def untied_tokens(kind, *size, dtype=torch.float32, device="cpu"):
    """Each lies near one code of its row, so that no error in fp32 can change how it rounds."""
    if kind == "int8":
        codes = torch.randint(-126, 127, size) + torch.randint(-1, 2, size) / 8
    else:
        codes = (torch.randn(size) * 100).clamp(-400, 400).to(torch.float8_e4m3fn).float() * (1 + 2**-7)
    codes[..., 0] = 127 if kind == "int8" else 448
    return (codes * 2.0 ** torch.randint(-9, -5, (*size[:-1], 1))).to(device, dtype)


def cancelling_int8(m, n, k, device="cpu"):
    """Arguments of `scaled_mm` whose partial sums outgrow fp32 and then cancel, and its exact result."""
    a, b = (torch.randint(100, 128, (rows, k), dtype=torch.int8) for rows in (m, n))
    a[:, k // 2 :] *= -1
    scales = torch.ones(m, 1, device=device), torch.ones(1, n, device=device)
    exact = (a.long() @ b.long().t()).float().to(device)
    return (a.to(device), b.to(device).t(), None, *scales, None, torch.float32), exact


ALL_KINDS = ["int4", "int8", "fp8", "W8A8", "fp8 W8A8", "2:4", "fp8 2:4"]


def convert_(model, kind):
    """To one of ALL_KINDS."""
    if kind == "2:4":
        cutlass_backend.sparsify_(model, prune=True)
    elif kind in ("int4", "int8", "fp8"):
        cutlass_backend.quantize_(model, kind, 32 if kind == "int4" else None)
    else:
        scale_(model, {"W8A8": "int8", "fp8 W8A8": "fp8"}.get(kind, kind))
    return model
