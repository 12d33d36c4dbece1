"""The list of kernels, a kernel's identity and name, and plans that say which kernel serves each range of M."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from cutlass_backend.errors import SpecError, require_type
from cutlass_backend.kernels.config import Config
from cutlass_backend.kernels.sm80.decode import DecodeConfig
from cutlass_backend.kernels.sm80.mma import AmpereConfig
from cutlass_backend.kernels.sm80.stock import StockSm80Config
from cutlass_backend.kernels.sm90.dense import LeanConfig
from cutlass_backend.kernels.sm90.mixed import MixedConfig
from cutlass_backend.kernels.sm90.sparse import SparseConfig
from cutlass_backend.kernels.sm90.stock import StockSm90Config
from cutlass_backend.spec.epilogue import Accumulator, Call, Epilogue, Input
from cutlass_backend.spec.formats import WeightFormat
from cutlass_backend.spec.functions import UNARY
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES, GemmSpec, Gpu, Kind, Problem
from cutlass_backend.spec.tags import Arch, Broadcast, DType, Family, Layout, WeightType, Zeros, quoted, reading

# Every kernel. An earlier one wins a tie in the search, and gives the reason when a whole family refuses a problem.
CONFIG_TYPES: tuple[type[Config], ...] = (
    LeanConfig,
    MixedConfig,
    SparseConfig,
    AmpereConfig,
    DecodeConfig,
    StockSm90Config,
    StockSm80Config,
)
NAME_PREFIX = "cutlass_plugin_"
_PLAN_VERSION = 1  # plans are stored in Inductor's cached wrappers


@dataclass(frozen=True)
class Kernel:
    """What to build. Sizes are not part of it: one build serves every M, N and K."""

    spec: GemmSpec
    config: Config
    arch: Arch = Arch.SM90

    def __post_init__(self) -> None:
        spec, config = self.spec, self.config
        require_type("spec", spec, GemmSpec)
        if not isinstance(config, CONFIG_TYPES):
            require_type("config", config, LeanConfig)  # the one that the manual shows
        vars(self).update(arch=Arch(self.arch))
        if not (config.accepts(spec) and config.spec_fields(spec).items() <= vars(config).items()):
            raise SpecError(f"config {config} is not for {op_name(spec)} weights; see `candidates`")
        if self.arch not in config.ARCHS:
            raise SpecError(f"config {config} is for {', '.join(config.ARCHS)}, not {self.arch}")

    @property
    def family(self) -> Family:
        return self.config.FAMILY

    @property
    def output_tile(self) -> tuple[int, int]:
        """How much of the result one tile writes, along M and N."""
        return self.config.result_tile(self.spec)

    @property
    def name(self) -> str:
        """Distinct for distinct kernels; shown by the autotuner and the profiler."""
        return name_of(self.spec, self.arch, str(self.config))

    def can_run(self, problem: Problem, gpu: Gpu) -> bool:
        """Whether a kernel that was chosen for another size or GPU can run a problem that its family supports."""
        return self.config.can_run(self.spec, problem, gpu)

    def to_json(self) -> dict[str, Any]:
        implied = self.config.spec_fields(self.spec)
        given = {x.name: getattr(self.config, x.name) for x in fields(self.config) if x.name not in implied}
        return {"arch": self.arch, "spec": self.spec.to_json(), self.config.JSON_KEY: given}

    @staticmethod
    @reading("description of a kernel")
    def from_json(data: dict[str, Any]) -> Kernel:
        spec = GemmSpec.from_json(data["spec"])
        for kind in config_types_for(spec):
            if kind.JSON_KEY in data:
                return Kernel(spec, kind(**data[kind.JSON_KEY], **kind.spec_fields(spec)), data["arch"])
        raise SpecError("this kernel has a kind of config that is not known; upgrade cutlass_backend to run it")


def config_types_for(spec: GemmSpec) -> list[type[Config]]:
    """Every kernel, with those that accept the spec first, since several may share a JSON key or a name format."""
    return sorted(CONFIG_TYPES, key=lambda kind: not kind.accepts(spec))


class Range(NamedTuple):
    max_m: int  # the last range of a plan also serves everything above it
    kernel: Kernel | None  # None stands for ATen


@dataclass(frozen=True)
class Plan:
    """The outcome of autotuning: which kernel serves each range of M."""

    spec: GemmSpec
    ranges: tuple[Range, ...]

    @staticmethod
    def single(kernel: Kernel) -> Plan:
        return Plan(kernel.spec, (Range(1, kernel),))

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(kernel for _, kernel in self.ranges if kernel))

    def __str__(self) -> str:
        bounds = [*(f"M<={max_m}" for max_m, _ in self.ranges[:-1]), "else"]
        names = [kernel.config if kernel else "aten" for _, kernel in self.ranges]
        return ", ".join(f"{bound}: {name}" for bound, name in zip(bounds, names, strict=True))

    def kernel_for(self, m: int) -> Kernel | None:
        return next((each for each in self.ranges if m <= each.max_m), self.ranges[-1]).kernel

    def to_json(self) -> dict[str, Any]:
        ranges = [[max_m, kernel and kernel.to_json()] for max_m, kernel in self.ranges]
        return {"version": _PLAN_VERSION, "spec": self.spec.to_json(), "ranges": ranges}

    @staticmethod
    @reading("plan")
    def from_json(data: dict[str, Any]) -> Plan:
        if data["version"] != _PLAN_VERSION:
            raise SpecError(f"this plan has format {quoted(data['version'])}; upgrade cutlass_backend to run it")
        ranges = [Range(max_m, None if x is None else Kernel.from_json(x)) for max_m, x in data["ranges"]]
        if {type(max_m) for max_m, _ in ranges} != {int}:
            raise SpecError("a plan needs one range or more, each ending at a whole number")
        return Plan(GemmSpec.from_json(data["spec"]), tuple(ranges))

    def dumps(self) -> str:
        return json.dumps(self.to_json())

    @staticmethod
    @reading("plan")
    def loads(text: str) -> Plan:
        return Plan.from_json(json.loads(text))


def name_of(spec: GemmSpec, arch: Arch, config: str) -> str:
    layouts = spec.a_layout.value[0] + spec.b_layout.value[0]
    alignment = [f"align{spec.alignment}"] if spec.alignment < ALIGNMENT_BYTES else []
    types = ["tf32" if spec.tf32 else spec.dtype, *[f"to{spec.out_dtype}"] * (spec.out_dtype is not spec.dtype)]
    pieces = [arch, op_name(spec), *types, layouts, *alignment, config, *_describe(spec.epilogue, spec.dtype)]
    return NAME_PREFIX + "_".join(pieces)


def op_name(spec: GemmSpec) -> str:
    op = "sparse" if spec.sparse else str(spec.weights or "dense")
    types = [
        spec.operands,
        spec.e5m2 and f"e5m2{spec.e5m2}",
        "fast" * spec.fast_accumulation,
        "block" * spec.block_scaled,
    ]
    parts = "parts" * bool(spec.parts) + "x".join(map(str, spec.parts))
    forms = ["gated" * spec.gated, parts, spec.kind * (spec.kind is not Kind.PLAIN), "gathered" * spec.gathered]
    prologue = [*spec.prologue.steps, _digest(spec.prologue.to_json())] if spec.prologue else []
    return "_".join(filter(None, [*prologue, op, "semi" * spec.semi_structured, *types, *forms]))


def _describe(epilogue: Epilogue, dtype: DType) -> list[str]:
    """The end of a name. It spells out a bias and activations, and gives other epilogues' functions and a digest."""
    match epilogue:
        case Accumulator(0):
            return []
        case Call("tanh", (Call("gelu", _),)):  # which would read as gelu_tanh
            pass
        case Call(activation, (operand,)):
            return [*_describe(operand, dtype), activation]
        case Call("add", (Accumulator(0), Input(0, broadcast, input_dtype))) if input_dtype is dtype:
            return ["bias" if broadcast is Broadcast.ROW else f"{broadcast}bias"]
    functions = dict.fromkeys(node.function for node in epilogue.nodes() if isinstance(node, Call))
    return [*functions, _digest(epilogue.to_json())]


