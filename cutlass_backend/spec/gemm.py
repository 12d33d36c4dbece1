"""What to compute, at which size, on which GPU."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cutlass_backend.errors import SpecError, require_type
from cutlass_backend.spec.epilogue import MAX_INPUTS, Accumulator, Epilogue
from cutlass_backend.spec.sparsity import kept_values
from cutlass_backend.spec.tags import Arch, DType, Layout, WeightType
from cutlass_backend.spec.weights import WeightFormat

ALIGNMENT_BYTES = 16  # TMA's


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
    ) -> None:
        require_type("epilogue", epilogue, Epilogue)
        indices = [node.index for node in epilogue.inputs]
        if indices != list(range(len(indices))):
            raise SpecError(f"epilogue inputs must be numbered from 0, each with one type; got {indices}")
        if weights is not None:
            require_type("weights", weights, WeightFormat)
            if sparse or operands:
                raise SpecError("`weights` cannot be combined with `sparse` or `operands`")
        require_type("sparse", sparse, bool)
        require_type("fast_accumulation", fast_accumulation, bool)
        if fast_accumulation and not operands:
            raise SpecError("fast_accumulation is for 8-bit operands")
        require_type("semi_structured", semi_structured, bool)
        if semi_structured and (operands or not sparse):
            raise SpecError("semi_structured is for sparse weights of 16 bits")
        if type(alignment) is not int or alignment not in (2, 4, 8, ALIGNMENT_BYTES):
            raise SpecError(f"alignment must be 2, 4, 8 or 16 bytes, not {alignment!r}")
        layouts = {"a_layout": Layout(a_layout), "b_layout": Layout(b_layout)}
        vars(self).update(dtype=DType(dtype), **layouts, epilogue=epilogue, weights=weights, sparse=sparse)
        vars(self).update(operands=WeightType(operands) if operands else None, fast_accumulation=fast_accumulation)
        vars(self).update(semi_structured=semi_structured, alignment=alignment)
        if self.side_operands + len(indices) > MAX_INPUTS:
            raise SpecError(f"scales, zeros, metadata and epilogue inputs must number at most {MAX_INPUTS}")

    @property
    def side_operands(self) -> int:
        """How many operands stand between `b` and the epilogue's inputs."""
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
        data = {**vars(self), "epilogue": self.epilogue.to_json(), "weights": self.weights and vars(self.weights)}
        if self.alignment == ALIGNMENT_BYTES:
            del data["alignment"]
        return {key: value for key, value in data.items() if value not in (None, False)}

    @staticmethod
    def from_json(data: dict[str, Any]) -> GemmSpec:
        weights = WeightFormat(**data["weights"]) if "weights" in data else None
        return GemmSpec(**{**data, "epilogue": Epilogue.from_json(data["epilogue"]), "weights": weights})


class Problem(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


@dataclass(frozen=True)
class Gpu:
    """What ranking needs to know about a device. The defaults are an H100 SXM's."""

    arch: Arch = Arch.SM90
    sms: int = 132
    peak_bytes_per_us: float = 3.35e6
    shared_bytes: int = 232_448  # that one CTA can have

    @staticmethod
    def typical(arch: Arch) -> Gpu:
        """An H100 or an A100, for when there is no GPU to ask."""
        return Gpu() if arch is Arch.SM90 else Gpu(arch, 108, 2.04e6, 166_912)

    @staticmethod
    def portable(arch: Arch) -> Gpu:
        """The same, with no more shared memory than every GPU that runs the arch's kernels has."""
        return Gpu() if arch is Arch.SM90 else replace(Gpu.typical(arch), shared_bytes=101_376)
