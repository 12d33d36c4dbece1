"""A linear layer that holds a packed weight's parts as plain parameters, named `weight_codes` and so on.

A tensor subclass among a compiled graph's inputs is flattened and guarded in Python at every call, which costs more
than an int4 GEMM saves. So the layer calls the op itself, and makes `layer.weight` only for those who ask for it.
"""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from types import MethodType
from typing import Any, SupportsIndex, cast

import torch
import wrapt
from torch import Tensor, fx, nn
from torch.autograd import forward_ad
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.swa_utils import AveragedModel

from cutlass_backend.autotune import on_demand
from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.ops import FLOAT_DTYPES, is_transformed
from cutlass_backend.spec import GemmSpec, Problem
from cutlass_backend.weights import cached_launch, formats
from cutlass_backend.weights.cached_launch import CachedLaunch
from cutlass_backend.weights.formats import Format, Parts, as_literal, from_literal
from cutlass_backend.weights.header import HEADERS, HeaderStorage
from cutlass_backend.weights.packed import LAYER_WEIGHTS, PackedWeight

_STATE = (
    "_packing",
    "_declared_dtype",
    "_headers",
    "_part_names",
    "_literals",
    "_argument",
    "_parameter_names",
    "_cached_launch",
)
# Libraries that move, shard or merge parameters, and our module that teaches each about converted layers.
_INTEGRATIONS = {
    "accelerate": "accelerate:install",
    "peft": "peft:install",
    "torch.distributed.checkpoint.state_dict": "distributed:install_state_dict",
    "torch.distributed.fsdp": "distributed:install_fsdp",
    "torch.distributed.tensor.parallel": "distributed:install_tensor_parallel",
    "torch.distributed.utils": "distributed:install_ddp",
    "transformers.distributed.tensor_parallel": "transformers.tp_plan:install",
}
EagerGemm = tuple[GemmSpec, Problem, torch.device]
_started: set[object] = set()  # the kinds of layer whose builds have been started


