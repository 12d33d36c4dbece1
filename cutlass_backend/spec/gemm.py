"""What to compute, at which size, on which GPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from math import gcd
from typing import Any, NamedTuple

from cutlass_backend.errors import SpecError, require_type
from cutlass_backend.spec.epilogue import MAX_INPUTS, ROUNDINGS, Accumulator, Call, Epilogue, check_node, substitute
from cutlass_backend.spec.formats import SCALE_BLOCK, WeightFormat, kept_values
from cutlass_backend.spec.prologue import Prologue
from cutlass_backend.spec.tags import (
    Arch,
    Broadcast,
    DType,
    Layout,
    SpecialType,
    Tag,
    WeightType,
    Zeros,
    dtype_or,
    quoted,
    reading,
    word,
)

ALIGNMENT_BYTES = 16  # TMA's
MAX_EXTENT = 2**31 - 1 - 4096  # as in abi.h
MAX_OPERANDS = 16  # as in abi.h
MAX_PARTS = 3
MAX_GROUPS = 1024  # a warp searches them in two steps of 32
MAX_SHARED_BYTES = 232_448  # that one CTA can have on sm90 and sm100
_LEAST_SHARED_BYTES = 101_376  # on sm86, sm89 and sm120

ElementType = DType | WeightType | SpecialType


class Kind(Tag):
    PLAIN = "plain"
    BATCHED = "batched"  # every tensor has a first dimension
    GROUPED = "grouped"  # runs of rows, each with a weight of its own
    GROUPED_K = "grouped_k"  # runs along K, each with a result of its own


class Sparsity(Tag):
    """Whether an operand keeps only two of every four values along K, and if so the layout of its metadata."""

    DENSE = "dense"
    SM90 = "sm90"  # CUTLASS 3.x's, which our sm80 kernel reads too
    SM80 = "sm80"  # CUTLASS 2.x's, as in torch's SparseSemiStructuredTensorCUTLASS


@dataclass(frozen=True)
class Operand:
    """How `a` or `b` is stored. Its scales, zeros and metadata are tensors of their own."""

    dtype: ElementType
    layout: Layout
    alignment: int = ALIGNMENT_BYTES  # in bytes, of the start of each row or column
    scale_dtype: DType | None = None
    scale_block: tuple[int | None, int] = (None, 1)  # the values along K, and along M or N, that share a scale
    zeros: Zeros = Zeros.NONE
    sparsity: Sparsity = Sparsity.DENSE
    is_gathered: bool = False  # whether its rows are picked by a tensor of indices

    @property
    def extra_tensors(self) -> int:
        """How many of scales, zeros and metadata it has."""
        return (self.scale_dtype is not None) + (self.zeros is not Zeros.NONE) + (self.sparsity is not Sparsity.DENSE)


@dataclass(frozen=True, init=False)
class GemmSpec:
    """`out = epilogue(a[M, K] @ b[K, N], *inputs)`, with a row-major `out`. Sizes are not part of it.

    It is a kind, two operands and an epilogue, made from these keywords. Each can be read back as an attribute.

    - `a_layout`, `b_layout`: the defaults are those of a linear layer, where `b` is `weight.T`.
    - `alignment`: each row or column of `a` and `b` starts on a multiple of this many bytes.
    - `weights`: `b` is quantised, and `a` stays in `dtype` (W4A16 or W8A16).
    - `operands`: `a` and `b` are both of this 8-bit type (W8A8), and only `out` is of `dtype`. Products are summed in
      fp32, or with `fast_accumulation` in the tensor cores' 14 bits or so. `e5m2` names an operand in that FP8 type.
    - `sparse`: `b` is 2:4. With `semi_structured`, its metadata is laid out as in torch's CUTLASS 2:4 tensor.
    - `tf32`: fp32 operands are rounded to TF32.
    - `out_dtype`: a result in another type than `a`; "int32" gives the exact sums of int8 products.
    - `batched`: every tensor has a first dimension.
    - `parts`: horizontal fusion. Up to three weights share `a`, and divide N in these proportions.
    - `grouped`: the rows are sorted into groups, as by a mixture of experts, and int32 `offsets` say where each ends.
      Weights, and row and scalar inputs, have a first dimension of groups. Rows past the last offset are not written.
    - `gathered`: row i of a grouped GEMM is row `indices[i]` of `a`, of its scales and of any column input.
    - `grouped_k`: the offsets divide K instead, as in the gradient of grouped weights. `out` is [groups, M, N].
    - `block_scaled`: FP8 operands have fp32 scales: one for each 128x128 block of `b`, and each 1x128 group of `a`.
    - `prologue`: a residual add, an RMSNorm or quantising, applied to each row of `a` first.

    A kernel takes its tensors in this order: `a`; `b` and its scales, zeros or metadata; the same for the second weight
    of a gated GEMM; the scales of `a`, the offsets and the indices; the epilogue's inputs; and the matrices that it
    stores. With `parts`, all that follows `a` repeats. Last come any prologue's weight, residual and sum.
    """

    kind: Kind
    a: Operand
    b: Operand
    epilogue: Epilogue
    out_dtype: DType | SpecialType
    fast_accumulation: bool
    parts: tuple[int, ...]
    prologue: Prologue | None

    def __init__(
        self,
        dtype: DType | str,
        *,
        a_layout: Layout | str = Layout.ROW,
        b_layout: Layout | str = Layout.COLUMN,
        epilogue: Epilogue = Accumulator(),
        weights: WeightFormat | None = None,
        sparse: bool = False,
        operands: WeightType | str | None = None,
        fast_accumulation: bool = False,
        semi_structured: bool = False,
        alignment: int = ALIGNMENT_BYTES,
        e5m2: str | None = None,
        tf32: bool = False,
        out_dtype: DType | str | None = None,
        batched: bool = False,
        parts: Sequence[int] = (),
        grouped: bool = False,
        gathered: bool = False,
        grouped_k: bool = False,
        block_scaled: bool = False,
        prologue: Prologue | None = None,
    ) -> None:
        check_node("epilogue", epilogue)
        if weights is not None:
            require_type("weights", weights, WeightFormat)
        if prologue is not None:
            require_type("prologue", prologue, Prologue)
        switches = {"sparse": sparse, "fast_accumulation": fast_accumulation, "semi_structured": semi_structured}
        kinds = {"batched": batched, "grouped": grouped, "grouped_k": grouped_k}
        switches |= {"tf32": tf32, "gathered": gathered, "block_scaled": block_scaled}
        for name, switch in (switches | kinds).items():
            require_type(name, switch, bool)
        if type(alignment) is not int or alignment not in (2, 4, 8, ALIGNMENT_BYTES):
            raise SpecError(f"alignment must be 2, 4, 8 or 16 bytes, not {quoted(alignment)}")
        dtype, eight_bits = DType(dtype), None if operands is None else WeightType(operands)
        e5m2 = None if e5m2 is None else word(e5m2)
        out = dtype_or(SpecialType.INT32, dtype if out_dtype is None else out_dtype)
        is_exact = (dtype, eight_bits, epilogue) == (DType.FP32, WeightType.INT8, Accumulator())
        mistakes = {
            "`weights` cannot be combined with `sparse` or `operands`": weights and (sparse or eight_bits),
            "fast_accumulation is for 8-bit operands": fast_accumulation and not eight_bits,
            "semi_structured is for sparse weights of 16 bits": semi_structured and (eight_bits or not sparse),
            'e5m2 must be "a" or "b", and needs operands="fp8"': e5m2 is not None
            and (e5m2 not in ("a", "b") or eight_bits is not WeightType.FP8),
            "tf32 is for dense fp32 operands": tf32 and (dtype is not DType.FP32 or eight_bits or weights or sparse),
            'an int32 result needs dtype="fp32", operands="int8" and no epilogue': out is SpecialType.INT32
            and not is_exact,
            "with 8-bit operands, `dtype` is the result's": eight_bits and out not in (dtype, SpecialType.INT32),
            "a GEMM is at most one of batched, grouped and grouped_k": sum(kinds.values()) > 1,
            "only a grouped GEMM can be gathered": gathered and not grouped,
            'block_scaled needs operands="fp8", in e4m3, dense and without fast_accumulation': block_scaled
            and (eight_bits is not WeightType.FP8 or e5m2 or sparse or fast_accumulation),
        }
        if mistake := next((text for text, is_made in mistakes.items() if is_made), None):
            raise SpecError(mistake)

        def operand(name: str, layout: Layout | str) -> Operand:
            element = SpecialType.E5M2 if e5m2 == name else SpecialType.TF32 if tf32 else eight_bits or dtype
            return Operand(element, Layout(layout), alignment)

        a, b = operand("a", a_layout), operand("b", b_layout)
        if weights:
            b = Operand(weights.dtype, b.layout, alignment, weights.scale_dtype, (weights.group_size, 1), weights.zeros)
        elif sparse:
            b = replace(b, sparsity=Sparsity.SM80 if semi_structured else Sparsity.SM90)
        elif block_scaled:
            a = replace(a, scale_dtype=DType.FP32, scale_block=(SCALE_BLOCK, 1))
            b = replace(b, scale_dtype=DType.FP32, scale_block=(SCALE_BLOCK, SCALE_BLOCK))
        kind = next((Kind(name) for name, is_chosen in kinds.items() if is_chosen), Kind.PLAIN)
        vars(self).update(kind=kind, a=replace(a, is_gathered=gathered), b=b, epilogue=epilogue, out_dtype=out)
        vars(self).update(fast_accumulation=fast_accumulation, parts=_lowest_terms(parts), prologue=prologue)
        if flaw := self._flaw_in_operands():
            raise SpecError(flaw)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Ranking looks a spec up for every config."""
        return hash(tuple(getattr(self, each.name) for each in fields(self)))

    def __getstate__(self) -> dict[str, Any]:
        """Without cached values, since hashes differ between processes."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def replace(self, **changes: Any) -> GemmSpec:
        """A copy with some of the constructor's keywords changed."""
        return GemmSpec(**{name: getattr(self, name) for name in _KEYWORDS} | changes)

    @cached_property
    def dtype(self) -> DType:
        """The dtype of `a`, or of the result if the operands have 8 bits."""
        return next((x for x in (self.a.dtype, self.out_dtype) if isinstance(x, DType) and not self.tf32), DType.FP32)

    @cached_property
    def operands(self) -> WeightType | None:
        if self.a.dtype is SpecialType.E5M2:
            return WeightType.FP8
        return self.a.dtype if isinstance(self.a.dtype, WeightType) else None

    @cached_property
    def weights(self) -> WeightFormat | None:
        b = self.b
        if self.operands or not isinstance(b.dtype, WeightType):
            return None
        return WeightFormat(b.dtype, scale_dtype=b.scale_dtype, group_size=b.scale_block[0], zeros=b.zeros)

    @property
    def a_layout(self) -> Layout:
        return self.a.layout

    @property
    def b_layout(self) -> Layout:
        return self.b.layout

    @property
    def alignment(self) -> int:
        return self.a.alignment

    @property
    def sparse(self) -> bool:
        return self.b.sparsity is not Sparsity.DENSE

    @property
    def semi_structured(self) -> bool:
        return self.b.sparsity is Sparsity.SM80

    @property
    def e5m2(self) -> str | None:
        return "a" if self.a.dtype is SpecialType.E5M2 else "b" if self.b.dtype is SpecialType.E5M2 else None

    @property
    def tf32(self) -> bool:
        return self.a.dtype is SpecialType.TF32

    @property
    def batched(self) -> bool:
        return self.kind is Kind.BATCHED

    @cached_property
    def grouped(self) -> bool:
        return self.kind is Kind.GROUPED

    @cached_property
    def grouped_k(self) -> bool:
        return self.kind is Kind.GROUPED_K

    @property
    def has_offsets(self) -> bool:
        return self.grouped or self.grouped_k

    @property
    def gathered(self) -> bool:
        return self.a.is_gathered

    @cached_property
    def block_scaled(self) -> bool:
        return self.a.scale_dtype is not None

    @cached_property
    def is_compressed(self) -> bool:
        """Whether ATen would have to make `b` dense first."""
        return self.sparse or self.weights is not None

    def _flaw_in_operands(self) -> str | None:
        numbers = {"inputs": [x.index for x in self.epilogue.inputs], "stores": [x.index for x in self.epilogue.stores]}
        for kind, indices in numbers.items():
            if indices != list(range(len(indices))):
                return f"epilogue {kind} must be numbered from 0, each with one type; got {indices}"
        if self.parts and (self.gated or self.epilogue.stores):
            return "a GEMM in parts cannot be gated, or store intermediates"
        if self.batched and (self.weights or self.sparse or self.gated or self.parts):
            return "a batched GEMM has one dense weight"
        if self.block_scaled and (self.batched or self.parts):
            return "a block-scaled GEMM cannot be batched, or in parts"
        if self.grouped and self.sparse:
            return "the weights of a grouped GEMM cannot be 2:4"
        has_matrix = self.epilogue.stores or any(x.broadcast is Broadcast.FULL for x in self.epilogue.inputs)
        if self.grouped and (self.parts or has_matrix or self.out_dtype is SpecialType.INT32):
            return "a grouped GEMM has no parts, full inputs, stored intermediates or int32 result"
        is_bare = self.epilogue == Accumulator() and not (self.parts or self.is_compressed)
        if self.grouped_k and not (is_bare and self.operand_bytes == 2):
            return "a GEMM that is grouped along K has dense 16-bit operands, and no epilogue"
        if self.b.extra_tensors + len(self.epilogue.inputs) > MAX_INPUTS:
            return f"scales, zeros, metadata and epilogue inputs must number at most {MAX_INPUTS}"
        if self.has_partial_inputs and self.kind is not Kind.PLAIN:
            return "the inputs of a batched or grouped GEMM cannot broadcast over a part of M"
        if self.first_prologue_operand + (self.prologue.operands if self.prologue else 0) > MAX_OPERANDS:
            return f"a kernel takes at most {MAX_OPERANDS} operands"
        return self._flaw_in_prologue(self.prologue) if self.prologue else None

    def _flaw_in_prologue(self, prologue: Prologue) -> str | None:
        if self.kind is not Kind.PLAIN or self.operand_bytes != 2 or self.sparse or self.epilogue.stores:
            return "a GEMM with a prologue is plain, has 16-bit activations, and is not 2:4 and stores no intermediates"
        if prologue.quantizes and self.b.dtype not in (WeightType.INT8, WeightType.FP8):
            return "a prologue quantises only for int8 or fp8 weights"
        return None

    @cached_property
    def has_partial_inputs(self) -> bool:
        return any(x.broadcast.is_partial for x in self.epilogue.inputs)

    @cached_property
    def gated(self) -> bool:
        """Whether it has a second weight, of the same shape and format."""
        return Accumulator(1) in self.epilogue.nodes()

    @property
    def weight_operands(self) -> int:
        """How many operands the weights take, with their scales, zeros and metadata."""
        return (1 + self.gated) * (1 + self.b.extra_tensors)

    @property
    def row_operands(self) -> int:
        """How many of the scales of `a`, offsets and indices stand between the weights and the epilogue's inputs."""
        return self.block_scaled + self.has_offsets + self.gathered

    @property
    def operands_per_part(self) -> int:
        return self.weight_operands + self.row_operands + len(self.epilogue.inputs) + len(self.epilogue.stores)

    @property
    def quantizes_activations(self) -> bool:
        return bool(self.prologue and self.prologue.quantizes)

    @property
    def first_prologue_operand(self) -> int:
        """Its place among all tensors, or their number if there is no prologue."""
        return 1 + self.operands_per_part * len(self.parts or [1])

    def widths(self, n: int) -> list[int]:
        """The N of each part."""
        if self.parts and n % sum(self.parts):
            raise SpecError(f"N = {n} cannot be divided in the proportions {self.parts}")
        return [n // sum(self.parts) * part for part in self.parts] or [n]

    @property
    def hopper_feature(self) -> str | None:
        """The first feature of this spec that only lean sm90 kernels have."""
        features = {
            "groups along K": self.grouped_k,
            "block scales": self.block_scaled,
            "stored intermediates": self.epilogue.stores,
            "a batch": self.batched,
            "a prologue that quantises": self.quantizes_activations,
            "TF32": self.tf32,
            "e5m2": self.e5m2,
            f"a result in {self.out_dtype}": self.out_dtype is not self.dtype,
            "a bool input": any(x.dtype is SpecialType.BOOL for x in self.epilogue.inputs),
        }
        return next((name for name, is_used in features.items() if is_used), None)

    @property
    def operand_bytes(self) -> int:
        """The size of an element of `a`."""
        return 1 if self.operands else self.dtype.bytes

    def b_rows(self, k: int) -> int:
        """The extent of `b` along K, as it is stored."""
        return self.weights.code_bytes(k) if self.weights else kept_values(k) if self.sparse else k

    @cached_property
    def a_is_k_major(self) -> bool:
        return self.a_layout is Layout.ROW

    @property
    def b_is_k_major(self) -> bool:
        return self.b_layout is Layout.COLUMN

    def to_json(self) -> dict[str, Any]:
        data = {name: getattr(self, name) for name in _KEYWORDS}
        data |= {"epilogue": self.epilogue.to_json(), "weights": self.weights and vars(self.weights)}
        data["prologue"] = self.prologue and self.prologue.to_json()
        if self.alignment == ALIGNMENT_BYTES:
            del data["alignment"]
        if self.out_dtype is self.dtype:
            del data["out_dtype"]
        return {key: value for key, value in data.items() if value not in (None, False, ())}

    @staticmethod
    @reading("description of a GEMM")
    def from_json(data: dict[str, Any]) -> GemmSpec:
        weights = WeightFormat(**data["weights"]) if "weights" in data else None
        prologue = Prologue(**data["prologue"]) if "prologue" in data else None
        epilogue = Epilogue.from_json(data["epilogue"])
        return GemmSpec(**{**data, "epilogue": epilogue, "weights": weights, "prologue": prologue})


_KEYWORDS = (
    *("dtype", "a_layout", "b_layout", "epilogue", "weights", "sparse", "operands", "fast_accumulation"),
    *("semi_structured", "alignment", "e5m2", "tf32", "out_dtype", "batched", "parts"),
    *("grouped", "gathered", "grouped_k", "block_scaled", "prologue"),
)


@lru_cache(maxsize=1024)
def spellings(spec: GemmSpec) -> tuple[GemmSpec, ...]:
    """The spec, then the same without its roundings to bf16 or to fp16, which users may leave out of a name."""

    def without(rounding: str) -> GemmSpec:
        def change(node: Epilogue) -> Epilogue:
            return node.operands[0] if isinstance(node, Call) and node.function == rounding else node

        return spec.replace(epilogue=substitute(spec.epilogue, change))

    return tuple(dict.fromkeys([spec, *map(without, ROUNDINGS.values())]))


def _lowest_terms(parts: Sequence[int]) -> tuple[int, ...]:
    is_short = isinstance(parts, Sequence) and len(parts[: MAX_PARTS + 1]) in (0, *range(2, MAX_PARTS + 1))
    if not is_short or not all(type(part) is int and part > 0 for part in parts):
        raise SpecError(f"parts must be 2 to {MAX_PARTS} positive integers, not {quoted(parts)}")
    if sum(parts) > MAX_EXTENT:
        raise SpecError(f"parts must add up to at most {MAX_EXTENT}")
    return tuple(part // gcd(*parts) for part in parts)


class Problem(NamedTuple):
    """A GEMM's sizes. N is the result's, so it counts one weight of a gated GEMM, and all weights with `parts`.

    `batches` also counts groups. M, or with `grouped_k` K, is then that of all groups together.
    """

    m: int
    n: int
    k: int
    batches: int = 1

    def __str__(self) -> str:
        return "x".join(map(quoted, self[: 3 + (self.batches != 1)]))


@dataclass(frozen=True)
class Gpu:
    """What ranking needs to know about a device. The defaults are an H100 SXM's."""

    arch: Arch = Arch.SM90
    sms: int = 132
    peak_bytes_per_us: float = 3.35e6
    shared_bytes: int = MAX_SHARED_BYTES  # that one CTA can have

    @staticmethod
    def typical(arch: Arch) -> Gpu:
        """For when there is no GPU to ask. No GPU of the arch has more shared memory."""
        return _TYPICAL_GPUS[arch]

    @staticmethod
    def portable(arch: Arch) -> Gpu:
        """A typical GPU, with no more shared memory than every GPU that runs the arch's kernels has."""
        gpu = Gpu.typical(arch)
        return replace(gpu, shared_bytes=_LEAST_SHARED_BYTES) if arch is Arch.SM80 else gpu


_TYPICAL_GPUS = {
    Arch.SM80: Gpu(Arch.SM80, 108, 2.04e6, 166_912),  # A100
    Arch.SM90: Gpu(),
    Arch.SM100: Gpu(Arch.SM100, 148, 7.7e6, MAX_SHARED_BYTES),  # B200
    Arch.SM120: Gpu(Arch.SM120, 170, 1.79e6, _LEAST_SHARED_BYTES),  # RTX 5090
}
