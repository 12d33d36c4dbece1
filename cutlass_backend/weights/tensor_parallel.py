"""Column- and row-wise shards of a packed weight, and the product with one.

Each part becomes a DTensor whose whole is the unsharded layer's part, so checkpoints do not depend on the ranks.
Where the ranks' shares do not end on the blocks of a part, that part is replicated, and each call copies its share out.
"""

import dataclasses
from typing import cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn import functional

from cutlass_backend import log
from cutlass_backend.errors import UnsupportedError, WeightError
from cutlass_backend.runtime import compressed
from cutlass_backend.spec.formats import INT4_CHUNK, SCALE_BLOCK
from cutlass_backend.weights import formats
from cutlass_backend.weights.formats import Blocking, BlockScaled, Format, Parts, Quantized, local

COLUMNWISE, ROWWISE = 0, 1  # the dimension of an [N, K] weight that each cuts
ShardRange = tuple[int, int, int]  # that dimension, and where a rank's share of it starts and stops
_POSITIONS_PER_BYTE = 8


def check(packing: Format, parts: Parts, mesh: DeviceMesh, dim: int) -> None:
    """Raises WeightError unless every rank's share is a weight of the same format."""
    if mesh.ndim != 1:
        raise WeightError(f"tensor parallelism needs a mesh of one dimension, not {list(mesh.shape)}")
    size, step = _size_and_step(packing, mesh, dim)
    if mesh.size() == 1:
        return
    cut = f"sharding its {'NK'[dim]} of {size} over {mesh.size()} ranks"
    if step * (mesh.size() - 1) >= size:
        raise WeightError(f"{cut} would leave a rank with nothing; use fewer ranks")
    if isinstance(packing, BlockScaled) and step % SCALE_BLOCK:
        raise WeightError(f"{cut} gives shards of {step}, which would cut its blocks of {SCALE_BLOCK}; use fewer ranks")
    if dim == COLUMNWISE:
        return
    if "order" in parts:
        raise WeightError(f"{cut} would cut its groups of scales, which act-order spreads over all of K")
    if isinstance(packing, Quantized) and packing.group_size:
        unit, what = packing.group_size, "columns that share a scale; use a smaller group_size or"
    elif "metadata" in parts:
        unit, what = _POSITIONS_PER_BYTE, "columns that share a byte of 2:4 metadata; use"
    elif parts["codes"].dtype == torch.uint8:
        unit, what = INT4_CHUNK, "int4 codes that are packed together; use"
    else:
        return
    if step % unit:
        raise WeightError(f"{cut} gives shards of {step}, which would cut a group of {unit} {what} fewer ranks")


def distribute(
    packing: Format, parts: Parts, mesh: DeviceMesh, dim: int, source_rank: int | None = None
) -> tuple[Parts, ShardRange]:
    """Whole parts as DTensors, and this rank's share. They take their values from `source_rank`, if it is given."""
    check(packing, parts, mesh, dim)
    size, step = _size_and_step(packing, mesh, dim)
    blockings, sharded = packing.blockings(parts, dim), {}
    for name, part in parts.items():
        blocking = blockings.get(name)
        if blocking and (mesh.size() == 1 or _splits_evenly(blocking, size, step, mesh.size())):
            placement: Shard | Replicate = Shard(blocking.axis)
        else:
            placement = Replicate()
            if blocking and name in ("codes", "kept", "metadata"):
                message = f"every rank holds all of a layer's {name}, and slices that at each call, because"
                log.warn_once(f"{message} shards of {step} are not a multiple of {blocking.values}", topic=message)
        if source_rank is not None:  # as bytes, since not every backend can send FP8
            sent = distribute_tensor(part.detach().view(torch.uint8), mesh, [Replicate()], src_data_rank=source_rank)
            part = sent.to_local().view(part.dtype)
        sharded[name] = distribute_tensor(part.detach(), mesh, [placement], src_data_rank=None)
    start = step * mesh.get_local_rank()
    return dict(sharded), (dim, start, min(start + step, size))


