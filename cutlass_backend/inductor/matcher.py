"""Recognises the GEMMs that our kernels can run, without changing the graph or adding a guard.

To support another op, write a reader for it and add it to `_READERS`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch
from torch._inductor import config
from torch._inductor.virtualized import V
from torch.fx import Node, map_arg
from torch.nn.functional import ScalingType
from torch.utils._pytree import tree_leaves

from cutlass_backend import ops
from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.inductor.compressed import (
    SEMI_STRUCTURED_OPS,
    QuantisedWeight,
    check_semi_structured,
    is_quantised,
    read_quantised_weight,
    semi_structured_as_linear,
    with_scales_and_bias,
)
from cutlass_backend.inductor.fused_op import FusedSpec, Pattern, fused_gemm
from cutlass_backend.inductor.specs import (
    OTHER_SCALES,
    Matrix,
    addmm_epilogue,
    check_activations,
    check_supported,
    epilogue_input,
    grouped_mm_spec,
    matrix,
    mm_spec,
    problem_of,
    scaled_mm_spec,
    weight_layout,
)
from cutlass_backend.inductor.views import ResultView, View, aten, hints, same_sizes, value
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.operands import dtype_of, output_size, weight_type_of
from cutlass_backend.spec import Epilogue, GemmSpec, Problem, WeightFormat
from cutlass_backend.spec.tensors import Part, scale_blocks

Arguments = Mapping[str, Any]  # by their names in the op's schema, with a `Matrix` for each tensor
Reading = tuple[GemmSpec, list[Matrix]]  # the spec, and the operands in a kernel's order
_MAX_DECODING_M = 64  # for horizontal fusion and prologues
_BLOCK_RECIPES = [[ScalingType.BlockWise1x128.value], [ScalingType.BlockWise128x128.value]]


@dataclass(frozen=True)
class MatchedGemm:
    """A GEMM in the FX graph that our kernels can run, with any nodes after it that count as part of it."""

    node: Node
    fused: FusedSpec
    operands: list[View]  # in a kernel's order; `a` may have more dimensions
    result: Node  # the last node that the match covers
    result_view: ResultView  # how `result` is reshaped from the GEMM's output
    was_column_major: bool = False  # whether the traced [M, N] result is, which only torch's 2:4 ops cause
    is_half: bool = False  # whether this is the left or right half of a wider GEMM

    @property
    def row_operands(self) -> list[View]:
        """Any scales of `a`, offsets and indices, in that order."""
        count = self.fused.gemm.row_operands
        return self.operands[1 + self.fused.spec.weight_operands :][:count] if count else []

    @property
    def offsets(self) -> View | None:
        return self.row_operands[self.fused.gemm.block_scaled] if self.fused.gemm.has_offsets else None

    @property
    def extents(self) -> list[Any]:
        """The result's: [batches,] M and N."""
        if self.fused.gemm.has_offsets:
            return list(output_size(self.fused.spec, [view.value for view in self.operands]))
        rows, n = self.operands[0].value.shape[:-1], self.operands[1].value.shape[-1]
        return [*rows, n] if self.fused.gemm.batched else [prod(rows), n]

    @property
    def problem(self) -> Problem:
        """The sizes, with each symbol replaced by its hint."""
        groups = self.operands[1].value.shape[:1] if self.fused.gemm.grouped else ()
        *batch, m, n, k = hints([*groups, *self.extents, self.operands[0].value.shape[-1]])
        parts = self.fused.parts or [1]
        return Problem(m, n // parts[0] * sum(parts), k, *batch)

    @property
    def may_decode(self) -> bool:
        """Whether M is small. A symbolic M counts as its hint, but always as small in an AOTInductor package."""
        return self.problem.m <= _MAX_DECODING_M or (bool(V.aot_compilation) and not isinstance(self.extents[-2], int))

    @property
    def activations(self) -> tuple[tuple[Node, str], ...]:
        """A key that is equal for GEMMs with the same `a`, and the same scales and routing of it."""
        return tuple(view.identity for view in [self.operands[0], *self.row_operands])

    def check(self) -> None:
        """Raises UnsupportedError unless one of our kernels can run it."""
        check_supported(self.fused.spec, self.problem, gpu_of(value(self.result).device))


class Reader(NamedTuple):
    """How to read one op. Both functions raise UnsupportedError with the reason."""

    # From the arguments and the result's dtype alone, so it serves both FX nodes and ATen's autotune choices.
    from_arguments: Callable[[Arguments, torch.dtype], Reading] | None = None
    # For a quantised or 2:4 weight, whose scales, bias and transposes are in the nodes around the op.
    from_graph: Callable[[Node], MatchedGemm] | None = None
    aten_choice: str | None = None  # the name of ATen's choice when Inductor autotunes the op
    a_index: int = 0  # the position of `a` among the tensors; `b` follows it


def match_gemm(node: Any) -> MatchedGemm:
    """Reads a call to one of `GEMM_OPS`, or to `fused_gemm`. Raises UnsupportedError with the reason."""
    if node.target is fused_gemm:
        operands, text, was_column_major = node.args
        result = min(node.users, key=lambda user: user.args[1])
        return MatchedGemm(node, FusedSpec.loads(text), [*map(View, operands)], result, ResultView(), was_column_major)
    reader = _READERS[node.target]
    if reader.from_graph and has_compressed_weight(node):
        return reader.from_graph(node)
    assert reader.from_arguments
    args, kwargs = map_arg((node.args, node.kwargs), _as_matrix)
    spec, matrices = reader.from_arguments(_by_name(node.target, args, kwargs), value(node).dtype)
    pattern = Pattern.PACKED if node.target is ops.gemm else Pattern.DENSE
    views = [View(x.source) for x in matrices]
    if spec.block_scaled and node.target is aten._scaled_mm_v2.default:
        views[2] = _without_padding(views[2], views[0].value.shape[1])
    return MatchedGemm(node, FusedSpec(pattern, spec), views, node, ResultView())


def read_aten_choice(name: str, inputs: Sequence[Matrix], kwargs: Arguments, out_dtype: torch.dtype) -> Reading:
    """Reads the call that one of `ATEN_CHOICES` would make. Raises UnsupportedError with the reason."""
    for op, reader in _READERS.items():
        if reader.aten_choice == name and reader.from_arguments:
            return reader.from_arguments(_by_name(op, inputs, kwargs), out_dtype)
    raise UnsupportedError("there are no kernels for this op")


def has_compressed_weight(node: Any) -> bool:
    """Whether a call to one of `GEMM_OPS` is an ATen op with a quantised or 2:4 weight."""
    reader = _READERS[node.target]
    return bool(reader.from_graph) and (not reader.from_arguments or is_quantised(node.args[-1]))


def factors(node: Any) -> list[torch.Tensor] | None:
    """The traced `a` and `b`, whether or not we can multiply them. None if the op does not take them as matrices."""
    if not (reader := _READERS.get(node.target)) or not reader.from_arguments:
        return None
    tensors = tree_leaves(list(arguments_of(node).values()))
    return [value(x) for x in tensors[reader.a_index : reader.a_index + 2]]


def arguments_of(node: Any) -> Arguments:
    return _by_name(node.target, node.args, node.kwargs)


def _as_matrix(node: Node) -> Any:
    return matrix(value(node), node) if torch.is_tensor(value(node)) else node


def _by_name(op: Any, args: Sequence[Any], kwargs: Arguments) -> Arguments:
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def _read_mm(given: Arguments, out_dtype: torch.dtype) -> Reading:
    *bias, a, b = (x for x in given.values() if isinstance(x, Matrix))
    spec = mm_spec(a, b, *bias, out_dtype=out_dtype, alpha=given.get("alpha", 1), beta=given.get("beta", 1))
    return spec, [a, b, *bias[: len(spec.epilogue.inputs)]]


def _read_grouped_mm(given: Arguments, out_dtype: torch.dtype) -> Reading:
    a, b, offsets = given["self"], given["mat2"], given["offs"]
    if given["bias"] is not None:
        raise UnsupportedError("torch defines no bias for it")
    if offsets is None:
        return mm_spec(a, b, out_dtype=out_dtype), [a, b]
    return grouped_mm_spec(a, b, offsets, out_dtype=out_dtype), [a, b, offsets]


def _read_scaled_mm(given: Arguments, out_dtype: torch.dtype) -> Reading:
    if given.get("scale_result") is not None:
        raise UnsupportedError("our kernels do not apply scale_result")
    operands = [given[name] for name in ("self", "mat2", "scale_a", "scale_b", "bias") if given[name]]
    spec = scaled_mm_spec(*operands, out_dtype=out_dtype, use_fast_accum=given["use_fast_accum"])
    if spec.block_scaled:
        operands[2:4] = given["scale_b"], given["scale_a"]
    return spec, operands


def _read_scaled_mm_v2(given: Arguments, out_dtype: torch.dtype) -> Reading:
    scalings = [[ScalingType.TensorWise.value], [ScalingType.RowWise.value]]
    recipes = [list(given[f"recipe_{x}"]) for x in "ab"]
    is_known = recipes == _BLOCK_RECIPES or all(recipe in scalings for recipe in recipes)
    if not is_known or any(any(given[f"swizzle_{x}"]) for x in "ab"):
        raise UnsupportedError(OTHER_SCALES)
    if list(given["contraction_dim"]) not in ([], [1, 0], [-1, -2]):
        raise UnsupportedError("it contracts other dimensions than a matmul does")
    a_scales, b_scales = given["scale_a"][0], given["scale_b"][0]
    if recipes == _BLOCK_RECIPES:
        blocks = min(b_scales.size[0], scale_blocks(given["self"].size[1]))
        b_scales = b_scales._replace(size=[blocks, *b_scales.size[1:]])
    return _read_scaled_mm({**given, "scale_a": a_scales, "scale_b": b_scales}, out_dtype)


def _without_padding(b_scales: View, k: int | torch.SymInt) -> View:
    """`_scaled_mm_v2` takes the block scales of `b` with their rows padded to a multiple of four."""
    if not isinstance(k, int):
        raise UnsupportedError("it has padded block scales, and K is symbolic")
    return b_scales.then(aten.slice.Tensor, 0, 0, scale_blocks(k))


def _read_our_gemm(given: Arguments, _out_dtype: torch.dtype) -> Reading:
    """The op carries its spec. Only the layout of `b` is read, since activations and scales can be copied."""
    (a, b, *rest), spec = given["tensors"], ops.loads(given["spec"])
    routing = Part(spec, [b, *rest], slice(None))
    if not spec.operands:
        check_activations(a)
        spec = spec.replace(b_layout=weight_layout(b))
    check_supported(spec, problem_of(a, b, routing.offsets, routing.indices), gpu_of(a.device))
    return spec, given["tensors"]


def _match_dequantize_mm(node: Any) -> MatchedGemm:
    *bias, a, b = node.args
    if any(factor != 1 for factor in node.kwargs.values()):
        raise UnsupportedError("with a quantised weight, alpha and beta must be 1")
    weight = read_quantised_weight(b)
    pattern = Pattern.SCALED_BEFORE if weight.scales else Pattern.SCALED_AFTER
    return _match_quantised(node, pattern, View(a), weight, View.without_casts(bias[0]) if bias else None)


def _match_int8pack_mm(node: Any) -> MatchedGemm:
    a, codes, scales = node.args
    weight = QuantisedWeight(View(codes).then(aten.permute.default, [1, 0]), View(scales))
    return _match_quantised(node, Pattern.INT8PACK, View(a), weight, None)


def _match_quantised(node: Node, pattern: Pattern, a: View, weight: QuantisedWeight, bias: View | None) -> MatchedGemm:
    if config.emulate_precision_casts:
        raise UnsupportedError("emulate_precision_casts asks for eager's roundings, and our kernels round only once")
    (codes, scales, group_size), bias, result, result_view = with_scales_and_bias(node, a.value.dtype, weight, bias)
    check_activations(a.value)
    if codes.value.dtype == torch.uint8:  # which means two int4 codes only in our own op
        raise UnsupportedError(f"there are no kernels for weights of {torch.uint8}")
    try:
        scale_dtype = dtype_of(scales.value.dtype) if scales else None
        weights = WeightFormat(weight_type_of(codes.value.dtype), scale_dtype=scale_dtype, group_size=group_size)
    except SpecError as error:
        raise UnsupportedError(str(error)) from None
    operands = [a, codes, *filter(None, [scales, bias])]
    spec = _compressed_spec(operands, addmm_epilogue(_bias_input(bias)), weights=weights)
    matched = MatchedGemm(node, FusedSpec(pattern, spec), operands, result, result_view)
    matched.check()
    if scales and group_size and not same_sizes(scales.value.shape[1:], codes.value.shape[1:]):
        raise UnsupportedError("the channels share their grouped scales")
    return matched


def _match_semi_structured_mm(node: Any) -> MatchedGemm:
    *addend, values, metadata, dense = node.args
    check_semi_structured(value(values), value(metadata), dense)
    a, result, is_transposed = semi_structured_as_linear(node)
    alpha, beta = node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
    bias = View(addend[0]) if addend and beta != 0 else None
    operands = [a, View(values).then(aten.permute.default, [1, 0]), View(metadata), *filter(None, [bias])]
    epilogue = addmm_epilogue(_bias_input(bias), alpha=alpha, beta=beta)
    fused = FusedSpec(Pattern.SEMI_STRUCTURED, _compressed_spec(operands, epilogue, sparse=True, semi_structured=True))
    was_column_major = hints(value(result).stride())[0 if is_transposed else 1] != 1
    matched = MatchedGemm(node, fused, operands, result, ResultView(None, (1, 0) * is_transposed), was_column_major)
    matched.check()
    return matched


def _bias_input(bias: View | None) -> Epilogue | None:
    return epilogue_input(0, matrix(bias.value)) if bias else None


def _compressed_spec(operands: Sequence[View], epilogue: Epilogue, **weight_format: Any) -> GemmSpec:
    """Activations and scales may have any layout, since they can be copied."""
    a, b, *others = (view.value for view in operands)
    if any(x.device != a.device for x in others):
        raise UnsupportedError("the scales, the metadata or the bias are on another device")
    return GemmSpec(dtype_of(a.dtype), b_layout=weight_layout(matrix(b)), epilogue=epilogue, **weight_format)


_READERS: dict[Any, Reader] = {
    aten.mm.default: Reader(_read_mm, _match_dequantize_mm, "mm"),
    aten.bmm.default: Reader(_read_mm, _match_dequantize_mm, "bmm"),
    aten.addmm.default: Reader(_read_mm, _match_dequantize_mm, "addmm", a_index=1),
    aten.baddbmm.default: Reader(_read_mm, aten_choice="baddbmm", a_index=1),
    aten.mm.dtype: Reader(_read_mm, aten_choice="mm_dtype"),
    aten.bmm.dtype: Reader(_read_mm, aten_choice="bmm_dtype"),
    aten._int_mm.default: Reader(_read_mm, aten_choice="_int_mm"),
    aten._grouped_mm.default: Reader(_read_grouped_mm, aten_choice="_grouped_mm"),
    aten._scaled_mm.default: Reader(_read_scaled_mm, aten_choice="_scaled_mm"),
    aten._scaled_mm_v2.default: Reader(_read_scaled_mm_v2),
    aten._weight_int8pack_mm.default: Reader(from_graph=_match_int8pack_mm),
    **dict.fromkeys(SEMI_STRUCTURED_OPS, Reader(from_graph=_match_semi_structured_mm)),
    ops.gemm: Reader(_read_our_gemm),
}
GEMM_OPS = list(_READERS)
# The last has no reader. It is listed so that the log and the report say that it was declined.
ATEN_CHOICES = [*(x.aten_choice for x in _READERS.values() if x.aten_choice), "_mm_plus_mm"]
