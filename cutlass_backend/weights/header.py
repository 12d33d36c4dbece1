"""The line of JSON that is saved beside a packed weight's parts, and what it says that they must be."""

import json
from typing import Any

import torch

from cutlass_backend.errors import FormatError, SpecError
from cutlass_backend.runtime.operands import TORCH_DTYPES
from cutlass_backend.spec import WeightFormat
from cutlass_backend.weights.operands import ACTIVATION_DTYPES
from cutlass_backend.weights.packing import Extents, Packing, Parts

VERSION = 1
_TWO_OF_FOUR = "2:4"
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in ACTIVATION_DTYPES}


def write(parts: Parts, packing: Packing, dtype: torch.dtype) -> str:
    weights = packing.format(parts)
    return json.dumps(
        {
            **_common_fields(packing, dtype),
            "codes": weights.dtype,
            "scales": weights.scale_dtype,
            "group_size": weights.group_size,
            "zeros": weights.zeros,
            "order": "order" in parts,
        }
    )


def write_sparse(extents: Extents, dtype: torch.dtype) -> str:
    return json.dumps({**_common_fields(extents, dtype), "sparsity": _TWO_OF_FOUR})


def read(header: str | bytes, parts: Parts) -> tuple[Parts, Packing | Extents, torch.dtype]:
    """The parts, checked, and what they do not tell. It reads no tensor's values. Raises FormatError."""
    try:
        expected, packing, dtype = _parse(json.loads(header))
    except (KeyError, TypeError, ValueError, RuntimeError, SpecError) as error:
        raise FormatError(f"the saved weight's header is damaged ({type(error).__name__}: {error})") from None
    for name in sorted(expected.keys() | parts.keys()):
        found, wanted = _describe(parts.get(name)), _describe(expected.get(name))
        if found != wanted:
            raise FormatError(f"the saved weight's part {name!r} is {found}, but should be {wanted}")
    if len(devices := {str(part.device) for part in parts.values()}) > 1:
        raise FormatError(f"the saved weight's parts are on several devices: {', '.join(sorted(devices))}")
    return {name: part.contiguous() for name, part in parts.items()}, packing, dtype


def _common_fields(packing: Packing | Extents, dtype: torch.dtype) -> dict[str, object]:
    return {"version": VERSION, "shape": [packing.n, packing.k], "dtype": str(dtype).removeprefix("torch.")}


def _parse(fields: dict[str, Any]) -> tuple[Parts, Packing | Extents, torch.dtype]:
    if type(fields["version"]) is not int:
        raise ValueError(f"the version is {fields['version']!r}")
    if fields["version"] != VERSION:
        raise FormatError(
            f"the weight was saved in format version {fields['version']}, and this release reads version {VERSION}; "
            "upgrade cutlass-backend"
        )
    n, k = fields["shape"]
    if not all(type(extent) is int and 0 < extent < 2**31 for extent in (n, k)):
        raise ValueError(f"the shape is {[n, k]}")
    dtype = _DTYPES[fields["dtype"]]
    if "sparsity" in fields:
        if fields["sparsity"] != _TWO_OF_FOUR:
            raise ValueError(f"the sparsity is {fields['sparsity']!r}")
        return Extents(n, k).allocate(dtype, torch.device("meta")), Extents(n, k), dtype
    packing = Packing(n, k, fields["group_size"])
    weights = WeightFormat(
        fields["codes"], scale_dtype=fields["scales"], group_size=packing.group_size, zeros=fields["zeros"]
    )
    expected = packing.allocate(weights, TORCH_DTYPES[fields["scales"]], torch.device("meta"))
    if fields["order"]:
        expected["order"] = torch.empty(k, dtype=torch.int32, device="meta")
    return expected, packing, dtype


def _describe(part: object) -> str:
    return f"{part.dtype} {list(part.shape)}" if isinstance(part, torch.Tensor) else "absent"
