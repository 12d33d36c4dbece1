"""A kernel's whole identity. Sizes are not part of it: one build serves every M, N and K."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from cutlass_backend.errors import SpecError, require_type
from cutlass_backend.spec.config import LeanConfig
from cutlass_backend.spec.epilogue import Accumulator, Call, Epilogue, Input
from cutlass_backend.spec.gemm import GemmSpec
from cutlass_backend.spec.mixed_config import DecodeConfig, MixedConfig
from cutlass_backend.spec.sparse_config import SparseConfig
from cutlass_backend.spec.tags import Arch, Broadcast, DType

NAME_PREFIX = "cutlass_plugin_"
Config = LeanConfig | DecodeConfig


@dataclass(frozen=True)
class Kernel:
    spec: GemmSpec
    config: Config
    arch: Arch = Arch.SM90

    def __post_init__(self) -> None:
        require_type("spec", self.spec, GemmSpec)
        if isinstance(self.config, DecodeConfig):
            suits = self.spec.weights is not None
        else:
            require_type("config", self.config, LeanConfig)
            kind, fixed = config_kind(self.spec)
            suits = type(self.config) is kind and fixed.items() <= vars(self.config).items()
        if not suits:
            raise SpecError(f"config {self.config} is not for {_op_name(self.spec)} weights; see `candidates`")
        vars(self).update(arch=Arch(self.arch))

    @property
    def name(self) -> str:
        """Distinct for distinct kernels; shown by the autotuner and the profiler."""
        return name_of(self.spec, self.arch, str(self.config))

    def to_json(self) -> dict[str, Any]:
        kind = "decode" if isinstance(self.config, DecodeConfig) else "lean"
        _, fixed = config_kind(self.spec)
        config = {name: value for name, value in vars(self.config).items() if name not in fixed}
        return {"arch": self.arch, "spec": self.spec.to_json(), kind: config}

    @staticmethod
    def from_json(data: dict[str, Any]) -> Kernel:
        spec = GemmSpec.from_json(data["spec"])
        if "decode" in data:
            return Kernel(spec, DecodeConfig(**data["decode"]), data["arch"])
        kind, fixed = config_kind(spec)
        return Kernel(spec, kind(**data["lean"], **fixed), data["arch"])


def config_kind(spec: GemmSpec) -> tuple[type[LeanConfig], dict[str, Any]]:
    """The class of a spec's WGMMA configs, and those of their fields that the spec decides."""
    if spec.weights:
        return MixedConfig, {"weights": spec.weights}
    if spec.sparse:
        promotes = bool(spec.operands) and not spec.fast_accumulation
        return SparseConfig, {"element_bytes": spec.operand_bytes, "promotes": promotes}
    return LeanConfig, {}


def name_of(spec: GemmSpec, arch: Arch, tile: str) -> str:
    layouts = spec.a_layout.value[0] + spec.b_layout.value[0]
    parts = [arch, _op_name(spec), spec.dtype, layouts, tile, *_describe(spec.epilogue, spec.dtype)]
    return NAME_PREFIX + "_".join(parts)


def _op_name(spec: GemmSpec) -> str:
    op = "sparse" if spec.sparse else str(spec.weights or "dense")
    return "_".join(filter(None, [op, spec.operands, "fast" * spec.fast_accumulation]))


def _describe(epilogue: Epilogue, dtype: DType) -> list[str]:
    """Spells out the everyday epilogues. Others get their functions and a digest."""
    match epilogue:
        case Accumulator():
            return []
        case Call(activation, (operand,)):
            return [*_describe(operand, dtype), activation]
        case Call("add", (Accumulator(), Input(0, broadcast, input_dtype))) if input_dtype is dtype:
            return ["bias" if broadcast is Broadcast.ROW else f"{broadcast}bias"]
    functions = dict.fromkeys(node.function for node in epilogue.nodes() if isinstance(node, Call))
    return [*functions, hashlib.sha256(json.dumps(epilogue.to_json()).encode()).hexdigest()[:8]]
