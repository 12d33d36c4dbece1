"""What a grouped GEMM means, in torch. Autograd can differentiate it.

Offsets and indices that are out of range are clamped, as the kernels clamp them. Rows past the last offset are zero.
An offset that falls makes an empty group here. A kernel may give the rows that it then meets twice to either group.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from cutlass_backend.runtime import evaluation
from cutlass_backend.spec import Accumulator, DType, GemmSpec
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES, MAX_GROUPS
from cutlass_backend.spec.tensors import Part


def ends_of(offsets: Tensor, extent: int) -> Tensor:
    """The offsets as a vector that never falls, and stays within the extent that they divide."""
    return offsets.flatten().clamp(0, extent).cummax(0).values


def groups_of(ends: Tensor, extent: int) -> Tensor:
    """The group of each row. For rows past the last group, it is the number of groups."""
    return torch.searchsorted(ends, torch.arange(extent, dtype=ends.dtype, device=ends.device), right=True)


def sources_of(indices: Tensor, rows: int) -> Tensor:
    return indices.flatten().clamp(0, rows - 1).long()


def of_rows(by_group: Tensor, groups: Tensor) -> Tensor:
    """An epilogue input that is [groups, 1, N] or [groups, 1, 1], with a row for each row of the result."""
    return by_group[groups.clamp_max(len(by_group) - 1), 0]


def as_one_op(spec: GemmSpec, a: Tensor, part: Part[Tensor]) -> Tensor | None:
    """The result from `_grouped_mm` alone, if that has it. Rows past the last offset hold anything."""
    assert part.offsets is not None
    b, is_bare = part.weights[0][0], spec.epilogue == Accumulator() and not (spec.gathered or spec.weights)
    if not (
        is_bare
        and spec.out_dtype is DType.BF16
        and _has_torch_kernel(a, b.shape[-1], part.offsets.numel(), torch.float32)
    ):
        return None
    is_laid_out = a.stride(0) == b.stride(1) == 1 if spec.grouped_k else a.stride(1) == 1
    if not (is_laid_out and _is_aligned(a) and _is_aligned(b)):
        return None
    return torch._grouped_mm(a, b, ends_of(part.offsets, a.shape[spec.grouped_k]))


def compute(spec: GemmSpec, a: Tensor, part: Part[Tensor], dtype: torch.dtype) -> Tensor:
    """The result in `dtype`, which is fp32 or fp64."""
    assert part.offsets is not None
    if spec.grouped_k:
        return _along_k(a, part.weights[0][0], ends_of(part.offsets, a.shape[1]), dtype)
    sources = slice(None) if part.indices is None else sources_of(part.indices, len(a))
    if part.a_scales is not None:
        a = evaluation.block_scaled(a, part.a_scales, 1, dtype)
    a = (a.to(dtype) if spec.operands else a)[sources]
    ends = ends_of(part.offsets, len(a))
    groups = groups_of(ends, len(a))
    accumulators = [_products(spec, a, weight, ends, groups, dtype) for weight in part.weights]
    inputs = [
        x[sources] if node.broadcast.varies[0] else of_rows(x, groups)
        for node, x in zip(spec.epilogue.inputs, part.inputs, strict=True)
    ]
    return torch.where(groups[:, None] < len(ends), evaluation.evaluate(spec.epilogue, accumulators, inputs), 0)


def _products(
    spec: GemmSpec, a: Tensor, weight: Sequence[Tensor], ends: Tensor, groups: Tensor, dtype: torch.dtype
) -> Tensor:
    k, n = a.shape[1], weight[0].shape[2]

    def dense(*tensors: Tensor, dtype: torch.dtype = dtype) -> Tensor:
        return evaluation.dense_weight(spec, k, *tensors, dtype=dtype)

    if _has_torch_kernel(a, n, len(ends), dtype) and k % (ALIGNMENT_BYTES // 2) == 0:
        b = _all_dense(lambda *x: dense(*x, dtype=a.dtype), weight) if spec.weights else weight[0]
        if _is_aligned(b):
            # torch leaves the rows past the last group unwritten, in its result and in the gradient of `a`.
            is_routed = groups[:, None] < len(ends)
            rows = torch.where(is_routed, a, 0).contiguous()
            return torch.where(is_routed, torch._grouped_mm(rows, b, ends), 0).to(dtype)
    a = a.to(dtype)
    if not _can_read(ends):
        total = a.new_zeros((a.shape[0], n))
        for group, own in enumerate(zip(*weight, strict=True)):
            total = torch.where(groups[:, None] == group, a @ dense(*own), total)
        return total
    bounds = [0, *ends.tolist()]
    runs = zip(pairwise(bounds), zip(*weight, strict=True), strict=True)
    pieces = [a[begin:end] @ dense(*own) for (begin, end), own in runs if end > begin]
    return torch.cat([*pieces, a.new_zeros((len(a) - bounds[-1], n))])


def _all_dense(dense: Callable[..., Tensor], weight: Sequence[Tensor]) -> Tensor:
    """Dequantises every group at once, as one weight that has all their channels."""
    groups, _, n = weight[0].shape
    return dense(*(x.mT.flatten(0, 1).t() for x in weight)).t().contiguous().view(groups, n, -1).mT


def _along_k(a: Tensor, b: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    a, b = a.to(dtype), b.to(dtype)
    if not _can_read(ends):
        masks = groups_of(ends, a.shape[1]) == torch.arange(len(ends), device=ends.device)[:, None]
        return torch.stack([torch.where(mask, a, 0) @ torch.where(mask[:, None], b, 0) for mask in masks])
    return torch.stack([a[:, begin:end] @ b[begin:end] for begin, end in pairwise([0, *ends.tolist()])])


def _can_read(ends: Tensor) -> bool:
    """Whether the host can wait for the offsets. If not, every group multiplies every row."""
    return not (is_fake(ends) or ends.is_meta or (ends.is_cuda and torch.cuda.is_current_stream_capturing()))


def _has_torch_kernel(a: Tensor, n: int, groups: int, dtype: torch.dtype) -> bool:
    """Whether `_grouped_mm` has a kernel that reads the offsets on the device. Its result is rounded to bf16."""
    is_usual = a.is_cuda and (a.dtype, dtype) == (torch.bfloat16, torch.float32) and groups < MAX_GROUPS
    fits = n % (ALIGNMENT_BYTES // 2) == 0 and n > 0 and a.numel() > 0
    return is_usual and fits and torch.cuda.get_device_capability(a.device)[0] == 9


def _is_aligned(x: Tensor) -> bool:
    unit, (least, *others) = ALIGNMENT_BYTES // x.element_size(), sorted(x.stride())
    return least == 1 and not any(step % unit for step in (*others, x.storage_offset()))
