"""A convolution whose windows do not overlap, written as a GEMM. These functions are both timed and traced."""

import torch
from torch.nn import functional

from cutlass_backend.spec.gemm import ALIGNMENT_BYTES


def as_rows(x: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """[patches, K] and [K, channels]. K is in the order in which the weight is stored, and is padded for TMA."""
    patches = x
    for dim, (count, extent) in enumerate(zip(_grid(x, weight), weight.shape[2:], strict=True)):
        axis = 2 + 2 * dim
        patches = (patches.narrow(axis, 0, count * extent) if extent > 1 else patches).unflatten(axis, (count, extent))
    grid, window = range(2, patches.dim(), 2), range(3, patches.dim(), 2)
    if is_channels_last(weight):
        patches, weight = patches.permute(0, *grid, *window, 1), weight.movedim(1, -1)
    else:
        patches = patches.permute(0, *grid, 1, *window)
    weight = weight.flatten(1)
    rows = patches.reshape(-1, weight.shape[1])
    if padding := -weight.shape[1] % (ALIGNMENT_BYTES // x.element_size()):
        rows, weight = functional.pad(rows, (0, padding)), functional.pad(weight, (0, padding))
    return rows.contiguous(), weight.contiguous().t()


def by_rows(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """The result is channels-last. A 1x1 convolution of a channels-last input takes no copy."""
    a, b = as_rows(x, weight)
    product = torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)
    return product.view(x.shape[0], *_grid(x, weight), b.shape[1]).movedim(-1, 1)


def as_images(x: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For a 1x1 convolution: the one weight, and a [channels, pixels] matrix for each image."""
    return weight.flatten(1).expand(x.shape[0], -1, -1), x.flatten(2)


def by_images(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """The result is contiguous, and a contiguous input takes no copy."""
    product = torch.bmm(*as_images(x, weight))
    # Not baddbmm: should ATen win, it would first copy the bias to the whole output.
    return torch.unflatten(product if bias is None else product + bias.unsqueeze(1), 2, x.shape[2:])


def is_channels_last(x: torch.Tensor) -> bool:
    return isinstance(x.stride(1), int) and x.stride(1) == 1


def _grid(x: torch.Tensor, weight: torch.Tensor) -> list[int]:
    return [size // extent for size, extent in zip(x.shape[2:], weight.shape[2:], strict=True)]
