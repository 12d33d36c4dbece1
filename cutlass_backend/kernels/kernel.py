"""A kernel's whole identity. Sizes are not part of it: one build serves every M, N and K."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from cutlass_backend.errors import SpecError, require_type
from cutlass_backend.kernels.ampere_config import AmpereConfig
from cutlass_backend.kernels.config import LeanConfig
from cutlass_backend.kernels.decode_config import DecodeConfig
from cutlass_backend.kernels.mixed_config import MixedConfig
from cutlass_backend.kernels.sparse_config import SparseConfig
from cutlass_backend.kernels.stock_sm80_config import StockSm80Config
from cutlass_backend.kernels.stock_sm90_config import StockSm90Config
from cutlass_backend.kernels.tiling import Tiling
from cutlass_backend.kernels.typed_config import TypedConfig
from cutlass_backend.spec.epilogue import Accumulator, Call, Epilogue, Input
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES, GemmSpec
from cutlass_backend.spec.tags import Arch, Broadcast, DType, Family, WeightType, reading

NAME_PREFIX = "cutlass_plugin_"
Config = Tiling
# By their keys in stored kernels. The spec decides which subclass of LeanConfig a "lean" one is.
CONFIG_KINDS: dict[str, type[Config]] = {
    "lean": LeanConfig,
    "decode": DecodeConfig,
    "ampere": AmpereConfig,
    "stock_sm80": StockSm80Config,
    "stock_sm90": StockSm90Config,
}


@dataclass(frozen=True)
class Kernel:
    spec: GemmSpec
    config: Config
    arch: Arch = Arch.SM90

    def __post_init__(self) -> None:
        require_type("spec", self.spec, GemmSpec)
        if not isinstance(self.config, tuple(CONFIG_KINDS.values())):
            require_type("config", self.config, LeanConfig)
        vars(self).update(arch=Arch(self.arch))
        if not _suits(self.spec, self.config):
            raise SpecError(f"config {self.config} is not for {_op_name(self.spec)} weights; see `candidates`")
        if self.config.ARCH not in (None, self.arch):
            raise SpecError(f"config {self.config} is for {self.config.ARCH}, not {self.arch}")

    @property
    def family(self) -> Family:
        return self.config.FAMILY

    @property
    def output_tile(self) -> tuple[int, int]:
        """Along M and N. Half of a gated kernel's tile comes from each weight, unless it divides its warps instead."""
        tile_m, tile_n = self.config.output_tile
        return tile_m, tile_n // (1 + (self.spec.gated and not isinstance(self.config, DecodeConfig)))

    @property
    def name(self) -> str:
        """Distinct for distinct kernels; shown by the autotuner and the profiler."""
        return name_of(self.spec, self.arch, str(self.config))

    def to_json(self) -> dict[str, Any]:
        key = next(key for key, kind in CONFIG_KINDS.items() if isinstance(self.config, kind))
        _, fixed = config_kind(self.spec)
        config = {name: value for name, value in vars(self.config).items() if name not in fixed}
        return {"arch": self.arch, "spec": self.spec.to_json(), key: config}

    @staticmethod
    @reading("description of a kernel")
    def from_json(data: dict[str, Any]) -> Kernel:
        spec = GemmSpec.from_json(data["spec"])
        for key in CONFIG_KINDS.keys() & data.keys():
            return Kernel(spec, make_config(spec, key, data[key]), data["arch"])
        raise SpecError("this kernel has a kind of config that is not known; upgrade cutlass_backend to run it")


def make_config(spec: GemmSpec, key: str, fields: dict[str, Any]) -> Config:
    kind, fixed = config_kind(spec) if key == "lean" else (CONFIG_KINDS[key], {})
    return kind(**fields, **fixed)


def _suits(spec: GemmSpec, config: Config) -> bool:
    if isinstance(config, LeanConfig):
        kind, fixed = config_kind(spec)
        return type(config) is kind and fixed.items() <= vars(config).items()
    if isinstance(config, DecodeConfig):
        return takes_decode_configs(spec)
    return not isinstance(config, AmpereConfig) or spec.weights is not None or spec.sparse


def takes_decode_configs(spec: GemmSpec) -> bool:
    return not (spec.sparse or spec.operands or spec.tf32 or spec.batched)


def config_kind(spec: GemmSpec) -> tuple[type[LeanConfig], dict[str, Any]]:
    """The class of a spec's WGMMA configs, and those of their fields that the spec decides."""
    if spec.weights:
        return MixedConfig, {"weights": spec.weights}
    if spec.sparse or spec.operands or spec.tf32:
        promotes = spec.operands is WeightType.FP8 and not spec.fast_accumulation
        return SparseConfig if spec.sparse else TypedConfig, {"element_bytes": spec.operand_bytes, "promotes": promotes}
    return LeanConfig, {}


def name_of(spec: GemmSpec, arch: Arch, tile: str) -> str:
    layouts = spec.a_layout.value[0] + spec.b_layout.value[0]
    alignment = [f"align{spec.alignment}"] if spec.alignment < ALIGNMENT_BYTES else []
    types = ["tf32" if spec.tf32 else spec.dtype, *[f"to{spec.out_dtype}"] * (spec.out_dtype is not spec.dtype)]
    parts = [arch, _op_name(spec), *types, layouts, *alignment, tile, *_describe(spec.epilogue, spec.dtype)]
    return NAME_PREFIX + "_".join(parts)


def _op_name(spec: GemmSpec) -> str:
    op = "sparse" if spec.sparse else str(spec.weights or "dense")
    types = [spec.operands, spec.e5m2 and f"e5m2{spec.e5m2}", "fast" * spec.fast_accumulation]
    parts = "parts" * bool(spec.parts) + "x".join(map(str, spec.parts))
    forms = ["gated" * spec.gated, parts, "batched" * spec.batched]
    return "_".join(filter(None, [op, "semi" * spec.semi_structured, *types, *forms]))


def _describe(epilogue: Epilogue, dtype: DType) -> list[str]:
    """Spells out the everyday epilogues. Others get their functions and a digest."""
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
    return [*functions, hashlib.sha256(json.dumps(epilogue.to_json()).encode()).hexdigest()[:8]]
