"""Keeps Inductor's races of static shapes in our tuning records, which travel with the cache and are shared by ranks.

Each race has a record of all its rows. A second holds only our kernels and ATen, and `warm` can make that one.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from math import inf

from torch._inductor.ir import ChoiceCaller
from torch._inductor.select_algorithm import ExternKernelCaller

from cutlass_backend.autotune import tuner
from cutlass_backend.autotune.entrants import trusted
from cutlass_backend.autotune.records import Record
from cutlass_backend.inductor.choices import Choice, KernelChoice, Row, in_tie_order, is_spare
from cutlass_backend.inductor.site import Site, hints
from cutlass_backend.kernels import Kernel

Times = dict[ChoiceCaller, float]  # microseconds


def recall(site: Site, choices: Sequence[ChoiceCaller]) -> Times | None:
    rows = _competing(site, choices)
    if times := _record(site, rows).load():
        return dict(zip(rows, times, strict=True))
    if all(isinstance(row, KernelChoice) or type(row) is ExternKernelCaller for row in rows):
        entrants = list(dict.fromkeys(map(_entrant, rows)))
        if known := tuner.recall(site.problem, entrants, site.device, site.strides):
            return {row: known[_entrant(row)] for row in rows}
    return None


def racing(site: Site, choices: Sequence[ChoiceCaller]) -> AbstractContextManager[None]:
    return _record(site, _competing(site, choices)).racing()


def remember(site: Site, times: Times) -> None:
    """As a race without those of our kernels that failed, since the cause may pass."""
    rows = in_tie_order(x for x in times if not is_spare(x) and (times[x] < inf or not isinstance(x, Choice)))
    if not (plans := {row.name: row.plan for row in rows if isinstance(row, Choice)}):
        return
    _record(site, rows).save([times[row] for row in rows], plans)

    simple: tuner.Times = {row.kernel: times[row] for row in rows if isinstance(row, KernelChoice)}
    if simple and (atens := [times[row] for row in rows if _is_atens(row)]):
        simple[None] = min(atens)
    if simple and not tuner.recall(site.problem, list(simple), site.device, site.strides):
        tuner.remember(site.problem, simple, site.device, site.strides)


def _competing(site: Site, choices: Iterable[ChoiceCaller]) -> list[ChoiceCaller]:
    rows = in_tie_order(choice for choice in choices if not is_spare(choice))
    kept = trusted(list(map(_entrant, rows)), site.device)
    return [row for row in rows if _entrant(row) in kept]


def _entrant(row: ChoiceCaller) -> Kernel | None:
    return row.kernel if isinstance(row, KernelChoice) else None


def _is_atens(row: ChoiceCaller) -> bool:
    return not row.runs_our_kernels if isinstance(row, Row) else isinstance(row, ExternKernelCaller)


def _record(site: Site, rows: Sequence[ChoiceCaller]) -> Record:
    operands = (f"{x.get_dtype()} {hints(x.get_size())} by {hints(x.get_stride())}" for x in site.inputs)
    return Record(site.problem, list(map(_label, rows)), site.device, ", ".join(operands))


def _label(row: ChoiceCaller) -> str:
    """The name of a template's row ends in a counter, and its hash depends on the device's index."""
    return row.name if isinstance(row, ExternKernelCaller) else f"{re.sub('_[0-9]+$', '', row.name)} {row.description}"
