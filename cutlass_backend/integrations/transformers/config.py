"""`cutlass_backend.CutlassConfig`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers.utils.quantization_config import QuantizationConfigMixin

from cutlass_backend.errors import SpecError
from cutlass_backend.spec import WeightType
from cutlass_backend.spec.tags import quoted
from cutlass_backend.weights import experts
from cutlass_backend.weights.activations import activation_type
from cutlass_backend.weights.convert import Filter
from cutlass_backend.weights.formats import W8A8, Quantized
from cutlass_backend.weights.layer import PackedLinear
from cutlass_backend.weights.packed import PackedWeight

QUANT_METHOD = "cutlass"


class CutlassConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """A `quantization_config` with which `from_pretrained` quantises each `nn.Linear` and experts as it loads them.

    `weights`, `group_size`, `activations` and `filter_fn` are those of `quantize_`. `modules_to_not_convert` holds
    names or patterns of modules to leave dense, as for transformers' own methods. If neither it nor `filter_fn` is
    given, the output head, tied layers and layers that the model keeps in fp32 stay dense.

    In a saved model's config, `weights` is None if its layers are 2:4 or differ in format.
    """

    def __init__(
        self,
        weights: str | None,
        group_size: int | None = None,
        activations: str | None = None,
        filter_fn: Filter | None = None,
        modules_to_not_convert: Iterable[str] | None = None,
        *,
        quant_method: str = QUANT_METHOD,
    ) -> None:
        if filter_fn is not None and not callable(filter_fn):
            raise SpecError(f"filter_fn must be a function of a module and its name, not {type(filter_fn).__name__}")
        self.quant_method = quant_method
        self.weights = None if weights is None else str(WeightType(weights))
        self.group_size = group_size
        self.activations = None if activations is None else str(activation_type(activations))
        self.filter_fn = filter_fn
        self.modules_to_not_convert = None if modules_to_not_convert is None else _patterns(modules_to_not_convert)

    @classmethod
    def describing(cls, model: nn.Module) -> CutlassConfig:
        """The config of a model as it is now. Loading does not depend on it: each saved weight has its own header."""
        layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
        options = {_options(layer.weight) for layer in layers.values() if isinstance(layer, PackedLinear)}
        dense = [name for name, layer in layers.items() if not isinstance(layer, PackedLinear)]
        dense += [name for name, x in model.named_modules() if experts.is_experts(x) and not experts.converted(x)]
        weights, group_size, activations = options.pop() if len(options) == 1 else (None, None, None)
        return cls(weights, group_size, activations, modules_to_not_convert=dense)

    def to_dict(self) -> dict[str, Any]:
        """All that JSON can hold."""
        names = ("quant_method", "weights", "group_size", "activations", "modules_to_not_convert")
        return {name: getattr(self, name) for name in names}

    def __eq__(self, other: object) -> bool:  # the base class compares only the method
        return isinstance(other, CutlassConfig) and vars(self) == vars(other)


def _patterns(names: Iterable[str]) -> list[str]:
    try:
        if isinstance(names, str):
            raise TypeError("it is a single string")
        return [re.compile(name).pattern for name in names]
    except (TypeError, re.error) as error:
        raise SpecError(
            f"modules_to_not_convert must be a list of names or patterns, not {quoted(names)}: {error}"
        ) from None


def _options(weight: PackedWeight) -> tuple[str | None, int | None, str | None]:
    """The arguments with which `quantize_` gives that format, if it does."""
    packing = weight.packing
    if isinstance(packing, Quantized):
        return packing.weight_format(weight.parts).dtype, packing.group_size or -1, None
    if isinstance(packing, W8A8) and "metadata" not in weight.parts:
        return weight.activations, packing.BLOCK or -1, weight.activations
    return None, None, None
