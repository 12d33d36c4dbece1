"""The line of JSON that is saved beside a packed weight's parts, and what it says that they must be."""

import json
from typing import Any

import torch

from cutlass_backend.errors import FormatError, SpecError
from cutlass_backend.runtime.operands import TORCH_DTYPES, dtype_of, weight_type_of
from cutlass_backend.spec import WeightFormat
from cutlass_backend.weights.operands import ACTIVATION_DTYPES
from cutlass_backend.weights.packing import AnyPacking, Extents, Packing, Parts, ScaledExtents, with_metadata

# Each weight is saved in the oldest version that can describe its parts, so that older releases can open it.
_FIRST_VERSION = 1
_ACTIVATIONS_VERSION = 2
_METADATA_VERSION = _NEWEST_VERSION = 3  # 2:4 weights have the kernels' metadata in place of positions
_TWO_OF_FOUR, _METADATA_LAYOUT = "2:4", "sm90"
_SPARSE_FIELDS = {"version": _METADATA_VERSION, "sparsity": _TWO_OF_FOUR, "metadata": _METADATA_LAYOUT}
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


def write_sparse(extents: Extents) -> str:
    """It names no dtype, so that a loader can cast the values as it would a dense weight."""
    return json.dumps({**_SPARSE_FIELDS, "shape": [extents.n, extents.k]})


def write_scaled(parts: Parts, extents: ScaledExtents, dtype: torch.dtype) -> str:
    codes, scales = weight_type_of(parts["codes"].dtype), dtype_of(parts["scales"].dtype)
    fields = {
        **_common_fields(extents, dtype, _ACTIVATIONS_VERSION),
        "codes": codes,
        "scales": scales,
        "activations": codes,
    }
    return json.dumps(fields | _SPARSE_FIELDS if "metadata" in parts else fields)


def read(header: str | bytes, parts: Parts) -> tuple[Parts, AnyPacking, torch.dtype]:
    """The parts, checked, and what they do not tell. It reads no tensor's values. Raises FormatError."""
    expected, packing, dtype = expect(header, parts)
    for name in sorted(expected.keys() | parts.keys()):
        found, wanted = _describe(parts.get(name)), _describe(expected.get(name))
        if found != wanted:
            raise FormatError(f"the saved weight's part {name!r} is {found}, but should be {wanted}")
    if len(devices := {str(part.device) for part in parts.values()}) > 1:
        raise FormatError(f"the saved weight's parts are on several devices: {', '.join(sorted(devices))}")
    return {name: part.contiguous() for name, part in parts.items()}, packing, dtype


def expect(header: str | bytes, parts: Parts) -> tuple[Parts, AnyPacking, torch.dtype]:
    """As `read`, but gives the parts that the header calls for, on the meta device."""
    try:
        return _parse(json.loads(header), parts)
    except FormatError:
        raise
    except (KeyError, TypeError, ValueError, RuntimeError, SpecError) as error:
        raise FormatError(f"the saved weight's header is damaged ({type(error).__name__}: {error})") from None


def _common_fields(packing: AnyPacking, dtype: torch.dtype, version: int = _FIRST_VERSION) -> dict[str, object]:
    return {"version": version, "shape": [packing.n, packing.k], "dtype": str(dtype).removeprefix("torch.")}


def _parse(fields: dict[str, Any], parts: Parts) -> tuple[Parts, AnyPacking, torch.dtype]:
    if type(fields["version"]) is not int:
        raise ValueError(f"the version is {fields['version']!r}")
    if not _FIRST_VERSION <= fields["version"] <= _NEWEST_VERSION:
        raise FormatError(
            f"the weight was saved in format version {fields['version']}, and this release reads versions "
            f"{_FIRST_VERSION} to {_NEWEST_VERSION}; upgrade cutlass-backend"
        )
    n, k = fields["shape"]
    if not all(type(extent) is int and 0 < extent < 2**31 for extent in (n, k)):
        raise ValueError(f"the shape is {[n, k]}")
    if fields.get("sparsity", _TWO_OF_FOUR) != _TWO_OF_FOUR:
        raise ValueError(f"the sparsity is {fields['sparsity']!r}")
    if fields["version"] == _METADATA_VERSION:
        return _parse_sparse(fields, parts, n, k)
    dtype = _DTYPES[fields["dtype"]]
    if fields["version"] == _ACTIVATIONS_VERSION:
        return _scaled_parts(fields, ScaledExtents(n, k)), ScaledExtents(n, k), dtype
    if "sparsity" in fields:
        return Extents(n, k).allocate(dtype, torch.device("meta")), Extents(n, k), dtype
    packing = Packing(n, k, fields["group_size"])
    weights = WeightFormat(
        fields["codes"], scale_dtype=fields["scales"], group_size=packing.group_size, zeros=fields["zeros"]
    )
    expected = packing.allocate(weights, TORCH_DTYPES[fields["scales"]], torch.device("meta"))
    if fields["order"]:
        expected["order"] = torch.empty(k, dtype=torch.int32, device="meta")
    return expected, packing, dtype


def _parse_sparse(fields: dict[str, Any], parts: Parts, n: int, k: int) -> tuple[Parts, AnyPacking, torch.dtype]:
    if (fields["sparsity"], fields["metadata"]) != (_TWO_OF_FOUR, _METADATA_LAYOUT):
        raise ValueError(f"the metadata's layout is {fields['metadata']!r}")
    if "activations" in fields:
        extents = ScaledExtents(n, k)
        return with_metadata(_scaled_parts(fields, extents), n, k), extents, _DTYPES[fields["dtype"]]
    dtype = getattr(parts.get("values"), "dtype", None)
    if dtype is None or dtype not in ACTIVATION_DTYPES:
        found = _describe(parts.get("values"))
        raise FormatError(f"the saved weight's part 'values' is {found}, but should be bf16, fp16, fp32 or fp64")
    return with_metadata(Extents(n, k).allocate(dtype, torch.device("meta")), n, k), Extents(n, k), dtype


def _scaled_parts(fields: dict[str, Any], extents: ScaledExtents) -> Parts:
    codes, activations, is_sparse = fields["codes"], fields["activations"], "sparsity" in fields
    if activations != codes or codes not in (["fp8"] if is_sparse else ["fp8", "int8"]):
        raise ValueError(f"the codes are {codes!r}{' and 2:4' * is_sparse}, and the activations {activations!r}")
    weights = WeightFormat(codes, scale_dtype=fields["scales"])
    return extents.allocate(weights, TORCH_DTYPES[fields["scales"]], is_sparse, torch.device("meta"))


def _describe(part: object) -> str:
    return f"{part.dtype} {list(part.shape)}" if isinstance(part, torch.Tensor) else "absent"
