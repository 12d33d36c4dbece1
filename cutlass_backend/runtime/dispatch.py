"""The one dispatcher over M. Inductor's wrappers call `bind`, so its name and signature are a stored format."""

from bisect import bisect_left
from collections.abc import Callable

import torch

from cutlass_backend import log, settings
from cutlass_backend.errors import CutlassBackendError, UnsupportedError
from cutlass_backend.kernels import Kernel, Plan, registry
from cutlass_backend.runtime import fallback, validation
from cutlass_backend.runtime.launcher import Launcher
from cutlass_backend.runtime.operands import problem_between
from cutlass_backend.runtime.recorder import Recorder
from cutlass_backend.spec import Problem
from cutlass_backend.standalone.validation import warn_dropped

Launch = Callable[..., None]
_PROMPT_RETRIES = 4


def bind(plan: str) -> "Dispatcher":
    """The dispatcher for a plan's JSON. That describes every kernel in full, so a cached wrapper needs no tuning."""
    return Dispatcher(Plan.loads(plan), has_won=True)


class Backoff:
    """When to try again after a failure that may pass: at each of the next few calls, and then ever more rarely."""

    def __init__(self) -> None:
        self._calls = 0

    def is_due(self) -> bool:
        self._calls += 1
        return self._calls <= _PROMPT_RETRIES or self._calls.bit_count() == 1


class Dispatcher:
    """Picks a kernel by M. What a kernel cannot run goes to ATen, with a warning."""

    def __init__(self, plan: Plan, *, has_won: bool = False) -> None:
        self._plan = plan
        self._repro_dir = settings.repro_dir() if has_won else None
        self._bounds = [max_m for max_m, _ in plan.ranges[:-1]]
        self._launchers: dict[int, list[Launch | None]] = {}
        self._backoff = Backoff()

    def __call__(self, a: torch.Tensor, b: torch.Tensor, *inputs: torch.Tensor, out: torch.Tensor) -> None:
        index = bisect_left(self._bounds, out.shape[-2]) if self._bounds else 0
        launchers = self._launchers.get(out.get_device())
        if not launchers or (not launchers[index] and self._plan.ranges[index].kernel and self._backoff.is_due()):
            launchers = self._load(problem_between(a, out, b), out)
        if launcher := launchers[index]:
            try:
                return launcher(a, b, *inputs, out=out)
            except UnsupportedError as reason:
                log.warn_once(f"{reason}, so ATen runs this GEMM")
        return fallback.run(self._plan.spec, a, b, *inputs, out=out)

    def launcher(self, m: int, device: int) -> Launcher | None:
        """What a call with that M runs, if it is a loaded kernel whose launches are not being recorded."""
        launchers = self._launchers.get(device)
        found = launchers[bisect_left(self._bounds, m)] if launchers else None
        return found if isinstance(found, Launcher) else None

    def _load(self, problem: Problem, out: torch.Tensor) -> list[Launch | None]:
        """Loads the kernels of every range at once, so that a later M costs nothing, even under graph capture."""
        if not min(problem[1:]):  # there is nothing to multiply, and no size to check a kernel at
            return [None] * len(self._plan.ranges)
        registry.start_builds(self._plan.kernels[1:])
        rows = {kernel: max_m for max_m, kernel in self._plan.ranges}
        rows[self._plan.kernel_for(problem.m)] = problem.m or 1
        loaded = {x: self._try_load(x, problem._replace(m=m), out) if x else None for x, m in rows.items()}
        launchers = self._launchers[out.get_device()] = [loaded[kernel] for _, kernel in self._plan.ranges]
        return launchers

    def _try_load(self, kernel: Kernel, problem: Problem, out: torch.Tensor) -> Launch | None:
        if not validation.may_run(kernel, problem, out.device):
            return None
        try:
            launcher = Launcher(kernel, out.get_device())
        except CutlassBackendError as error:
            warn_dropped(kernel, error)
            return None
        return Recorder(launcher, kernel, self._plan, self._repro_dir) if self._repro_dir else launcher
