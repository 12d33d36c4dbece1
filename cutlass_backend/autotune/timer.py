"""The one timer: how long a call takes when a CUDA graph replays it and its weight is not in L2.

Timing single launches would mostly measure the host, and would rank short kernels wrongly.
"""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from itertools import cycle, islice
from math import ceil
from operator import le
from statistics import geometric_mean, median
from typing import TypeVar

import torch

from cutlass_backend.errors import TuningError
from cutlass_backend.runtime.device import free_bytes
from cutlass_backend.runtime.operands import span_of
from cutlass_backend.spec import method

Weight = Sequence[torch.Tensor]  # every weight of a GEMM, each with its scales, zeros or metadata
Call = Callable[..., object]  # runs once on the current stream, given the tensors of one copy of the weight
Timed = tuple[Call, Sequence[Weight]]  # a call, with the copies that it rotates through
Key = TypeVar("Key")
_CAPTURE_ATTEMPTS = 3
_timing_lock = threading.RLock()
TIE_MARGIN = 0.01
_ROUNDS, _FIRST_ROUNDS = 7, 2
_CLEAR_LOSS = 1.06  # how far behind the fastest a choice is in each of the first rounds, for those to be its last
_LAUNCH_CYCLES = 400_000  # about 200 us
_COPY_ALIGNMENT = 512  # bytes, as torch's allocator gives


def alone() -> AbstractContextManager[object]:
    """Lets one thread time at once."""
    return _timing_lock


