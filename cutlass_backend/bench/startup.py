"""Sections that time first calls, in new processes with empty caches. `cold_process.py` has their programs."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from contextlib import ExitStack
from functools import partial

from cutlass_backend.bench import cold_process
from cutlass_backend.bench.cold_process import CONVERSION, Program, Waits
from cutlass_backend.bench.costs import COST_COLUMNS
from cutlass_backend.bench.processes import Process, close_all, private_caches
from cutlass_backend.bench.recipes import OURS, PLAIN
from cutlass_backend.bench.report import DENSE, Options, Report, library
from cutlass_backend.bench.results import Figure, Time

_ATEN, _STATIC, _WARM = "cold, ATen alone", "cold, with our backend", "warm, with our backend"
_SYMBOLIC = f"{_STATIC}, symbolic M"
_QUIET = {"TORCHINDUCTOR_AUTOTUNE_NUM_CHOICES_DISPLAYED": "0", "TORCHINDUCTOR_MAX_AUTOTUNE_REPORT_CHOICES_STATS": "0"}


def compile_time(options: Options) -> Report:
    problem = options.problems[len(options.problems) // 2]
    ours, plain = (partial(cold_process.OneGemm, backend, problem, options.dtype) for backend in (OURS, PLAIN))
    programs = {_STATIC: ours, _WARM: ours, _SYMBOLIC: partial(ours, True)} | ({_ATEN: plain} if options.peers else {})
    report = Report(f"Compile time for {problem}, on {_cores()}", ["process", *COST_COLUMNS, "seconds added"])
    costs = {label: waits.steps["compile"] for label, waits in _in_turn(programs, options, report, {_WARM: _STATIC})}
    for label, cost in costs.items():
        peer = costs.get(_ATEN) if label != _ATEN else None
        report.rows.append([label, *cost.cells(), f"{cost.seconds - peer.seconds:.2f}" if peer else ""])
        if peer:
            report.figures.append(
                _figure(cost.seconds, _ATEN, peer.seconds, label, f"compiling {problem}", options.dtype)
            )
    return report


def generate(options: Options) -> Iterator[Report]:
    model, weights = options.generation.first
    batches = list(dict.fromkeys(options.generation.batches))
    program = partial(cold_process.Generate, model=model, weights=weights, batches=batches)
    return _beside_plain(program, f"generate with {model}", weights, options)


def eager(options: Options) -> Iterator[Report]:
    model, weights = options.generation.first
    program = partial(cold_process.EagerForward, model=model, weights=weights)
    return _beside_plain(program, f"eager calls of {model}", weights, options)


def training(options: Options) -> Iterator[Report]:
    work = "training a small Llama on {} x {} tokens".format(*cold_process.TRAINING_BATCH)
    return _beside_plain(cold_process.Training, work, DENSE, options)


def _beside_plain(program: Callable[[str], Program], work: str, weights: str, options: Options) -> Iterator[Report]:
    """Ours goes first, so that the baseline never reads a compiler from disk for it."""
    library("transformers")
    columns = ["step", *COST_COLUMNS, "plain bf16's seconds", "ratio"]
    report = Report(f"Cold start of {work}, in {weights}, on {_cores()}", columns)
    programs = {backend: partial(program, backend) for backend in [OURS, PLAIN][: 1 + options.peers]}
    found = dict(_in_turn(programs, options, report))
    if not (ours := found.get(OURS)):
        yield report
        return
    plain = found.get(PLAIN, Waits({}, {}, 0))
    for name, cost in ours.steps.items():
        peer = plain.steps.get(name)
        ratio = [f"{peer.seconds:.2f}", f"{cost.seconds / peer.seconds:.2f}"] if peer else ["", ""]
        report.rows.append([name, *cost.cells(), *ratio])
        if peer and ours.launches:
            report.figures.append(_figure(cost.seconds, "plain bf16", peer.seconds, name, work, weights))
    if CONVERSION in ours.steps:
        converting, first, *_ = ours.steps.values()
        report.summary.append(f"Conversion and the first call took {converting.seconds + first.seconds:.2f} s together")
    if ours.launches:
        report.summary.append(f"The profiler saw {ours.launches} launches of our kernels in a repeat of the last call")
    else:
        report.failures.append("none of our kernels ran in a repeat of the last call")
    yield report
    if ours.prompts:
        yield _later_prompts(ours, plain)


def _later_prompts(ours: Waits, plain: Waits) -> Report:
    columns = ["tokens", *COST_COLUMNS, "repeat's seconds", "more than the repeat", "the same for plain bf16"]
    report = Report("Later prompts, straight after the first call", columns)
    own, peers = ({name: a.seconds - b.seconds for name, (a, b) in x.prompts.items()} for x in (ours, plain))
    for name, (first, repeat) in ours.prompts.items():
        both = first._replace(built=first.built + repeat.built, timed=first.timed + repeat.timed)
        peer = f"{peers[name]:.2f}" if peers else ""
        report.rows.append([name, *both.cells(), f"{repeat.seconds:.2f}", f"{own[name]:.2f}", peer])
    worst, built = max(own, key=own.__getitem__), sum(cost.built for pair in ours.prompts.values() for cost in pair)
    report.summary.append(f"Worst: {own[worst]:.2f} s more than a repeat, at {worst} tokens. Kernels built: {built}")
    return report


def _in_turn(
    programs: Mapping[str, Callable[[], Program]],
    options: Options,
    report: Report,
    heirs: Mapping[str, str] | None = None,
) -> Iterator[tuple[str, Waits]]:
    """Sets every program up at once, and then runs each with the machine to itself. A failure goes into the report.

    Each has empty caches, but for the keys of `heirs`, which get those that an earlier program has left.
    """
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        processes: dict[str, Process] = {}
        stack.callback(close_all, processes.values())
        options.announce(f"starting {len(programs)} processes")
        for label, program in programs.items():
            caches = os.path.join(folder, str(list(programs).index((heirs or {}).get(label, label))))
            processes[label] = Process(program, private_caches(caches) | _QUIET)
        wait([process.started for process in processes.values()])
        for label, process in processes.items():
            options.announce(f"timing {label}")
            result = process.call(Program.run)
            if error := result.exception():
                report.failures.append(f"{label}: {error}")
            else:
                yield label, result.result()
            process.close()  # with any builds that it still has under way


def _figure(seconds: float, baseline: str, baseline_seconds: float, op: str, work: str, dtype: str) -> Figure:
    return Figure.against({baseline: Time.once(baseline_seconds)}, Time.once(seconds), op=op, work=work, dtype=dtype)


def _cores() -> str:
    return f"{len(os.sched_getaffinity(0))} cores"