class PackedLinear(nn.Linear):
    """What `quantize_` and `sparsify_` turn an `nn.Linear` into, in place. Setting a dense weight turns it back."""

    _dense_class: type[nn.Linear] = nn.Linear
    _packing: Format
    _declared_dtype: torch.dtype
    _headers: HeaderStorage
    _part_names: tuple[str, ...]
    # The format and dtype as numbers, since Dynamo skips the guards of a module that has only tensors and literals.
    _literals: tuple[Any, ...]
    _argument: str  # the format, for `packed_linear`
    _parameter_names: tuple[str, ...]
    _cached_launch: CachedLaunch
    # Under tensor parallelism: the weight's dimension that is cut, and where this rank's share starts and stops.
    _shard: tuple[int, int, int] | None = None

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            # Each step here costs Dynamo time for every layer of a model, so the usual call is one op.
            is_unusual = self._shard or HEADERS.overwritten or forward_ad._current_level >= 0 or _is_unusual_trace()
            if type(input) is Tensor and not is_unusual:
                parts = [getattr(self, name) for name in self._parameter_names]
                return formats.packed_linear(input, self.bias, parts, self._argument)
            return self._multiply(from_literal(self._traced_format()[0]), input)
        if isinstance(input, fx.Proxy):  # symbolic_trace keeps an nn.Linear whole, and cannot trace our checks
            tracer = cast(fx.Tracer, input.tracer)
            return cast(Tensor, tracer.create_proxy("call_module", tracer.path_of_module(self), (input,), {}))
        self._headers.check()
        if not cached_launch.applies(input, self._parameters) or self._shard:
            return self._multiply(self._packing, input)
        if (out := self._cached_launch(input, self._parameters)) is None:
            out = self._multiply(self._packing, input)
            vars(self)["_cached_launch"] = cached_launch.make(self._packing, self._parts(), self._parameters, input)
        return out

    def _multiply(self, packing: Format, input: Tensor) -> Tensor:
        parts = self._parts()
        # Codes have no dtype for the input to match, and code that casts a model parameter by parameter, as peft does,
        # cannot tell the layer its new one.
        dtype = parts["kept"].dtype if "kept" in parts else input.dtype
        if self._shard is not None or (type(input) is not Tensor and formats.is_distributed(input)):
            from cutlass_backend.weights import tensor_parallel  # which takes a second to import

            return tensor_parallel.linear(packing, parts, self._shard, dtype, input, self.bias)
        return formats.linear(packing, parts, dtype, input, self.bias)

    @property
    def weight(self) -> PackedWeight:  # type: ignore[override]
        if torch.compiler.is_dynamo_compiling():
            packing, dtype = self._traced_format()
            return PackedWeight(self._parts(), packing, self._weight_dtype(dtype))
        if (weight := LAYER_WEIGHTS.get(self._weight_key())) is None:
            with torch.inference_mode(False):  # or nothing could be loaded into it while the caller holds it
                weight = PackedWeight(self._parts(), self._packing, self._weight_dtype(self._declared_dtype))
            return self._share(weight)
        return weight

    def _weight_dtype(self, declared: torch.dtype) -> torch.dtype:
        return self._parts()["kept"].dtype if "kept" in self._part_names else declared

    def _set_format(self, packing: Format, dtype: torch.dtype) -> None:
        self._packing, self._declared_dtype, self._cached_launch = packing, dtype, cached_launch.miss
        self._literals = (FLOAT_DTYPES.index(dtype), *as_literal(packing))
        self._argument = formats.as_argument(packing, self._part_names)
        self._parameter_names = tuple(f"weight_{name}" for name in self._part_names)

    def eager_gemm(self) -> EagerGemm | None:
        """What an eager call with one token runs on our kernels, if the weight is whole and on a GPU."""
        if (dtype := self._dtype_on_gpu()) is None:
            return None
        parts = self._parts()
        try:
            spec, k = self._packing.gemm(parts, dtype, self.bias)
        except SpecError:  # such as a bias that has not moved yet
            return None
        return spec, Problem(1, self._packing.n, k), parts[self._part_names[0]].device

    def _dtype_on_gpu(self) -> torch.dtype | None:
        """The dtype that it multiplies in, if that suits our kernels and its parts are plain ones on a GPU."""
        first = self._parameters.get(f"weight_{self._part_names[0]}")
        if type(first) is not nn.Parameter or not first.is_cuda or self._shard:
            return None
        return dtype if (dtype := self._weight_dtype(self._declared_dtype)).itemsize == 2 else None

    def _start_builds(self) -> None:
        """So that the kernels build while the rest of the model is converted or moved."""
        if self._dtype_on_gpu() is None:
            return
        tensors = [(name, x.dtype, x.device) for name, x in self._parameters.items() if x is not None]
        if (kind := (type(self), self._literals, *tensors)) not in _started:
            _started.add(kind)
            if gemm := self.eager_gemm():
                on_demand.start_builds(*gemm)

    def _traced_format(self) -> tuple[tuple[Any, ...], torch.dtype]:
        if HEADERS.overwritten:
            self._headers.check()
        return self._literals[1:], FLOAT_DTYPES[self._literals[0]]

    def _parts(self) -> Parts:
        return {name: getattr(self, f"weight_{name}") for name in self._part_names}

    def _weight_key(self) -> object:
        parts = list(self._parts().values())
        return *map(id, parts), parts[0].device, parts[0].dtype, self._declared_dtype

    def _share(self, weight: PackedWeight) -> PackedWeight:
        """Makes this the object that `weight` returns, here and in every layer that has the same parameters."""
        vars(weight).update(_is_param=True, headers=self._headers, key=(key := self._weight_key()))
        LAYER_WEIGHTS[key] = weight
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            with _holding_whole_weight(self):
                setattr(self, name, value)
        else:
            super().__setattr__(name, value)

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
        super()._apply(lambda x: new[id(x)] if id(x) in new else fn(x), recurse)  # type: ignore[no-untyped-call]
        self._start_builds()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """As for a layer that holds the whole weight. The hooks in `saving` take it from there."""
        destination[f"{prefix}weight"] = self.weight if keep_vars else self.weight.detach()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._part_names:
            del destination[f"{prefix}weight_{name}"]

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        hooks = self._load_state_dict_pre_hooks
        for hook in hooks.values():  # first, since FSDP's replaces the parts by their shards
            hook(*args, **kwargs)
        key, self._load_state_dict_pre_hooks = self._weight_key(), OrderedDict()
        try:
            with _holding_whole_weight(self):
                LAYER_WEIGHTS.pop(key)  # torch may load by swapping tensors, which a weak reference forbids
                nn.Linear._load_from_state_dict(self, *args, **kwargs)
        finally:
            self._load_state_dict_pre_hooks = hooks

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


def _is_unusual_trace() -> bool:
    """An op's body may see neither autocast nor torch.func, and exported programs hold `mixed_mm` and the like."""
    return bool(torch._C._is_any_autocast_enabled() or is_transformed() or torch.compiler.is_exporting())


