"""Only weights are imported, whatever their source did to activations."""

import warnings

from cutlass_backend.errors import CutlassBackendWarning


def warn_not_quantized(source: str) -> None:
    """To be called by a public function, whose caller the warning names."""
    message = f"cutlass_backend: {source} also quantises activations; here they keep the model's dtype"
    warnings.warn(message, CutlassBackendWarning, stacklevel=3)
