"""Reads a kernel back from its name."""

import re
from collections.abc import Iterable
from typing import Any

from cutlass_backend.errors import SpecError
from cutlass_backend.spec.epilogue import ACTIVATIONS, Epilogue
from cutlass_backend.spec.gemm import GemmSpec
from cutlass_backend.spec.kernel import NAME_PREFIX, Config, Kernel, config_kind
from cutlass_backend.spec.mixed_config import DecodeConfig
from cutlass_backend.spec.tags import Arch, Broadcast, DType, Layout, WeightType, Zeros
from cutlass_backend.spec.weights import WeightFormat


def _any_of(words: Iterable[str]) -> str:
    return "|".join(sorted(words, key=len, reverse=True))


_NUMBER = "[0-9]{1,4}"
_ACTIVATION = _any_of(ACTIVATIONS)
_LAYOUTS = {layout.value[0]: layout for layout in Layout}
_NAME = re.compile(
    rf"""{NAME_PREFIX} (?P<arch>{_any_of(Arch)})
    _(?: (?P<kind>dense|sparse) (?:_(?P<operands>{_any_of(WeightType)}))? (?P<fast>_fast)?
       | (?P<codes>{_any_of(WeightType)}) (?:_(?:ch|g(?P<group>{_NUMBER})) (?P<scales>{_any_of(DType)}))?
         (?:_(?P<zeros>{_any_of(Zeros)}))? )
    _(?P<dtype>{_any_of(DType)}) _(?P<a>[rc])(?P<b>[rc])
    _(?: decode_(?P<decode>{_NUMBER}x{_NUMBER}_w{_NUMBER}_s{_NUMBER})
       | (?P<tile>{_NUMBER}x{_NUMBER}x{_NUMBER}_s{_NUMBER}) (?:_c(?P<cluster>{_NUMBER}x{_NUMBER}))?
         (?:_k(?P<split>{_NUMBER}))? (?P<pingpong>_pingpong)? (?P<swap>_swap)? )
    (?P<bias>_(?P<broadcast>{_any_of(Broadcast)})?bias)? (?P<activations>(?:_(?:{_ACTIVATION}))*)""",
    re.VERBOSE,
)


def kernel_named(name: str) -> Kernel | None:
    """None unless the name spells the kernel out, which it does not for an unusual epilogue."""
    if not (parts := _NAME.fullmatch(name)):
        return None
    try:
        spec = _spec(parts)
        kernel = Kernel(spec, _config(spec, parts), Arch(parts["arch"]))
    except SpecError as error:
        raise SpecError(f"{name} names no kernel: {error}") from None
    return kernel if kernel.name == name else None


def _spec(parts: re.Match[str]) -> GemmSpec:
    epilogue = Epilogue.acc()
    if parts["bias"]:
        epilogue += Epilogue.input(0, parts["broadcast"] or Broadcast.ROW, parts["dtype"])
    for activation in re.findall(_ACTIVATION, parts["activations"]):
        epilogue = epilogue.apply(activation)
    weights = None
    if parts["codes"]:
        group_size = int(parts["group"]) if parts["group"] else None
        zeros = parts["zeros"] or Zeros.NONE
        weights = WeightFormat(parts["codes"], scale_dtype=parts["scales"], group_size=group_size, zeros=zeros)
    return GemmSpec(
        parts["dtype"],
        a_layout=_LAYOUTS[parts["a"]],
        b_layout=_LAYOUTS[parts["b"]],
        epilogue=epilogue,
        weights=weights,
        sparse=parts["kind"] == "sparse",
        operands=parts["operands"],
        fast_accumulation=bool(parts["fast"]),
    )


def _config(spec: GemmSpec, parts: re.Match[str]) -> Config:
    if parts["decode"]:
        return DecodeConfig(*_numbers(parts["decode"]))
    kind, fixed = config_kind(spec)
    switches: dict[str, Any] = {name: True for name in ("pingpong", "swap") if parts[name]}
    tile_m, tile_n, tile_k, stages = _numbers(parts["tile"])
    cluster_m, cluster_n = _numbers(parts["cluster"] or "1x1")
    return kind(tile_m, tile_n, tile_k, stages, cluster_m, cluster_n, int(parts["split"] or 1), **switches, **fixed)


def _numbers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(_NUMBER, text)]
