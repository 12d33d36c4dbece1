"""Small converted models, and dense ones with the same values."""

import copy

import torch
from torch import nn

import cutlass_backend
from tests.weights import convert_

WEIGHT_ONLY = ["int4", "int8", "fp8", "2:4"]


def dense(hidden=256, seed=0, device="cpu", dtype=torch.float32):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(256, hidden), nn.ReLU(), nn.Linear(hidden, 256)).to(device, dtype)


def converted(kind, *args, **kwargs):
    return convert_(dense(*args, **kwargs), kind)


def dequantized(model):
    cutlass_backend.dequantize_(twin := copy.deepcopy(model))
    return twin


def tokens(seed=0, device="cpu", dtype=torch.float32):
    return torch.randn(2, 3, 256, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def assert_near(got, expected, tolerance=1e-5):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert (got.double() - expected.double()).norm() <= tolerance * expected.double().norm()