def _renew_lock() -> None:
    """Gives a forked child a new lock, since it lacks the thread that may have held the old one."""
    global _timing_lock
    _timing_lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def weight_copies(weight: Weight, m: int) -> list[Weight]:
    """Copies of a weight, with its strides, that overflow L2 many times but fit a quarter of the free memory."""
    device = weight[0].device
    spans = [x.as_strided((span_of(x.shape, x.stride()),), (1,)) for x in weight]
    wanted = method.l2_multiple(m) * torch.cuda.get_device_properties(device).L2_cache_size
    affordable = free_bytes(device) / 4
    count = min(method.MAX_CALLS, ceil(min(wanted, affordable) / sum(span.nbytes for span in spans)))

    def copies(x: torch.Tensor, span: torch.Tensor) -> Sequence[torch.Tensor]:
        pitch = len(span) + -len(span) % (_COPY_ALIGNMENT // x.itemsize)
        block = span.new_empty((max(count - 1, 0), pitch))  # one allocation and one launch, not hundreds
        block[:, : len(span)] = span
        return block.as_strided((len(block), *x.shape), (pitch, *x.stride())).unbind()

    return [weight, *zip(*map(copies, weight, spans), strict=True)]


def time_rounds(timed: Sequence[Timed], rounds: int = _ROUNDS, *, is_quick: bool = False) -> list[list[float]]:
    """For each call, its microseconds in each round. They alternate within a round. Raises TuningError.

    If it `is_quick`, a call that has clearly lost gets only the first rounds, and so does one that has clearly won.
    A replay then need not finish a lap of the copies: in a millisecond, all of L2 could save only about 1%.
    """
    _, copies = timed[0]
    device = copies[0][0].device
    stream = _side_stream(device)
    with alone(), torch.cuda.device(device):
        torch.cuda.current_stream().synchronize()
        with torch.cuda.stream(stream):
            graphs = _capture_all(timed, method.REPLAY_US if is_quick else method.MAX_REPLAY_US)
            us = _replay(graphs, _FIRST_ROUNDS if is_quick else rounds)
            if is_quick and len(close := contenders(us)) > 1:
                more = _replay([graphs[index] for index in close], rounds - _FIRST_ROUNDS, is_warm=True)
                for index, times in zip(close, more, strict=True):
                    us[index] += times
    return us


def _replay(
    graphs: Sequence[tuple[torch.cuda.CUDAGraph, int]], rounds: int, is_warm: bool = False
) -> list[list[float]]:
    """One more round comes first, and is not counted. If the graphs have run before, one replay is enough for that."""
    for graph, _ in graphs[-1:] if is_warm else graphs:
        graph.replay()
    watches: list[list[Stopwatch]] = [[] for _ in graphs]
    for turn in range(rounds):
        for index in rotated(len(graphs), turn + 1):
            watches[index].append(Stopwatch(graphs[index][0].replay))
    torch.cuda.current_stream().synchronize()
    return [[watch.us() / calls for watch in own] for own, (_, calls) in zip(watches, graphs, strict=True)]


def contenders(replays: Sequence[Sequence[float]]) -> list[int]:
    """The indices of the calls that came close to the fastest in some round."""
    limits = [_CLEAR_LOSS * min(times) for times in zip(*replays, strict=True)]
    return [index for index, own in enumerate(replays) if any(map(le, own, limits))]


def rank(calls: Mapping[Key, Call], weights: Sequence[Weight], *, is_quick: bool = True) -> dict[Key, float]:
    """Microseconds per call, for choosing a winner."""
    if not calls:
        return {}
    spacer = torch.empty(1, device=weights[0][0].device).zero_
    replays = time_rounds([(_with_spacer(call, spacer), weights) for call in calls.values()], is_quick=is_quick)
    return dict(zip(calls, level(replays), strict=True))


def _with_spacer(call: Call, spacer: Callable[[], object]) -> Call:
    """Runs another kernel before every second call. Back to back, PDL would favour kernels that leave SMs idle."""
    is_spaced = cycle([True, False])

    def spaced(*weight: torch.Tensor) -> None:
        if next(is_spaced):
            spacer()
        call(*weight)

    return spaced


def level(replays: Sequence[Sequence[float]]) -> list[float]:
    """The median time of each call, after scaling every round to a common pace.

    A GPU lowers its clock partway through a measurement, and plain medians would fall on either side of that step.
    The calls that ran in every round set the pace.
    """
    rounds = max(map(len, replays))
    paces = [geometric_mean(times) for times in zip(*(own for own in replays if len(own) == rounds), strict=True)]
    return [median(paces) * median(time / pace for time, pace in zip(own, paces, strict=False)) for own in replays]


class Stopwatch:
    def __init__(self, work: Callable[[], object]) -> None:
        self._start, self._end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._start.record()
        work()
        self._end.record()

    def us(self) -> float:
        self._end.synchronize()
        return 1000 * float(self._start.elapsed_time(self._end))


def _capture_all(timed: Sequence[Timed], max_us: float) -> list[tuple[torch.cuda.CUDAGraph, int]]:
    """Any capture fails if another thread synchronises the device meanwhile, so it gets a few attempts."""

    def attempt() -> list[tuple[torch.cuda.CUDAGraph, int]]:
        pool = torch.cuda.graph_pool_handle()
        return [_capture(call, weights, max_us, pool) for call, weights in timed]

    for _ in range(_CAPTURE_ATTEMPTS - 1):
        with suppress(TuningError):
            return attempt()
    return attempt()


def _capture(
    call: Call, weights: Sequence[Weight], max_us: float, pool: "torch.cuda._POOL_HANDLE"
) -> tuple[torch.cuda.CUDAGraph, int]:
    call(*weights[0])  # lazy set-up must stay out of the capture
    torch.cuda._sleep(_LAUNCH_CYCLES)  # or the GPU's wait for a short call's launch would count
    rough_us = min(watch.us() for watch in [Stopwatch(lambda: call(*weights[0])) for _ in range(2)])
    calls = len(weights) * ceil(min(method.MAX_CALLS, method.REPLAY_US / max(rough_us, 1)) / len(weights))
    calls = min(calls, ceil(max_us / max(rough_us, 1)))

    # torch.cuda.graph would empty the allocator's cache each time, and forbid other threads' CUDA calls.
    graph = torch.cuda.CUDAGraph()
    try:
        with _generator_set_aside():
            graph.capture_begin(pool, capture_error_mode="thread_local")
        for weight in islice(cycle(weights), calls):
            call(*weight)
    finally:
        _end_capture(graph, pool)
    return graph, calls


@contextmanager
def _generator_set_aside() -> Iterator[None]:
    """A capture claims the default generator: other threads cannot draw from it, nor anyone if the capture fails."""
    index = torch.cuda.current_device()
    generator = torch.cuda.default_generators[index]
    own = generator.graphsafe_get_state()
    generator.graphsafe_set_state(torch.Generator(torch.device("cuda", index)))
    try:
        yield
    finally:
        generator.graphsafe_set_state(own)


def _end_capture(graph: torch.cuda.CUDAGraph, pool: "torch.cuda._POOL_HANDLE") -> None:
    try:
        graph.capture_end()
    except RuntimeError as error:
        graph.reset()
        # Older torch leaves its allocator in the middle of the capture, and would never release memory again.
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
        raise TuningError("a CUDA graph capture failed, as it does when another thread synchronises") from error


def rotated(count: int, turn: int) -> list[int]:
    return [(turn + index) % count for index in range(count)]


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The stream for timing. Each device has only one, since cuBLAS keeps a workspace for every stream."""
    return torch.cuda.Stream(device)


def fastest(times: Mapping[Key, float]) -> Key:
    """The key with the least time. A near-tie goes to whichever is listed first, so that noise does not decide it."""
    limit = min(times.values()) * (1 + TIE_MARGIN)
    return next(key for key, time in times.items() if time <= limit)
