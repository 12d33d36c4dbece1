"""The `vllm.general_plugins` entry point, which vLLM calls in each of its processes.

Importing this package is what makes CUTLASS_PLUGIN a backend in a worker. The rest is for vLLM's own compile cache,
which it consults before Inductor sees a graph. A server that does not list CUTLASS_PLUGIN is left as it is.
"""

import os
from collections.abc import Callable
from typing import Any

from cutlass_backend.inductor import compat

_HOOK = compat.Hook(
    "vLLM",
    "integrations.vllm",
    wraps={"vllm.config:CompilationConfig.init_backend(vllm_config)": "init_backend"},
    loss="vLLM's compile cache may keep graphs from other versions or settings of CUTLASS_PLUGIN",
)
_FAILURES = compat.Hook(
    "vLLM",
    "integrations.vllm",
    wraps={"cutlass_backend.inductor.graph_cache:skip_this_graph": "stop_saving"},
    uses=["vllm.envs:VLLM_DISABLE_COMPILE_CACHE"],
    loss="vLLM's compile cache may keep a graph that was compiled while one of our kernels failed",
)


def register() -> None:
    compat.apply(_HOOK)


def init_backend(original: Callable[..., Any], compilation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A worker calls this as it builds a model that it will compile, before it hashes its config into cache keys."""
    from cutlass_backend.inductor import backend_list

    if backend_list.needs_cache_key(compilation.inductor_compile_config):
        _add_our_key(compilation)
        compat.apply(_FAILURES)
    return original(*args, **kwargs)


def stop_saving(skip_this_graph: Callable[[], None], *_: Any) -> None:
    """A graph that Inductor's caches must not keep must stay out of vLLM's too, which saves a model's graphs as one."""
    from vllm import envs

    envs.VLLM_DISABLE_COMPILE_CACHE = True  # by now a worker may have stopped reading its environment
    skip_this_graph()


def _add_our_key(compilation: Any) -> None:
    """Puts our cache key into the backend list, which is part of vLLM's config and so of all its cache keys."""
    from cutlass_backend.inductor import backend_list

    options = compilation.inductor_compile_config
    listed = backend_list.listed(options)
    prefix, key = f"{backend_list.PLUGIN}:VLLM@", _cache_key()
    if prefix + key in listed:  # a draft model or an encoder shares the config
        return
    names = [name for name in listed if not name.startswith(prefix)]
    if getattr(compilation.pass_config, "fuse_gemm_comms", False):  # later releases have no such pass
        names.append(backend_list.KEEP_ATEN_GEMMS)
    options[backend_list.CONFIG_KEY] = ",".join(dict.fromkeys([*names, prefix + key]))
    if compilation.cache_dir:  # vLLM takes whatever it finds in a directory that the user named
        compilation.cache_dir = os.path.join(compilation.cache_dir, f"cutlass_backend_{key.lower()}")


def _cache_key() -> str:
    from cutlass_backend.autotune.records import fingerprint
    from cutlass_backend.inductor import graph_cache, precision, specs

    return f"{fingerprint()}{precision.allows_tf32():d}{specs.is_deterministic():d}{graph_cache.key_suffix()}".upper()