def _digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()[:8]


def _any_of(words: Iterable[str]) -> str:
    return "|".join(sorted(words, key=len, reverse=True))


_MAX_NAME_LENGTH = 2048  # more than any name has; matching takes quadratic time
_NUMBER = "[0-9]{1,4}"
_ACTIVATION = _any_of(UNARY)
_LAYOUTS = {layout.value[0]: layout for layout in Layout}
_NAME = re.compile(
    rf"""{NAME_PREFIX} (?P<arch>{_any_of(Arch)})
    _(?: (?P<kind>dense|sparse) (?P<semi>_semi)? (?:_(?P<operands>{_any_of(WeightType)}))?
         (?:_e5m2(?P<e5m2>[ab]))? (?P<fast>_fast)? (?P<block>_block)?
       | (?P<codes>{_any_of(WeightType)}) (?:_(?:ch|g(?P<group>{_NUMBER})) (?P<scales>{_any_of(DType)}))?
         (?:_(?P<zeros>{_any_of(Zeros)}))? )
    (?:_parts(?P<parts>[0-9]{{1,9}}(?:x[0-9]{{1,9}})+))?
    (?:_(?P<form>batched|grouped_k|grouped))? (?P<gathered>_gathered)?
    _(?P<dtype>{_any_of([*DType, "tf32"])}) (?:_to(?P<out>{_any_of([*DType, "int32"])}))? _(?P<a>[rc])(?P<b>[rc])
    (?:_align(?P<alignment>[248]))? _(?P<config>[a-z0-9_]+?)
    (?P<bias>_(?P<broadcast>{_any_of(Broadcast)})?bias)? (?P<activations>(?:_(?:{_ACTIVATION}))*)""",
    re.VERBOSE,
)


