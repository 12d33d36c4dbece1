"""Reads a kernel back from its name."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from cutlass_backend.errors import SpecError
from cutlass_backend.kernels.kernel import CONFIG_KINDS, NAME_PREFIX, Config, Kernel, make_config, name_of
from cutlass_backend.spec.epilogue import Epilogue
from cutlass_backend.spec.formats import WeightFormat
from cutlass_backend.spec.functions import UNARY
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES, GemmSpec
from cutlass_backend.spec.tags import Arch, Broadcast, DType, Layout, WeightType, Zeros, quoted


def _any_of(words: Iterable[str]) -> str:
    return "|".join(sorted(words, key=len, reverse=True))


_MAX_LENGTH = 2048  # more than any name has; matching takes quadratic time
_NUMBER = "[0-9]{1,4}"
_ACTIVATION = _any_of(UNARY)
_LAYOUTS = {layout.value[0]: layout for layout in Layout}
_NAME = re.compile(
    rf"""{NAME_PREFIX} (?P<arch>{_any_of(Arch)})
    _(?: (?P<kind>dense|sparse) (?P<semi>_semi)? (?:_(?P<operands>{_any_of(WeightType)}))?
         (?:_e5m2(?P<e5m2>[ab]))? (?P<fast>_fast)?
       | (?P<codes>{_any_of(WeightType)}) (?:_(?:ch|g(?P<group>{_NUMBER})) (?P<scales>{_any_of(DType)}))?
         (?:_(?P<zeros>{_any_of(Zeros)}))? )
    (?:_parts(?P<parts>[0-9]{{1,9}}(?:x[0-9]{{1,9}})+))? (?P<batched>_batched)?
    _(?P<dtype>{_any_of([*DType, "tf32"])}) (?:_to(?P<out>{_any_of([*DType, "int32"])}))? _(?P<a>[rc])(?P<b>[rc])
    (?:_align(?P<alignment>[248]))? _(?P<config>[a-z0-9_]+?)
    (?P<bias>_(?P<broadcast>{_any_of(Broadcast)})?bias)? (?P<activations>(?:_(?:{_ACTIVATION}))*)""",
    re.VERBOSE,
)


def kernel_named(name: str) -> Kernel | None:
    """None unless the name spells the kernel out, which it does not for an unusual epilogue."""
    if len(name) > _MAX_LENGTH or not (parts := _NAME.fullmatch(name)):
        return None
    with _naming(name):
        spec = _spec(parts)
    return kernel_of(spec, Arch(parts["arch"]), name)


def kernel_of(spec: GemmSpec, arch: Arch, name: str) -> Kernel | None:
    """The kernel for this spec that has this name, if there is one. Here any epilogue will do."""
    before, after = name_of(spec, arch, "*").split("*")
    if not (name.startswith(before) and name.endswith(after)):
        return None
    with _naming(name):
        config = _config(spec, name.removeprefix(before).removesuffix(after))
        kernel = config and Kernel(spec, config, arch)
    return kernel if kernel and kernel.name == name else None


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        raise SpecError(f"{quoted(name)} names no kernel: {error}") from None


def _spec(parts: re.Match[str]) -> GemmSpec:
    epilogue, is_tf32 = Epilogue.acc(), parts["dtype"] == "tf32"
    dtype = DType.FP32 if is_tf32 else parts["dtype"]
    if parts["bias"]:
        epilogue += Epilogue.input(0, parts["broadcast"] or Broadcast.ROW, dtype)
    for activation in re.findall(_ACTIVATION, parts["activations"]):
        epilogue = epilogue.apply(activation)
    weights = None
    if parts["codes"]:
        group_size = int(parts["group"]) if parts["group"] else None
        zeros = parts["zeros"] or Zeros.NONE
        weights = WeightFormat(parts["codes"], scale_dtype=parts["scales"], group_size=group_size, zeros=zeros)
    return GemmSpec(
        dtype,
        a_layout=_LAYOUTS[parts["a"]],
        b_layout=_LAYOUTS[parts["b"]],
        epilogue=epilogue,
        weights=weights,
        sparse=parts["kind"] == "sparse",
        operands=parts["operands"],
        fast_accumulation=bool(parts["fast"]),
        semi_structured=bool(parts["semi"]),
        alignment=int(parts["alignment"] or ALIGNMENT_BYTES),
        e5m2=parts["e5m2"],
        tf32=is_tf32,
        out_dtype=parts["out"],
        batched=bool(parts["batched"]),
        parts=[int(part) for part in parts["parts"].split("x")] if parts["parts"] else (),
    )


def _config(spec: GemmSpec, name: str) -> Config | None:
    for key, kind in CONFIG_KINDS.items():
        if fields := kind.fields_in(name):
            return make_config(spec, key, fields)
    return None