def linear(
    packing: Format, parts: Parts, share: ShardRange | None, dtype: torch.dtype, x: Tensor, bias: Tensor | None
) -> Tensor:
    """`F.linear` on DTensors, or on this rank's own tensors, as transformers calls a layer without gradients."""
    if share is None:
        return _replicated_linear(packing, parts, dtype, cast(DTensor, x), bias)
    dim = share[0]
    shard, own = _slice(packing, {name: local(part) for name, part in parts.items()}, share)
    if not isinstance(x, DTensor):
        if isinstance(parts[packing.PARTS[0]], DTensor):
            raise UnsupportedError("a tensor-parallel layer needs a DTensor as its input")
        return formats.linear(shard, own, dtype, x, bias)

    mesh, last = x.device_mesh, x.dim() - 1
    if dim == ROWWISE:
        columns = x.redistribute(placements=[Shard(last)]).to_local()
        out = DTensor.from_local(formats.linear(shard, own, dtype, columns), mesh, [Partial()], run_check=False)
        return out if bias is None else out + bias.to(out.dtype)
    whole = x.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
    y = formats.linear(shard, own, dtype, whole, None if bias is None else local(bias))
    like = torch.empty(*y.shape[:-1], packing.n, device="meta")  # shares may be uneven
    return DTensor.from_local(y, mesh, [Shard(last)], run_check=False, shape=like.shape, stride=like.stride())


def _replicated_linear(packing: Format, parts: Parts, dtype: torch.dtype, x: DTensor, bias: Tensor | None) -> Tensor:
    """For a layer that a plan leaves whole, and whose parameters `distribute_module` or accelerate has replicated."""
    everywhere = [Replicate()] * x.device_mesh.ndim
    if any(not isinstance(part, DTensor) or list(part.placements) != everywhere for part in parts.values()):
        raise UnsupportedError(
            "a quantised or 2:4 layer takes a DTensor only if it is replicated, or is sharded by ColwiseParallel or "
            "RowwiseParallel"
        )
    own, whole = {name: local(part) for name, part in parts.items()}, x.redistribute(placements=everywhere).to_local()
    y = formats.linear(packing, own, dtype, whole, None if bias is None else local(bias))
    return DTensor.from_local(y, x.device_mesh, everywhere, run_check=False)


def _size_and_step(packing: Format, mesh: DeviceMesh, dim: int) -> tuple[int, int]:
    """As DTensor cuts a dense weight: every share but the last is a full step."""
    size = (packing.n, packing.k)[dim]
    return size, -(-size // mesh.size())


def _splits_evenly(blocking: Blocking, size: int, step: int, ranks: int) -> bool:
    return step % blocking.values == 0 and blocking.length(step) == -(-blocking.length(size) // ranks)


def _slice(packing: Format, parts: Parts, share: ShardRange) -> tuple[Format, Parts]:
    """A rank's share as a weight of its own, from parts that are each whole or already cut."""
    dim, start, stop = share
    size, sliced = (packing.n, packing.k)[dim], dict(parts)
    for name, blocking in packing.blockings(parts, dim).items():
        part, (axis, values, elements) = parts[name], blocking
        if stop - start == size or part.shape[axis] != blocking.length(size):
            continue
        if name == "metadata":
            element_bytes = 2 if "kept" in parts else 1
            positions = compressed.to_positions(part, element_bytes, packing.n, packing.k)
            unit = _POSITIONS_PER_BYTE if dim == ROWWISE else 1
            piece = positions.narrow(dim, start // unit, -(-(stop - start) // unit))
            sliced[name] = compressed.to_metadata(piece, element_bytes)
        else:
            first, length = start * elements // values, blocking.length(stop - start)
            piece = part.narrow(axis, first, (part.shape[axis] if stop == size else stop * elements // values) - first)
            padding = length - piece.shape[axis]
            sliced[name] = functional.pad(piece, (0, padding) if axis else (0, 0, 0, padding)).contiguous()
    extent = {"nk"[dim]: stop - start}
    return dataclasses.replace(packing, **extent), sliced
