"""One model with every kind of layer, for Inductor's other wrappers and for AOTInductor."""

import subprocess
import sys
from functools import partial

import torch
from torch import nn

from cutlass_backend import quantize_, sparsify_

N, K = 72, 256
QUICK_PACKAGE = {"aot_inductor.compile_wrapper_opt_level": "O0", "aot_inductor.precompile_headers": False}
_PRUNE = partial(sparsify_, prune=True)
_FP8_ACTIVATIONS = partial(quantize_, weights="fp8", activations="fp8")
CONVERSIONS = {
    "dense": [],
    "convolution": [],
    **{kind: [partial(quantize_, weights=kind)] for kind in ("int4", "int8", "fp8")},
    "int8 activations": [partial(quantize_, weights="int8", activations="int8")],
    "fp8 activations": [_FP8_ACTIVATIONS],
    "2:4": [_PRUNE],
    "fp8 2:4": [_PRUNE, _FP8_ACTIVATIONS],
}
_RUN = """
import sys, torch, torch._inductor.codecache
package, tensors = sys.argv[1:]
torch.save(torch._inductor.aoti_load_package(package)(torch.load(tensors)), tensors)
assert "cutlass_backend" not in sys.modules
"""


class EveryLayer(nn.ModuleList):
    """Gives a result for each kind, after an epilogue that we would fuse."""

    def __init__(self, kinds, device="cpu"):
        super().__init__(_layer(kind, device) for kind in kinds)

    def forward(self, x):
        return [layer(x).relu() for layer in self]


def _layer(kind, device):
    layer = nn.Linear(K, N)
    if kind == "convolution":
        layer = nn.Sequential(nn.Unflatten(1, (K // 4, 2, 2)), nn.Conv2d(K // 4, N, 2, stride=2), nn.Flatten())
    layer.to(device, torch.bfloat16).requires_grad_(False)
    for convert in CONVERSIONS[kind]:
        convert(layer)
    return layer


def run_without_us(package, x):
    """In a process that has never imported our package."""
    tensors = f"{package}.tensors"
    torch.save(x, tensors)
    subprocess.run([sys.executable, "-c", _RUN, package, tensors], check=True, timeout=300)
    return torch.load(tensors)
