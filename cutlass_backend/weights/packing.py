"""The plain tensors that a quantised or 2:4 weight is saved as. This is a released format."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from cutlass_backend.runtime.compressed import CODE_DTYPES
from cutlass_backend.spec import WeightFormat, Zeros
from cutlass_backend.spec.formats import kept_values, metadata_shape
from cutlass_backend.weights.operands import weight_format

PART_NAMES = ("codes", "scales", "points", "offsets", "order")
SPARSE_PART_NAMES = ("values", "metadata", "positions")  # versions 1 and 2 have positions in place of metadata
CODE_PITCH = 16  # bytes, so that TMA can read each row
SIDE_PITCH = 8  # scales or zeros, likewise
VALUE_PITCH = 8  # kept values, likewise

Parts = dict[str, torch.Tensor]


class Packing(NamedTuple):
    """What the parts themselves do not tell."""

    n: int
    k: int
    group_size: int | None

    def format(self, parts: Mapping[str, torch.Tensor]) -> WeightFormat:
        codes, scales = parts["codes"], parts["scales"]
        return weight_format(codes.dtype, scales.dtype, "points" in parts, "offsets" in parts, self.group_size)

    def allocate(self, weights: WeightFormat, scale_dtype: torch.dtype, device: torch.device) -> Parts:
        """Codes [N, bytes], and scales and zeros [groups, N]: all zero, and each row padded to its pitch."""
        width = weights.code_bytes(self.k)
        codes = torch.zeros(self.n, width + -width % CODE_PITCH, dtype=CODE_DTYPES[weights.dtype], device=device)
        sides = ["scales"] if weights.zeros is Zeros.NONE else ["scales", f"{weights.zeros}s"]
        shape = weights.groups(self.k), self.n + -self.n % SIDE_PITCH
        return {"codes": codes} | {name: torch.zeros(shape, dtype=scale_dtype, device=device) for name in sides}


class Extents(NamedTuple):
    """The same for a 2:4 weight."""

    n: int
    k: int

    def allocate(self, dtype: torch.dtype, device: torch.device) -> Parts:
        """Values [N, kept] with each row padded to its pitch, and positions as in runtime/sparse.py: all zero."""
        width = kept_values(self.k)
        return {
            "values": torch.zeros(self.n, width + -width % VALUE_PITCH, dtype=dtype, device=device),
            "positions": _positions(self.n, self.k, device),
        }


class ScaledExtents(NamedTuple):
    """The same for a weight whose activations are quantised too."""

    n: int
    k: int

    def allocate(self, weights: WeightFormat, scale_dtype: torch.dtype, is_sparse: bool, device: torch.device) -> Parts:
        """Codes and scales as in a `Packing`. A 2:4 weight has codes for the kept values only, and positions."""
        n, k = self
        parts = Packing(n, kept_values(k) if is_sparse else k, None).allocate(weights, scale_dtype, device)
        return parts | {"positions": _positions(n, k, device)} if is_sparse else parts


AnyPacking = Packing | Extents | ScaledExtents


def with_metadata(parts: Parts, n: int, k: int) -> Parts:
    """The parts of a 2:4 weight, with uninitialised metadata in place of their positions."""
    others = {name: part for name, part in parts.items() if name != "positions"}
    return others | {"metadata": parts["positions"].new_empty(metadata_shape(n, k))}


def _positions(n: int, k: int, device: torch.device) -> torch.Tensor:
    return torch.zeros(n, (k + 7) // 8, dtype=torch.uint8, device=device)


def write_rows(parts: Parts, first: int, codes: torch.Tensor, sides: Mapping[str, torch.Tensor]) -> None:
    """Fills channels from `first` on, from stored codes and from scales and zeros given as [channels, groups]."""
    rows = slice(first, first + codes.shape[0])
    parts["codes"][rows, : codes.shape[1]] = codes
    for name, side in sides.items():
        parts[name][:, rows] = side.t()


def row_chunks(n: int, k: int) -> list[slice]:
    """Few enough rows at a time that several fp32 copies of them take no more memory than the layer."""
    values = min(max(n * k // 8, 2**16), 2**22)
    step = max(values // max(k, 1), 1)
    return [slice(first, first + step) for first in range(0, n, step)]
