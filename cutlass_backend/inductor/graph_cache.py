"""Keeps a graph out of Inductor's FX cache when one of our kernels failed while it was compiled, or runs are recorded.

A failure's cause may pass, but a cached graph would keep its fallback for good, and without the warning.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import wrapt
from torch._inductor.codecache import FxGraphCache

from cutlass_backend import settings

_this_thread = threading.local()


def patches() -> dict[str, Any]:
    """For Inductor's config. A recorded run must see every GEMM, and a cached graph would show it none."""
    return {"fx_graph_cache": False, "fx_graph_remote_cache": False} if settings.record() else {}


def skip_this_graph() -> None:
    _install()
    _this_thread.skips = True


@contextmanager
def one_compile() -> Iterator[None]:
    """A graph that fails, or is found in the cache, is never saved. Its skip must not fall on the next."""
    skips_outer = _take_skip()
    try:
        yield
    finally:
        _this_thread.skips = skips_outer


def _take_skip() -> bool:
    return bool(vars(_this_thread).pop("skips", False))


@cache
def _install() -> None:
    wrapt.wrap_function_wrapper(FxGraphCache, "_save_graph", _save_graph)


def _save_graph(save: Callable[..., None], _instance: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not _take_skip():
        save(*args, **kwargs)
