"""Our entries in `max_autotune_gemm_backends`, Inductor's list of GEMM backends.

A user selects us by listing CUTLASS_PLUGIN. We then add our cache key and some flags to the same string, because
Inductor keeps it for each compile, hands it on to the backward graph, and hashes it into its own cache keys.
"""

from typing import Any

from torch._inductor import config

from cutlass_backend import settings

CONFIG_KEY = "max_autotune_gemm_backends"
PLUGIN = "CUTLASS_PLUGIN"
KEEP_ATEN_GEMMS = f"{PLUGIN}:KEEP_ATEN_GEMMS"  # from a caller whose own passes look for them after ours
_CACHE_KEY_PREFIX = f"{PLUGIN}@"
_ATEN_IS_FALLBACK = f"{PLUGIN}:ATEN_IS_FALLBACK"
_TF32_CONVOLUTIONS = f"{PLUGIN}:TF32_CONVOLUTIONS"


def parse(backends: str) -> list[str]:
    return [name.strip() for name in backends.upper().split(",") if name.strip()]


def is_selected() -> bool:
    """Whether our kernels take part in the compile that is under way."""
    return has_cache_key({})


def has_cache_key(patches: dict[str, Any]) -> bool:
    return any(name.startswith(_CACHE_KEY_PREFIX) for name in listed(patches))


def needs_cache_key(patches: dict[str, Any]) -> bool:
    return PLUGIN in listed(patches) and not has_cache_key(patches)


def aten_competes() -> bool:
    return _ATEN_IS_FALLBACK not in parse(config.max_autotune_gemm_backends) and not is_batch_invariant()


def is_batch_invariant() -> bool:
    """Reads our setting, and Inductor's option in the releases that have one. Only our kernels then compete."""
    return settings.batch_invariant() or getattr(config, "batch_invariant", False)


def keeps_aten_gemms() -> bool:
    return KEEP_ATEN_GEMMS in parse(config.max_autotune_gemm_backends)


def allows_tf32_convolutions() -> bool:
    return _TF32_CONVOLUTIONS in parse(config.max_autotune_gemm_backends)


def with_cache_key(patches: dict[str, Any], cache_key: str, tf32_convolutions: bool) -> dict[str, Any]:
    """Adds our cache key to the backend list, and ATen as a fallback so that every GEMM has a choice."""
    names = listed(patches)
    if "ATEN" not in names:
        names += ["ATEN", _ATEN_IS_FALLBACK]
    if tf32_convolutions:
        names.append(_TF32_CONVOLUTIONS)
    return {**patches, CONFIG_KEY: ",".join([*names, _CACHE_KEY_PREFIX + cache_key])}


def with_ours(patches: dict[str, Any]) -> dict[str, Any]:
    """The patches with us in the backend list, and GEMM autotuning on unless they turn it off."""
    # Triton's templates take many seconds to compile, so they join only when autotuning was asked for.
    autotunes = any(patches.get(key, getattr(config, key)) for key in ("max_autotune", "max_autotune_gemm"))
    names = listed(patches) if autotunes or CONFIG_KEY in patches else ["ATEN"]
    return {"max_autotune_gemm": True, **patches, CONFIG_KEY: ",".join(dict.fromkeys([*names, PLUGIN]))}


def without_ours(patches: dict[str, Any]) -> dict[str, Any]:
    """The patches with ATen in our place in the backend list."""
    names = ("ATEN" if name.startswith(PLUGIN) else name for name in listed(patches))
    return {**patches, CONFIG_KEY: ",".join(dict.fromkeys(names))}


def listed(patches: dict[str, Any]) -> list[str]:
    return parse(patches.get(CONFIG_KEY, config.max_autotune_gemm_backends))
