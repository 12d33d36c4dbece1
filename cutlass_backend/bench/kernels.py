"""Our kernels alone against cuBLAS."""

from collections.abc import Iterator, Sequence

import torch

from cutlass_backend.autotune import timer, tuner
from cutlass_backend.bench.harness import DEVICE, Case, Matmul, describe_speedups, median_us
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.bench.results import Figure, Time
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.kernels import Kernel, registry
from cutlass_backend.kernels.kernel import NAME_PREFIX
from cutlass_backend.runtime.device import gpu_of, index_of
from cutlass_backend.runtime.launcher import Launcher
from cutlass_backend.runtime.operands import torch_dtype
from cutlass_backend.spec import GemmSpec, Problem

_SMALL_M = 256  # above this, the gap between launches is too small a part of the time to matter
VARIANTS = ("speed-up", "PDL off", "after pointwise")


def run(options: Options) -> Report:
    report = Report("Our kernels against cuBLAS", ["M x N x K", "kernel", "cuBLAS us", "ours us", *VARIANTS])
    speedups: dict[str, list[float]] = {variant: [] for variant in VARIANTS}
    for problem, kernel in winners(GemmSpec(options.dtype), options):
        case = Case(problem, kernel.spec)
        us = median_us(with_cublas(kernel, case, case), options)
        for variant, ratio in (ratios := speedups_in(us)).items():
            speedups[variant].append(ratio)
        times = f"{us['cuBLAS']:.1f}", f"{us['ours']:.1f}"
        row = [str(problem), str(kernel.config), *times, *(f"{ratio:.3f}" for ratio in ratios.values())]
        report.add(row, figure("dense", problem, kernel, us["ours"], cuBLAS=us["cuBLAS"]))

    labels = "All shapes", f"M <= {_SMALL_M}, PDL off", f"M <= {_SMALL_M}, after a pointwise kernel"
    report.summary += [describe_speedups(*pair) for pair in zip(labels, speedups.values(), strict=True) if pair[1]]
    return report


def winners(spec: GemmSpec, options: Options) -> Iterator[tuple[Problem, Kernel]]:
    """The kernel that the tuner picks for each problem."""
    entrants = {problem: registry.candidates(spec, problem, gpu_of(DEVICE)) for problem in options.problems}
    build_all([kernel for kernels in entrants.values() for kernel in kernels], options)
    for problem, kernels in entrants.items():
        yield problem, winner(problem, kernels, options)


def build_all(kernels: Sequence[Kernel], options: Options) -> None:
    """So that no compiler runs while anything is timed."""
    builds = registry.start_builds(kernels)
    for done, build in enumerate(builds.values()):
        options.announce(f"building kernel {done + 1} of {len(builds)}")
        build.result()


def winner(problem: Problem, kernels: Sequence[Kernel], options: Options) -> Kernel:
    options.announce(f"timing {problem}")
    if best := tuner.winner(tuner.measure(kernels[0].spec, problem, kernels, DEVICE)):
        return best
    raise UnsupportedError(f"none of our kernels ran at {problem}")


def with_cublas(kernel: Kernel, case: Case, dense: Case, cublas: Matmul = torch.mm) -> dict[str, timer.Entrant]:
    """The entrants that `speedups_in` compares."""
    ours: dict[str, Matmul] = {"ours": launching(kernel)}
    theirs: dict[str, Matmul] = {"cuBLAS": cublas}
    if len(case.a) <= _SMALL_M:
        ours |= {"ours after": _after_pointwise(ours["ours"]), "no PDL": launching(kernel, pdl=False)}
        theirs["cuBLAS after"] = _after_pointwise(cublas)
    return dense.enter(theirs) | case.enter(ours)


def figure(op: object, problem: Problem, kernel: Kernel, ours: Time, **rivals: Time) -> Figure:
    name = kernel.name.removeprefix(NAME_PREFIX)
    return Figure.against(rivals, ours, op=op, work=problem, dtype=kernel.spec.dtype, kernel=name)


def speedups_in(us: dict[str, Time]) -> dict[str, float]:
    pairs = ("cuBLAS", "ours"), ("cuBLAS", "no PDL"), ("cuBLAS after", "ours after")
    return {name: us[theirs] / us[ours] for name, (theirs, ours) in zip(VARIANTS, pairs, strict=True) if ours in us}


def launching(kernel: Kernel, pdl: bool | None = None) -> Matmul:
    launcher = Launcher(kernel, index_of(DEVICE), pdl=pdl)

    def matmul(a: torch.Tensor, b: torch.Tensor, *sides: torch.Tensor) -> torch.Tensor:
        out = a.new_empty(*a.shape[:-1], b.shape[-1], dtype=torch_dtype(kernel.spec.out_dtype))
        launcher(a, b, *sides, out=out)
        return out

    return matmul


def _after_pointwise(matmul: Matmul) -> Matmul:
    """As in a model, where another kernel has just written the activations. Its time is included."""

    def both(a: torch.Tensor, *weight: torch.Tensor) -> torch.Tensor:
        (a.view(torch.int8) if a.element_size() == 1 else a).mul_(1)  # torch has no arithmetic in FP8
        return matmul(a, *weight)

    return both
