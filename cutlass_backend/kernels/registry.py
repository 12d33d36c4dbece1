"""From a spec to a library: which kernels can run it, which of them to autotune, and their source and builds."""

import json
import os
import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from cutlass_backend import log, settings
from cutlass_backend.errors import CacheError, CutlassBackendError, ToolchainError, UnsupportedError
from cutlass_backend.jit import build as toolchain
from cutlass_backend.jit import cache
from cutlass_backend.jit.inventory import STOCK
from cutlass_backend.kernels import search
from cutlass_backend.kernels.kernel import Kernel
from cutlass_backend.spec import Arch, Family, GemmSpec, Gpu, Problem
from cutlass_backend.spec.gemm import spellings
from cutlass_backend.spec.shapes import flaw_in_size

_WIDEST_SEARCH = 512
_INVARIANT_M = 64  # between decoding and prefill
_NEEDS_STOCK = "it needs a stock kernel, and {}"
_ASK_FOR_STOCK = f"{settings.stock.variable}=1 builds those"
_STOCK_INDEX_VERSION = 1


def serving(spec: GemmSpec, problem: Problem, arch: Arch, family: Family | None = None) -> list[Family]:
    """The families that have a kernel for this, compilers and settings aside. Raises UnsupportedError if none has."""
    if flaw := flaw_in_size(problem):
        raise UnsupportedError(flaw)
    able = []
    for each in [family] if family else Family:
        with suppress(UnsupportedError):  # kept in a variable, its traceback would keep our callers' tensors alive
            search.supporting(each, spec, problem, arch)
            able.append(each)
    if not able:
        search.supporting(family or _usual_family(spec, arch), spec, problem, arch)  # which raises
    return able


def check(spec: GemmSpec, problem: Problem, gpu: Gpu) -> None:
    """Raises UnsupportedError, with the reason, unless `candidates` has a kernel for this op at this size."""
    if serving(spec, problem, gpu.arch) == [Family.STOCK] or settings.deny() or spec.quantizes_activations:
        candidates(spec, problem, gpu)


def candidates(
    spec: GemmSpec, problem: Problem, gpu: Gpu, count: int | None = None, *, family: Family | None = None
) -> list[Kernel]:
    """The kernels worth timing, lean before stock and then most promising first. Raises UnsupportedError.

    Without a family, the settings and the cache decide which stock kernels are among them.
    """
    able, count = serving(spec, problem, gpu.arch, family), count or settings.candidates()
    if family:
        return _ranked(family, spec, problem, gpu, count)

    def choices(each: Family, count: int) -> list[Kernel]:
        is_lean = each is Family.LEAN
        return _ranked(each, spec, problem, gpu, count) if is_lean else _stock_choices(spec, problem, gpu, count)

    kernels: list[Kernel] = []
    for each in able:
        with suppress(UnsupportedError):
            kernels += choices(each, stock_share(count) if kernels else count)
    return kernels or choices(able[0], count)  # which raises


def ranked_without_cache(spec: GemmSpec, problem: Problem, gpu: Gpu) -> list[Kernel]:
    """The first family's candidates, whichever stock kernels happen to be cached. Raises UnsupportedError."""
    family = serving(spec, problem, gpu.arch)[0]
    if family is Family.STOCK and not settings.stock():
        raise UnsupportedError(_NEEDS_STOCK.format(_ASK_FOR_STOCK))
    return candidates(spec, problem, gpu, family=family)


def batch_invariant_candidates(spec: GemmSpec, problem: Problem, gpu: Gpu) -> list[Kernel]:
    """Kernels that give a row the same bits as do those for any other M. Raises UnsupportedError."""
    serving(spec, problem, gpu.arch, Family.LEAN)
    if gpu.arch is Arch.SM90:
        return _ranked(Family.LEAN, spec, problem, gpu, settings.candidates(), batch_invariant=True)
    # The order in which mma.sync kernels sum depends on their tiles, so one of them serves every M.
    return _ranked(Family.LEAN, spec, problem._replace(m=_INVARIANT_M, batches=1), gpu, 1, batch_invariant=True)


def is_denied(kernel: Kernel) -> bool:
    return any(
        fnmatchcase(replace(kernel, spec=spec).name, pattern)
        for pattern in settings.deny()
        for spec in spellings(kernel.spec)
    )


def stock_share(count: int | None = None) -> int:
    """How many stock kernels are built beside that many lean ones."""
    return ((count or settings.candidates()) + 1) // 2


def estimate_us(kernel: Kernel, problem: Problem, gpu: Gpu) -> float:
    return kernel.config.estimate_us(kernel.spec, problem, gpu)


def render(kernel: Kernel) -> toolchain.Sources:
    """The kernel's source files. Raises UnsupportedError."""
    kernel.config.check_spec(kernel.spec, kernel.arch)
    if reason := kernel.config.why_unsupported(kernel.spec):
        raise UnsupportedError(f"{kernel.name}: {reason}")
    return kernel.config.render(kernel.spec, kernel.arch, kernel.name)


def build(kernel: Kernel) -> Path:
    """The kernel's shared library. Raises UnsupportedError, ToolchainError, CacheError or BuildError."""
    library = toolchain.build(render(kernel))
    if kernel.family is Family.STOCK:
        index_stock_kernel(kernel)
    return library


def find(kernel: Kernel) -> Path | None:
    """The kernel's shared library, if it is in the cache."""
    with suppress(CutlassBackendError):
        return toolchain.find(render(kernel))
    return None


