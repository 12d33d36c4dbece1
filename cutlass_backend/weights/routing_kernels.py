"""The Triton kernels of `routing`. Neither is specialised on the token count, so a new one compiles nothing."""

# Triton has no types, and reads a kernel's annotations as its own.
# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

SORT_BLOCK, SORT_WARPS = 2048, 8
SUM_BLOCK, SUM_WARPS = 1024, 4


def route(ids: Tensor, ends: Tensor, tokens: Tensor, rows: Tensor) -> None:
    """Fills the last three from contiguous ids, on the current device."""
    experts = ends.shape[0]
    sort_pairs[(experts + 1,)](
        ids, ends, tokens, rows, ids.numel(), experts, ids.shape[1], SORT_BLOCK, num_warps=SORT_WARPS
    )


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
