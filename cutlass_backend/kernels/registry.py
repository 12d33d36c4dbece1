"""From a description to a library: what fits, in which order to try it, and how it is built.

A family is a package with `check`, `candidates`, `estimate_us` and `render`.
"""

from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from cutlass_backend import log, settings
from cutlass_backend.errors import CutlassBackendError, ToolchainError, UnsupportedError
from cutlass_backend.jit import build as toolchain
from cutlass_backend.kernels import builders, lean, stock
from cutlass_backend.kernels.kernel import Kernel
from cutlass_backend.kernels.stock import built
from cutlass_backend.spec import Arch, Family, GemmSpec, Gpu, Problem
from cutlass_backend.spec.gemm import spellings
from cutlass_backend.spec.shapes import flaw_in_size

_WIDEST_SEARCH = 512
_NEEDS_STOCK = "it needs a stock kernel, and {}"
_ASK_FOR_STOCK = f"{settings.stock.variable}=1 builds those"
_PACKAGES = {Family.LEAN: lean, Family.STOCK: stock}


def serving(spec: GemmSpec, problem: Problem, arch: Arch, family: Family | None = None) -> list[Family]:
    """The families that have a kernel for this, compilers and settings aside. Raises UnsupportedError if none has."""
    if flaw := flaw_in_size(problem):
        raise UnsupportedError(flaw)
    able = []
    for each in [family] if family else Family:
        with suppress(UnsupportedError):  # kept in a variable, its traceback would keep our callers' tensors alive
            _PACKAGES[each].check(spec, problem, arch)
            able.append(each)
    if not able:
        _PACKAGES[family or _usual_family(spec, arch)].check(spec, problem, arch)  # which raises
    return able


def check(spec: GemmSpec, problem: Problem, gpu: Gpu) -> None:
    """Raises UnsupportedError, with the reason, unless some kernel would compete for this op at this size."""
    if serving(spec, problem, gpu.arch) == [Family.STOCK] or settings.deny():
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

    def entrants(each: Family, count: int) -> list[Kernel]:
        is_lean = each is Family.LEAN
        return _ranked(each, spec, problem, gpu, count) if is_lean else _stock_entrants(spec, problem, gpu, count)

    kernels: list[Kernel] = []
    for each in able:
        with suppress(UnsupportedError):
            kernels += entrants(each, stock_share(count) if kernels else count)
    return kernels or entrants(able[0], count)  # which raises


def ranked_without_cache(spec: GemmSpec, problem: Problem, gpu: Gpu) -> list[Kernel]:
    """`candidates` also offers the stock kernels that happen to be cached. Raises UnsupportedError."""
    family = serving(spec, problem, gpu.arch)[0]
    if family is Family.STOCK and not _builds_stock(gpu.arch):
        raise UnsupportedError(_NEEDS_STOCK.format(_ASK_FOR_STOCK))
    return candidates(spec, problem, gpu, family=family)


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
    return float(_PACKAGES[kernel.family].estimate_us(kernel.spec, kernel.config, problem, gpu))


def render(kernel: Kernel) -> toolchain.Sources:
    """Raises UnsupportedError."""
    sources: toolchain.Sources = _PACKAGES[kernel.family].render(kernel)
    return sources


def build(kernel: Kernel) -> Path:
    """The kernel's shared library. Raises UnsupportedError, ToolchainError, CacheError or BuildError."""
    library = toolchain.build(render(kernel))
    if kernel.family is Family.STOCK:
        built.remember(kernel)
    return library


def find(kernel: Kernel) -> Path | None:
    """The kernel's shared library, if it is in the cache."""
    with suppress(CutlassBackendError):
        return toolchain.find(render(kernel))
    return None


def start_builds(kernels: Iterable[Kernel]) -> dict[Kernel, Future[Path]]:
    """Builds in the background. Callers may ignore the futures: a later `build` waits on the cache's lock."""
    return {kernel: builders.of(kernel.family).start(kernel, build) for kernel in dict.fromkeys(kernels)}


def cancel_builds() -> None:
    """Drops those that have not started. Python would otherwise finish them before it exits."""
    for family in Family:
        builders.of(family).cancel()


def _usual_family(spec: GemmSpec, arch: Arch) -> Family:
    """The one whose refusal says most."""
    is_dense = not (spec.weights or spec.sparse)
    return Family.STOCK if arch is Arch.SM80 and (is_dense or spec.semi_structured) else Family.LEAN


def _ranked(family: Family, spec: GemmSpec, problem: Problem, gpu: Gpu, count: int) -> list[Kernel]:
    """The next best take the places of denied ones."""
    width = count
    while True:
        kernels = [Kernel(spec, config, gpu.arch) for config in _PACKAGES[family].candidates(spec, problem, gpu, width)]
        allowed = [kernel for kernel in kernels if not is_denied(kernel)]
        if len(allowed) >= count or len(kernels) < width or width >= _WIDEST_SEARCH:
            break
        width *= 4
    if kernels and not allowed:
        raise UnsupportedError(f"{settings.deny.variable} denies its {family} kernels")
    if not allowed:
        raise UnsupportedError(f"no {family} kernel for this op fits this GPU")
    return allowed[:count]


def _builds_stock(arch: Arch) -> bool:
    setting = settings.stock()
    return arch is Arch.SM80 if setting is None else setting


def _stock_entrants(spec: GemmSpec, problem: Problem, gpu: Gpu, count: int) -> list[Kernel]:
    """The best there are if they are asked for, as on sm80 by default, and otherwise the best in the cache.

    Never both: a race whose entrants changed as the cache filled could not be remembered.
    """
    setting, missing = settings.stock(), None
    if _builds_stock(gpu.arch):
        try:
            toolchain.check_nvcc()
            return _ranked(Family.STOCK, spec, problem, gpu, count)
        except ToolchainError as error:
            if all(map(find, best := _ranked(Family.STOCK, spec, problem, gpu, count))):  # as in a deployment
                return best
            log.warn_once(f"no stock kernels can be built. {error}")
            missing = ToolchainError(str(error))  # without the traceback
    known = [] if setting is False else [x for x in built.recall(spec, gpu.arch) if stock.suits(x, problem, gpu)]
    known.sort(key=lambda kernel: estimate_us(kernel, problem, gpu))
    if cached := list(islice((x for x in known if not is_denied(x) and find(x)), count)):
        return cached
    remedy = "a suitable nvcc is missing" if missing else _ASK_FOR_STOCK
    raise UnsupportedError(_NEEDS_STOCK.format(remedy)) from missing
