"""Sections that time our dense, quantised and 2:4 kernels on their own, mostly against dense cuBLAS."""

import json
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean

import torch
from torch.nn import functional

from cutlass_backend import reproduce, settings
from cutlass_backend.autotune import timer
from cutlass_backend.autotune.jobs import Job, Way
from cutlass_backend.autotune.tuner import Tuner
from cutlass_backend.bench import harness
from cutlass_backend.bench.harness import (
    DEVICE,
    Case,
    Matmul,
    Timed,
    describe_speedups,
    kernel_figure,
    launching,
    median_us,
    winners,
)
from cutlass_backend.bench.processes import output_of
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.bench.results import Time
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.kernels import Kernel, registry
from cutlass_backend.runtime.compressed import to_dense, unpack_int4
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.operands import TORCH_DTYPES
from cutlass_backend.spec import Epilogue, Family, GemmSpec, Problem, WeightType
from cutlass_backend.spec.formats import INT4_GROUP_SIZE, usual_format
from cutlass_backend.spec.ops import OPS, usual_spec

Peer = Callable[[Case], Timed]  # another library's kernels for a format: the fastest counts, and there may be none

_COLUMNS = ("M x N x K", "kernel", "cuBLAS us", "ours us")
_SPEEDUPS = {  # each column, and the two times that it is the ratio of
    "speed-up": ("cuBLAS", "ours"),
    "PDL off": ("cuBLAS", "no PDL"),
    "after pointwise": ("cuBLAS after", "ours after"),
}
_SMALL_M = 256  # above this, the gap between launches is too small a part of the time to matter
_COPY_BYTES = 2**30
_CUSPARSELT_UNIT = 16  # cuSPARSELt needs M, N and K to be multiples of this


# Against cuBLAS


def dense(options: Options) -> Report:
    report = Report("Our kernels against cuBLAS", [*_COLUMNS, *_SPEEDUPS])
    speedups: dict[str, list[float]] = {column: [] for column in _SPEEDUPS}
    for problem, kernel in winners(GemmSpec(options.dtype), options):
        case = Case(problem, kernel.spec)
        us = median_us(_with_cublas(kernel, case, case), options)
        for column, ratio in (ratios := _speedups(us)).items():
            speedups[column].append(ratio)
        _add_row(report, "dense", problem, kernel, us, ratios)

    labels = "All shapes", f"M <= {_SMALL_M}, PDL off", f"M <= {_SMALL_M}, after a pointwise kernel"
    report.summary += [describe_speedups(*pair) for pair in zip(labels, speedups.values(), strict=True) if pair[1]]
    return report


def _quantised(codes: WeightType, options: Options) -> Report:
    spec = GemmSpec(options.dtype, weights=usual_format(codes, options.dtype))
    peers: dict[str, Peer] = {"int4pack": _int4pack} if codes is WeightType.INT4 else {"Inductor": _inductor}
    return _compressed(f"{codes} weights", f"{spec.weights} against cuBLAS", spec, options, peers)


def sparse(options: Options) -> Report:
    spec = GemmSpec(options.dtype, sparse=True)
    return _compressed("2:4 weights", "2:4 against dense cuBLAS", spec, options, {"cuSPARSELt": _cusparselt})


