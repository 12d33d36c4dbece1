"""Our entries in `max_autotune_gemm_backends`.

That one string carries all that a selected compile needs to know. Inductor keeps it per compile,
hands it on to the backward graph, and hashes it into its cache keys.
"""

from typing import Any

from torch._inductor import config

KEY = "max_autotune_gemm_backends"
TOKEN = "CUTLASS_PLUGIN"
_STAMP = f"{TOKEN}@"
_ATEN_IS_SPARE = f"{TOKEN}:ATEN_IS_SPARE"
_TF32_CONVOLUTIONS = f"{TOKEN}:TF32_CONVOLUTIONS"


def parse(backends: str) -> list[str]:
    return [token.strip() for token in backends.upper().split(",") if token.strip()]


def is_selected() -> bool:
    """Whether we compete in the compile that is under way."""
    return has_stamp({})


def has_stamp(patches: dict[str, Any]) -> bool:
    return any(token.startswith(_STAMP) for token in _listed(patches))


def needs_stamp(patches: dict[str, Any]) -> bool:
    return TOKEN in _listed(patches) and not has_stamp(patches)


def aten_competes() -> bool:
    return _ATEN_IS_SPARE not in parse(config.max_autotune_gemm_backends)


def allows_tf32_convolutions() -> bool:
    return _TF32_CONVOLUTIONS in parse(config.max_autotune_gemm_backends)


def stamped(patches: dict[str, Any], fingerprint: str, tf32_convolutions: bool) -> dict[str, Any]:
    """The patches with our version in the backend list, and ATen as a fallback so that every GEMM has a choice."""
    tokens = _listed(patches)
    if "ATEN" not in tokens:
        tokens += ["ATEN", _ATEN_IS_SPARE]
    if tf32_convolutions:
        tokens.append(_TF32_CONVOLUTIONS)
    return {**patches, KEY: ",".join([*tokens, _STAMP + fingerprint])}


def without_ours(patches: dict[str, Any]) -> dict[str, Any]:
    """The patches with ATen in our place in the backend list."""
    return {**patches, KEY: ",".join(dict.fromkeys("ATEN" if x == TOKEN else x for x in _listed(patches)))}


def _listed(patches: dict[str, Any]) -> list[str]:
    return parse(patches.get(KEY, config.max_autotune_gemm_backends))