# What `torch.compiler.assume_constant_result` does, without importing Dynamo, which guards on autocast anyway.
_is_unusual_trace._dynamo_marked_constant = True  # type: ignore[attr-defined]


def hold_parts(layer: nn.Module) -> None:
    """Makes a linear layer whose `weight` parameter is packed hold the parts instead. Any other is left as it is."""
    weight = layer._parameters.get("weight")
    if not isinstance(layer, nn.Linear) or not isinstance(weight, PackedWeight) or weight.transposed:
        return
    _install_integrations()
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
    _rebind_forward(layer)
    layer._start_builds()


def set_weight(layer: nn.Module, weight: nn.Parameter) -> None:
    """Like setting `layer.weight`, but not through `register_parameter`, which accelerate may have replaced."""
    with _holding_whole_weight(layer) if isinstance(layer, PackedLinear) else nullcontext():
        layer._parameters["weight"] = weight
    hold_parts(layer)


def saved_name(layer: nn.Module, parameter: str) -> str:
    """The key in a layer's state dict for one of its parameters: "weight.codes" for "weight_codes"."""
    return _saved_names(layer).get(parameter, parameter)


def parameter_name(layer: nn.Module, key: str) -> str | None:
    """The inverse of `saved_name`, for the key of a part."""
    return next((name for name, saved in _saved_names(layer).items() if saved == key), None)


def _saved_names(layer: nn.Module) -> dict[str, str]:
    if not isinstance(layer, PackedLinear):
        return {}
    return {f"weight_{name}": f"weight.{layer._packing.SAVED_AS.get(name, name)}" for name in layer._part_names}


@cache
def _install_integrations() -> None:
    for library, function in _INTEGRATIONS.items():
        wrapt.register_post_import_hook(f"cutlass_backend.integrations.{function}", library)


def _rebind_forward(layer: nn.Module) -> None:
    """accelerate and transformers wrap `forward` by keeping the bound method, which a new class would not change."""

    def is_stale(x: object) -> bool:
        return inspect.ismethod(x) and x.__self__ is layer and x.__func__ in (nn.Linear.forward, PackedLinear.forward)

    current = MethodType(type(layer).forward, layer)
    for name in vars(layer).keys() & {"forward", "_old_forward"}:
        if is_stale(wrapper := vars(layer)[name]):
            vars(layer)[name] = current
        for cell in getattr(wrapper, "__closure__", None) or ():
            with suppress(ValueError):  # an empty cell
                if is_stale(cell.cell_contents):
                    cell.cell_contents = current


def new_layer(dense_class: Any) -> PackedLinear:
    """Pickles name this function, so its name and signature are a stored format."""
    return object.__new__(_packed_class(dense_class))


@cache
def _packed_class(dense_class: Any) -> type[PackedLinear]:
    """A subclass of nn.Linear keeps its own methods, and gets ours where it would call nn.Linear's."""
    if dense_class is nn.Linear:
        return PackedLinear
    return type(f"Packed{dense_class.__name__}", (dense_class, PackedLinear), {"_dense_class": dense_class})


@contextmanager
def _holding_whole_weight(layer: PackedLinear) -> Iterator[None]:
    """Lets nn.Module's own code replace or fill the `weight` parameter."""
    own_class = type(layer)  # a parametrisation may have derived it from ours
    _make_dense_class(layer)
    try:
        yield
    finally:
        hold_parts(layer)
        if isinstance(layer, PackedLinear):
            layer.__class__ = own_class


def _make_dense_class(layer: PackedLinear) -> None:
    """The inverse of `hold_parts`."""
    parameters = layer._whole_parameters()
    layer._parameters.clear()
    layer._parameters.update(parameters)
    for name in _STATE:
        del vars(layer)[name]
    layer.__class__ = layer._dense_class  # type: ignore[assignment]
    _rebind_forward(layer)


def _refuse_averaging(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
    """AveragedModel averages integer parameters in fp32, which changes packed codes even when both sides are equal."""
    if isinstance(parent, AveragedModel) and child is not None:
        for name, layer in child.named_modules():
            if isinstance(layer, PackedLinear):
                raise UnsupportedError(
                    f"AveragedModel would corrupt the packed weight of {name or 'the layer'}; "
                    "average only the modules that you train, or convert the model afterwards"
                )


register_module_module_registration_hook(_refuse_averaging)
