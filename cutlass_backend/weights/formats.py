"""The table of weight formats. Each says which plain tensors it stores, how it is saved, and how to multiply by it.

The stored tensors are called parts. Their names, shapes and padding are a released file format.
Dynamo traces `linear` and all that it calls, and eager decoding is bound by the time spent there.
"""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple, cast

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn import functional

from cutlass_backend import ops
from cutlass_backend.errors import FormatError, SpecError, UnsupportedError
from cutlass_backend.runtime import compressed
from cutlass_backend.runtime.evaluation import activate
from cutlass_backend.runtime.operands import TORCH_DTYPES
from cutlass_backend.spec import GemmSpec, WeightFormat, Zeros
from cutlass_backend.spec.formats import (
    ATOM_CHANNELS,
    INT4_CHUNK,
    METADATA_BYTES,
    SCALE_BLOCK,
    kept_values,
    metadata_shape,
)
from cutlass_backend.spec.tensors import scale_blocks
from cutlass_backend.weights import activations

Parts = dict[str, Tensor]
Header = dict[str, Any]

# Rows are padded so that TMA can read each of them.
CODE_PITCH = 16  # in bytes
PITCH = 8  # in scales, zeros or kept values

# Each weight is saved in the oldest version that can describe its parts, so that older releases can open it.
_QUANTIZED_VERSION, _W8A8_VERSION = 1, 2
_METADATA_VERSION = 3  # 2:4 weights have the kernels' metadata, where earlier versions have positions
NEWEST_VERSION = _BLOCKS_VERSION = _EXPERTS_VERSION = 4  # scales for blocks, or an order for each expert
_SPARSE_HEADER = {"version": _METADATA_VERSION, "sparsity": "2:4", "metadata": "sm90"}
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in ops.FLOAT_DTYPES}
_META = torch.device("meta")


class OpCall(NamedTuple):
    """One of our ops, with its arguments. The activations are the first tensor, and the bias is the last.

    In W8A8, the activations' scales are the fourth.
    """

    op: Any
    describe: ops.Describe
    tensors: tuple[Any, ...]
    options: tuple[Hashable, ...]


