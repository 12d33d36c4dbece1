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
            suits = self.spec.weights == (self.config.weights if isinstance(self.config, MixedConfig) else None)
        if not suits:
            raise SpecError(f"config {self.config} is not for {self.spec.weights or 'dense'} weights; see `candidates`")
        vars(self).update(arch=Arch(self.arch))

    @property
    def name(self) -> str:
        """Distinct for distinct kernels; shown by the autotuner and the profiler."""
        return name_of(self.spec, self.arch, str(self.config))

    def to_json(self) -> dict[str, Any]:
        kind = "decode" if isinstance(self.config, DecodeConfig) else "lean"
        config = {name: value for name, value in vars(self.config).items() if name != "weights"}
        return {"arch": self.arch, "spec": self.spec.to_json(), kind: config}

    @staticmethod
    def from_json(data: dict[str, Any]) -> Kernel:
        spec = GemmSpec.from_json(data["spec"])
        if "decode" in data:
            return Kernel(spec, DecodeConfig(**data["decode"]), data["arch"])
        config = MixedConfig(**data["lean"], weights=spec.weights) if spec.weights else LeanConfig(**data["lean"])
        return Kernel(spec, config, data["arch"])


def name_of(spec: GemmSpec, arch: Arch, tile: str) -> str:
    layouts = spec.a_layout.value[0] + spec.b_layout.value[0]
    op = str(spec.weights or "dense")
    return NAME_PREFIX + "_".join([arch, op, spec.dtype, layouts, tile, *_describe(spec.epilogue, spec.dtype)])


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
