"""The table of any kernel whose weight is compressed: against cuBLAS on a dense one, beside a peer of its own kind."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean

import torch

from cutlass_backend.autotune import timer
from cutlass_backend.bench import kernels
from cutlass_backend.bench.harness import DEVICE, Case, Matmul, median_us
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.spec import GemmSpec

Peer = Callable[[Case], dict[str, timer.Entrant]]  # its fastest entrant counts; it has none for a case it refuses
_COPY_BYTES = 2**30


def against_dense(
    op: str, title: str, spec: GemmSpec, options: Options, peers: dict[str, Peer], cublas: Matmul = torch.mm
) -> Report:
    dense = GemmSpec(
        spec.dtype, epilogue=spec.epilogue, operands=spec.operands, fast_accumulation=spec.fast_accumulation
    )
    peers, copy_rate = peers if options.peers else {}, _copy_bytes_per_us(options)
    columns = [*kernels.VARIANTS, *peers, "of copy"]
    report = Report(title, ["M x N x K", "kernel", "cuBLAS us", "ours us", *columns])
    by_m: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    for problem, kernel in kernels.winners(spec, options):
        case = Case(problem, spec)
        entrants = kernels.with_cublas(kernel, case, Case(problem, dense), cublas)
        entrants |= {f"{name}/{variant}": x for name, peer in peers.items() for variant, x in peer(case).items()}
        us = median_us(entrants, options)
        del entrants  # and their copies of the weights, before the tuner makes its own

        ratios = kernels.speedups_in(us)
        for name in peers:
            if times := [time for entrant, time in us.items() if entrant.startswith(f"{name}/")]:
                ratios[name] = us["cuBLAS"] / min(times)
        moved = sum(x.nbytes for x in (case.a, *case.weight)) + problem.m * problem.n * spec.dtype.bytes
        ratios["of copy"] = moved / us["ours"] / copy_rate
        for name, ratio in ratios.items():
            by_m[problem.m][name].append(ratio)
        cells = (f"{ratios[name]:.3f}" if name in ratios else "" for name in columns)
        row = [str(problem), str(kernel.config), f"{us['cuBLAS']:.1f}", f"{us['ours']:.1f}", *cells]
        report.add(row, kernels.figure(op, problem, kernel, us["ours"], cuBLAS=us["cuBLAS"]))

    for m, each in by_m.items():
        means = ", ".join(f"{name} {geometric_mean(values):.3f}" for name, values in each.items())
        report.summary.append(f"Geometric means at M = {m}: {means}")
    report.summary.append(f"A copy reads and writes {copy_rate / 1e3:.0f} GB/s")
    return report


def _copy_bytes_per_us(options: Options) -> float:
    """The faster of a memcpy and a pointwise kernel."""
    source = torch.randn(_COPY_BYTES // 4, device=DEVICE)
    out = torch.empty_like(source)
    us = median_us({"memcpy": (out.copy_, [[source]]), "kernel": (partial(torch.neg, out=out), [[source]])}, options)
    return 2 * _COPY_BYTES / min(us.values())
