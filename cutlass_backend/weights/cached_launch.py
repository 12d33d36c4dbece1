"""Launches a converted layer's kernel straight from addresses, once the general path has checked such a call.

Eager decoding is bound by the host, where the general path's checks and views take longer than all of `F.linear`.
"""

from collections.abc import Callable, Hashable, Mapping

import torch
from torch import Tensor, nn

from cutlass_backend import ops
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.runtime.launcher import Launcher
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES
from cutlass_backend.weights.formats import Format, Parts, is_observed, is_transformed

Parameters = Mapping[str, Tensor | None]
# It gives None, having run nothing, for a call unlike the one that it was made for.
CachedLaunch = Callable[[Tensor, Parameters], Tensor | None]

_MAX_ROW_COUNTS = 4096
# For each kind of layer, the kernel by M and determinism. So one layer's first call with an M serves all like it.
_launchers: dict[Hashable, dict[tuple[int, bool], Launcher]] = {}


def applies(x: Tensor, parameters: Parameters) -> bool:
    """Whether a call is nothing but a launch, as far as torch's modes and the input's type tell."""
    return not (
        is_observed(x, parameters.get("bias")) or x.is_cpu or is_transformed() or torch.is_autocast_enabled("cuda")
    )


def miss(_x: Tensor, _parameters: Parameters) -> None:
    return None


def make(packing: Format, parts: Parts, parameters: Parameters, x: Tensor) -> CachedLaunch:
    """The cached launch for a layer whose general path has just run on `x`."""
    n, k, dtype, device = packing.n, packing.k, x.dtype, x.get_device()
    # Anything else is computed for each call, as under a parametrisation, or may have no address.
    is_stored = "bias" in parameters and all(parameters.get(f"weight_{name}") is part for name, part in parts.items())
    if not is_stored or any(type(p) is not nn.Parameter for p in parameters.values() if p is not None):
        return miss
    if k * x.itemsize % ALIGNMENT_BYTES or x.layout != torch.strided:
        return miss
    call = packing.single_call(parts, x.reshape(-1, k), parameters["bias"])
    if not call or not (launcher := ops.launcher_of(call.describe, call.tensors, *call.options, None)):
        return miss

    b, *inputs = [operand for operand in call.tensors[1:] if operand is not None]
    weight = b.data_ptr(), *b.stride(), *launcher.describe_inputs(inputs)
    storage = _storage(parameters)
    launchers = _launchers.setdefault((launcher.kernel.spec, n, k, device), {})
    if len(launchers) >= _MAX_ROW_COUNTS:
        launchers.clear()
    launchers[x.numel() // k, torch.are_deterministic_algorithms_enabled()] = launcher

    def launch(x: Tensor, parameters: Parameters) -> Tensor | None:
        if x.dtype is not dtype or x.get_device() != device or x.is_nested or not x.is_contiguous():
            return None
        shape, m, address = x.shape, x.numel() // k, x.data_ptr()
        launcher = launchers.get((m, torch.are_deterministic_algorithms_enabled()))
        if not launcher or shape[-1] != k or address % ALIGNMENT_BYTES or _storage(parameters) != storage:
            return None
        out = x.new_empty((*shape[:-1], n))
        try:
            launcher.launch(m, n, k, (out.data_ptr(), n, 1, address, k, 1, *weight), out)
        except UnsupportedError:  # the general path says why
            return None
        return out

    return launch


def _storage(parameters: Parameters) -> list[object]:
    """`p.data = ...` and offloading move or cast a parameter without telling its layer."""
    return [(p.data_ptr(), p.dtype, p.shape, p.stride()) for p in parameters.values() if p is not None]
