"""The one weight type: a few plain tensors, in one of the formats, that pass for a matrix.

It does the ATen ops that a linear layer and its module need, and refuses any other.
"""

from __future__ import annotations

import copy
import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex, cast
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional

from cutlass_backend.errors import FormatError, UnsupportedError, WeightError
from cutlass_backend.ops import FLOAT_DTYPES
from cutlass_backend.spec import WeightFormat, WeightType
from cutlass_backend.spec.formats import SCALE_BLOCK
from cutlass_backend.weights import attention, formats, pickling
from cutlass_backend.weights.codes import pack_codes
from cutlass_backend.weights.formats import FORMATS, W8A8, BlockScaled, Format, Parts, Quantized, Sparse
from cutlass_backend.weights.header import HeaderStorage

aten = torch.ops.aten
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_SET_REQUIRES_GRAD = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
_PART_NAMES = tuple(dict.fromkeys(name for each in FORMATS for name in each.PARTS))
_UNTRAINABLE = "a packed weight cannot be trained"
# What `layer.weight` has returned, for as long as anyone holds it, so that it is the same object each time.
LAYER_WEIGHTS: WeakValueDictionary[object, PackedWeight] = WeakValueDictionary()


class PackedWeight(Tensor):
    """A quantised or 2:4 [N, K] matrix, with the shape and dtype of the weight that it replaces.

    Each part is an attribute, which is None if the format lacks it.
    """

    packing: Format
    transposed: bool
    headers: HeaderStorage
    codes: Tensor
    scales: Tensor

    @staticmethod
    def __new__(
        cls,
        parts: Parts,
        packing: Format | tuple[Any, ...],
        dtype: torch.dtype,
        transposed: bool = False,
        size: Sequence[int] | None = None,
        stride: Sequence[int] | None = None,
    ) -> PackedWeight:
        """`size`, `stride` and a `packing` from `as_literal` are for tracers."""
        packing = formats.from_literal(packing) if isinstance(packing, tuple) else packing
        size = size or ((packing.k, packing.n) if transposed else (packing.n, packing.k))
        self = Tensor._make_wrapper_subclass(cls, size, stride, dtype=dtype, device=parts[packing.PARTS[0]].device)
        vars(self).update({name: parts.get(name) for name in _PART_NAMES})
        self.packing, self.transposed, self.headers = packing, transposed, HeaderStorage()
        return self

    @classmethod
    def from_codes(
        cls,
        codes: Tensor,
        scales: Tensor,
        *,
        dtype: torch.dtype,
        bits: int | None = None,
        group_size: int | None = None,
        points: Tensor | None = None,
        offsets: Tensor | None = None,
        order: Tensor | None = None,
    ) -> PackedWeight:
        """Packs `(codes - points) * scales` or `codes * scales + offsets`, and changes no value.

        `codes` are the quantised values: [N, K], in float8_e4m3fn or int8, and with `bits=4` in [-8, 7]. The scales and
        the zero points or offsets are [N, groups], where `group_size` is a multiple of 32, or None for one group.
        Column j multiplies `x[..., order[j]]`. Raises WeightError.
        """
        if dtype not in FLOAT_DTYPES:
            raise WeightError(f"a weight's dtype must be bfloat16, float16, float32 or float64, not {dtype}")
        zeros = {name: x for name, x in (("points", points), ("offsets", offsets)) if x is not None}
        with torch.inference_mode(False):  # or it could never be used with gradients
            return cls(*pack_codes(codes, {"scales": scales, **zeros}, bits, group_size, order), dtype)

    def with_activations(self, activations: WeightType | None) -> PackedWeight:
        """The same values, for activations of that type, if given. Raises WeightError or UnsupportedError."""
        if activations in (None, self.activations):
            return self
        if not isinstance(self.packing, Quantized):
            raise UnsupportedError(f"its weight is {self.describe()}, which cannot take {activations} activations")
        n, k, size = self.packing.n, self.packing.k, self.packing.group_size
        if self.packing.weight_format(self.parts).dtype is activations and len(self.parts) == 2:
            if size is None:
                return PackedWeight(self.parts, W8A8(n, k), self.dtype)
            if size == SCALE_BLOCK and activations is WeightType.FP8:
                blocks = self.scales[:, :n:size]
                if torch.equal(blocks.repeat_interleave(size, 1)[:, :n], self.scales[:, :n]):
                    parts = {"codes": self.codes, "scales": blocks.t().float().contiguous()}
                    return PackedWeight(parts, BlockScaled(n, k), self.dtype)
        or_blocks = f", or for each {SCALE_BLOCK}x{SCALE_BLOCK} block," * (activations is WeightType.FP8)
        raise WeightError(
            f"activations='{activations}' needs {activations} weights with one scale per channel{or_blocks} and no "
            f"zeros, but its weight is {self.describe()}"
        )

    @property
    def parts(self) -> Parts:
        return {name: part for name in self.packing.PARTS if (part := getattr(self, name)) is not None}

    @property
    def packed_bytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    @property
    def format(self) -> WeightFormat | None:
        """How its values are quantised, if they are."""
        return self.packing.weight_format(self.parts) if isinstance(self.packing, Quantized | W8A8) else None

    @property
    def activations(self) -> WeightType | None:
        """The type that activations are rounded to, if they are."""
        return self.packing.weight_format(self.parts).dtype if isinstance(self.packing, W8A8) else None

    def operands(self, dtype: torch.dtype | None = None) -> tuple[Any, ...]:
        """Its arguments to its op, such as `mixed_mm`. A 2:4 weight's are for a kernel of that dtype."""
        return self.packing.operands(self._checked_parts(), dtype)

    def to_dense(self, dtype: torch.dtype | None = None) -> Tensor:  # type: ignore[override]
        """The plain tensor that this stands for, rounded at most once. If it is sharded, every rank must call this."""
        dense = self.packing.to_dense(self.gathered_parts(), dtype or self.dtype)
        return dense.t() if self.transposed else dense.contiguous()

    dequantize = to_dense

    def gathered_parts(self) -> Parts:
        return {name: formats.gathered(part) for name, part in self._checked_parts().items()}

    def linear(
        self, x: Tensor, bias: Tensor | None = None, activation: str | None = None, flip: bool = False
    ) -> Tensor:
        """`activation(F.linear(x, self, bias))`, or with `flip` the same for its transpose."""
        if self.requires_grad and torch.is_grad_enabled():
            raise UnsupportedError(f"{_UNTRAINABLE}; call requires_grad_(False) on it")
        if formats.is_distributed(self.parts[self.packing.PARTS[0]]):
            raise UnsupportedError("a sharded packed weight is multiplied only by calling its layer")
        return formats.linear(
            self.packing, self._checked_parts(), self.dtype, x, bias, activation, self.transposed != flip
        )

    def describe(self) -> str:
        """The same for two weights only if one can be loaded into the other."""
        return self.packing.describe(self.parts) + ", transposed" * self.transposed

    def saved(self) -> tuple[str, Parts]:
        """The header and the tensors that files hold, which share the weight's memory."""
        parts = {name: part.detach() for name, part in self._checked_parts().items()}
        return json.dumps(self.packing.header(parts, self.dtype)), self.packing.to_saved(parts)

    def _checked_parts(self) -> Parts:
        if not torch.compiler.is_dynamo_compiling():  # Dynamo's guards call `__tensor_flatten__`, which checks
            self.headers.check()
        return self.parts

    @property
    def _belongs_to_a_layer(self) -> bool:
        return isinstance(getattr(self, self.packing.PARTS[0]), nn.Parameter)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self.describe()}, dtype={self.dtype}, device={self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> PackedWeight:
        if id(self) not in memo:
            parts = {name: copy.deepcopy(part, memo) for name, part in self._checked_parts().items()}
            twin = PackedWeight(parts, self.packing, self.dtype, self.transposed)
            memo[id(self)] = nn.Parameter(twin, self.requires_grad) if isinstance(self, nn.Parameter) else twin
        return cast(PackedWeight, memo[id(self)])

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return pickling.rebuild, (*self.saved(), self.transposed, isinstance(self, nn.Parameter))

    def share_memory_(self) -> PackedWeight:
        for part in self.parts.values():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in self.parts.values())

    def pin_memory(self, device: Any = None) -> PackedWeight:
        parts = {name: part.pin_memory() for name, part in self._checked_parts().items()}
        return PackedWeight(parts, self.packing, self.dtype, self.transposed)

    def is_pinned(self, device: Any = None) -> bool:
        return all(part.is_pinned() for part in self.parts.values())

    def record_stream(self, stream: Any) -> None:
        for part in self.parts.values():
            part.record_stream(stream)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Format, torch.dtype, bool]]:
        return list(self._checked_parts()), (self.packing, self.dtype, self.transposed)

    @classmethod
    def __tensor_unflatten__(cls, parts: Parts, context: tuple[Format, torch.dtype, bool], *outer: Any) -> PackedWeight:
        return cls(parts, *context, *outer)

    def _stable_hash_for_caching(self) -> str:
        """For AOTAutograd's cache: the same in every process."""
        layouts = [(name, x.shape, x.stride(), x.dtype, x.device) for name, x in self.parts.items()]
        return hashlib.sha256(repr((layouts, self.__tensor_flatten__(), self.requires_grad)).encode()).hexdigest()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Catches products whole, before autocast copies the weight or matmul expands it."""
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func is functional.linear:
                x, weight, bias = _linear_arguments(*args, **kwargs)
                if isinstance(weight, PackedWeight) and not isinstance(x, PackedWeight):
                    return weight.linear(x, bias)
            elif func in _MATMULS and len(args) == 2 and not kwargs:
                left, right = args
                if isinstance(right, PackedWeight) and not isinstance(left, PackedWeight):
                    return right.linear(left, flip=True)
                if isinstance(left, PackedWeight) and not isinstance(right, PackedWeight) and right.dim() > 2:
                    return left.linear(right.mT).mT
            elif func == _SET_DATA:
                return _set_data(*args)
            elif func in _SET_REQUIRES_GRAD and _turns_on(*args[1:], **kwargs) and args[0]._belongs_to_a_layer:
                raise UnsupportedError(f"{_UNTRAINABLE}; train an adapter such as LoRA, or start from dense weights")
            return attention.UNFUSED.get(func, func)(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: torch._ops.OpOverload, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            return func(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)
        # In inference mode, composite ops such as `to` arrive whole.
        result = _HANDLERS.get(func, func.decompose)(*args, **kwargs)
        if result is NotImplemented:
            raise UnsupportedError(f"a packed weight cannot do {func}; {_ADVICE}")
        return result


def check_alike(target: object, source: object) -> None:
    """Raises FormatError unless both are dense, or are packed alike but for the dtype of their scales or values."""
    wanted, found = (x.describe() if isinstance(x, PackedWeight) else "dense" for x in (target, source))
    if wanted != found:
        raise FormatError(
            f"the weight is {wanted}, but the one to be loaded is {found}; "
            "convert both alike, or load the state dict with assign=True"
        )


def _linear_arguments(input: Any, weight: Any, bias: Any = None) -> tuple[Any, Any, Any]:
    return input, weight, bias


def _turns_on(requires_grad: bool = True) -> bool:
    return requires_grad


def _set_data(weight: Tensor, source: Tensor) -> None:
    """`weight.data = source`, which by itself would change the wrapper and leave the parts."""
    if not (isinstance(weight, PackedWeight) and isinstance(source, PackedWeight)):
        raise UnsupportedError("`.data = ...` cannot make a packed weight dense, or the reverse; set a new Parameter")
    if weight._belongs_to_a_layer and (weight.describe(), weight.dtype) != (source.describe(), source.dtype):
        raise UnsupportedError("`.data = ...` cannot change a layer's format or dtype; set a new Parameter")
    _SET_DATA(weight, source)
    if weight._belongs_to_a_layer:
        for name, part in weight.parts.items():
            part.data = getattr(source, name)
    else:
        vars(weight).update({name: value for name, value in vars(source).items() if name != "_is_param"})


def _view(weight: PackedWeight, flip: bool = False) -> PackedWeight:
    with torch.inference_mode(weight.is_inference()):  # a view shares its base's version counter, or lack of one
        view = PackedWeight(weight.parts, weight.packing, weight.dtype, weight.transposed != flip)
    view.headers = weight.headers
    return view


def _remake(weight: PackedWeight, make: Callable[..., Tensor], dtype: torch.dtype | None, **how: Any) -> PackedWeight:
    """To a quantised weight a new dtype is only a label: scales keep their own, so a cast loses nothing."""
    if (dtype or weight.dtype) not in FLOAT_DTYPES:
        raise UnsupportedError(f"a packed weight cannot become {dtype}; {_ADVICE}")
    # If a dense layer was given another's weight, `Module.to` is about to swap it, which a weak reference would forbid.
    LAYER_WEIGHTS.pop(vars(weight).get("key"), None)
    parts = {
        name: make(x, dtype=dtype if name == "kept" else None, **how) for name, x in weight._checked_parts().items()
    }
    return PackedWeight(parts, weight.packing, dtype or weight.dtype, weight.transposed)


def _to_copy(
    weight: PackedWeight, dtype: torch.dtype | None = None, device: Any = None, non_blocking: bool = False, **_: Any
) -> PackedWeight:
    return _remake(weight, Tensor.to, dtype, device=device or weight.device, non_blocking=non_blocking, copy=True)


def _empty_like(weight: PackedWeight, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> PackedWeight:
    return _remake(weight, torch.empty_like, dtype, device=device)


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not isinstance(target, PackedWeight):
        return NotImplemented
    if not isinstance(source, PackedWeight):
        raise UnsupportedError("a dense tensor cannot be copied into a packed weight; convert it after loading it")
    check_alike(target, source)
    sources = source._checked_parts()
    for name, part in target.parts.items():
        if sources[name].dtype != part.dtype and not isinstance(target.packing, Sparse):
            raise FormatError(f"{name} of {sources[name].dtype} cannot be copied into {name} of {part.dtype}")
    for name, part in target.parts.items():
        part.copy_(sources[name], non_blocking)
    target.headers.reset()
    return target


def _mm(left: Tensor, right: Tensor) -> Any:
    if isinstance(left, PackedWeight):
        return NotImplemented if isinstance(right, PackedWeight) else left.linear(right.t()).t().contiguous()
    return right.linear(left, flip=True) if isinstance(right, PackedWeight) else NotImplemented


def _addmm(addend: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    is_bias = addend.shape == right.shape[1:] and alpha == beta == 1
    if is_bias and isinstance(right, PackedWeight) and not isinstance(left, PackedWeight):
        return right.linear(left, addend, flip=True)
    product = torch.mm(left, right) * alpha
    return product.add(addend, alpha=beta) if beta else product


_ADVICE = "call its to_dense() for a plain tensor, or leave this layer out with filter_fn"
_FACTORIES = (aten.new_empty.default, aten.new_zeros.default, aten.new_ones.default, aten.new_full.default)
_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.alias.default: _view,
    aten.detach.default: _view,
    aten.t.default: lambda weight: _view(weight, flip=True),
    aten.transpose.int: lambda weight, first, second: _view(weight, flip=(0, 1)[first] != (0, 1)[second]),
    aten.permute.default: lambda weight, dims: _view(weight, flip=(0, 1)[dims[0]] == 1),
    aten.clone.default: _to_copy,
    aten._to_copy.default: _to_copy,
    aten.empty_like.default: _empty_like,
    aten.copy_.default: _copy,
    aten.mm.default: _mm,
    aten.mv.default: lambda weight, x: weight.linear(x),
    aten.addmm.default: _addmm,
}
