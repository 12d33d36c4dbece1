"""`fused_gemm`, the op that stands for a GEMM and all that is fused into it, from our FX pass until lowering.

It is separate from `ops.gemm`, so that compiles which did not select us never reach our lowering.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property, lru_cache, partial

import torch

from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.runtime.operands import output_size, torch_dtype
from cutlass_backend.spec import Accumulator, Broadcast, Call, DType, Epilogue, GemmSpec, Input, SpecialType
from cutlass_backend.spec.epilogue import rounded, substitute


class Pattern(Enum):
    """How the GEMM was written in the graph, which decides what Inductor would have run without us."""

    DENSE = "dense"  # one of torch's own GEMM ops
    PACKED = "packed"  # `ops.gemm`, as from `quantize_`, `sparsify_` or an experts layer
    SCALED_BEFORE = "scaled_before"  # a @ (codes.to(dtype) * scales)
    SCALED_AFTER = "scaled_after"  # (a @ codes.to(dtype)) * scales, or with no scales
    INT8PACK = "int8pack"  # `_weight_int8pack_mm`
    SEMI_STRUCTURED = "semi_structured"  # torch's own 2:4 tensor


@dataclass(frozen=True)
class FusedSpec:
    """A spec that keeps the GEMM apart from the ops fused after it, so that unfused choices can run them separately.

    The epilogue inputs of `spec` are those of each GEMM, and then those of `epilogue`.
    """

    pattern: Pattern
    gemm: GemmSpec  # one GEMM op, with its own scales and bias
    epilogue: Epilogue = field(default_factory=Accumulator)  # in this, an accumulator stands for the result of `gemm`
    epilogue_dtype: DType | None = None  # None if nothing is fused after the GEMM
    parts: tuple[int, ...] = ()  # for horizontal fusion, the proportions in which the GEMMs divide N

    @property
    def dtype(self) -> DType | SpecialType:
        return self.epilogue_dtype or self.gemm.out_dtype

    @cached_property
    def gemm_inputs(self) -> int:
        """How many epilogue inputs belong to the GEMM itself, or to both GEMMs if it is gated."""
        return len(self.gemm.epilogue.inputs) * (1 + (Accumulator(1) in self.epilogue.nodes()))

    @property
    def is_bias(self) -> bool:
        """Whether the epilogue only adds a row to a GEMM that has no bias, and so counts as part of that GEMM."""
        match self.epilogue, self.gemm.epilogue:
            case _, Call("add", _):
                return False
            case Call("add", (Accumulator(), Input(_, Broadcast.ROW))), _:
                return self.dtype is self.gemm.out_dtype
        return False

    @cached_property
    def rounded_epilogue(self) -> Epilogue:
        """The epilogue, with each GEMM's result rounded as eager would store it, so that overflows and ties agree."""
        dtype = self.gemm.out_dtype
        if self.is_bias or (self.epilogue == Accumulator() and self.dtype is dtype):
            return self.epilogue
        return substitute(self.epilogue, lambda node: rounded(node, dtype) if isinstance(node, Accumulator) else node)

    @cached_property
    def spec(self) -> GemmSpec:
        """The spec of the one kernel that does it all. Raises UnsupportedError if that is beyond a spec's limits."""
        if self.gemm.gated:  # it came whole, and nothing more is fused into it
            return self.gemm
        dtype = self.epilogue_dtype if self.gemm.operands and self.epilogue_dtype else self.gemm.dtype
        try:
            epilogue = substitute(self.rounded_epilogue, self._in_spec)
            return self.gemm.replace(dtype=dtype, out_dtype=self.dtype, epilogue=epilogue, parts=self.parts)
        except SpecError as error:
            raise UnsupportedError(str(error)) from None

    def _in_spec(self, node: Epilogue) -> Epilogue:
        if isinstance(node, Accumulator):
            first_input = node.index * len(self.gemm.epilogue.inputs)
            return substitute(self.gemm.epilogue, partial(_renumbered, first_input, node))
        return _renumbered(self.gemm_inputs, node, node)

    def dumps(self) -> str:
        return json.dumps(
            [self.pattern.value, self.gemm.to_json(), self.epilogue.to_json(), self.epilogue_dtype, self.parts]
        )

    @staticmethod
    @lru_cache(maxsize=1024)  # a model's layers repeat a few
    def loads(text: str) -> FusedSpec:
        pattern, gemm, epilogue, dtype, parts = json.loads(text)
        gemm, epilogue = GemmSpec.from_json(gemm), Epilogue.from_json(epilogue)
        return FusedSpec(Pattern(pattern), gemm, epilogue, dtype and DType(dtype), tuple(parts))


def _renumbered(first_input: int, acc: Epilogue, node: Epilogue) -> Epilogue:
    if isinstance(node, Input):
        return replace(node, index=first_input + node.index)
    return acc if isinstance(node, Accumulator) else node


def compressed_op_name(spec: GemmSpec) -> str:
    """The public op that a call to `ops.gemm` goes by, in AUTOTUNE titles and in the log."""
    if spec.row_operands:
        return "grouped_mm" if spec.has_offsets else "block_scaled_mm"
    return "sparse_mm" if spec.sparse else "mixed_mm" if spec.weights else "scaled_mm"


torch.library.define(
    "cutlass_backend::fused_gemm", "(Tensor[] operands, str fused_spec, bool was_column_major) -> Tensor[]"
)
fused_gemm = torch.ops.cutlass_backend.fused_gemm.default


def _fake(operands: list[torch.Tensor], fused_spec: str, was_column_major: bool) -> list[torch.Tensor]:
    """Returns a result for each horizontally fused GEMM, then the intermediates that the epilogue stores.

    They keep the strides that the graph was traced with. Inductor restores those wherever they can be seen.
    """
    spec, (a, *rest) = FusedSpec.loads(fused_spec).spec, operands
    rows = output_size(spec, operands)[:-1] if spec.has_offsets else a.shape[:-1]

    def result(b: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if was_column_major:
            return a.new_empty((b.shape[1], a.shape[0]), dtype=dtype).t()
        return a.new_empty((*rows, b.shape[-1]), dtype=dtype)

    weights = rest[:: spec.operands_per_part]
    stores = [result(weights[0], torch_dtype(store.dtype)) for store in spec.epilogue.stores]
    return [result(b, torch_dtype(spec.out_dtype)) for b in weights] + stores


torch.library.register_fake(fused_gemm, _fake)
