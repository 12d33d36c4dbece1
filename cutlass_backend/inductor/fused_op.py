"""`fused_gemm`, the op that stands for a GEMM and all that is fused into it, from our FX pass until lowering.

It is separate from `ops.gemm`, so that compiles which did not select us never reach our lowering.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property, lru_cache, partial
from itertools import chain
from typing import Any, TypeVar

import torch

from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.runtime.operands import output_size, torch_dtype
from cutlass_backend.spec import (
    Accumulator,
    Broadcast,
    Call,
    DType,
    Epilogue,
    GemmSpec,
    Input,
    Prologue,
    SpecialType,
    WeightFormat,
    WeightType,
)
from cutlass_backend.spec.epilogue import linear_epilogue, rounded, scaled_linear_epilogue, substitute
from cutlass_backend.spec.tensors import parts_of

T = TypeVar("T")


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
    prologue: Prologue | None = None  # if it quantises, `gemm` takes 16-bit activations in place of W8A8's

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
            fused = {"epilogue": epilogue, "parts": self.parts, "prologue": self.prologue}
            return self.gemm.replace(dtype=dtype, out_dtype=self.dtype, **fused)
        except SpecError as error:
            raise UnsupportedError(str(error)) from None

    @property
    def is_w8a8_linear(self) -> bool:
        """Whether `gemm` is a dense W8A8 layer from `quantize_`."""
        gemm = self.gemm
        if not gemm.operands or len(gemm.epilogue.inputs) < 2:
            return False
        return gemm == _w8a8(gemm.dtype, gemm.operands, *(x.dtype for x in gemm.epilogue.inputs[1:3]))

    def with_prologue(self, prologue: Prologue, after_a: Sequence[T]) -> tuple[FusedSpec, list[T]]:
        """Also gives the operands after `a` in their new order, without the prologue's own."""
        if not prologue.quantizes:
            return replace(self, prologue=prologue), list(after_a)
        assert self.gemm.operands
        scales, *bias = (DType(x.dtype) for x in self.gemm.epilogue.inputs[1:])
        weights, count = WeightFormat(self.gemm.operands, scale_dtype=scales), 2 + len(bias)
        gemm = GemmSpec(
            self.gemm.dtype, weights=weights, epilogue=linear_epilogue(self.gemm.dtype, next(iter(bias), None))
        )
        operands: list[T] = []
        for part in parts_of(self.spec, after_a, sum(self.parts)):
            own = part.inputs[: self.gemm_inputs]
            operands += chain.from_iterable((b, scale) for (b,), scale in zip(part.weights, own[1::count], strict=True))
            operands += *own[2::count][: len(bias) * len(part.weights)], *part.inputs[self.gemm_inputs :]
        return replace(self, gemm=gemm, prologue=prologue), operands

    @cached_property
    def without_prologue(self) -> FusedSpec:
        gemm, weights = self.gemm, self.gemm.weights
        if weights and self.prologue and self.prologue.quantizes:
            gemm = _w8a8(gemm.dtype, weights.dtype, weights.scale_dtype, *(x.dtype for x in gemm.epilogue.inputs))
        return replace(self, gemm=gemm, prologue=None)

    def operands_without_prologue(self, after_a: Sequence[T], token_scales: T | None) -> list[T]:
        """Those that `without_prologue` takes after `a`. There are `token_scales` if the prologue quantises."""
        if token_scales is None:
            return list(after_a[: self.spec.first_prologue_operand - 1])
        operands, count = [], len(self.gemm.epilogue.inputs)
        for part in parts_of(self.spec, after_a, sum(self.parts)):
            operands += [b for b, _ in part.weights]
            for index, (_, scales) in enumerate(part.weights):
                operands += token_scales, scales, *part.inputs[index * count :][:count]
            operands += part.inputs[self.gemm_inputs :]
        return operands

    def _in_spec(self, node: Epilogue) -> Epilogue:
        if isinstance(node, Accumulator):
            first_input = node.index * len(self.gemm.epilogue.inputs)
            return substitute(self.gemm.epilogue, partial(_renumbered, first_input, node))
        return _renumbered(self.gemm_inputs, node, node)

    def dumps(self) -> str:
        around = self.epilogue.to_json(), self.epilogue_dtype, self.parts, self.prologue and self.prologue.to_json()
        return json.dumps([self.pattern.value, self.gemm.to_json(), *around])

    @staticmethod
    @lru_cache(maxsize=1024)  # a model's layers repeat a few
    def loads(text: str) -> FusedSpec:
        pattern, gemm, epilogue, dtype, parts, prologue = json.loads(text)
        gemm, epilogue = GemmSpec.from_json(gemm), Epilogue.from_json(epilogue)
        dtype, prologue = dtype and DType(dtype), prologue and Prologue(**prologue)
        return FusedSpec(Pattern(pattern), gemm, epilogue, dtype, tuple(parts), prologue)


def _w8a8(dtype: DType, codes: WeightType, scales: Any, bias: Any = None) -> GemmSpec:
    return GemmSpec(dtype, operands=codes, epilogue=scaled_linear_epilogue(dtype, scales, bias))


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
    """Returns a result for each horizontally fused GEMM, then the epilogue's intermediates or the prologue's sum.

    They keep the strides that the graph was traced with. Inductor restores those wherever they can be seen.
    """
    spec, (a, *rest) = FusedSpec.loads(fused_spec).spec, operands
    rows = output_size(spec, operands)[:-1] if spec.has_offsets else a.shape[:-1]

    def result(b: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if was_column_major:
            return a.new_empty((b.shape[1], a.shape[0]), dtype=dtype).t()
        return a.new_empty((*rows, b.shape[-1]), dtype=dtype)

    weights = rest[: spec.first_prologue_operand - 1 : spec.operands_per_part]
    stores = [result(weights[0], torch_dtype(store.dtype)) for store in spec.epilogue.stores]
    sums = [a.new_empty(a.shape)] if spec.prologue and spec.prologue.adds_residual else []
    return [result(b, torch_dtype(spec.out_dtype)) for b in weights] + stores + sums


torch.library.register_fake(fused_gemm, _fake)