def kernel_named(name: str) -> Kernel | None:
    """The kernel with this name, or None if the name does not spell one out, as with an unusual epilogue."""
    if len(name) > _MAX_NAME_LENGTH or not (match := _NAME.fullmatch(name)):
        return None
    with _naming(name):
        spec = _parse_spec(match)
    return kernel_of(spec, Arch(match["arch"]), name)


def kernel_of(spec: GemmSpec, arch: Arch, name: str) -> Kernel | None:
    """The kernel for this spec that has this name, if there is one. This works for any epilogue."""
    before, after = name_of(spec, arch, "*").split("*")
    if not (name.startswith(before) and name.endswith(after)):
        return None
    with _naming(name):
        config = _parse_config(spec, name.removeprefix(before).removesuffix(after))
        kernel = config and Kernel(spec, config, arch)
    return kernel if kernel and kernel.name == name else None


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        raise SpecError(f"{quoted(name)} names no kernel: {error}") from None


def _parse_spec(match: re.Match[str]) -> GemmSpec:
    epilogue, is_tf32 = Epilogue.acc(), match["dtype"] == "tf32"
    dtype = DType.FP32 if is_tf32 else match["dtype"]
    if match["bias"]:
        epilogue += Epilogue.input(0, match["broadcast"] or Broadcast.ROW, dtype)
    for activation in re.findall(_ACTIVATION, match["activations"]):
        epilogue = epilogue.apply(activation)
    weights = None
    if match["codes"]:
        group_size = int(match["group"]) if match["group"] else None
        zeros = match["zeros"] or Zeros.NONE
        weights = WeightFormat(match["codes"], scale_dtype=match["scales"], group_size=group_size, zeros=zeros)
    return GemmSpec(
        dtype,
        a_layout=_LAYOUTS[match["a"]],
        b_layout=_LAYOUTS[match["b"]],
        epilogue=epilogue,
        weights=weights,
        sparse=match["kind"] == "sparse",
        operands=match["operands"],
        fast_accumulation=bool(match["fast"]),
        semi_structured=bool(match["semi"]),
        alignment=int(match["alignment"] or ALIGNMENT_BYTES),
        e5m2=match["e5m2"],
        tf32=is_tf32,
        out_dtype=match["out"],
        batched=match["form"] == Kind.BATCHED,
        grouped=match["form"] == Kind.GROUPED,
        grouped_k=match["form"] == Kind.GROUPED_K,
        gathered=bool(match["gathered"]),
        block_scaled=bool(match["block"]),
        parts=[int(part) for part in match["parts"].split("x")] if match["parts"] else (),
    )


def _parse_config(spec: GemmSpec, name: str) -> Config | None:
    for kind in config_types_for(spec):
        if given := kind.parse_fields(name):
            return kind(**given, **kind.spec_fields(spec))
    return None
