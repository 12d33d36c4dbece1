"""Says which layer an error is about."""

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
