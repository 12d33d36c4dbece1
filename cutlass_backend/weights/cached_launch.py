"""Launches a converted layer's kernel straight from addresses, once the general path has checked such a call.

Eager decoding is bound by the host, where the general path's checks and views take longer than all of `F.linear`.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from torch import Tensor, nn

from cutlass_backend import ops
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ops import is_observed, is_transformed
from cutlass_backend.runtime.launcher import Launcher, batch_stride
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES
from cutlass_backend.weights.activations import quantize_padded
from cutlass_backend.weights.formats import W8A8, Format, Parts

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
    code_dtype, block = (b.dtype, packing.BLOCK) if isinstance(packing, W8A8) else (None, None)
    # Each W8A8 call has new scales for its tokens. Every operand before them takes an address and two strides.
    scales_place = 3 * sum(operand is not None for operand in call.tensors[1:3])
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
        out, others = x.new_empty((*shape[:-1], n)), weight
        if code_dtype:
            codes, scales = quantize_padded(x.view(m, k), code_dtype, block)
            address, others = codes.data_ptr(), (*weight[:scales_place], scales.data_ptr(), *weight[scales_place + 1 :])
        try:
            launcher.launch(m, n, k, (out.data_ptr(), n, 1, address, k, 1, *others), out)
        except UnsupportedError:  # the general path says why
            return None
        return out

    return launch


def _storage(parameters: Parameters) -> list[object]:
    """`p.data = ...` and offloading move or cast a parameter without telling its layer."""
    return [(p.data_ptr(), p.dtype, p.shape, p.stride()) for p in parameters.values() if p is not None]


class GroupedLaunch:
    """A grouped GEMM's arguments for one weight. It holds only addresses, so it keeps no weight's memory alive.

    `varying` are the tensors that each call brings: the activations first, then any others, all contiguous.
    """

    def __init__(self, launcher: Launcher, tensors: Sequence[Tensor], varying: Sequence[Tensor], out: Tensor) -> None:
        a, b, *inputs = tensors
        self._n, self._k, self._dtype, groups = out.shape[1], a.shape[1], out.dtype, b.shape[0]
        self._fields = [0, self._n, 1, 0, self._k, 1, b.data_ptr(), *b.stride()[1:], *launcher.describe_inputs(inputs)]
        self._rows_place = len(self._fields) + 1
        self._fields += groups, 0, *map(batch_stride, tensors)
        self._places = [3 + 3 * [id(x) for x in tensors].index(id(each)) for each in varying]
        self._launchers = _launchers.setdefault((launcher.kernel.spec, self._n, self._k, groups, a.get_device()), {})
        if len(self._launchers) >= _MAX_ROW_COUNTS:
            self._launchers.clear()
        self._launchers[len(out), torch.are_deterministic_algorithms_enabled()] = launcher

    def __call__(self, varying: Sequence[Tensor], m: int) -> Tensor | None:
        """None, having run nothing, if no call with that M has taken the general path."""
        if not (launcher := self._launchers.get((m, torch.are_deterministic_algorithms_enabled()))):
            return None
        a, fields = varying[0], self._fields.copy()
        out = a.new_empty((m, self._n), dtype=self._dtype)
        fields[0], fields[self._rows_place] = out.data_ptr(), a.shape[0]
        for place, x in zip(self._places, varying, strict=True):
            fields[place] = x.data_ptr()
        try:
            launcher.launch(m, self._n, self._k, fields, out)
        except UnsupportedError:  # the general path says why
            return None
        return out
