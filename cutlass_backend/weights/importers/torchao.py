"""`cutlass_backend.repack_`, which reads torchao's quantised tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.runtime.compressed import unpack_int4
from cutlass_backend.weights.activations import activation_type
from cutlass_backend.weights.convert import Report, is_torchao, linear_layers, replace_weights, warn_if_mostly_skipped
from cutlass_backend.weights.importers.layer import Unpacked, count_blocks, unpack_words, warn_not_quantized
from cutlass_backend.weights.packed import PackedWeight

_SIGN_BITS = 0x88  # of both nibbles; flipping them turns two's complement into value + 8
_FIELD_LISTS = ("tensor_data_names", "tensor_attribute_names")  # each also has a list of optional ones
_FIELDS = {
    *("qdata", "scale", "zero_point", "scale_and_zero", "block_size", "shape", "dtype", "target_dtype"),
    *("act_quant_kwargs", "act_quant_scale", "act_quant_zero_point", "activation_dtype", "activation_quantization"),
    *("kernel_preference", "mm_config", "reduce_range"),
}


def repack_(model: nn.Module, *, activations: str | None = None) -> Report:
    """Repacks the torchao weight of every `nn.Linear` under `model`, in place, and changes no value.

    `activations` works as in `quantize_`.
    Every layer is checked first, so an UnsupportedError or a WeightError leaves the model unchanged.
    """
    names = linear_layers(model, lambda layer, _: is_torchao(layer._parameters.get("weight")))
    rounded_to = None if activations is None else activation_type(activations)
    layers = {name: model.get_submodule(name) for name in names}
    had_activations = [name for name, layer in layers.items() if quantizes_activations(layer.weight)]

    def pack(_name: str, layer: nn.Module) -> PackedWeight:
        weight = layer.get_parameter("weight")
        return read(weight).pack(weight.dtype).with_activations(rounded_to)

    # Packing twice, once as the check, spares holding a second copy of the whole model.
    report = replace_weights(model, layers, pack, check=pack)
    for layer in layers.values():
        vars(layer).pop("extra_repr", None)  # torchao's, which describes its own tensor
    if had_activations and not rounded_to:
        warn_not_quantized(f"torchao's weight in layer {had_activations[0]!r}")
    warn_if_mostly_skipped(report)
    return report


def quantizes_activations(weight: Any) -> bool:
    options = (getattr(weight, name, None) for name in ("act_quant_kwargs", "activation_quantization"))
    return any(options) or getattr(weight, "activation_dtype", None) == torch.float8_e4m3fn


def read(weight: Any) -> Unpacked:
    kind = type(weight).__name__
    if kind not in _READERS:
        raise UnsupportedError(f"torchao's {kind} is not supported (supported: {', '.join(_READERS)})")
    if getattr(weight, "act_pre_scale", None) is not None:
        raise UnsupportedError(f"this {kind} has an act_pre_scale, which a packed weight cannot apply")
    for names in (getattr(weight, prefix + names, ()) for names in _FIELD_LISTS for prefix in ("", "optional_")):
        if unknown := [name for name in names if name not in _FIELDS and getattr(weight, name, None) is not None]:
            raise UnsupportedError(f"this {kind} has an unknown field, {unknown[0]}, which could change its values")
    return _READERS[kind](weight)


def unpack_tiles(tiles: torch.Tensor) -> torch.Tensor:
    """Signed codes [N, K] from CUDA's `_convert_weight_to_int4pack`.

    Its words are the ones that `pack_int4` makes, arranged as [N / 8, tiles along K, 8 rows x 4 lanes, chunks of 32].
    """
    words = tiles.unflatten(2, (8, 4)).permute(0, 2, 1, 4, 3).reshape(8 * len(tiles), -1)
    return unpack_int4(words.view(torch.uint8), 8 * words.shape[1])


def _plain(weight: Any, codes: torch.Tensor, scales: torch.Tensor, points: torch.Tensor | None, bits: int) -> Unpacked:
    block = _block(weight)
    shape = count_blocks(weight.shape, block)
    return Unpacked(codes, bits, block, scales.reshape(shape), None if points is None else points.reshape(shape))


def _tiled(weight: Any, tiles: torch.Tensor, scales_and_offsets: torch.Tensor) -> Unpacked:
    """Reads tiled int4 codes and their scales, which are both padded along N and K."""
    n, k = weight.shape
    block = _block(weight)
    scales, offsets = scales_and_offsets[: count_blocks((n, k), block)[1], :n].permute(2, 1, 0)
    return Unpacked(unpack_tiles(tiles)[:n, :k], 4, block, scales, offsets=offsets)


def _block(weight: Any) -> tuple[int, int]:
    height, width = weight.block_size
    return height, width


def _bytes(weight: Any) -> Unpacked:
    return _plain(weight, weight.qdata, weight.scale, getattr(weight, "zero_point", None), 8)


def _intx(weight: Any) -> Unpacked:
    bits = 4 if int(str(weight.target_dtype).removeprefix("torch.int")) <= 4 else 8
    return _plain(weight, weight.qdata, weight.scale, weight.zero_point, bits)


def _int4(weight: Any) -> Unpacked:
    """Reads an Int4Tensor, whose `zero_point` is added after scaling."""
    codes = unpack_words(weight.qdata.view(torch.uint8) ^ _SIGN_BITS, 4, weight.shape[1])
    return Unpacked(codes, 4, _block(weight), weight.scale.t(), offsets=weight.zero_point.t())


def _affine(weight: Any) -> Unpacked:
    """The one class of older releases, whose layout says how it is stored."""
    stored, layout = weight.tensor_impl, type(weight._layout).__name__
    if layout == "TensorCoreTiledLayout":
        return _tiled(weight, stored.packed_weight, stored.scale_and_zero)
    if layout == "PlainLayout" and weight.zero_point_domain.name != "FLOAT":
        return _plain(weight, stored.int_data, stored.scale, stored.zero_point, 8)
    zeros = weight.zero_point_domain.name
    raise UnsupportedError(f"torchao's AffineQuantizedTensor with {layout} and {zeros} zero points is not supported")


_READERS: dict[str, Callable[[Any], Unpacked]] = {
    "Int8Tensor": _bytes,
    "Float8Tensor": _bytes,
    "Int4Tensor": _int4,
    "Int4TilePackedTo4dTensor": lambda weight: _tiled(weight, weight.qdata, weight.scale_and_zero),
    "IntxUnpackedToInt8Tensor": _intx,
    "AffineQuantizedTensor": _affine,
}
