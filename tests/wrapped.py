"""One model with every kind of layer, for Inductor's other wrappers and for AOTInductor."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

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
run, inputs = torch._inductor.aoti_load_package(package), torch.load(tensors)
with torch.profiler.profile() as profile:
    results = [run(x) for x in inputs]
    if inputs[0].is_cuda:
        torch.cuda.synchronize()
torch.save([results, [x.name for x in profile.events() if x.device_type.name == "CUDA"]], tensors)
assert "cutlass_backend" not in sys.modules
"""
_PROGRAM = """
#include <ATen/ops/ones.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
int main(int, char** argv) {
  torch::inductor::AOTIModelPackageLoader model(argv[1]);
  at::Tensor x = at::ones({atoi(argv[2]), atoi(argv[3])}, at::dtype(at::kBFloat16).device(argv[4]));
  printf("%f", model.run({x})[0].to(at::kFloat).sum().item<float>());
}
"""


class EveryLayer(nn.ModuleList):
    """Gives a result for each kind, after an epilogue that we would fuse."""

    def __init__(self, kinds, device="cpu"):
        super().__init__(_layer(kind, device) for kind in kinds)

    def forward(self, x):
        return [layer(x).relu() for layer in self]


class Function(nn.Module):
    """A function of a module and inputs, in the form that torch.export takes."""

    def __init__(self, function, module):
        super().__init__()
        self.function, self.module = function, module

    def forward(self, *inputs):
        return self.function(self.module, *inputs)


def _layer(kind, device):
    layer = nn.Linear(K, N)
    if kind == "convolution":
        layer = nn.Sequential(nn.Unflatten(1, (K // 4, 2, 2)), nn.Conv2d(K // 4, N, 2, stride=2), nn.Flatten())
    layer.to(device, torch.bfloat16).requires_grad_(False)
    for convert in CONVERSIONS[kind]:
        convert(layer)
    return layer


def package(folder, model, inputs, dynamic_shapes=None, **options):
    """Its path, once it has been moved and the cache of `fresh_inductor` is gone."""
    program = torch.export.export(model, inputs, dynamic_shapes=dynamic_shapes)
    path = torch._inductor.aoti_compile_and_package(
        program, package_path=str(folder / "model.pt2"), inductor_configs=QUICK_PACKAGE | options
    )
    shutil.rmtree(folder / "inductor")
    return str(shutil.move(path, folder / "moved.pt2"))


def run_from_cpp(package, m, k, device="cuda"):
    """The sum of the first result for a matrix of ones, from a program that links only torch's C++ libraries."""
    root, program = Path(torch.__file__).parent, f"{package}.program"
    libraries = "-Wl,--no-as-needed", f"-Wl,-rpath,{root}/lib", f"-L{root}/lib", "-ltorch", "-ltorch_cpu", "-lc10"
    command = ["c++", "-std=c++20", "-xc++", "-", f"-I{root}/include", *libraries, "-o", program]
    subprocess.run(command, input=_PROGRAM, text=True, check=True)
    return float(subprocess.check_output([program, package, str(m), str(k), device], timeout=300))


def run_without_us(package, *inputs):
    """In a process that has never imported our package. Returns the results for each input, and the GPU's kernels."""
    tensors = f"{package}.tensors"
    torch.save(inputs, tensors)
    subprocess.run([sys.executable, "-c", _RUN, package, tensors], check=True, timeout=300)
    return torch.load(tensors)
