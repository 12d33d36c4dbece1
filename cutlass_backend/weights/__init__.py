"""Quantised and 2:4 weights: their formats, the layers that hold them, and the ways to make one.

Pickles name functions in `pickling` and `saving`, so this package keeps its name. Importing it must not import torch.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from cutlass_backend.errors import CutlassBackendError


@contextmanager
def naming(layer: str) -> Iterator[None]:
    """Puts the layer's name in front of any error of ours."""
    try:
        yield
    except CutlassBackendError as error:
        error.args = (f"layer {layer!r}: {error}" if layer else f"the top-level layer: {error}",)
        raise
