"""Each model under backend="cutlass", against the faster of Inductor's default and max-autotune on dense weights."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import NamedTuple

from cutlass_backend import settings
from cutlass_backend.autotune import timer
from cutlass_backend.bench.models.runner import COMPILERS, OURS, Compiled, Contender, Runner
from cutlass_backend.bench.models.workloads import CLASSIFY, DECODES, LLAMA_LAYERS, PREFILL, Workload, llama, vit
from cutlass_backend.bench.optional import library
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.bench.results import Figure, Time
from cutlass_backend.kernels.kernel import NAME_PREFIX

_PEERS = [name for name in COMPILERS if name != OURS]
_COMPILES_AT_ONCE = 3  # about, since tracing takes one core
_LLAMA_WORKS = (*DECODES, PREFILL)
Field = Sequence[tuple[Contender, Sequence[Workload]]]  # each gets a process
FIELD: Field = [
    (Contender(llama, "default"), _LLAMA_WORKS),
    *((Contender(llama, "max-autotune"), [work]) for work in _LLAMA_WORKS),  # the slowest to compile
    (Contender(llama, OURS), _LLAMA_WORKS),
    *((Contender(llama, OURS, weights), DECODES) for weights in ("int8", "int4", "2:4")),
    (Contender(llama, OURS, "fp8 x fp8"), [PREFILL]),
    *((Contender(vit, compiler), [CLASSIFY]) for compiler in COMPILERS),
]


class _Entry(NamedTuple):
    contender: Contender
    runner: Runner
    compiled: Future[Compiled]


def run(options: Options, field: Field = FIELD) -> Report:
    for name in ("transformers", "timm"):
        library(name)
    columns = ["work", "weights", *(f"{peer} us" for peer in _PEERS), "ours us", "speed-up", "our launches", "error"]
    report = Report(f'Whole models with backend="cutlass"; Llama has {LLAMA_LAYERS} layers', columns)
    with ExitStack() as stack:
        entries = _start(field, options, stack)
        finished = {work: list(_finished(work, own, options, report)) for work, own in entries.items()}
        for work, own in finished.items():
            options.announce(f"timing {work.name}")
            times = dict(zip(own, _race(work, [entry.runner for entry in own], options.rounds), strict=True))
            peers = {x.contender.compiler: time for x, time in times.items() if x.contender.compiler != OURS}
            for entry in own if len(peers) == len(_PEERS) else ():
                if entry.contender.compiler == OURS:
                    _add(report, work, entry.contender, entry.compiled.result(), times[entry], peers)
    return report


def _start(field: Field, options: Options, stack: ExitStack) -> dict[Workload, list[_Entry]]:
    """Compiles begin once every model is loaded."""
    jobs = str(max(1, settings.build_jobs() // _COMPILES_AT_ONCE))
    variables = dict.fromkeys([settings.build_jobs.variable, "TORCHINDUCTOR_COMPILE_THREADS"], jobs)
    lock = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "gpu.lock")
    options.announce(f"loading models in {len(field)} processes")
    runners = [Runner(each, works, lock, variables) for each, works in field]
    stack.callback(_close_all, runners)
    wait([runner.loaded for runner in runners])
    entries = defaultdict(list)
    for runner, (each, works) in zip(runners, field, strict=True):
        for work in works:
            entries[work].append(_Entry(each, runner, runner.compile(work)))
    return entries


def _close_all(runners: Sequence[Runner]) -> None:
    """Each takes seconds to exit."""
    with ThreadPoolExecutor(len(runners)) as pool:
        for runner in runners:
            pool.submit(runner.close)


def _finished(work: Workload, entries: Sequence[_Entry], options: Options, report: Report) -> Iterator[_Entry]:
    """One failure costs only its own rows."""
    for entry in entries:
        label = f"{work.name}, {entry.contender.weights}, under {entry.contender.compiler}"
        options.announce(f"compiling {label}")
        if error := entry.compiled.exception():
            report.failures.append(f"{label}: {error}")
        else:
            yield entry


def _race(work: Workload, runners: list[Runner], rounds: int) -> list[Time]:
    laps: list[list[float]] = [[] for _ in runners]
    for turn in range(1, rounds + 1):
        for index in timer.rotated(len(runners), turn):
            laps[index].append(runners[index].lap_us(work))
    return [Time.of(own) for own in laps]


def _add(report: Report, work: Workload, ours: Contender, result: Compiled, us: Time, peers: dict[str, Time]) -> None:
    kernels = ", ".join(sorted({name.removeprefix(NAME_PREFIX) for name in result.kernels}))
    figure = Figure.against(peers, us, op=ours.weights, work=work.name, dtype=", ".join(result.dtypes), kernel=kernels)
    cells = [*(f"{time:.0f}" for time in [*map(peers.__getitem__, _PEERS), us]), f"{figure.speedup:.3f}"]
    report.add([work.name, ours.weights, *cells, str(len(result.kernels)), f"{result.error:.1e}"], figure)
