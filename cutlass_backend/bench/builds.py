"""The section that times the build of one kernel on one core, over a sample of the kernels that the suite autotunes."""

import multiprocessing
import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from statistics import mean
from time import perf_counter

from cutlass_backend import settings
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.jit.build import NvrtcSources
from cutlass_backend.kernels import Kernel, registry
from cutlass_backend.spec import Family, Gpu
from cutlass_backend.spec.ops import OPS, usual_spec

SAMPLE = 25


def one_core(options: Options) -> Report:
    options.announce("listing the kernels")
    every = suite_kernels(options)
    # The list is in order of op, shape and rank, so even steps through it give each its share.
    count = min(SAMPLE, len(every))
    sample = [list(every)[(2 * index + 1) * len(every) // (2 * count)] for index in range(count)]
    options.announce(f"building {count} of {len(every)} kernels")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds = dict(zip(sample, pool.submit(_build_each, sample, cache).result(), strict=True))

    firsts = list({_preamble(kernel): kernel for kernel in reversed(sample)}.values())
    report = Report("Building one kernel on one core", ["op", "kernel", "seconds", "parses the headers"])
    report.rows += [[every[x], str(x.config), f"{seconds[x]:.2f}", "yes" * (x in firsts)] for x in sample]
    report.summary.append(
        f"Mean of these {count}, of which {len(firsts)} parse headers: {mean(seconds.values()):.2f} s"
    )
    if later := [seconds[x] for x in sample if x not in firsts]:
        preambles = len(set(map(_preamble, every)))
        whole = mean(later) + (mean(seconds[x] for x in firsts) - mean(later)) * preambles / len(every)
        report.summary.append(f"Mean of the other {len(later)}: {mean(later):.2f} s")
        report.summary.append(f"Estimated mean of all {len(every)}, of which {preambles} parse headers: {whole:.2f} s")
    return report


def suite_kernels(options: Options) -> dict[Kernel, str]:
    """Each lean kernel that is a candidate for some op at some shape on Hopper, with its op."""
    specs = {op: usual_spec(op, options.dtype) for op in OPS}
    specs |= {f"w8a8-{op}": usual_spec(op, options.dtype, activations=op) for op in ("fp8", "int8")}
    return {
        kernel: op
        for op, spec in specs.items()
        for problem in options.problems
        for kernel in registry.candidates(spec, problem, Gpu(), family=Family.LEAN)
    }


def _preamble(kernel: Kernel) -> str:
    sources = registry.render(kernel)
    assert isinstance(sources, NvrtcSources)
    return sources.preamble


def _build_each(kernels: Sequence[Kernel], cache: str) -> list[float]:
    """Runs in a new process, which has no compile server and has read no header."""
    os.environ[settings.cache_dir.variable] = cache
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    times = []
    for kernel in kernels:
        start = perf_counter()
        registry.build(kernel)
        times.append(perf_counter() - start)
    return times
