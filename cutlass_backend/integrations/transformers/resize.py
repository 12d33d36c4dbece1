"""Gives a converted output head more or fewer rows, for `resize_token_embeddings`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from cutlass_backend.runtime.compressed import to_positions
from cutlass_backend.spec.formats import SCALE_BLOCK
from cutlass_backend.spec.tensors import scale_blocks
from cutlass_backend.weights.convert import install, layer_holding
from cutlass_backend.weights.formats import PITCH, SCALES_AND_ZEROS, BlockScaled, Parts, Quantized, Sparse
from cutlass_backend.weights.layer import PackedLinear
from cutlass_backend.weights.packed import PackedWeight
from cutlass_backend.weights.quantize import requantize, round_to_nearest


def resize_head(model: Any, head: PackedLinear, resize_dense: Callable[[nn.Linear], nn.Linear]) -> nn.Linear:
    """Rows that remain keep their codes. New ones get the values that a dense head would, in the head's format."""
    old = head.weight
    resized = resize_dense(layer_holding(old.to_dense(), head.bias))
    dense = resized.weight.detach()
    is_tied = getattr(model.config, "tie_word_embeddings", False) and model._tied_weights_keys
    if is_tied and (embedding := model.get_input_embeddings().weight).shape == dense.shape:
        dense = embedding.detach().to(dense)

    if isinstance(old.packing, BlockScaled):
        install(_resize_blocks(old, dense), [resized])
        return resized
    rows = _by_row(old)
    if len(dense) > len(old):
        added = _rows_like(old, dense[len(old) :])
        names = {*rows, *added}
        rows = {name: torch.cat([_part(rows, name), _part(added, name)]) for name in names}
    parts = {name: x[: len(dense)].clone() for name, x in rows.items()}
    parts |= {name: _by_channel(parts[name]) for name in SCALES_AND_ZEROS if name in parts}
    parts |= {name: x.detach() for name, x in old.parts.items() if name == "order"}
    packing = replace(old.packing, n=len(dense))
    install(PackedWeight(packing.from_saved(parts), packing, old.dtype), [resized])
    return resized


def _resize_blocks(old: PackedWeight, dense: torch.Tensor) -> PackedWeight:
    """New rows that join a block may need a larger scale, so that one block is rounded again."""
    new = requantize(dense, old)
    kept = len(new) if len(new) <= len(old) else len(old) // SCALE_BLOCK * SCALE_BLOCK
    new.codes[:kept] = old.codes[:kept]
    new.scales[: scale_blocks(kept)] = old.scales[: scale_blocks(kept)]
    return new


def _by_row(weight: PackedWeight) -> Parts:
    """The parts that have a row for each channel, in that form."""
    (n, k), parts = weight.shape, dict(weight.saved()[1])
    parts.pop("order", None)
    if "metadata" in parts:
        parts["positions"] = to_positions(parts.pop("metadata"), 2 if isinstance(weight.packing, Sparse) else 1, n, k)
    return {name: x[:, :n].t() if name in SCALES_AND_ZEROS else x for name, x in parts.items()}


def _by_channel(rows: torch.Tensor) -> torch.Tensor:
    return functional.pad(rows.t(), (0, -len(rows) % PITCH)).contiguous()


def _part(rows: Parts, name: str) -> torch.Tensor:
    """Symmetric weights have no zero points, which is the same as all zero."""
    return rows[name] if name in rows else torch.zeros_like(rows["scales"])


def _rows_like(old: PackedWeight, dense: torch.Tensor) -> Parts:
    """Converts new rows as `old` was, even if another library chose its format."""
    if "metadata" in old.parts:
        rows = _by_row(requantize(dense, old))
        return rows | {name: x.to(old.scales.dtype) for name, x in rows.items() if name == "scales"}

    assert old.format
    size = old.packing.group_size if isinstance(old.packing, Quantized) else None
    if "order" in old.parts:
        dense = dense[:, old.parts["order"]]
    dense = functional.pad(dense, (0, -dense.shape[1] % (size or 1)))  # the last group may be short
    rows = _by_row(round_to_nearest(dense.to(old.scales.dtype), old.format.dtype, size))
    rows = {name: x.to(old.scales.dtype) if name in SCALES_AND_ZEROS else x for name, x in rows.items()}
    if "offsets" in old.parts and "points" in rows:
        rows["offsets"] = -rows.pop("points") * rows["scales"]
    return rows | {"codes": rows["codes"][:, : old.codes.shape[1]]}
