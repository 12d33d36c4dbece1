"""Sorts a mixture of experts' token-expert pairs by expert, and sums each token's results again.

Neither step waits for the GPU, and the token count is a run-time argument of every kernel.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutlass_backend.errors import SpecError
from cutlass_backend.ops import is_observed, is_transformed

MAX_PICKED_FROM, MAX_PICKED = 512, 16  # the experts and the k that `route_top_k` takes


class Routing(NamedTuple):
    """For S pairs, in int32. A pair whose id is no expert's, as under expert parallelism, is sorted after the rest."""

    ends: Tensor  # [experts]: where each expert's rows end
    tokens: Tensor  # [S]: each sorted row's token
    rows: Tensor  # [tokens, top_k]: each pair's sorted row, or -1 if it has no expert

    def experts(self) -> Tensor:
        """Each sorted row's expert. Rows that have none get the last."""
        return torch.searchsorted(self.ends[:-1], self._positions(), right=True)

    def keep_routed(self, sorted_rows: Tensor) -> Tensor:
        """Zeroes the rows that have no expert, which a grouped GEMM leaves unwritten, and their gradients."""
        return torch.where((self._positions() < self.ends[-1]).unsqueeze(1), sorted_rows, 0)

    def _positions(self) -> Tensor:
        return torch.arange(self.tokens.shape[0], dtype=torch.int32, device=self.tokens.device)


def route(ids: Tensor, experts: int) -> Routing:
    """A stable sort of `ids`, which is [tokens, top_k]. Raises SpecError."""
    if ids.dim() != 2 or ids.shape[1] == 0 or ids.dtype not in (torch.int32, torch.int64):
        raise SpecError(f"expert ids must be int32 or int64 [tokens, top_k], not {ids.dtype} {list(ids.shape)}")
    if is_observed(ids, None) or is_transformed():
        return Routing(*torch.ops.cutlass_backend.route(ids, experts))
    return Routing(*_route(ids, experts))


def combine(results: Tensor, rows: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Each token's weighted sum of its rows of `results`, added in the order of its pairs in fp32, and rounded once."""
    if weights.shape != rows.shape:
        raise SpecError(f"routing weights must be {list(rows.shape)}, as the ids are, not {list(weights.shape)}")
    # Inductor fuses the torch form into whatever follows, such as the residual and the next norm.
    if is_observed(results, weights) or is_transformed() or not _suits_triton(results, weights):
        return _combine_in_torch(results, rows, weights).to(dtype)
    with torch.cuda.device(results.get_device()):
        out: Tensor = _kernels().combine(results.contiguous(), rows, weights.contiguous(), dtype)
    return out


def _route(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    if not ids.is_cuda:
        return route_in_torch(ids, experts)
    ends, tokens, rows = outputs = _allocate(ids, experts)
    with torch.cuda.device(ids.get_device()):
        _kernels().route(ids.contiguous(), ends, tokens, rows)
    return outputs


def _allocate(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    ends, tokens = ids.new_empty(experts, dtype=torch.int32), ids.new_empty(ids.numel(), dtype=torch.int32)
    return ends, tokens, ids.new_empty(ids.shape, dtype=torch.int32)


def _route_top_k(scores: Tensor, k: int, width: int) -> tuple[Tensor, ...]:
    """The values and ids of `scores.topk(k)`, and then the three results of `route(ids.view(-1, width))`."""
    if not scores.is_cuda:
        values, ids = (x[:, :k].contiguous() for x in scores.sort(descending=True, stable=True))
        return values, ids, *route_in_torch(ids.view(-1, width), scores.shape[1])
    outputs = _allocate_top_k(scores, k, width)
    with torch.cuda.device(scores.get_device()):
        _kernels().route_top_k(scores.contiguous(), *outputs)
    return outputs


def _allocate_top_k(scores: Tensor, k: int, width: int) -> tuple[Tensor, ...]:
    tokens, experts = scores.shape
    values, ids = scores.new_empty((tokens, k)), scores.new_empty((tokens, k), dtype=torch.int64)
    return values, ids, *_allocate(ids.view(tokens * (k // width), width), experts)


def route_in_torch(ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    is_routed = (ids >= 0) & (ids < experts)
    keys, pairs = torch.where(is_routed, ids, experts).flatten().sort(stable=True)
    ends = torch.searchsorted(keys, torch.arange(experts, device=ids.device), right=True)
    rows = torch.where(is_routed, pairs.argsort().view(ids.shape), -1)
    return ends.int(), (pairs // ids.shape[1]).int(), rows.int().contiguous()


def _combine_in_torch(results: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    wide = torch.promote_types(results.dtype, torch.float32)
    if not torch.compiler.is_compiling():  # one gather, since the gradient of each is as large as all the results
        picked = results[rows.clamp_min(0)].unbind(1)
    else:
        picked = tuple(results[row.clamp_min(0)] for row in rows.unbind(1))
    total: Any = 0
    for result, row, weight in zip(picked, rows.unbind(1), weights.unbind(1), strict=True):
        total = total + torch.where(row.unsqueeze(1) >= 0, result, 0).to(wide) * weight.unsqueeze(1).to(wide)
    return total  # type: ignore[no-any-return]


def _suits_triton(results: Tensor, weights: Tensor) -> bool:
    return results.is_cuda and results.itemsize <= 4 and type(weights) is Tensor and results.numel() > 0


@cache
def _kernels() -> Any:
    from cutlass_backend.weights import routing_kernels  # Triton is slow to import, and a CPU build of torch lacks it

    return routing_kernels


_library = torch.library.Library("cutlass_backend", "FRAGMENT")
_library.define("route(Tensor ids, int experts) -> (Tensor, Tensor, Tensor)", tags=torch.Tag.pt2_compliant_tag)
_library.impl("route", _route, "CompositeExplicitAutograd")
_library.impl("route", _allocate, "Meta")
_library.define("route_top_k(Tensor scores, int k, int width) -> (Tensor, Tensor, Tensor, Tensor, Tensor)")
_library.impl("route_top_k", _route_top_k, "CompositeExplicitAutograd")
_library.impl("route_top_k", _allocate_top_k, "Meta")
