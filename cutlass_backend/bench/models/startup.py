"""The cold compile of a model, and how it grows with the layers. Each has the machine to itself, and empty caches."""

import os
import tempfile
from contextlib import closing
from functools import partial

from cutlass_backend.bench import cost
from cutlass_backend.bench.child import private_caches
from cutlass_backend.bench.models.runner import COMPILERS, OURS, Contender, Runner
from cutlass_backend.bench.models.workloads import DECODES, llama
from cutlass_backend.bench.optional import library
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.bench.results import Figure, Time

_WORK, _LAYERS = DECODES[-1], (1, 10)


def run(options: Options) -> Report:
    library("transformers")
    title = f"Cold compile of {_WORK.name}, on {len(os.sched_getaffinity(0))} cores"
    report = Report(title, ["layers", "compiler", *cost.COLUMNS])
    # Not counted, since a machine's first compile also reads the compilers from disk.
    _cold(Contender(partial(llama, 1), OURS), 1, options)
    for layers in _LAYERS:
        costs = {name: _cold(Contender(partial(llama, layers), name), layers, options) for name in COMPILERS}
        report.rows += [[str(layers), name, *each.cells()] for name, each in costs.items()]
        times = {name: Time.once(each.seconds) for name, each in costs.items()}
        peer, work = {"max-autotune": times["max-autotune"]}, f"{_WORK.name}, {layers} layers"
        report.figures.append(Figure.against(peer, times[OURS], op="cold compile", work=work, dtype="bf16"))
        share = costs[OURS].seconds - costs["default"].seconds
        report.summary.append(f"With {layers} layers, we add {share:.1f} s to Inductor's default")
    return report


def _cold(contender: Contender, layers: int, options: Options) -> cost.Cost:
    options.announce(f"compiling {layers} layers under {contender.compiler}")
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches,
        closing(Runner(contender, [_WORK], os.path.join(caches, "gpu.lock"), private_caches(caches))) as runner,
    ):
        return runner.compile(_WORK).result().cost
