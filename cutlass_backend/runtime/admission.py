"""The gate through which kernels pass before they first run on a torch device."""

from collections.abc import Sequence

import torch

from cutlass_backend import log
from cutlass_backend.runtime import trial
from cutlass_backend.runtime.device import index_of
from cutlass_backend.screening.screen import Screen, is_barred
from cutlass_backend.spec import Kernel, Problem


def trusted(kernels: Sequence[Kernel], device: torch.device) -> list[Kernel]:
    """Those that have not failed on this kind of GPU and driver, or all if every one has. It builds nothing."""
    screen, kept = _screen(device), []
    for kernel in kernels:
        if failure := screen.verdict(kernel).failure:
            log.info(f"{kernel.name} is left out: {failure}")
        else:
            kept.append(kernel)
    return kept or list(kernels)


def admitted(kernels: Sequence[Kernel], problem: Problem, device: torch.device) -> list[Kernel]:
    """Those of one spec's kernels that pass at this size. It builds and tries the new ones, and warns of failures."""
    return _screen(device).admitted(kernels, problem)


def may_serve(kernel: Kernel, problem: Problem, device: torch.device) -> bool:
    """For a winner, which may have been chosen on another machine. Having passed at any size will do."""
    screen = _screen(device)
    verdict = screen.verdict(kernel)
    return not is_barred(kernel, verdict) if verdict.passed else bool(screen.admitted([kernel], problem))


def _screen(device: torch.device) -> Screen:
    def check_here(kernel: Kernel, problem: Problem) -> None:
        trial.check_alone(kernel, problem, device)

    return Screen(index_of(device), torch.cuda.get_device_name(device), check_here)