class Blocking(NamedTuple):
    """How a part follows N or K: each block of `values` rows or columns takes `elements` along the part's `axis`."""

    axis: int
    values: int
    elements: int

    def length(self, values: int) -> int:
        return -(-values // self.values) * self.elements


SCALES_AND_ZEROS = ("scales", "points", "offsets")  # these are [groups, N], and share one dtype
_ALONG_N = {
    **dict.fromkeys(("codes", "kept"), Blocking(0, 1, 1)),
    **dict.fromkeys(SCALES_AND_ZEROS, Blocking(1, PITCH, PITCH)),
    "metadata": Blocking(1, ATOM_CHANNELS, ATOM_CHANNELS * METADATA_BYTES),
}
_METADATA_ALONG_K = Blocking(0, 8 * METADATA_BYTES, 1)


@dataclass(frozen=True)
class Format(ABC):
    """An [N, K] weight's format. It holds what the parts themselves do not tell."""

    n: int
    k: int

    PARTS: ClassVar[tuple[str, ...]]  # every weight has the first, and may lack some of the others
    SAVED_AS: ClassVar[dict[str, str]] = {}  # the parts that files hold under another name
    FALLBACK: ClassVar[str] = "a quantised weight is dequantised"

    @abstractmethod
    def operands(self, parts: Parts, dtype: torch.dtype | None = None) -> tuple[Any, ...]:
        """The weight's arguments to its op, as views that leave out the padding."""

    @abstractmethod
    def multiply(self, parts: Parts, rows: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        """`activation(rows @ W.T + bias)`, in the dtype of `rows`."""

    def single_call(self, parts: Parts, rows: Tensor, bias: Tensor | None) -> OpCall | None:
        """All that `multiply` does, if that is one op on these same rows.

        In W8A8 it has empty tensors in place of their codes and scales.
        """
        return None

    def gemm(self, parts: Parts, dtype: torch.dtype, bias: Tensor | None) -> tuple[GemmSpec, int]:
        """The spec and the K of what `multiply` runs on rows of that dtype."""
        call = self._op_call(parts, parts[self.PARTS[0]].new_empty((0, self.k), dtype=dtype), bias)
        return call.describe(*call.tensors, *call.options)[0], call.tensors[0].shape[1]

    @abstractmethod
    def _op_call(self, parts: Parts, rows: Tensor, bias: Tensor | None) -> OpCall: ...

    def multiply_in_torch(self, parts: Parts, x: Tensor, bias: Tensor | None) -> Tensor:
        """`x @ W.T + bias` as `multiply` defines it, in ops that vmap and forward-mode autograd have rules for."""
        return functional.linear(x, self.to_dense(parts, x.dtype), bias)

    @abstractmethod
    def to_dense(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        """W as a plain [N, K] tensor, in any layout."""

    @abstractmethod
    def describe(self, parts: Parts) -> str:
        """The same for two weights only if one can be loaded into the other."""

    @abstractmethod
    def header(self, parts: Parts, dtype: torch.dtype) -> Header:
        """What is saved as JSON beside the parts."""

    @classmethod
    @abstractmethod
    def from_header(cls, header: Header, saved: Parts) -> tuple[Format, Parts, torch.dtype] | None:
        """The format, the saved parts that it calls for as meta tensors, and the dtype; or None for another format."""

    def blockings(self, parts: Parts, dim: int) -> dict[str, Blocking]:
        """How each part follows the weight's N (0) or K (1). A part that is left out serves every slice whole."""
        blockings = self._along_k(parts) if dim else _ALONG_N
        return {name: blocking for name, blocking in blockings.items() if name in parts}

    @abstractmethod
    def _along_k(self, parts: Parts) -> dict[str, Blocking]: ...

    def from_saved(self, saved: Parts) -> Parts:
        return saved

    def to_saved(self, parts: Parts) -> Parts:
        return {self.SAVED_AS.get(name, name): part for name, part in parts.items()}


@dataclass(frozen=True)
class Quantized(Format):
    """int4, int8 or FP8 codes, for activations that stay in 16 bits (W4A16 and W8A16).

    `order` permutes K. In the stacked rows of several experts it is [experts, K], since each has its own.
    """

    group_size: int | None = None

    PARTS = ("scales", "codes", "points", "offsets", "order")

    def weight_format(self, parts: Parts) -> WeightFormat:
        codes, scales = parts["codes"].dtype, parts["scales"].dtype
        return ops.weight_format(codes, scales, "points" in parts, "offsets" in parts, self.group_size)

    def allocate(self, weights: WeightFormat, device: torch.device) -> Parts:
        """Codes as [N, bytes], and scales and zeros as [groups, N], all zero."""
        assert weights.scale_dtype
        width, dtype = weights.code_bytes(self.k), TORCH_DTYPES[weights.scale_dtype]
        codes = torch.zeros(
            self.n, width + -width % CODE_PITCH, dtype=compressed.CODE_DTYPES[weights.dtype], device=device
        )
        names = ["scales"] if weights.zeros is Zeros.NONE else ["scales", f"{weights.zeros}s"]
        shape = weights.groups(self.k), self.n + -self.n % PITCH
        return {"codes": codes} | {name: torch.zeros(shape, dtype=dtype, device=device) for name in names}

    def operands(self, parts: Parts, dtype: torch.dtype | None = None) -> tuple[Any, ...]:
        codes, by_group = parts["codes"], [parts["scales"], parts.get("points"), parts.get("offsets")]
        if self.k % CODE_PITCH and codes.dtype != torch.uint8:
            codes = codes[:, : self.k]
        if self.n % PITCH:
            by_group = [x if x is None else x[:, : self.n] for x in by_group]
        return codes.t(), *by_group

    def multiply(self, parts: Parts, rows: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        if "order" in parts:
            rows = rows.index_select(1, parts["order"])
        return _call(*self._op_call(parts, rows, bias), activation)

    def single_call(self, parts: Parts, rows: Tensor, bias: Tensor | None) -> OpCall | None:
        return None if "order" in parts else self._op_call(parts, rows, bias)

    def _op_call(self, parts: Parts, rows: Tensor, bias: Tensor | None) -> OpCall:
        return OpCall(ops.mixed_mm, ops.describe_mixed, (rows, *self.operands(parts), bias), (self.group_size,))

    def to_dense(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        operands = [x for x in self.operands(parts) if x is not None]
        dense = compressed.dequantize(self.weight_format(parts), self.k, *operands, dtype=dtype).t()
        if "order" not in parts:
            return dense
        if parts["order"].dim() == 1:
            return dense.index_select(1, parts["order"].argsort())
        columns = parts["order"].argsort(1).unsqueeze(1)
        by_expert = torch.unflatten(dense, 0, (columns.shape[0], -1))
        return by_expert.gather(2, columns.expand(by_expert.shape)).flatten(0, 1)

    def _along_k(self, parts: Parts) -> dict[str, Blocking]:
        codes = Blocking(1, INT4_CHUNK if parts["codes"].dtype == torch.uint8 else CODE_PITCH, CODE_PITCH)
        if self.group_size is None:
            return {"codes": codes}
        return {"codes": codes} | dict.fromkeys(SCALES_AND_ZEROS, Blocking(0, self.group_size, 1))

    def describe(self, parts: Parts) -> str:
        groups = f"in groups of {self.group_size}" if self.group_size else "per channel"
        extras = [name for name in self.PARTS[2:] if name in parts]
        return ", ".join([f"{self.weight_format(parts).dtype} {[self.n, self.k]} {groups}", *extras])

    def header(self, parts: Parts, dtype: torch.dtype) -> Header:
        weights = self.weight_format(parts)
        codes = {"codes": weights.dtype, "scales": weights.scale_dtype, "group_size": self.group_size}
        header = _header(self, _QUANTIZED_VERSION, dtype) | codes | {"zeros": weights.zeros, "order": "order" in parts}
        if "order" in parts and parts["order"].dim() == 2:
            header |= {"version": _EXPERTS_VERSION, "experts": len(parts["order"])}
        return header

    @classmethod
    def from_header(cls, header: Header, saved: Parts) -> tuple[Format, Parts, torch.dtype] | None:
        has_experts = header["version"] == _EXPERTS_VERSION and "experts" in header
        if (header["version"] != _QUANTIZED_VERSION and not has_experts) or "sparsity" in header:
            return None
        (n, k), group_size = header["shape"], header["group_size"]
        weights = WeightFormat(
            header["codes"], scale_dtype=str(header["scales"]), group_size=group_size, zeros=header["zeros"]
        )
        shape = (header["experts"], k) if has_experts else (k,)
        order = {"order": torch.empty(shape, dtype=torch.int32, device=_META)} if header["order"] else {}
        self = cls(n, k, group_size)
        return self, self.allocate(weights, _META) | order, _DTYPES[header["dtype"]]


@dataclass(frozen=True)
class Sparse(Format):
    """Two of every four values along K, in the weight's own dtype.

    Every dtype has the metadata of the 16-bit kernels, so that a cast can keep it.
    """

    PARTS = ("kept", "metadata")
    SAVED_AS: ClassVar[dict[str, str]] = {"kept": "values"}  # a method of Tensor has that name
    FALLBACK = "a 2:4 weight is made dense"

    def allocate(self, dtype: torch.dtype, device: torch.device) -> Parts:
        """Values and positions, all zero, for `from_saved`."""
        width = kept_values(self.k)
        values = torch.zeros(self.n, width + -width % PITCH, dtype=dtype, device=device)
        return {"values": values, "positions": torch.zeros(self.n, (self.k + 7) // 8, dtype=torch.uint8, device=device)}

    def positions(self, parts: Parts) -> Tensor:
        return compressed.to_positions(parts["metadata"], 2, self.n, self.k)

    def operands(self, parts: Parts, dtype: torch.dtype | None = None) -> tuple[Any, ...]:
        kept, metadata, width = parts["kept"], parts["metadata"], kept_values(self.k)
        if dtype is not None and dtype.itemsize == 1:
            kept = functional.pad(kept, (0, -kept.shape[1] % CODE_PITCH))
            metadata = compressed.to_metadata(self.positions(parts), 1)
        if dtype is not None and dtype != kept.dtype:
            kept = kept.to(dtype)  # before the view that leaves out the padding
        return (kept if kept.shape[1] == width else kept[:, :width]).t(), metadata

    def multiply(self, parts: Parts, rows: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        return _call(*self._op_call(parts, rows, bias), activation)

    def single_call(self, parts: Parts, rows: Tensor, bias: Tensor | None) -> OpCall:
        return self._op_call(parts, rows, bias)

    def _op_call(self, parts: Parts, rows: Tensor, bias: Tensor | None) -> OpCall:
        return OpCall(ops.sparse_mm, ops.describe_sparse, (rows, *self.operands(parts, rows.dtype), bias), ())

    def to_dense(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        return compressed.to_dense(self.k, *self.operands(parts, dtype)).t()

    def _along_k(self, parts: Parts) -> dict[str, Blocking]:
        return {"kept": Blocking(1, 2 * PITCH, PITCH), "metadata": _METADATA_ALONG_K}

    def describe(self, parts: Parts) -> str:
        return f"2:4 {[self.n, self.k]}"

    def header(self, parts: Parts, dtype: torch.dtype) -> Header:
        """It names no dtype, so that a loader can cast the values as it would a dense weight."""
        return _SPARSE_HEADER | {"shape": [self.n, self.k]}

    @classmethod
    def from_header(cls, header: Header, saved: Parts) -> tuple[Format, Parts, torch.dtype] | None:
        is_known = header["version"] in (_QUANTIZED_VERSION, _METADATA_VERSION)
        if "sparsity" not in header or not is_known or "activations" in header:
            return None
        found = getattr(saved.get("values"), "dtype", None)
        dtype = found if header["version"] == _METADATA_VERSION else _DTYPES[header["dtype"]]
        if dtype is None or dtype not in ops.FLOAT_DTYPES:
            values = describe_part(saved.get("values"))
            raise FormatError(f"the saved weight's part 'values' is {values}, but should be bf16, fp16, fp32 or fp64")
        self = cls(*header["shape"])
        return self, {"values": self.allocate(dtype, _META)["values"]} | _expected_sparsity(self, header), dtype

    def from_saved(self, saved: Parts) -> Parts:
        return {"kept": saved["values"]} | _metadata_in(saved, 2)


@dataclass(frozen=True)
class W8A8(Format):
    """int8 or FP8 codes with a scale for each channel. Activations are rounded to that type too.

    With metadata it is 2:4, and the codes are those of the kept values.
    """

    PARTS = ("scales", "codes", "metadata")
    BLOCK: ClassVar[int | None] = None  # how many of a token's values share a scale, if not all

    def weight_format(self, parts: Parts) -> WeightFormat:
        return ops.weight_format(parts["codes"].dtype, parts["scales"].dtype, False, False, None)

    def operands(self, parts: Parts, dtype: torch.dtype | None = None) -> tuple[Any, ...]:
        """They keep the zeros that pad K to a multiple of 16."""
        codes, scales, width = parts["codes"], parts["scales"], kept_values(self.k + -self.k % CODE_PITCH)
        if "metadata" in parts and width % CODE_PITCH:
            codes = codes[:, :width]
        return codes.t(), parts.get("metadata"), scales[:, : self.n] if self.n % PITCH else scales

    def multiply(self, parts: Parts, rows: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        if ops.needs_gradient(rows, bias):
            return activate(_straight_through(rows, bias, self.BLOCK, *self.operands(parts)), activation)
        return _call(*self._op_call(parts, rows, bias), activation)

    def single_call(self, parts: Parts, rows: Tensor, bias: Tensor | None) -> OpCall | None:
        if self.k % (self.BLOCK or CODE_PITCH):
            return None
        a = rows.new_empty(rows.shape, dtype=parts["codes"].dtype)
        a_scales = rows.new_empty((len(rows), self.k // (self.BLOCK or self.k)), dtype=torch.float32)
        return _scaled_call(a, a_scales, rows.dtype, bias, self.BLOCK, *self.operands(parts))

    def _op_call(self, parts: Parts, rows: Tensor, bias: Tensor | None) -> OpCall:
        return _rounded_call(rows, bias, self.BLOCK, *self.operands(parts))

    def multiply_in_torch(self, parts: Parts, x: Tensor, bias: Tensor | None) -> Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)  # 16 bits would round each code times its scale again
        codes, scales = activations.quantize_padded(x.detach().reshape(-1, self.k), parts["codes"].dtype, self.BLOCK)
        if self.BLOCK:
            scales = scales.repeat_interleave(self.BLOCK, 1)[:, : self.k]
        # The second term is zero, and passes derivatives straight through the rounding.
        rounded = (codes[:, : self.k].to(wide) * scales).view(x.shape) + (x - x.detach())
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            return functional.linear(rounded, self.to_dense(parts, wide), bias if bias is None else bias.to(wide)).to(
                x.dtype
            )

    def to_dense(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        return _dequantize_w8a8(self.k, dtype, self.BLOCK, *self.operands(parts)).t()

    def _along_k(self, parts: Parts) -> dict[str, Blocking]:
        codes = Blocking(1, 2 * CODE_PITCH if "metadata" in parts else CODE_PITCH, CODE_PITCH)
        return {"codes": codes, "metadata": _METADATA_ALONG_K}

    def describe(self, parts: Parts) -> str:
        codes = self.weight_format(parts).dtype
        return f"{codes}{' 2:4' * ('metadata' in parts)} {[self.n, self.k]} for {codes} activations"

    def header(self, parts: Parts, dtype: torch.dtype) -> Header:
        weights = self.weight_format(parts)
        codes = {"codes": weights.dtype, "scales": weights.scale_dtype, "activations": weights.dtype}
        return _header(self, _W8A8_VERSION, dtype) | codes | (_SPARSE_HEADER if "metadata" in parts else {})

    @classmethod
    def from_header(cls, header: Header, saved: Parts) -> tuple[Format, Parts, torch.dtype] | None:
        if header["version"] not in (_W8A8_VERSION, _METADATA_VERSION) or "activations" not in header:
            return None
        codes, rounded, is_sparse = header["codes"], header["activations"], "sparsity" in header
        if rounded != codes or codes not in (["fp8"] if is_sparse else ["fp8", "int8"]):
            raise ValueError(f"the codes are {codes!r}{' and 2:4' * is_sparse}, and the activations {rounded!r}")
        self = cls(*header["shape"])
        stored = Quantized(self.n, kept_values(self.k) if is_sparse else self.k)
        parts = stored.allocate(WeightFormat(codes, scale_dtype=str(header["scales"])), _META)
        return self, parts | _expected_sparsity(self, header), _DTYPES[header["dtype"]]

    def from_saved(self, saved: Parts) -> Parts:
        return {"codes": saved["codes"], "scales": saved["scales"]} | _metadata_in(saved, 1)


@dataclass(frozen=True)
class BlockScaled(W8A8):
    """FP8 codes with an fp32 scale for each 128x128 block. Activations get one for each 128 values of a token.

    The scales are [blocks along N, blocks along K], as in DeepSeek's checkpoints.
    """

    BLOCK: ClassVar[int | None] = SCALE_BLOCK

    def weight_format(self, parts: Parts) -> WeightFormat:
        return ops.weight_format(parts["codes"].dtype, parts["scales"].dtype, False, False, SCALE_BLOCK)

    def allocate(self, device: torch.device) -> Parts:
        codes = torch.zeros(self.n, self.k + -self.k % CODE_PITCH, dtype=torch.float8_e4m3fn, device=device)
        scales = torch.zeros(scale_blocks(self.n), scale_blocks(self.k), dtype=torch.float32, device=device)
        return {"codes": codes, "scales": scales}

    def operands(self, parts: Parts, dtype: torch.dtype | None = None) -> tuple[Any, ...]:
        return parts["codes"].t(), parts["scales"].t()

    def blockings(self, parts: Parts, dim: int) -> dict[str, Blocking]:
        return super().blockings(parts, dim) | {"scales": Blocking(dim, SCALE_BLOCK, 1)}

    def describe(self, parts: Parts) -> str:
        return f"fp8 {[self.n, self.k]} in {SCALE_BLOCK}x{SCALE_BLOCK} blocks for fp8 activations"

    def header(self, parts: Parts, dtype: torch.dtype) -> Header:
        return super().header(parts, dtype) | {"version": _BLOCKS_VERSION, "block": [SCALE_BLOCK, SCALE_BLOCK]}

    @classmethod
    def from_header(cls, header: Header, saved: Parts) -> tuple[Format, Parts, torch.dtype] | None:
        if header["version"] != _BLOCKS_VERSION or "block" not in header:
            return None
        found = [header[name] for name in ("codes", "activations", "scales", "block")]
        if found != ["fp8", "fp8", "fp32", [SCALE_BLOCK, SCALE_BLOCK]]:
            raise ValueError(f"its codes, activations, scales and block are {found}")
        self = cls(*header["shape"])
        return self, self.allocate(_META), _DTYPES[header["dtype"]]


FORMATS: tuple[type[Format], ...] = (Quantized, Sparse, W8A8, BlockScaled)
SAVED_PARTS = ("codes", "scales", "points", "offsets", "order", "values", "metadata", "positions")


def as_argument(weight: Format, names: Sequence[str]) -> str:
    """A format and the names of its parts, as one argument of an op."""
    return repr((as_literal(weight), tuple(names)))


def from_arguments(parts: Sequence[Tensor], text: str) -> tuple[Format, Parts]:
    literal, names = _parsed(text)
    return from_literal(literal), dict(zip(names, parts, strict=True))


@cache
def _parsed(text: str) -> Any:
    return ast.literal_eval(text)


def as_literal(weight: Format) -> tuple[Any, ...]:
    """A format as plain numbers, which an FX graph can hold."""
    return FORMATS.index(type(weight)), *astuple(weight)


def from_literal(literal: tuple[Any, ...]) -> Format:
    index: int = literal[0]
    return FORMATS[index](*literal[1:])


def linear(
    weight: Format,
    parts: Parts,
    dtype: torch.dtype,
    x: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    is_transposed: bool = False,
) -> Tensor:
    """`activation(F.linear(x, W, bias))` for a weight of that dtype, or the same for its transpose."""
    if x.is_nested:
        return _on_nested(lambda rows: linear(weight, parts, dtype, rows, bias, activation, is_transposed), x)
    device_type = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type):
        x, bias = ops.autocast(x, device_type), None if bias is None else ops.autocast(bias, device_type)
        dtype = x.dtype
    if x.dtype != dtype or (bias is not None and bias.dtype != dtype):
        others = f"the weight is {dtype}" + ("" if bias is None else f" and the bias {bias.dtype}")
        raise SpecError(f"x is {x.dtype}, but {others}")
    n, k = weight.n, weight.k
    if x.dim() < 1 or x.shape[-1] != (n if is_transposed else k):
        raise SpecError(f"x must be [..., {n if is_transposed else k}] for this weight, not {list(x.shape)}")
    if is_transposed:
        return activate(functional.linear(x, weight.to_dense(parts, dtype).t(), bias), activation)
    # The op has no rule for vmap or forward-mode autograd, and would silently drop a tangent.
    if ops.is_transformed():
        if x.is_cuda and not torch.compiler.is_compiling():
            ops.warn_fallback(weight.FALLBACK, "it is under a function transform, or forward-mode autograd")
        return activate(weight.multiply_in_torch(parts, x, bias), activation)
    if bias is not None and bias.shape != (n,) and bias.shape in [(), (1,), (1, n)]:  # as F.linear broadcasts them
        bias = bias.reshape(-1).expand(n).contiguous()
    if _needs_only_the_shape(x, bias):
        return x.new_empty((*x.shape[:-1], n))
    return weight.multiply(parts, x.reshape(-1, k), bias, activation).view(*x.shape[:-1], n)


def _on_nested(function: Callable[[Tensor], Tensor], x: Any) -> Tensor:
    if x.layout != torch.jagged or x._ragged_idx != 1:
        raise UnsupportedError("a nested input must have the layout torch.jagged, and be ragged in dimension 1")
    lengths = {"min_seqlen": x._maybe_min_seqlen, "max_seqlen": x._maybe_max_seqlen}
    return torch.nested.nested_tensor_from_jagged(function(x.values()), x.offsets(), x.lengths(), **lengths)


def _needs_only_the_shape(x: Tensor, bias: Tensor | None) -> bool:
    """A compile runs each layer three times on fake tensors, and records its steps only in the last."""
    if torch.compiler.is_dynamo_compiling() or not TracingContext.try_get():
        return False
    return is_fake(x) and not (get_proxy_mode() or ops.needs_gradient(x, bias))


def is_distributed(x: object) -> bool:
    """Whether it is a DTensor, without the second that importing that class takes."""
    return hasattr(x, "device_mesh")


def local(x: Tensor) -> Tensor:
    """What this rank holds of a tensor."""
    return x.to_local() if is_distributed(x) else x  # type: ignore[attr-defined]


def gathered(x: Any) -> Tensor:
    """The whole of a tensor. For a DTensor, every rank must call this."""
    if not is_distributed(x):
        return cast(Tensor, x)
    if x.is_meta:
        return torch.empty(x.shape, dtype=x.dtype, device=_META)
    own = x.to_local().to(x.device_mesh.device_type)  # FSDP may have offloaded it to the CPU
    sent = own.view(torch.uint8) if own.itemsize == 1 else own  # not every backend can send FP8
    shards = type(x).from_local(sent, x.device_mesh, x.placements, shape=x.shape, stride=x.stride())
    if any("cuda:gloo" in torch.distributed.get_backend_config(group) for group in x.device_mesh.get_all_groups()):
        shards = shards.cpu()  # gloo crashes in DTensor's all-gather of CUDA tensors
    return cast(Tensor, shards.full_tensor().view(x.dtype).to(own.device))


def write_rows(parts: Parts, first: int, codes: Tensor, by_group: Mapping[str, Tensor]) -> None:
    """Fills channels from `first` on, from stored codes and from scales and zeros given as [channels, groups]."""
    rows = slice(first, first + codes.shape[0])
    parts["codes"][rows, : codes.shape[1]] = codes
    for name, x in by_group.items():
        parts[name][:, rows] = x.t()


def row_chunks(n: int, k: int) -> list[slice]:
    """Few enough rows at a time that several fp32 copies of them take no more memory than the layer."""
    values = min(max(n * k // 8, 2**16), 2**22)
    step = max(values // max(k, 1), 1)
    return [slice(first, first + step) for first in range(0, n, step)]


def describe_part(part: object) -> str:
    return f"{part.dtype} {list(part.shape)}" if isinstance(part, Tensor) else "absent"


def _header(weight: Format, version: int, dtype: torch.dtype) -> Header:
    return {"version": version, "shape": [weight.n, weight.k], "dtype": str(dtype).removeprefix("torch.")}


def _expected_sparsity(weight: Format, header: Header) -> Parts:
    """The part that says which values a 2:4 weight keeps, in the header's version."""
    if header["version"] != _METADATA_VERSION:
        positions = Sparse(weight.n, weight.k).allocate(torch.uint8, _META)["positions"]
        return {"positions": positions} if "sparsity" in header else {}
    if (header["sparsity"], header["metadata"]) != (_SPARSE_HEADER["sparsity"], _SPARSE_HEADER["metadata"]):
        raise ValueError(f"the metadata's layout is {header['metadata']!r}")
    return {"metadata": torch.empty(metadata_shape(weight.n, weight.k), dtype=torch.uint8, device=_META)}


def _metadata_in(saved: Parts, element_bytes: int) -> Parts:
    if "positions" in saved:
        return {"metadata": compressed.to_metadata(saved["positions"], element_bytes)}
    return {"metadata": saved["metadata"]} if "metadata" in saved else {}


def _call(
    op: Any, describe: ops.Describe, tensors: tuple[Any, ...], options: tuple[Hashable, ...], activation: str | None
) -> Tensor:
    """Skips torch's dispatcher, which costs more than a launch, unless something needs to see the op."""
    if ops.is_observed(tensors[0], tensors[-1]) or type(tensors[1]) is not Tensor:
        return activate(op(*tensors, *options), activation)
    return ops.run(describe, tensors, *options, activation)


def _rounded_call(rows: Tensor, bias: Tensor | None, block: int | None, b: Tensor, *others: Any) -> OpCall:
    return _scaled_call(*activations.quantize_padded(rows, b.dtype, block), rows.dtype, bias, block, b, *others)


def _scaled_call(
    a: Tensor, a_scales: Tensor, dtype: torch.dtype, bias: Tensor | None, block: int | None, *weight: Any
) -> OpCall:
    if block:
        return OpCall(ops.block_scaled_mm, ops.describe_block_scaled, (a, *weight, a_scales, bias), (dtype,))
    b, metadata, scales = weight
    return OpCall(ops.scaled_mm, ops.describe_scaled, (a, b, metadata, a_scales, scales, bias), (dtype,))


def _dequantize_w8a8(k: int, dtype: torch.dtype, block: int | None, b: Tensor, *others: Any) -> Tensor:
    scales: Tensor = others[-1]
    if block:
        n = b.shape[1]
        values = functional.pad(b[:k].t().to(torch.promote_types(dtype, torch.float32)), (0, -k % block))
        by_row = scales.t().repeat_interleave(block, 0)[:n].unsqueeze(2)
        return (values.reshape(n, -1, block) * by_row).flatten(1)[:, :k].to(dtype).t()
    codes = b[:k] if others[0] is None else compressed.to_dense(k, b, others[0])
    return (codes.to(torch.promote_types(dtype, torch.float32)) * scales).to(dtype)


class _StraightThrough(torch.autograd.Function):
    """Rounding has no useful gradient, so the activations get the one that they would have without it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, bias: Tensor | None, block: int | None, *weight: Any) -> Any:
        ctx.k, ctx.block = rows.shape[1], block
        ctx.save_for_backward(*weight)
        return _call(*_rounded_call(rows.detach(), None if bias is None else bias.detach(), block, *weight), None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs_rows, needs_bias = ctx.needs_input_grad[:2]
        weight = ctx.saved_tensors
        grad_rows = grad @ _dequantize_w8a8(ctx.k, grad.dtype, ctx.block, *weight).t() if needs_rows else None
        return grad_rows, grad.sum(0) if needs_bias else None, None, *[None] * len(weight)


_straight_through: Callable[..., Tensor] = _StraightThrough.apply


def _linear_op(x: Tensor, bias: Tensor | None, parts: list[Tensor], text: str) -> Tensor:
    packing, named = from_arguments(parts, text)
    return linear(packing, named, named["kept"].dtype if "kept" in named else x.dtype, x, bias)


def _to_dense_op(parts: list[Tensor], text: str, dtype: torch.dtype) -> Tensor:
    packing, named = from_arguments(parts, text)
    return packing.to_dense(named, dtype)


# Dynamo sees these ops, and Inductor the steps that they decompose to. Dynamo is slow to trace the steps of `linear`,
# once for each layer, and cannot trace those of `to_dense`.
_library = torch.library.Library("cutlass_backend", "FRAGMENT")
_WEIGHT = "Tensor[] parts, str format"
_library.define(f"packed_linear(Tensor x, Tensor? bias, {_WEIGHT}) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
_library.impl("packed_linear", _linear_op, "CompositeImplicitAutograd")
_library.define(f"packed_to_dense({_WEIGHT}, ScalarType dtype) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
_library.impl("packed_to_dense", _to_dense_op, "CompositeImplicitAutograd")
packed_linear: Callable[..., Tensor] = torch.ops.cutlass_backend.packed_linear.default
packed_to_dense: Callable[..., Tensor] = torch.ops.cutlass_backend.packed_to_dense.default
