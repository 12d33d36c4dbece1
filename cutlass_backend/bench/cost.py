"""What a compile costs."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple
from unittest import mock

from cutlass_backend.autotune import timer
from cutlass_backend.jit import build


class Cost(NamedTuple):
    seconds: float
    built: int  # our kernels
    timed: int  # our races

    def cells(self) -> list[str]:
        return [f"{self.seconds:.1f}", str(self.built), str(self.timed)]


COLUMNS = ("seconds", "kernels built", "races timed")


def cost_of(work: Callable[[], object]) -> Cost:
    calls: list[str] = []  # a mock's record of its arguments would keep each race's tensors alive

    def counted(name: str, function: Callable[..., Any], *args: Any) -> Any:
        calls.append(name)
        return function(*args)

    with ExitStack() as stack:
        for owner, name in [(build, "_compile"), (timer, "race")]:
            stack.enter_context(mock.patch.object(owner, name, partial(counted, name, getattr(owner, name))))
        start = perf_counter()
        work()
        return Cost(perf_counter() - start, calls.count("_compile"), calls.count("race"))
