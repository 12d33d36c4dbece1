"""Each model under backend="cutlass", against the faster of Inductor's default and max-autotune on dense weights."""

import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing

from cutlass_backend import settings
from cutlass_backend.bench.models import workloads
from cutlass_backend.bench.models.runner import COMPILERS, OURS, Compiled, Contender, Runner
from cutlass_backend.bench.models.workloads import CLASSIFY, DECODES, PREFILL, Workload, llama, vit
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.bench.results import Figure, Time
from cutlass_backend.spec.kernel import NAME_PREFIX

_PEERS = [name for name in COMPILERS if name != OURS]
_COMPILES_AT_ONCE = 3  # about, since tracing takes one core
FIELD: dict[Contender, Sequence[Workload]] = {
    **{Contender(llama, compiler): (*DECODES, PREFILL) for compiler in COMPILERS},
    **{Contender(llama, OURS, weights): DECODES for weights in ("int8", "int4", "2:4")},
    Contender(llama, OURS, "fp8 x fp8"): [PREFILL],
    **{Contender(vit, compiler): [CLASSIFY] for compiler in COMPILERS},
}


def run(options: Options, field: dict[Contender, Sequence[Workload]] = FIELD) -> Report:
    for name in ("transformers", "timm"):
        workloads.library(name)
    columns = ["work", "weights", *(f"{peer} us" for peer in _PEERS), "ours us", "speed-up", "our launches", "error"]
    report = Report(f'Whole models with backend="cutlass"; Llama has {workloads.LLAMA_LAYERS} layers', columns)
    jobs = str(max(1, settings.build_jobs() // _COMPILES_AT_ONCE))
    variables = dict.fromkeys([settings.build_jobs.variable, "TORCHINDUCTOR_COMPILE_THREADS"], jobs)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        lock = os.path.join(scratch, "gpu.lock")
        runners = {each: stack.enter_context(closing(Runner(each, lock, variables))) for each in field}
        pending = {(work, each): runners[each].compile(work) for each in field for work in field[each]}
        compiled = _finished(pending, options, report)
        for work in dict.fromkeys(work for work, _ in compiled):
            options.announce(f"timing {work.name}")
            entrants = {each: runners[each] for other, each in compiled if other == work}
            times = _race(work, entrants, options.rounds)
            peers = {each.compiler: time for each, time in times.items() if each.compiler != OURS}
            for each in times if len(peers) == len(_PEERS) else ():
                if each.compiler == OURS:
                    _add(report, work, each, compiled[work, each], times[each], peers)
    return report


def _finished(
    pending: dict[tuple[Workload, Contender], Future[Compiled]], options: Options, report: Report
) -> dict[tuple[Workload, Contender], Compiled]:
    """One failure costs only its own rows."""
    compiled = {}
    for (work, each), future in pending.items():
        label = f"{work.name}, {each.weights}, under {each.compiler}"
        options.announce(f"compiling {label}")
        if error := future.exception():
            report.failures.append(f"{label}: {error}")
        else:
            compiled[work, each] = future.result()
    return compiled


def _race(work: Workload, entrants: dict[Contender, Runner], rounds: int) -> dict[Contender, Time]:
    order, laps = list(entrants), {each: list[float]() for each in entrants}
    for _ in range(rounds):
        for each in order:
            laps[each].append(entrants[each].lap_us(work))
        order = [*order[1:], order[0]]
    return {each: Time.of(own) for each, own in laps.items()}


def _add(report: Report, work: Workload, ours: Contender, result: Compiled, us: Time, peers: dict[str, Time]) -> None:
    kernels = ", ".join(sorted({name.removeprefix(NAME_PREFIX) for name in result.kernels}))
    figure = Figure.against(peers, us, op=ours.weights, work=work.name, dtype=", ".join(result.dtypes), kernel=kernels)
    cells = [*(f"{time:.0f}" for time in [*map(peers.__getitem__, _PEERS), us]), f"{figure.speedup:.3f}"]
    report.add([work.name, ours.weights, *cells, str(len(result.kernels)), f"{result.error:.1e}"], figure)
