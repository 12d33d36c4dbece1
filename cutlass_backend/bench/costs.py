"""What a compile or a first call costs: its seconds, our builds and our autotuning runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, NamedTuple

from cutlass_backend.autotune import timer
from cutlass_backend.jit import build

COST_COLUMNS = ("seconds", "kernels built", "autotuning runs")


class Cost(NamedTuple):
    seconds: float
    built: int  # how many builds of our kernels started
    timed: int  # how many times our autotuner timed its choices

    def cells(self) -> list[str]:
        return [f"{self.seconds:.2f}", str(self.built), str(self.timed)]


Meter = Callable[[Callable[[], object]], Cost]


@contextmanager
def metering() -> Iterator[Meter]:
    """Yields a function that measures one step. A background build that starts between two counts for the later."""
    with _counting(build, "_compile") as builds, _counting(timer, "time_rounds") as timings:

        def measure(work: Callable[[], object]) -> Cost:
            start = perf_counter()
            work()
            cost = Cost(perf_counter() - start, len(builds), len(timings))
            del builds[: cost.built], timings[: cost.timed]
            return cost

        yield measure


def cost_of(work: Callable[[], object]) -> Cost:
    with metering() as measure:
        return measure(work)


@contextmanager
def _counting(module: object, name: str) -> Iterator[list[str]]:
    """Yields a list that grows by one at each call of the function, from any thread."""
    function, calls = getattr(module, name), list[str]()

    def counted(*args: Any, **kwargs: Any) -> Any:
        calls.append(name)
        return function(*args, **kwargs)

    with replaced(module, name, counted):
        yield calls


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an attribute of a module or an instance for the length of the block."""
    before = vars(owner).get(name)  # None for a method, which comes from the class
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is None:
            delattr(owner, name)
        else:
            setattr(owner, name, before)
