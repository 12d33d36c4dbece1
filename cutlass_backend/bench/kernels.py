"""Our kernels alone against cuBLAS."""

import torch

from cutlass_backend import families
from cutlass_backend.bench.harness import DEVICE, Case, Matmul, describe_speedups
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.runtime.device import gpu_of, index_of
from cutlass_backend.runtime.launcher import Launcher
from cutlass_backend.spec import GemmSpec, Kernel
from cutlass_backend.tuning import tuner

_SMALL_M = 256  # above this, the gap between launches is too small a part of the time to matter
_VARIANTS = ("speed-up", "PDL off", "after pointwise")


def run(options: Options) -> Report:
    report = Report("Our kernels against cuBLAS", ["M x N x K", "kernel", "cuBLAS us", "ours us", *_VARIANTS])
    spec, gpu = GemmSpec(options.dtype), gpu_of(DEVICE)
    entrants = {problem: families.candidates(spec, problem, gpu) for problem in options.problems}
    builds = families.start_builds(kernel for kernels in entrants.values() for kernel in kernels)
    for done, build in enumerate(builds.values()):
        options.announce(f"building kernel {done + 1} of {len(builds)}")
        build.result()

    speedups: dict[str, list[float]] = {variant: [] for variant in _VARIANTS}
    for problem, kernels in entrants.items():
        options.announce(f"timing {problem}")
        kernel = tuner.winner(tuner.measure(spec, problem, kernels, DEVICE))
        if kernel is None:
            raise UnsupportedError(f"none of our kernels ran at {problem}")
        contenders: dict[str, Matmul] = {"cuBLAS": torch.mm, "ours": _ours(kernel)}
        if problem.m <= _SMALL_M:
            contenders |= {f"{name} after": _after_pointwise(matmul) for name, matmul in contenders.items()}
            contenders["no PDL"] = _ours(kernel, pdl=False)
        us = Case(problem, options).time(contenders)

        ratios = [us["cuBLAS"] / us["ours"]]
        if problem.m <= _SMALL_M:
            ratios += us["cuBLAS"] / us["no PDL"], us["cuBLAS after"] / us["ours after"]
        for variant, ratio in zip(_VARIANTS, ratios, strict=False):
            speedups[variant].append(ratio)
        times = f"{us['cuBLAS']:.1f}", f"{us['ours']:.1f}"
        report.rows.append([str(problem), str(kernel.config), *times, *(f"{ratio:.3f}" for ratio in ratios)])

    labels = "All shapes", f"M <= {_SMALL_M}, PDL off", f"M <= {_SMALL_M}, after a pointwise kernel"
    report.summary += [describe_speedups(*pair) for pair in zip(labels, speedups.values(), strict=True) if pair[1]]
    return report


def _ours(kernel: Kernel, pdl: bool | None = None) -> Matmul:
    launcher = Launcher(kernel, index_of(DEVICE), pdl=pdl)

    def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        out = a.new_empty(a.shape[0], b.shape[1])
        launcher(a, b, out=out)
        return out

    return matmul


def _after_pointwise(matmul: Matmul) -> Matmul:
    """As in a model, where another kernel has just written the activations. Its time is included."""
    return lambda a, b: matmul(a.mul_(1), b)