def _sparse_fp8(is_fast: bool, options: Options) -> Report:
    scaled = Epilogue.acc() * Epilogue.input(0, "scalar", "fp32")
    spec = GemmSpec(options.dtype, epilogue=scaled, sparse=True, operands="fp8", fast_accumulation=is_fast)
    one, dtype = torch.ones(1, 1, device=DEVICE), TORCH_DTYPES[options.dtype]

    def cublas(a: torch.Tensor, b: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return torch._scaled_mm(a, b, one, scale, out_dtype=dtype, use_fast_accum=is_fast)

    title = f"FP8 2:4 against dense FP8 cuBLASLt, both with{'' if is_fast else 'out'} fast accumulation"
    return _compressed("FP8 2:4" + ", fast" * is_fast, title, spec, options, {}, cublas)


def block_scaled(options: Options) -> Report:
    spec = GemmSpec(options.dtype, operands="fp8", block_scaled=True)
    return _compressed("block FP8", f"Block-scaled FP8 against cuBLAS in {options.dtype}", spec, options, {})


int4, int8, fp8 = (partial(_quantised, codes) for codes in (WeightType.INT4, WeightType.INT8, WeightType.FP8))
sparse_fp8, sparse_fp8_fast = partial(_sparse_fp8, False), partial(_sparse_fp8, True)


def _compressed(
    op: str, title: str, spec: GemmSpec, options: Options, peers: dict[str, Peer], cublas: Matmul = torch.mm
) -> Report:
    """The table for a quantised or sparse weight: ours and each peer over cuBLAS, and our share of copy bandwidth."""
    operands = spec.operands if spec.sparse else None  # FP8 2:4 is compared with dense FP8, and the rest with 16 bits
    dense_spec = GemmSpec(
        spec.dtype, epilogue=spec.epilogue, operands=operands, fast_accumulation=spec.fast_accumulation
    )
    peers, copy_rate = peers if options.peers else {}, _copy_bytes_per_us(options)
    report = Report(title, [*_COLUMNS, *_SPEEDUPS, *peers, "of copy"])
    by_m: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    for problem, kernel in winners(spec, options):
        case = Case(problem, spec)
        timed = _with_cublas(kernel, case, Case(problem, dense_spec), cublas)
        timed |= {f"{name}/{variant}": x for name, peer in peers.items() for variant, x in peer(case).items()}
        us = median_us(timed, options)
        del timed  # frees the copies of the weights, before the autotuner makes its own

        ratios = _speedups(us)
        for name in peers:
            if times := [time for label, time in us.items() if label.startswith(f"{name}/")]:
                ratios[name] = us["cuBLAS"] / min(times)
        moved = sum(x.nbytes for x in (case.a, *case.weight)) + problem.m * problem.n * spec.dtype.bytes
        ratios["of copy"] = moved / us["ours"] / copy_rate
        for name, ratio in ratios.items():
            by_m[problem.m][name].append(ratio)
        _add_row(report, op, problem, kernel, us, ratios)

    for m, each in by_m.items():
        means = ", ".join(f"{name} {geometric_mean(values):.3f}" for name, values in each.items())
        report.summary.append(f"Geometric means at M = {m}: {means}")
    report.summary.append(f"A copy reads and writes {copy_rate / 1e3:.0f} GB/s")
    return report


def _with_cublas(kernel: Kernel, case: Case, dense_case: Case, cublas: Matmul = torch.mm) -> Timed:
    """Everything that `_speedups` needs the time of."""
    ours: dict[str, Matmul] = {"ours": launching(kernel)}
    theirs: dict[str, Matmul] = {"cuBLAS": cublas}
    if len(case.a) <= _SMALL_M:
        ours |= {"ours after": _after_pointwise(ours["ours"]), "no PDL": launching(kernel, pdl=False)}
        theirs["cuBLAS after"] = _after_pointwise(cublas)
    return dense_case.checked(theirs) | case.checked(ours)


def _after_pointwise(matmul: Matmul) -> Matmul:
    """Rewrites the activations first, as the previous kernel in a model would. That kernel's time is included."""

    def both(a: torch.Tensor, *weight: torch.Tensor) -> torch.Tensor:
        (a.view(torch.int8) if a.element_size() == 1 else a).mul_(1)  # torch has no arithmetic in FP8
        return matmul(a, *weight)

    return both


def _speedups(us: dict[str, Time]) -> dict[str, float]:
    return {column: us[theirs] / us[ours] for column, (theirs, ours) in _SPEEDUPS.items() if ours in us}


def _add_row(
    report: Report, op: str, problem: Problem, kernel: Kernel, us: dict[str, Time], ratios: dict[str, float]
) -> None:
    cells = (f"{ratios[column]:.3f}" if column in ratios else "" for column in report.columns[len(_COLUMNS) :])
    row = [str(problem), str(kernel.config), f"{us['cuBLAS']:.1f}", f"{us['ours']:.1f}", *cells]
    report.add(row, kernel_figure(op, problem, kernel, us["ours"], cuBLAS=us["cuBLAS"]))


def _copy_bytes_per_us(options: Options) -> float:
    """The memory bandwidth of a memcpy or of a pointwise kernel, whichever is faster."""
    source = torch.randn(_COPY_BYTES // 4, device=DEVICE)
    out = torch.empty_like(source)
    us = median_us({"memcpy": (out.copy_, [[source]]), "kernel": (partial(torch.neg, out=out), [[source]])}, options)
    return 2 * _COPY_BYTES / min(us.values())


# Peers: what PyTorch offers for the same formats


def _int4pack(case: Case) -> Timed:
    (codes, scales, zeros), (_, n, k, _) = case.weight, case.problem
    if scales.dtype != torch.bfloat16 or k % INT4_GROUP_SIZE or n % 8:
        return {}
    nibbles = (unpack_int4(codes.t(), k) + 8).to(torch.uint8)
    packed = torch._convert_weight_to_int4pack(nibbles[:, ::2] << 4 | nibbles[:, 1::2], 8)
    repacked = packed, torch.stack([scales, -zeros * scales], -1)
    return case.checked({"int4pack": lambda a, b, x: torch._weight_int4pack_mm(a, b, INT4_GROUP_SIZE, x)}, repacked)


def _inductor(case: Case) -> Timed:
    return case.checked({"max-autotune": harness.max_autotune(_cast_and_scale)})


def _cast_and_scale(a: torch.Tensor, b: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (a @ b.to(a.dtype)) * scales


def _cusparselt(case: Case) -> Timed:
    """cuSPARSELt after its own search, for each layout of the output. A small M is padded beforehand, untimed."""
    m, n, k, _ = case.problem
    if not torch.backends.cusparselt.is_available() or n % _CUSPARSELT_UNIT or k % _CUSPARSELT_UNIT:
        return {}
    compressed = torch._cslt_compress(to_dense(k, *case.weight).t().contiguous())
    padded = functional.pad(case.a, (0, 0, 0, -m % _CUSPARSELT_UNIT)).t()

    def searched(is_row_major: bool) -> Matmul:
        algorithm, split_k, mode, _ = torch._C._cusparselt.mm_search(compressed, padded, None, None, None, is_row_major)  # type: ignore[attr-defined, unused-ignore]

        def matmul(_a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
            out = torch._cslt_sparse_mm(
                b, padded, transpose_result=is_row_major, alg_id=algorithm, split_k=split_k, split_k_mode=mode
            )
            return (out if is_row_major else out.t())[:m]

        return matmul

    return case.checked({"row-major": searched(True), "column-major": searched(False)}, [compressed])


# Our kernels against each other


def families(options: Options) -> Report:
    """The best lean kernel and the best stock kernel for each op, timed together with dense cuBLAS."""
    columns = [f"{family} {what}" for family in Family for what in ("kernel", "speed-up")]
    title = f"Lean and stock kernels for {gpu_of(DEVICE).arch}, against dense cuBLAS"
    report, ops = Report(title, ["op", "M x N x K", "cuBLAS us", *columns]), ("dense", "int8", "sparse")
    choices = {(op, problem): _by_family(op, problem, options) for op, problem in product(ops, options.problems)}
    harness.build_all([kernel for own in choices.values() for each in own.values() for kernel in each], options)

    for op in ops:
        speedups: dict[Family, list[float]] = {family: [] for family in Family}
        for problem in options.problems:
            best = {family: harness.winner(problem, own, options) for family, own in choices[op, problem].items()}
            timed = Case(problem, GemmSpec(options.dtype)).checked({"cuBLAS": torch.mm})
            for family, kernel in best.items():
                timed |= Case(problem, kernel.spec).checked({family: launching(kernel)})
            us = median_us(timed, options)
            del timed

            row = [op, str(problem), f"{us['cuBLAS']:.1f}"]
            for family in Family:
                if family in best:
                    figure = kernel_figure(f"{op}, {family}", problem, best[family], us[family], cuBLAS=us["cuBLAS"])
                    report.figures.append(figure)
                    speedups[family].append(figure.speedup)
                row += [str(best[family].config), f"{speedups[family][-1]:.3f}"] if family in best else ["", ""]
            report.rows.append(row)
        means = (f"{family} {geometric_mean(own):.3f}x" for family, own in speedups.items() if own)
        report.summary.append(f"Geometric means for {op}: {', '.join(means)}")
    return report


def _by_family(op: str, problem: Problem, options: Options) -> dict[Family, list[Kernel]]:
    """As many candidates of each family as the autotuner takes when both compete."""
    gpu, choices = gpu_of(DEVICE), {}
    for family, count in [(Family.LEAN, settings.candidates()), (Family.STOCK, registry.stock_share())]:
        spec = usual_spec(op, options.dtype, target=(gpu.arch, family))
        with suppress(UnsupportedError):
            choices[family] = registry.candidates(spec, problem, gpu, count, family=family)
    return choices


def untuned(options: Options) -> Report:
    """What an eager call loses by running the cost model's choice, with no timing."""
    columns = ["op", "M x N x K", "untuned", "tuned", "untuned us", "tuned us", "speed-up"]
    report, gpu = Report("The cost model's choice against the tuned winner", columns), gpu_of(DEVICE)
    for op in ("dense", "int4", "int8", "fp8", "sparse"):
        spec = usual_spec(op, options.dtype)
        choices = {x: Tuner(Job(Way.EAGER, spec, (x,)), gpu).to_build[0] for x in options.problems}
        harness.build_all(list(choices.values()), options)
        for problem, tuned in winners(spec, options):
            guess = choices[problem]
            both = {"untuned": launching(guess), "tuned": launching(tuned)}
            us = median_us(Case(problem, spec).checked(both), options)
            figure = kernel_figure(op, problem, guess, us["untuned"], tuned=us["tuned"])
            report.add_timed([op, problem, guess.config, tuned.config], us.values(), figure)
        report.summary.append(describe_speedups(op, report.speedups[-len(choices) :]))
    return report


def tuned(options: Options) -> Report:
    """What the autotuner loses by timing briefly, and a symbolic M by sharing a pool of kernels."""
    columns = ["op", "M x N x K", "thorough", "winner", "thorough us", "winner us", "speed-up"]
    report, gpu = Report("The autotuner's winners against those of thorough timing", columns), gpu_of(DEVICE)
    for op in ("dense", "int4"):
        spec, first = usual_spec(op, options.dtype), len(report.figures)
        pooled = {x: Tuner(Job(Way.EAGER, spec, (x,)), gpu) for x in options.problems}
        harness.build_all([kernel for tuner in pooled.values() for kernel in tuner.to_build], options)
        for problem, static in winners(spec, options):
            case, (shared,) = Case(problem, spec), pooled[problem].tune(DEVICE).plan.kernels
            calls = {x: partial(launching(x), case.a) for x in registry.candidates(spec, problem, gpu)}
            best = timer.fastest(timer.rank(calls, timer.weight_copies(case.weight, problem.m), is_quick=False))
            us = median_us(case.checked({x.name: launching(x) for x in (best, static, shared)}), options)
            for way, kernel in {"static": static, "pooled": shared}.items():
                figure = kernel_figure(f"{op}, {way}", problem, kernel, us[kernel.name], thorough=us[best.name])
                report.add_timed([figure.op, problem, best.config, kernel.config], [us[best.name], figure.us], figure)
        for place in (first, first + 1):
            report.summary.append(describe_speedups(report.figures[place].op, report.speedups[place::2]))
    return report


def invariant(options: Options) -> Report:
    """What batch-invariant mode costs: the winner among its kernels, against the usual winner."""
    columns = ["op", "M x N x K", "usual", "invariant", "usual us", "invariant us", "speed-up"]
    report, gpu = Report("Batch-invariant kernels against the usual winners", columns), gpu_of(DEVICE)
    specs = {op: usual_spec(op, options.dtype) for op in ("dense", "int4")}
    searches = registry.candidates, registry.batch_invariant_candidates
    choices = {(op, x): [search(specs[op], x, gpu) for search in searches] for op in specs for x in options.problems}
    harness.build_all([kernel for both in choices.values() for kernels in both for kernel in kernels], options)

    for op, spec in specs.items():
        by_m = defaultdict(list)
        for problem in options.problems:
            usual, kernel = (harness.winner(problem, kernels, options) for kernels in choices[op, problem])
            us = median_us(Case(problem, spec).checked({x.name: launching(x) for x in (usual, kernel)}), options)
            figure = kernel_figure(op, problem, kernel, us[kernel.name], usual=us[usual.name])
            report.add_timed([op, problem, usual.config, kernel.config], [figure.baseline_us, figure.us], figure)
            by_m[problem.m].append(figure.speedup)
        speedups = report.speedups[-len(options.problems) :]
        means = ", ".join(f"{geometric_mean(own):.3f} at M = {m}" for m, own in by_m.items())
        cost = 1 / geometric_mean(speedups) - 1
        report.summary.append(f"{describe_speedups(op, speedups)}, or {cost:+.1%} in time; {means}")
    return report


def repro(options: Options) -> Report:
    """Whether a standalone program reports the same time as the other sections, and how long it takes to build."""
    columns = ["op", "M x N x K", "bench us", "program us", "ratio", "spaced, over the tuner's", "of tolerance"]
    report = Report("Standalone programs against bench", columns)
    for op in OPS:
        ratios = []
        for problem, kernel in winners(usual_spec(op, options.dtype), options):
            timed = _with_cublas(kernel, Case(problem, kernel.spec), Case(problem, GemmSpec(options.dtype)))
            ours = median_us(timed, options)["ours"]
            del timed
            with tempfile.TemporaryDirectory() as folder:
                program = reproduce.repro(kernel, folder, shape=problem)
                result = json.loads(output_of([str(program), "--json", "--rounds", str(options.rounds)]))
            ratios.append(result["us"] / ours)
            shares = ratios[-1], result["spaced_us"] / result["tuner_us"], result["worst_share_of_tolerance"]
            report.rows.append([op, str(problem), f"{ours:.1f}", f"{result['us']:.1f}", *(f"{x:.3f}" for x in shares)])
        seconds = _cold_repro_seconds(op, options.problems[0])
        report.summary.append(f"{op}: {min(ratios):.3f} to {max(ratios):.3f} of bench's time; ready in {seconds:.1f} s")
    return report


def _cold_repro_seconds(op: str, problem: Problem) -> float:
    """The time of the whole `repro` command, on an empty cache."""
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--op", op, "--shape", str(problem), "--out", str(Path(scratch, "out"))]
        start = time.perf_counter()
        output_of([sys.executable, "-m", "cutlass_backend", "repro", *options], {settings.cache_dir.variable: scratch})
        return time.perf_counter() - start
