"""An importer quantises activations only when it is asked to, whatever its source did to them."""

import warnings

from cutlass_backend.errors import CutlassBackendWarning, UnsupportedError
from cutlass_backend.spec import WeightType
from cutlass_backend.weights.base import CompressedWeight
from cutlass_backend.weights.packed import PackedWeight
from cutlass_backend.weights.scaled import ScaledWeight


def quantizing(weight: CompressedWeight, activations: WeightType | None) -> CompressedWeight:
    """The same values, for activations of that type. Raises WeightError or UnsupportedError."""
    if activations is None or (isinstance(weight, ScaledWeight) and weight.activations is activations):
        return weight
    if not isinstance(weight, PackedWeight):
        raise UnsupportedError(f"its weight is {weight.describe()}, which cannot take {activations} activations")
    return ScaledWeight.from_packed(weight, activations)


def warn_not_quantized(source: str) -> None:
    """To be called by a public function, whose caller the warning names."""
    message = (
        f"cutlass_backend: {source} also quantises activations; here they keep the model's dtype. "
        'With 8-bit weights that are scaled per channel, activations="int8" or "fp8" quantises them per token'
    )
    warnings.warn(message, CutlassBackendWarning, stacklevel=3)