def start_builds(kernels: Iterable[Kernel]) -> dict[Kernel, Future[Path]]:
    """Builds in the background. Callers may ignore the futures: a later `build` waits on the cache's lock."""
    return {kernel: _build_pool(kernel.family).start(kernel) for kernel in dict.fromkeys(kernels)}


def cancel_builds() -> None:
    """Drops the builds that have not started. Python would otherwise finish them before it exits."""
    for pool in list(_pools.values()):
        pool.cancel()


threading._register_atexit(cancel_builds)  # type: ignore[attr-defined]  # `atexit` comes after threads are joined


def _usual_family(spec: GemmSpec, arch: Arch) -> Family:
    """The family that normally runs such a spec, and so has the most useful reason for refusing it."""
    return Family.STOCK if arch is Arch.SM80 and spec.semi_structured else Family.LEAN


def _ranked(
    family: Family, spec: GemmSpec, problem: Problem, gpu: Gpu, count: int, batch_invariant: bool = False
) -> list[Kernel]:
    """The family's best kernels. The search widens until it finds enough that the settings do not deny."""
    width = count
    while True:
        configs = search.best_configs(family, spec, problem, gpu, width, batch_invariant)
        kernels = [Kernel(spec, config, gpu.arch) for config in configs]
        allowed = [kernel for kernel in kernels if not is_denied(kernel)]
        if len(allowed) >= count or len(kernels) < width or width >= _WIDEST_SEARCH:
            break
        width *= 4
    if kernels and not allowed:
        raise UnsupportedError(f"{settings.deny.variable} denies its {family} kernels")
    if not allowed:
        raise UnsupportedError(f"no {family} kernel for this op fits this GPU")
    return allowed[:count]


def _stock_choices(spec: GemmSpec, problem: Problem, gpu: Gpu, count: int) -> list[Kernel]:
    """The best stock kernels if they are asked for, and otherwise the best in the cache.

    Never both: if the choices changed as the cache filled, a tuning record for them would not be found again.
    """
    setting, missing = settings.stock(), None
    if setting:
        try:
            toolchain.check_nvcc()
            return _ranked(Family.STOCK, spec, problem, gpu, count)
        except ToolchainError as error:
            if all(map(find, best := _ranked(Family.STOCK, spec, problem, gpu, count))):  # as in a deployment
                return best
            log.warn_once(f"no stock kernels can be built. {error}")
            missing = ToolchainError(str(error))  # without the traceback
    known = [] if setting is False else [x for x in indexed_stock_kernels(spec, gpu.arch) if x.can_run(problem, gpu)]
    known.sort(key=lambda kernel: estimate_us(kernel, problem, gpu))
    if cached := list(islice((x for x in known if not is_denied(x) and find(x)), count)):
        return cached
    remedy = "a suitable nvcc is missing" if missing else _ASK_FOR_STOCK
    raise UnsupportedError(_NEEDS_STOCK.format(remedy)) from missing


# The cache keeps an index of its stock kernels. They are slow to build but free to reuse, so cached ones are autotuned
# even when stock kernels were not asked for.


def index_stock_kernel(kernel: Kernel) -> None:
    name = f"{cache.digest(kernel.spec.to_json(), kernel.arch)}-{cache.digest(kernel.name)}.json"
    text = json.dumps({"version": _STOCK_INDEX_VERSION, "kernel": kernel.to_json()})
    if cache.read_file(STOCK, name) != text.encode():
        with suppress(CacheError):  # a read-only cache still serves the kernel
            cache.write_file(STOCK, name, text)


def indexed_stock_kernels(spec: GemmSpec, arch: Arch) -> list[Kernel]:
    """The stock kernels that have been built for this spec. Their libraries may have gone stale since."""
    kernels = []
    for text in cache.read_files(STOCK, f"{cache.digest(spec.to_json(), arch)}-*.json"):
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            if (entry := json.loads(text))["version"] == _STOCK_INDEX_VERSION:
                kernels.append(Kernel.from_json(entry["kernel"]))
    return sorted((x for x in kernels if (x.spec, x.arch) == (spec, arch)), key=lambda kernel: kernel.name)


class _BuildPool:
    """Runs builds in the background. Each thread only waits for a compiler process."""

    def __init__(self, jobs: int) -> None:
        self._threads = ThreadPoolExecutor(jobs, thread_name_prefix="cutlass_backend")
        self._latest: dict[tuple[Kernel, Path], Future[Path]] = {}

    def start(self, kernel: Kernel) -> Future[Path]:
        """Joins a build that is under way, since a second would idle a thread on the cache's lock."""
        key = kernel, settings.cache_dir()
        if not self._latest:
            # The first key reads hundreds of headers. Another thread would wait for the GIL after each system call.
            find(kernel)
        if key not in self._latest or self._latest[key].done():
            self._latest[key] = self._threads.submit(build, kernel)
        return self._latest[key]

    def cancel(self) -> None:
        for future in list(self._latest.values()):
            future.cancel()


def _build_pool(family: Family) -> _BuildPool:
    """Each family has its own pool, so that a build of seconds never queues behind builds of minutes."""
    jobs = settings.build_jobs()
    if (family, jobs) not in _pools:
        _pools[family, jobs] = _BuildPool(toolchain.nvcc_jobs() if family is Family.STOCK else jobs)
    return _pools[family, jobs]


_pools: dict[tuple[Family, int], _BuildPool] = {}
os.register_at_fork(after_in_child=_pools.clear)  # their threads do not survive a fork
