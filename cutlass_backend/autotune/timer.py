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

    def copy() -> Weight:
        return [span.clone().as_strided(x.shape, x.stride()) for span, x in zip(spans, weight, strict=True)]

    return [weight, *(copy() for _ in range(count - 1))]


def time_rounds(timed: Sequence[Timed], rounds: int = 7) -> list[list[float]]:
    """For each call, its microseconds in each round. They alternate within a round. Raises TuningError."""
    _, copies = timed[0]
    device = copies[0][0].device
    stream = _side_stream(device)
    with alone(), torch.cuda.device(device):
        torch.cuda.current_stream().synchronize()
        with torch.cuda.stream(stream):
            graphs = _capture_all(timed)
            replays: list[list[Stopwatch]] = [[] for _ in graphs]
            for turn in range(rounds + 1):
                for index in rotated(len(graphs), turn):
                    replays[index].append(Stopwatch(graphs[index][0].replay))
            stream.synchronize()
    return [[watch.us() / calls for watch in own[1:]] for own, (_, calls) in zip(replays, graphs, strict=True)]


def rank(calls: Mapping[Key, Call], weights: Sequence[Weight]) -> dict[Key, float]:
    """Microseconds per call, for choosing a winner."""
    if not calls:
        return {}
    spacer = torch.empty(1, device=weights[0][0].device).zero_
    replays = time_rounds([(_with_spacer(call, spacer), weights) for call in calls.values()])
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
    """
    paces = [geometric_mean(times) for times in zip(*replays, strict=True)]
    return [median(paces) * median(time / pace for time, pace in zip(own, paces, strict=True)) for own in replays]


class Stopwatch:
    def __init__(self, work: Callable[[], object]) -> None:
        self._start, self._end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._start.record()
        work()
        self._end.record()

    def us(self) -> float:
        self._end.synchronize()
        return 1000 * float(self._start.elapsed_time(self._end))


def _capture_all(timed: Sequence[Timed]) -> list[tuple[torch.cuda.CUDAGraph, int]]:
    """Any capture fails if another thread synchronises the device meanwhile, so it gets a few attempts."""

    def attempt() -> list[tuple[torch.cuda.CUDAGraph, int]]:
        pool = torch.cuda.graph_pool_handle()
        return [_capture(call, weights, pool) for call, weights in timed]

    for _ in range(_CAPTURE_ATTEMPTS - 1):
        with suppress(TuningError):
            return attempt()
    return attempt()


def _capture(
    call: Call, weights: Sequence[Weight], pool: "torch.cuda._POOL_HANDLE"
) -> tuple[torch.cuda.CUDAGraph, int]:
    call(*weights[0])  # lazy set-up must stay out of the capture
    rough_us = min(Stopwatch(lambda: call(*weights[0])).us() for _ in range(2))
    calls = len(weights) * ceil(min(method.MAX_CALLS, method.REPLAY_US / max(rough_us, 1)) / len(weights))
    calls = min(calls, ceil(method.MAX_REPLAY_US / max(rough_us, 1)))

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
