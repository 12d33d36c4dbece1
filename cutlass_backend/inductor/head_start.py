"""Starts the slowest parts of a first build while Inductor imports itself and traces. This must import quickly."""

from collections.abc import Iterable
from contextlib import suppress

import torch

from cutlass_backend.errors import CutlassBackendError
from cutlass_backend.jit import build
from cutlass_backend.kernels import Kernel, LeanConfig, registry
from cutlass_backend.runtime.device import gpu_of, index_of
from cutlass_backend.spec import Arch, GemmSpec
from cutlass_backend.standalone import worker

_TILE_WIDTHS = (128, 160)  # the second needs CUTLASS's extended MMA shapes, and so has a preamble of its own


def start(example_inputs: Iterable[object]) -> None:
    """If a graph has a matrix on a GPU, starts whichever of the worker and the compile servers a cold cache needs."""
    matrices = [x for x in example_inputs if isinstance(x, torch.Tensor) and x.is_cuda and x.dim() > 1]
    if not (matrices and torch.cuda.is_initialized()):
        return
    with suppress(CutlassBackendError):  # the compile itself says why we cannot take part
        gpu = gpu_of(device := matrices[0].device)
        is_narrow = any(x.element_size() <= 2 for x in matrices) or torch.is_autocast_enabled("cuda")
        worker.start_build(index_of(device) if is_narrow else None)
        for width in _TILE_WIDTHS if is_narrow and gpu.arch is Arch.SM90 else ():
            sources = registry.render(Kernel(GemmSpec("bf16"), LeanConfig(128, width, 64, 4)))
            assert isinstance(sources, build.NvrtcSources)
            build.start_server(sources)
