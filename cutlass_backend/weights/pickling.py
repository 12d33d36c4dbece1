"""Lets `torch.load(weights_only=True)` make packed weights. It loads during `import torch`, so its imports wait."""

from types import ModuleType
from typing import Any


def rebuild(header: str, parts: dict[str, Any], transposed: bool = False, is_parameter: bool = False) -> Any:
    """Pickles name this function, so its name and signature are a stored format. Raises FormatError."""
    from torch import nn

    from cutlass_backend.weights.saving import restore

    weight = restore(header, parts, transposed)
    return nn.Parameter(weight, requires_grad=False) if is_parameter else weight


def allow(serialization: ModuleType) -> None:
    serialization.add_safe_globals([rebuild])
