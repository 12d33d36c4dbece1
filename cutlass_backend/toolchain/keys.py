"""Cache keys for what compilers make."""

from collections.abc import Callable

from cutlass_backend import __version__, cache
from cutlass_backend.errors import ToolchainError
from cutlass_backend.toolchain import locate

_HALF = 16


def of(*inputs: object) -> str:
    return cache.digest(*inputs, __version__, locate.host())


def with_compiler(section: str, key: str, compiler: Callable[[], object]) -> str:
    """Another compiler is a miss. Where there is none, as in a runtime image, what any of them built is found."""
    try:
        return key[:_HALF] + cache.digest(compiler())[:_HALF]
    except ToolchainError:
        if built := cache.keys(section, key[:_HALF]):
            return built[0]
        raise
