"""What became of each GEMM while its graph was compiled. It is kept on the GEMM's node, for `report`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import isfinite
from weakref import WeakKeyDictionary

from torch._inductor.ir import ChoiceCaller
from torch._inductor.virtualized import V
from torch.fx import Node

KEY = "cutlass_backend"


@dataclass
class Note:
    rows: dict[str, float | None] = field(default_factory=dict)  # the winner first, with microseconds if it was timed
    declined: str | None = None


# Inductor may put a race off until it schedules, when the node is no longer the current one.
_waiting: WeakKeyDictionary[ChoiceCaller, Note] = WeakKeyDictionary()


def declined(node: Node, reason: object) -> None:
    """The first reason stands, since later ones are about what was left of the op."""
    note = node.meta.setdefault(KEY, Note())
    note.declined = note.declined or str(reason)


def entered(choices: Iterable[ChoiceCaller]) -> None:
    """For the node that is being lowered. The first runs, unless a race says otherwise."""
    note = V.graph.current_node.meta.setdefault(KEY, Note())
    _waiting.update(dict.fromkeys(choices := list(choices), note))
    note.rows = {choice.name: None for choice in choices[:1]}


def timed(milliseconds: Mapping[ChoiceCaller, float]) -> None:
    ranked = sorted((x for x in milliseconds if isfinite(milliseconds[x])), key=milliseconds.__getitem__)
    if note := next(filter(None, map(_waiting.get, ranked)), None):
        note.rows = {choice.name: 1000 * milliseconds[choice] for choice in ranked}
