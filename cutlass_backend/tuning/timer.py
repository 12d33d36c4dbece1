"""The one timer: how long a call takes when a CUDA graph replays it and its weight is not in L2.

Timing single launches would mostly measure the host, and would rank short kernels wrongly.
"""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from itertools import cycle, islice
from math import ceil
from statistics import geometric_mean, median
from typing import TypeVar

import torch

from cutlass_backend.spec import replay
from cutlass_backend.tuning.strides import span_of

Weight = Sequence[torch.Tensor]  # every weight of a GEMM, each with its scales, zeros or metadata
Contender = Callable[..., object]  # runs once on the current stream, given the tensors of one copy of the weight
Entrant = tuple[Contender, Sequence[Weight]]  # with the copies that it rotates through
Key = TypeVar("Key")

_one_race_at_a_time = threading.RLock()


def alone() -> AbstractContextManager[object]:
    """While a thread is inside, no other is."""
    return _one_race_at_a_time


def _renew_lock() -> None:
    """A forked child lacks the thread that may have held it."""
    global _one_race_at_a_time
    _one_race_at_a_time = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def weight_copies(weight: Weight, m: int) -> list[Weight]:
    """Copies with the same strides that overflow L2 many times, within a quarter of the free memory."""
    device = weight[0].device
    spans = [x.as_strided((span_of(x.shape, x.stride()),), (1,)) for x in weight]
    wanted = replay.l2_multiple(m) * torch.cuda.get_device_properties(device).L2_cache_size
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    affordable = (torch.cuda.mem_get_info(device)[0] + cached) / 4
    count = min(replay.MAX_CALLS, ceil(min(wanted, affordable) / sum(span.nbytes for span in spans)))

    def copy() -> Weight:
        return [span.clone().as_strided(x.shape, x.stride()) for span, x in zip(spans, weight, strict=True)]

    return [weight, *(copy() for _ in range(count - 1))]


def race(entrants: Sequence[Entrant], rounds: int = 7) -> list[list[float]]:
    """For each entrant, its microseconds per call in each round. They alternate within a round."""
    _, copies = entrants[0]
    device = copies[0][0].device
    stream = _side_stream(device)
    with alone(), torch.cuda.device(device):
        torch.cuda.current_stream().synchronize()
        with torch.cuda.stream(stream):
            pool = torch.cuda.graph_pool_handle()
            graphs = [_capture(contender, weights, pool) for contender, weights in entrants]
            laps: list[list[Stopwatch]] = [[] for _ in graphs]
            for turn in range(rounds + 1):
                for index in rotated(len(graphs), turn):
                    laps[index].append(Stopwatch(graphs[index][0].replay))
            stream.synchronize()
    return [[lap.us() / calls for lap in own[1:]] for own, (_, calls) in zip(laps, graphs, strict=True)]


def rank(contenders: Mapping[Key, Contender], weights: Sequence[Weight]) -> dict[Key, float]:
    """Microseconds per call, for choosing a winner."""
    if not contenders:
        return {}
    spacer = torch.empty(1, device=weights[0][0].device).zero_
    laps = race([(_as_in_a_model(contender, spacer), weights) for contender in contenders.values()])
    return dict(zip(contenders, level(laps), strict=True))


def _as_in_a_model(contender: Contender, spacer: Callable[[], object]) -> Contender:
    """Puts another kernel before every second call. Back to back, PDL would favour whichever leaves SMs idle."""
    is_spaced = cycle([True, False])

    def call(*weight: torch.Tensor) -> None:
        if next(is_spaced):
            spacer()
        contender(*weight)

    return call


def level(laps: Sequence[Sequence[float]]) -> list[float]:
    """Medians, after scaling each round to a common pace.

    A GPU lowers its clock partway through a short race, and plain medians would fall on either side of that step.
    """
    paces = [geometric_mean(times) for times in zip(*laps, strict=True)]
    return [median(paces) * median(time / pace for time, pace in zip(own, paces, strict=True)) for own in laps]


class Stopwatch:
    def __init__(self, work: Callable[[], object]) -> None:
        self._start, self._end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._start.record()
        work()
        self._end.record()

    def us(self) -> float:
        self._end.synchronize()
        return 1000 * float(self._start.elapsed_time(self._end))


def _capture(
    contender: Contender, weights: Sequence[Weight], pool: "torch.cuda._POOL_HANDLE"
) -> tuple[torch.cuda.CUDAGraph, int]:
    contender(*weights[0])  # lazy set-up must stay out of the capture
    rough_us = min(Stopwatch(lambda: contender(*weights[0])).us() for _ in range(2))
    calls = len(weights) * ceil(min(replay.MAX_CALLS, replay.REPLAY_US / max(rough_us, 1)) / len(weights))
    calls = min(calls, ceil(replay.MAX_REPLAY_US / max(rough_us, 1)))

    # torch.cuda.graph would empty the allocator's cache each time, and forbid other threads' CUDA calls.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        for weight in islice(cycle(weights), calls):
            contender(*weight)
    finally:
        graph.capture_end()
    return graph, calls


def rotated(count: int, turn: int) -> list[int]:
    return [(turn + index) % count for index in range(count)]


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, since cuBLAS keeps a workspace for every stream that it sees."""
    return torch.cuda.Stream(device)
