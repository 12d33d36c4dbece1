"""A linear layer that holds a packed weight's parts as plain parameters, named `weight_codes` and so on.

A tensor subclass among a compiled graph's inputs is flattened and guarded in Python at every call, which costs more
than an int4 GEMM saves. So the layer calls the op itself, and makes `layer.weight` only for those who ask for it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn

from cutlass_backend.ops import FLOAT_DTYPES
from cutlass_backend.weights import formats
from cutlass_backend.weights.formats import Format, Parts, as_literal, from_literal
from cutlass_backend.weights.header import HEADERS, HeaderStorage
from cutlass_backend.weights.packed import LAYER_WEIGHTS, PackedWeight

_STATE = ("_packing", "_weight_dtype", "_headers", "_part_names", "_literals")


class PackedLinear(nn.Linear):
    """What `quantize_` and `sparsify_` turn an `nn.Linear` into, in place. Setting a dense weight turns it back."""

    _dense_class: type[nn.Linear] = nn.Linear
    _packing: Format
    _weight_dtype: torch.dtype
    _headers: HeaderStorage
    _part_names: tuple[str, ...]
    # The first two again, for Dynamo. It skips a module's guards altogether if they cover only tensors and literals.
    _literals: tuple[Any, ...]

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            packing, dtype = self._traced_format()
            return formats.linear(from_literal(packing), self._parts(), dtype, input, self.bias)
        self._headers.check()
        return formats.linear(self._packing, self._parts(), self._weight_dtype, input, self.bias)

    @property
    def weight(self) -> PackedWeight:  # type: ignore[override]
        if torch.compiler.is_dynamo_compiling():
            return PackedWeight(self._parts(), *self._traced_format())
        if (weight := LAYER_WEIGHTS.get(self._weight_key())) is None:
            return self._share(PackedWeight(self._parts(), self._packing, self._weight_dtype))
        return weight

    def _set_format(self, packing: Format, dtype: torch.dtype) -> None:
        self._packing, self._weight_dtype = packing, dtype
        self._literals = (FLOAT_DTYPES.index(dtype), *as_literal(packing))

    def _traced_format(self) -> tuple[tuple[Any, ...], torch.dtype]:
        if HEADERS.overwritten:
            self._headers.check()
        return self._literals[1:], FLOAT_DTYPES[self._literals[0]]

    def _parts(self) -> Parts:
        return {name: getattr(self, f"weight_{name}") for name in self._part_names}

    def _weight_key(self) -> object:
        parts = list(self._parts().values())
        return *map(id, parts), parts[0].device, self._weight_dtype

    def _share(self, weight: PackedWeight) -> PackedWeight:
        """Makes this the object that `weight` returns, here and in every layer that has the same parameters."""
        vars(weight).update(_is_param=True, headers=self._headers, key=(key := self._weight_key()))
        LAYER_WEIGHTS[key] = weight
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            return super().__setattr__(name, value)
        old = _make_dense_class(self)
        try:
            self.weight = value  # type: ignore[misc]
        except TypeError:
            self.weight = old  # type: ignore[misc]
            raise
        finally:
            hold_parts(self)

    def __delattr__(self, name: str) -> None:
        if name == "weight":
            _make_dense_class(self)
        nn.Module.__delattr__(self, name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Moves or casts the weight as a whole, since a cast of each part would round the scales and FP8 codes."""
        with torch.no_grad():
            moved = fn(self.weight)
        assert isinstance(moved, PackedWeight)
        new = {id(part): getattr(moved, name) for name, part in self._parts().items()}
        self._set_format(moved.packing, moved.dtype)
        return super()._apply(lambda x: new[id(x)] if id(x) in new else fn(x), recurse)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """As for a layer that holds the whole weight. The hooks in `saving` take it from there."""
        destination[f"{prefix}weight"] = self.weight if keep_vars else self.weight.detach()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._part_names:
            del destination[f"{prefix}weight_{name}"]

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        _make_dense_class(self)
        try:
            nn.Linear._load_from_state_dict(self, *args, **kwargs)
        finally:
            hold_parts(self)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """Pickles hold the layer's own class and its whole weight, and so do not depend on how this class works."""
        own = self.__getstate__()  # type: ignore[no-untyped-call]
        state = {name: value for name, value in own.items() if name not in _STATE}
        return new_layer, (self._dense_class,), state | {"_parameters": self._whole_parameters()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = self._dense_class  # type: ignore[assignment]
        nn.Linear.__setstate__(self, state)
        hold_parts(self)

    def _whole_parameters(self) -> dict[str, Any]:
        parts = {f"weight_{name}" for name in self._part_names}
        return {"weight": self.weight} | {name: x for name, x in self._parameters.items() if name not in parts}


def hold_parts(layer: nn.Module) -> None:
    """Makes a linear layer whose `weight` parameter is packed hold the parts instead. Any other is left as it is."""
    weight = layer._parameters.get("weight")
    if not isinstance(layer, nn.Linear) or not isinstance(weight, PackedWeight) or weight.transposed:
        return
    # The weight gets the parameters too, so that every layer which is given it shares them.
    with torch.inference_mode(False):
        parts = {name: x if isinstance(x, nn.Parameter) else nn.Parameter(x, False) for name, x in weight.parts.items()}
    vars(weight).update(parts)
    del layer._parameters["weight"]
    # The bias and the scales come first, for code that takes a model's dtype from its first parameter.
    layer._parameters.update({f"weight_{name}": part for name, part in parts.items()})
    layer.__class__ = _packed_class(type(layer))
    assert isinstance(layer, PackedLinear)
    layer._headers, layer._part_names = weight.headers, tuple(parts)
    layer._set_format(weight.packing, weight.dtype)
    layer._share(weight)


def new_layer(dense_class: Any) -> PackedLinear:
    """Pickles name this function, so its name and signature are a stored format."""
    return object.__new__(_packed_class(dense_class))


@cache
def _packed_class(dense_class: Any) -> type[PackedLinear]:
    """A subclass of nn.Linear keeps its own methods, and gets ours where it would call nn.Linear's."""
    if dense_class is nn.Linear:
        return PackedLinear
    return type(f"Packed{dense_class.__name__}", (dense_class, PackedLinear), {"_dense_class": dense_class})


def _make_dense_class(layer: PackedLinear) -> PackedWeight:
    """The inverse of `hold_parts`. Returns the weight, which is now the layer's parameter."""
    parameters = layer._whole_parameters()
    layer._parameters.clear()
    layer._parameters.update(parameters)
    for name in _STATE:
        del vars(layer)[name]
    layer.__class__ = layer._dense_class  # type: ignore[assignment]
    weight: PackedWeight = parameters["weight"]
    return weight
