"""Type tags and lists of tiles, from `cutlass_library`. Importing that is slow, so it waits until they are needed."""

import importlib
from functools import cache
from typing import Any

from cutlass_backend.spec import DType, Layout, WeightType

_TYPES = {DType.BF16: "bf16", DType.FP16: "f16", DType.FP32: "f32", WeightType.INT8: "s8", WeightType.FP8: "e4m3"}
_CUDA_VERSION = "12.8"  # any that is new enough for every kernel


def library() -> Any:
    return importlib.import_module("cutlass_library.library")


def data_type(element: DType | WeightType) -> Any:
    return library().DataType[_TYPES[element]]


def type_tag(element: DType | WeightType) -> str:
    return str(library().DataTypeTag[data_type(element)])


def layout_tag(layout: Layout) -> str:
    return str(library().LayoutTag[library().LayoutType["RowMajor" if layout is Layout.ROW else "ColumnMajor"]])


class _Manifest(list[Any]):
    """What the generator's functions append to. With a filter set, they list every tile and not only the largest."""

    kernel_filter = "*"


@cache
def operations(generator: str) -> tuple[Any, ...]:
    """What one function of `cutlass_library.generator` would have CUTLASS's profiler build."""
    manifest = _Manifest()
    getattr(importlib.import_module("cutlass_library.generator"), generator)(manifest, _CUDA_VERSION)
    return tuple(manifest)
