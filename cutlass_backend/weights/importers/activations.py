"""An importer quantises activations only when it is asked to, whatever its source did to them."""

import warnings

from cutlass_backend.errors import CutlassBackendWarning
from cutlass_backend.spec import WeightType
from cutlass_backend.weights.packed import PackedWeight


def quantizing(weight: PackedWeight, activations: WeightType | None) -> PackedWeight:
    """The same values, for activations of that type. Raises WeightError or UnsupportedError."""
    return weight.with_activations(activations) if activations else weight


def warn_not_quantized(source: str) -> None:
    """To be called by a public function, whose caller the warning names."""
    message = (
        f"cutlass_backend: {source} also quantises activations; here they keep the model's dtype. "
        'With 8-bit weights that are scaled per channel, activations="int8" or "fp8" quantises them per token'
    )
    warnings.warn(message, CutlassBackendWarning, stacklevel=3)
