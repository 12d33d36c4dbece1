"""What to compute, at which size, on which GPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from math import gcd
from typing import Any, NamedTuple

from cutlass_backend.errors import SpecError, require_type
from cutlass_backend.spec.config import MAX_SHARED_BYTES
from cutlass_backend.spec.epilogue import MAX_INPUTS, Accumulator, Epilogue, check_node
from cutlass_backend.spec.reading import reading
from cutlass_backend.spec.sparsity import kept_values
from cutlass_backend.spec.tags import Arch, DType, Layout, SpecialType, WeightType, dtype_or
from cutlass_backend.spec.text import quoted, word
from cutlass_backend.spec.weights import WeightFormat

ALIGNMENT_BYTES = 16  # TMA's
MAX_EXTENT = 2**31 - 1 - 4096  # as in abi.h
MAX_OPERANDS = 16  # as in abi.h
MAX_PARTS = 3


@dataclass(frozen=True, init=False)
class GemmSpec:
    """`out = epilogue(a[M, K] @ b[K, N], *inputs)`, with a row-major `out`.

    The default layouts are those of a linear layer, where `b` is `weight.T`.
    With `weights`, `b` is quantised, and its scales and zeros come before the epilogue's inputs.
    A `sparse` one holds two of every four values along K, and its metadata comes there.
    With `operands`, `a` and `b` are both of that 8-bit type, and only `out` is of `dtype`. Their products are summed
    in fp32, or with `fast_accumulation` in the tensor cores' 14 bits or so.
    The metadata of a `semi_structured` weight is laid out as in torch's `SparseSemiStructuredTensorCUTLASS`.
    Each line of `a` and `b` starts on a multiple of `alignment` bytes.
    `e5m2` names the one fp8 operand, "a" or "b", that is not e4m3. fp32 operands are rounded to TF32, and need `tf32`.
    `out_dtype` is for a result in another type than `a`; "int32" gives the exact sums of int8 products.
    A `batched` GEMM gives every operand a first dimension.

    The operands are `a`, `b` and its sides, a gated GEMM's second weight and its sides, the epilogue's inputs, and the
    matrices that it stores. With `parts`, N is divided in those proportions among weights that lie anywhere, and each
    part has its own of every operand after `a`.
    """

    dtype: DType
    a_layout: Layout
    b_layout: Layout
    epilogue: Epilogue
    weights: WeightFormat | None
    sparse: bool
    operands: WeightType | None
    fast_accumulation: bool
    semi_structured: bool
    alignment: int
    e5m2: str | None
    tf32: bool
    out_dtype: DType | SpecialType
    batched: bool
    parts: tuple[int, ...]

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
    ) -> None:
        check_node("epilogue", epilogue)
        if weights is not None:
            require_type("weights", weights, WeightFormat)
        switches = {"sparse": sparse, "fast_accumulation": fast_accumulation, "semi_structured": semi_structured}
        switches |= {"tf32": tf32, "batched": batched}
        for name, switch in switches.items():
            require_type(name, switch, bool)
        if type(alignment) is not int or alignment not in (2, 4, 8, ALIGNMENT_BYTES):
            raise SpecError(f"alignment must be 2, 4, 8 or 16 bytes, not {quoted(alignment)}")
        vars(self).update(dtype=DType(dtype), a_layout=Layout(a_layout), b_layout=Layout(b_layout), epilogue=epilogue)
        vars(self).update(weights=weights, operands=None if operands is None else WeightType(operands), **switches)
        vars(self).update(alignment=alignment, e5m2=None if e5m2 is None else word(e5m2), parts=_lowest_terms(parts))
        vars(self).update(out_dtype=dtype_or(SpecialType.INT32, dtype if out_dtype is None else out_dtype))
        if flaw := self._flaw_in_types() or self._flaw_in_operands():
            raise SpecError(flaw)

    def _flaw_in_types(self) -> str | None:
        if self.weights and (self.sparse or self.operands):
            return "`weights` cannot be combined with `sparse` or `operands`"
        if self.fast_accumulation and not self.operands:
            return "fast_accumulation is for 8-bit operands"
        if self.semi_structured and (self.operands or not self.sparse):
            return "semi_structured is for sparse weights of 16 bits"
        if self.e5m2 is not None and (self.e5m2 not in ("a", "b") or self.operands is not WeightType.FP8):
            return 'e5m2 must be "a" or "b", and needs operands="fp8"'
        if self.tf32 and (self.dtype is not DType.FP32 or self.operands or self.weights or self.sparse):
            return "tf32 is for dense fp32 operands"
        if self.out_dtype is SpecialType.INT32:
            if (self.dtype, self.operands, self.epilogue) != (DType.FP32, WeightType.INT8, Accumulator()):
                return 'an int32 result needs dtype="fp32", operands="int8" and no epilogue'
        elif self.operands and self.out_dtype is not self.dtype:
            return "with 8-bit operands, `dtype` is the result's"
        return None

    def _flaw_in_operands(self) -> str | None:
        numbers = {"inputs": [x.index for x in self.epilogue.inputs], "stores": [x.index for x in self.epilogue.stores]}
        for kind, indices in numbers.items():
            if indices != list(range(len(indices))):
                return f"epilogue {kind} must be numbered from 0, each with one type; got {indices}"
        if self.parts and (self.gated or self.epilogue.stores):
            return "a GEMM in parts cannot be gated, or store intermediates"
        if self.batched and (self.weights or self.sparse or self.gated or self.parts):
            return "a batched GEMM has one dense weight"
        if self.side_operands + len(self.epilogue.inputs) > MAX_INPUTS:
            return f"scales, zeros, metadata and epilogue inputs must number at most {MAX_INPUTS}"
        if 1 + self.operands_per_part * len(self.parts or [1]) > MAX_OPERANDS:
            return f"a kernel takes at most {MAX_OPERANDS} operands"
        return None

    @cached_property
    def gated(self) -> bool:
        """Whether it has a second weight, of the same shape and format."""
        return Accumulator(1) in self.epilogue.nodes()

    @property
    def weight_operands(self) -> int:
        """How many operands stand between `a` and the epilogue's inputs."""
        return (1 + self.gated) * (1 + self.side_operands)

    @property
    def operands_per_part(self) -> int:
        return self.weight_operands + len(self.epilogue.inputs) + len(self.epilogue.stores)

    def widths(self, n: int) -> list[int]:
        """The N of each part."""
        if self.parts and n % sum(self.parts):
            raise SpecError(f"N = {n} cannot be divided in the proportions {self.parts}")
        return [n // sum(self.parts) * part for part in self.parts] or [n]

    @property
    def hopper_feature(self) -> str | None:
        """The first thing that it asks for which only lean sm90 kernels have."""
        features = {
            "a second weight": self.gated or self.parts,
            "stored intermediates": self.epilogue.stores,
            "a batch": self.batched,
            "TF32": self.tf32,
            "e5m2": self.e5m2,
            f"a result in {self.out_dtype}": self.out_dtype is not self.dtype,
            "a bool input": any(x.dtype is SpecialType.BOOL for x in self.epilogue.inputs),
        }
        return next((name for name, is_used in features.items() if is_used), None)

    @property
    def side_operands(self) -> int:
        """How many scales, zeros and metadata follow a weight."""
        return self.weights.side_operands if self.weights else int(self.sparse)

    @property
    def operand_bytes(self) -> int:
        """Of an element of `a`."""
        return 1 if self.operands else self.dtype.bytes

    def b_rows(self, k: int) -> int:
        """The extent of `b` along K, as it is stored."""
        return self.weights.code_bytes(k) if self.weights else kept_values(k) if self.sparse else k

    @property
    def a_is_k_major(self) -> bool:
        return self.a_layout is Layout.ROW

    @property
    def b_is_k_major(self) -> bool:
        return self.b_layout is Layout.COLUMN

    def to_json(self) -> dict[str, Any]:
        data = {field.name: getattr(self, field.name) for field in fields(self)}
        data |= {"epilogue": self.epilogue.to_json(), "weights": self.weights and vars(self.weights)}
        if self.alignment == ALIGNMENT_BYTES:
            del data["alignment"]
        if self.out_dtype is self.dtype:
            del data["out_dtype"]
        return {key: value for key, value in data.items() if value not in (None, False, ())}

    @staticmethod
    @reading("description of a GEMM")
    def from_json(data: dict[str, Any]) -> GemmSpec:
        weights = WeightFormat(**data["weights"]) if "weights" in data else None
        return GemmSpec(**{**data, "epilogue": Epilogue.from_json(data["epilogue"]), "weights": weights})


def _lowest_terms(parts: Sequence[int]) -> tuple[int, ...]:
    is_short = isinstance(parts, Sequence) and len(parts[: MAX_PARTS + 1]) in (0, *range(2, MAX_PARTS + 1))
    if not is_short or not all(type(part) is int and part > 0 for part in parts):
        raise SpecError(f"parts must be 2 to {MAX_PARTS} positive integers, not {quoted(parts)}")
    if sum(parts) > MAX_EXTENT:
        raise SpecError(f"parts must add up to at most {MAX_EXTENT}")
    return tuple(part // gcd(*parts) for part in parts)


class Problem(NamedTuple):
    """N is the result's: that of one weight of a gated GEMM, and of all parts together."""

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
        """An H100 or an A100, for when there is no GPU to ask."""
        return Gpu() if arch is Arch.SM90 else Gpu(arch, 108, 2.04e6, 166_912)

    @staticmethod
    def portable(arch: Arch) -> Gpu:
        """The same, with no more shared memory than every GPU that runs the arch's kernels has."""
        return Gpu() if arch is Arch.SM90 else replace(Gpu.typical(arch), shared_bytes=101_376)
