"""Keeps later compiles from reusing a graph that was compiled while one of our kernels failed.

A failure's cause may pass, but a cached graph would keep its fallback for good, and without the warning.
Such a graph is still saved, since `standalone_compile` builds its artifact from what the FX and AOTAutograd caches
save. It gets a key of its own, which only that artifact knows.
"""

import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import signature
from typing import Any

from cutlass_backend import settings
from cutlass_backend.inductor import backend_list, compat

_MARK = "cutlass_backend_single_use"  # an attribute of the compiled graph, and part of its key
_this_thread = threading.local()


def key_suffix() -> str:
    """A suffix for the cache key: empty, or unique if this compile must not be served from a cache.

    A recorded run must see every GEMM, and a cached graph would show it none.
    """
    return "" if compat.apply(compat.GRAPH_CACHE) and not settings.record() else uuid.uuid4().hex


def skip_this_graph() -> None:
    """No later compile will find the graph that this thread is compiling."""
    _this_thread.skips = True


@contextmanager
def one_compile() -> Iterator[None]:
    """Limits `skip_this_graph` to one compile. A graph that fails or hits the cache would leave it set for the next."""
    skips_outer = _take_skip()
    try:
        yield
    finally:
        _this_thread.skips = skips_outer


def _take_skip() -> bool:
    return bool(vars(_this_thread).pop("skips", False))


def mark_graph(init: Callable[..., None], graph: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Marks the graph object itself, since AOTAutograd saves a forward graph only after compiling its backward."""
    init(*args, **kwargs)
    if backend_list.is_selected() and _take_skip():
        setattr(graph, _MARK, True)


def save_graph(save: Callable[..., None], _instance: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    call = signature(save).bind(*args, **kwargs)
    if hasattr(graph := call.arguments["compiled_graph"], _MARK):
        graph._fx_graph_cache_key = _private(call.arguments["key"])  # AOTAutograd's entry refers to it by this
        call.arguments.update(key=graph._fx_graph_cache_key, local=False, remote_cache=None)
    save(*call.args, **call.kwargs)


def save_entry(save: Callable[..., Any], _instance: None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = signature(save).bind(*args, **kwargs)
    if any(_is_marked(getattr(call.arguments["entry"], name, None)) for name in ("compiled_fw", "compiled_bw")):
        call.arguments.update(key=_private(call.arguments["key"]), remote=False)
    return save(*call.args, **call.kwargs)


def _is_marked(part: object) -> bool:
    """Each part of an AOTAutograd entry holds its graph if artifacts are bundled, and otherwise the graph's key."""
    key, *_ = getattr(part, "fx_graph_cache_info", [""])
    return _MARK in key or hasattr(getattr(part, "result", None), _MARK)


def _private(key: str) -> str:
    return f"{key}_{_MARK}_{uuid.uuid4().hex}"
