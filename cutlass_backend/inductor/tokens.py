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


def parse(backends: str) -> list[str]:
    return [token.strip() for token in backends.upper().split(",") if token.strip()]


def is_selected() -> bool:
    """Whether we compete in the compile that is under way."""
    return any(token.startswith(_STAMP) for token in parse(config.max_autotune_gemm_backends))


def needs_stamp(patches: dict[str, Any]) -> bool:
    tokens = parse(patches.get(KEY, config.max_autotune_gemm_backends))
    return TOKEN in tokens and not any(token.startswith(_STAMP) for token in tokens)


def aten_competes() -> bool:
    return _ATEN_IS_SPARE not in parse(config.max_autotune_gemm_backends)


def stamped(fingerprint: str) -> str:
    """The user's list, plus our version, plus ATen as a spare so that every GEMM has a choice."""
    tokens = parse(config.max_autotune_gemm_backends)
    spare = [] if "ATEN" in tokens else ["ATEN", _ATEN_IS_SPARE]
    return ",".join([*tokens, *spare, _STAMP + fingerprint])


def without_ours() -> str:
    """The user's list, with ATen in our place."""
    tokens = parse(config.max_autotune_gemm_backends)
    return ",".join(dict.fromkeys("ATEN" if token == TOKEN else token for token in tokens))
