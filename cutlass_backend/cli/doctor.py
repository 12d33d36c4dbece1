"""The `doctor` command, which checks each thing that the package needs and prints a table."""

import shlex
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import click

from cutlass_backend import __version__, settings
from cutlass_backend.cli.common import progress, require_gpu, show_table
from cutlass_backend.errors import CacheError, CutlassBackendError, ToolchainError, UnsupportedError
from cutlass_backend.inductor import compat
from cutlass_backend.jit import cache, inventory, locate
from cutlass_backend.kernels import registry
from cutlass_backend.spec import DType, Family, Gpu, Problem
from cutlass_backend.spec.ops import usual_spec
from cutlass_backend.standalone import runner

_PROBLEM = Problem(200, 264, 328)


@click.command()
def doctor() -> None:
    """Check the toolchain, the cache, the hooks into torch and the GPU, on which it runs a self-test.

    Exits with 1 if something is broken. A missing GPU or nvcc does not count, and neither do missing compilers
    on a machine that runs from a read-only cache.
    """
    rows: list[tuple[str, str, str]] = []

    def check(name: str, probe: Callable[[], object]) -> bool:
        announce(f"checking {name}")
        try:
            rows.append((name, "ok", str(probe())))
        except CutlassBackendError as error:
            rows.append((name, "absent" if isinstance(error, UnsupportedError) else "FAILED", str(error)))
        return rows[-1][1] == "ok"

    def unless_read_only(probe: Callable[[], object]) -> Callable[[], object]:
        return partial(_optional, probe) if _is_deployed() else probe

    with progress() as announce:
        parts = [
            check("settings", lambda: " ".join(f"{setting.variable}={setting()}" for setting in settings.ALL)),
            check("CUTLASS headers", locate.cutlass_headers),
            check("CUDA headers", locate.cuda_headers),
            check("CCCL headers", locate.cccl_headers),
            check("NVRTC", lambda: f"{locate.nvrtc_version()}, {locate.nvrtc()}"),
            check("cache", _usable_cache),
        ]
        has_cc = check("C compiler", unless_read_only(lambda: shlex.join(locate.c_compiler())))
        check("nvcc, for stock kernels", lambda: _optional(lambda: f"{locate.nvcc_version()}, {locate.nvcc()}"))
        check("C++ compiler, for those and programs", lambda: _optional(lambda: shlex.join(locate.cxx_compiler())))
        builds = False
        if all(parts) and (has_cc or _is_deployed()):
            builds = check("build", unless_read_only(_build_probe))
            check("worker", partial(_optional, runner.build_worker))
        for hook in compat.HOOKS:
            check(f"torch hook: {hook.name}", partial(_usable_hook, hook))
        if check("GPU", require_gpu) and builds:
            from cutlass_backend.cli import self_test  # which imports torch

            for name, probe in self_test.checks().items():
                check(name, unless_read_only(probe))
    show_table(f"cutlass-backend {__version__}", ["part", "state", "detail"], rows)
    if any(state == "FAILED" for _, state, _ in rows):
        raise click.exceptions.Exit(1)


def _optional(probe: Callable[[], object]) -> object:
    """Runs the probe of a part that may be missing, so that it is reported as absent rather than failed."""
    try:
        return probe()
    except ToolchainError as error:
        raise UnsupportedError(str(error)) from error
    except CacheError as error:
        if _is_deployed():
            raise UnsupportedError("the read-only cache lacks it; `doctor` adds it before an export") from error
        raise


def _is_deployed() -> bool:
    """True for a read-only cache that holds kernels: nothing can be built, and nothing may need to be."""
    with suppress(CutlassBackendError):
        return cache.is_read_only() and bool(inventory.items(inventory.KERNELS))
    return False


def _usable_cache() -> object:
    if _is_deployed():
        count = len(inventory.items(inventory.KERNELS))
        return f"{settings.cache_dir()} is read-only: only the kernels in it can run ({count}), and no tuning is saved"
    cache.check_writable(inventory.KERNELS)
    return settings.cache_dir()


def _usable_hook(hook: compat.Hook) -> str:
    if fault := compat.probe(hook):
        raise (CutlassBackendError if hook.is_essential else UnsupportedError)(f"{fault}, so {hook.loss}")
    return "essential" if hook.is_essential else "optional"


def _build_probe() -> object:
    """Builds a lean kernel, which needs neither a GPU nor nvcc."""
    return registry.build(registry.candidates(usual_spec("int8", DType.BF16), _PROBLEM, Gpu(), family=Family.LEAN)[0])
