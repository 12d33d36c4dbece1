"""Evidence of which kernels ran."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from cutlass_backend.spec.kernel import NAME_PREFIX

T = TypeVar("T")


def our_launches(work: Callable[[], T]) -> tuple[T, list[str]]:
    """The result of `work`, and the name of each of our kernels that the profiler saw on the GPU."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        result = work()
        torch.cuda.synchronize()
    events = trace.events() or []
    return result, [e.name for e in events if e.device_type == DeviceType.CUDA and e.name.startswith(NAME_PREFIX)]
