"""The Triton kernels of `routing`. None is specialised on the token count, so a new one compiles nothing."""

# Triton has no types, and reads a kernel's annotations as its own.
# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

SORT_BLOCK, SORT_WARPS = 2048, 8
SUM_BLOCK, SUM_WARPS = 1024, 4
PICK_TOKENS, PICK_WARPS = 16, 8
_LEAST, _GREATEST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)


def route(ids: Tensor, ends: Tensor, tokens: Tensor, rows: Tensor) -> None:
    """Fills the last three from contiguous ids, on the current device."""
    experts = ends.shape[0]
    sort_pairs[(experts + 1,)](
        ids, ends, tokens, rows, ids.numel(), experts, rows.shape[1], SORT_BLOCK, num_warps=SORT_WARPS
    )


def route_top_k(scores: Tensor, values: Tensor, ids: Tensor, ends: Tensor, tokens: Tensor, rows: Tensor) -> None:
    """Fills all the others from contiguous scores, on the current device. A few tokens take only one launch."""
    (count, experts), k = scores.shape, ids.shape[1]
    sizes = experts, k, rows.shape[1], PICK_TOKENS, triton.next_power_of_2(experts), triton.next_power_of_2(k)
    programs = max(-(-count // PICK_TOKENS), 1)
    pick_experts[(programs,)](scores, values, ids, ends, tokens, rows, count, *sizes, num_warps=PICK_WARPS)
    if programs > 1:
        route(ids, ends, tokens, rows)


def combine(results: Tensor, rows: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    """For contiguous tensors on the current device."""
    (tokens, top_k), width = rows.shape, results.shape[1]
    out = results.new_empty((tokens, width), dtype=dtype)
    sum_pairs[tokens, -(-width // SUM_BLOCK)](results, rows, weights, out, width, top_k, SUM_BLOCK, num_warps=SUM_WARPS)
    return out


@triton.jit
def _load_keys(ids, pairs, count, experts: tl.constexpr):
    """A pair with no expert gets the key after the last expert's, and a place past the end gets one later still."""
    found = tl.load(ids + pairs, pairs < count, other=0)
    keys = tl.where((found >= 0) & (found < experts), found, experts).to(tl.int32)
    return tl.where(pairs < count, keys, experts + 1)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["ids"])
def sort_pairs(ids, ends, tokens, rows, count, experts: tl.constexpr, top_k: tl.constexpr, block: tl.constexpr):
    """One program for each key counts the pairs with smaller keys, and then numbers its own in order."""
    key = tl.program_id(0)
    keys = _load_keys(ids, tl.arange(0, block), count, experts)
    end = tl.sum((keys < key).to(tl.int32))
    first = block
    while first < count:  # in longer steps, since each waits for its loads
        end += tl.sum((_load_keys(ids, first + tl.arange(0, 4 * block), count, experts) < key).to(tl.int32))
        first += 4 * block

    first = 0
    while first < count:
        pairs = first + tl.arange(0, block)
        is_own = keys == key
        keys = _load_keys(ids, pairs + block, count, experts)  # a step early, so that the scan hides the wait
        places = end + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(tokens + places, pairs // top_k, is_own)
        tl.store(rows + pairs, tl.where(key < experts, places, -1), is_own)
        end += tl.sum(is_own.to(tl.int32))
        first += block
    tl.store(ends + key, end, key < experts)


@triton.jit(do_not_specialize=["count"])
def pick_experts(
    scores,
    values,
    ids,
    ends,
    tokens,
    rows,
    count,
    experts: tl.constexpr,
    k: tl.constexpr,
    top_k: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    slots: tl.constexpr,
):
    """As in torch, NaN is the greatest score, and a tie goes to the first expert. A lone program also sorts."""
    token = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)[:, None]
    expert, slot = tl.arange(0, width)[None, :], tl.arange(0, slots)[None, :]
    found = tl.load(scores + token * experts + expert, (token < count) & (expert < experts), other=0).to(tl.float32)
    bits = found.to(tl.int32, bitcast=True)
    keys = tl.where(found != found, _GREATEST, bits ^ (bits >> 31 & _GREATEST))  # integers in the scores' order
    keys = tl.where(expert < experts, keys, _LEAST)

    picked = tl.zeros([height, slots], tl.int32)
    for step in tl.static_range(k):
        best = tl.min(tl.where(keys == tl.max(keys, 1, keep_dims=True), expert, width), 1, keep_dims=True)
        picked = tl.where(slot == step, best, picked)
        keys = tl.where(expert == best, _LEAST, keys)
    is_pair = (token < count) & (slot < k)
    tl.store(ids + token * k + slot, picked, is_pair)
    tl.store(values + token * k + slot, tl.load(scores + token * experts + picked, is_pair), is_pair)

    if count <= height:
        owners, place = tl.where(is_pair, picked, width).reshape(height * slots), tl.arange(0, height * slots)
        ranks = owners * (height * slots) + place
        row, pair = tl.sum((ranks[:, None] < ranks[None, :]).to(tl.int32), 0), place // slots * k + place % slots
        tl.store(tokens + row, pair // top_k, owners < width)
        tl.store(rows + pair, row, owners < width)
        tl.store(ends + expert, tl.sum((owners[:, None] <= expert).to(tl.int32), 0, keep_dims=True), expert < experts)


@triton.jit(do_not_specialize_on_alignment=["weights"])
def sum_pairs(results, rows, weights, out, width: tl.constexpr, top_k: tl.constexpr, block: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    total = tl.zeros([block], tl.float32)
    for slot in tl.static_range(top_k):
        row = tl.load(rows + token * top_k + slot).to(tl.int64)
        result = tl.load(results + row * width + columns, columns < tl.where(row >= 0, width, 0), other=0)
        total += result.to(tl.float32) * tl.load(weights + token * top_k + slot).to(tl.float32)
    tl.store(out + token * width + columns, total, columns < width)
