"""Sections that time whole models: a step under each compiler, and a cold compile."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple

from cutlass_backend.autotune import timer
from cutlass_backend.bench.costs import COST_COLUMNS, Cost
from cutlass_backend.bench.model_process import (
    CLASSIFY,
    COMPILERS,
    DECODES,
    LLAMA_LAYERS,
    OURS,
    PREFILL,
    Compiled,
    Configuration,
    Runner,
    Workload,
    llama,
    vit,
)
from cutlass_backend.bench.processes import close_all, private_caches, shared_cores
from cutlass_backend.bench.report import Options, Report, library
from cutlass_backend.bench.results import Figure, Time
from cutlass_backend.kernels.kernel import NAME_PREFIX

_PEERS = [name for name in COMPILERS if name != OURS]
_LLAMA_WORKS = (*DECODES, PREFILL)
Configurations = Sequence[tuple[Configuration, Sequence[Workload]]]  # each gets a process
CONFIGURATIONS: Configurations = [
    (Configuration(llama, "default"), _LLAMA_WORKS),
    *((Configuration(llama, "max-autotune"), [work]) for work in _LLAMA_WORKS),  # the slowest to compile
    (Configuration(llama, OURS), _LLAMA_WORKS),
    *((Configuration(llama, OURS, weights), DECODES) for weights in ("int8", "int4", "2:4")),
    (Configuration(llama, OURS, "fp8 x fp8"), [PREFILL]),
    *((Configuration(vit, compiler), [CLASSIFY]) for compiler in COMPILERS),
]
_WORK, _LAYERS = DECODES[-1], (1, 10)  # for the cold compile


class _Entry(NamedTuple):
    config: Configuration
    runner: Runner
    compiled: Future[Compiled]


def step_time(options: Options, configurations: Configurations = CONFIGURATIONS) -> Report:
    """Each model under backend="cutlass", against Inductor's default and max-autotune on dense weights."""
    for name in ("transformers", "timm"):
        library(name)
    columns = ["work", "weights", *(f"{peer} us" for peer in _PEERS), "ours us", "speed-up", "our launches", "error"]
    report = Report(f'Whole models with backend="cutlass"; Llama has {LLAMA_LAYERS} layers', columns)
    with ExitStack() as stack:
        entries = _start(configurations, options, stack)
        finished = {work: list(_finished(work, own, options, report)) for work, own in entries.items()}
        for work, own in finished.items():
            options.announce(f"timing {work.name}")
            times = dict(zip(own, _time_steps(work, [entry.runner for entry in own], options.rounds), strict=True))
            peers = {x.config.compiler: time for x, time in times.items() if x.config.compiler != OURS}
            for entry in own if len(peers) == len(_PEERS) else ():
                if entry.config.compiler == OURS:
                    _add(report, work, entry.config, entry.compiled.result(), times[entry], peers)
    return report


def _start(configurations: Configurations, options: Options, stack: ExitStack) -> dict[Workload, list[_Entry]]:
    """Starts a process for each configuration. The compiles begin once every model is loaded."""
    lock = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "gpu.lock")
    options.announce(f"loading models in {len(configurations)} processes")
    runners = [Runner(each, works, lock, shared_cores()) for each, works in configurations]
    stack.callback(close_all, runners)
    wait([runner.started for runner in runners])
    entries = defaultdict(list)
    for runner, (each, works) in zip(runners, configurations, strict=True):
        for work in works:
            entries[work].append(_Entry(each, runner, runner.compile(work)))
    return entries


def _finished(work: Workload, entries: Sequence[_Entry], options: Options, report: Report) -> Iterator[_Entry]:
    """Waits for the compiles, and yields those that succeeded. A failure costs only its own rows."""
    for entry in entries:
        label = f"{work.name}, {entry.config.weights}, under {entry.config.compiler}"
        options.announce(f"compiling {label}")
        if error := entry.compiled.exception():
            report.failures.append(f"{label}: {error}")
        else:
            yield entry


def _time_steps(work: Workload, runners: list[Runner], rounds: int) -> list[Time]:
    laps: list[list[float]] = [[] for _ in runners]
    for turn in range(1, rounds + 1):
        for index in timer.rotated(len(runners), turn):
            laps[index].append(runners[index].lap_us(work))
    return [Time.of(own) for own in laps]


def _add(
    report: Report, work: Workload, ours: Configuration, result: Compiled, us: Time, peers: dict[str, Time]
) -> None:
    kernels = ", ".join(sorted({name.removeprefix(NAME_PREFIX) for name in result.kernels}))
    figure = Figure.against(peers, us, op=ours.weights, work=work.name, dtype=", ".join(result.dtypes), kernel=kernels)
    cells = [*(f"{time:.0f}" for time in [*map(peers.__getitem__, _PEERS), us]), f"{figure.speedup:.3f}"]
    report.add([work.name, ours.weights, *cells, str(len(result.kernels)), f"{result.error:.1e}"], figure)


def compile_time(options: Options) -> Report:
    """How a cold compile grows with the layers. Each compile has empty caches, and the machine to itself."""
    library("transformers")
    title = f"Cold compile of {_WORK.name}, on {len(os.sched_getaffinity(0))} cores"
    report = Report(title, ["layers", "compiler", *COST_COLUMNS])
    # Not counted, since a machine's first compile also reads the compilers from disk.
    _cold(Configuration(partial(llama, 1), OURS), 1, options)
    for layers in _LAYERS:
        costs = {name: _cold(Configuration(partial(llama, layers), name), layers, options) for name in COMPILERS}
        report.rows += [[str(layers), name, *each.cells()] for name, each in costs.items()]
        times = {name: Time.once(each.seconds) for name, each in costs.items()}
        peer, work = {"max-autotune": times["max-autotune"]}, f"{_WORK.name}, {layers} layers"
        report.figures.append(Figure.against(peer, times[OURS], op="cold compile", work=work, dtype="bf16"))
        share = costs[OURS].seconds - costs["default"].seconds
        report.summary.append(f"With {layers} layers, we add {share:.1f} s to Inductor's default")
    return report


def _cold(config: Configuration, layers: int, options: Options) -> Cost:
    options.announce(f"compiling {layers} layers under {config.compiler}")
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches,
        closing(Runner(config, [_WORK], os.path.join(caches, "gpu.lock"), private_caches(caches))) as runner,
    ):
        return runner.compile(_WORK).result().cost
