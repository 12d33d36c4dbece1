"""What quantised and 2:4 weights have in common: each is a few plain tensors that pass for one matrix."""

from __future__ import annotations

import copy
import hashlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, SupportsIndex, cast

import torch
from torch import nn
from torch.nn import functional

from cutlass_backend.weights import aten_ops, attention, pickling, products
from cutlass_backend.weights.header_storage import HeaderStorage
from cutlass_backend.weights.packing import AnyPacking, Parts

if TYPE_CHECKING:
    from typing_extensions import Self

_MATMULS = (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)
_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_Context = tuple[AnyPacking, torch.dtype, bool]


class CompressedWeight(torch.Tensor):
    """An [N, K] matrix, with the shape and dtype of the weight that it replaces."""

    PART_NAMES: ClassVar[tuple[str, ...]]  # attributes that hold a tensor or None; the first always holds one
    CAST_PARTS: ClassVar[tuple[str, ...]] = ()  # those that have the weight's own dtype
    IS_SPARSE: ClassVar[bool] = False

    packing: AnyPacking
    transposed: bool
    headers: HeaderStorage

    @staticmethod
    def __new__(
        cls,
        parts: Parts,
        packing: AnyPacking,
        dtype: torch.dtype,
        transposed: bool = False,
        size: Sequence[int] | None = None,
        stride: Sequence[int] | None = None,
    ) -> Self:
        """`size` and `stride` are for tracers, which may make them symbolic."""
        size = size or ((packing.k, packing.n) if transposed else (packing.n, packing.k))
        device = parts[cls.PART_NAMES[0]].device
        self = torch.Tensor._make_wrapper_subclass(cls, size, stride, dtype=dtype, device=device)
        vars(self).update({name: parts.get(name) for name in cls.PART_NAMES}, packing=packing, transposed=transposed)
        self.headers = HeaderStorage()
        return self

    @abstractmethod
    def project(self, rows: torch.Tensor, bias: torch.Tensor | None, activation: str | None) -> torch.Tensor:
        """`activation(rows @ W.T + bias)` in the dtype of `rows`, where W is [N, K] even if this is transposed."""

    def project_in_torch(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """`x @ W.T + bias` as `project` defines it, in ops that vmap and forward-mode autograd have rules for."""
        return functional.linear(x, self.expand_parts(x.dtype), bias)

    @abstractmethod
    def expand_parts(self, dtype: torch.dtype) -> torch.Tensor:
        """W as a plain tensor, in any layout."""

    @abstractmethod
    def describe(self) -> str:
        """The same for two weights only if one can be loaded into the other."""

    @abstractmethod
    def saved(self) -> tuple[str, Parts]:
        """The header and the tensors that files hold, which are the weight's own and not copies."""

    @property
    def parts(self) -> Parts:
        return {name: part for name in self.PART_NAMES if (part := getattr(self, name)) is not None}

    @property
    def packed_bytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def check_headers(self) -> None:
        """Raises FormatError if a loader wrote another format into this weight's state dict."""
        if not torch.compiler.is_dynamo_compiling():  # Dynamo's guards call `__tensor_flatten__`, which checks
            self.headers.check()

    def to_dense(self, dtype: torch.dtype | None = None) -> torch.Tensor:  # type: ignore[override]
        """The plain tensor that this stands for."""
        dense = self.expand_parts(dtype or self.dtype)
        return dense.t() if self.transposed else dense.contiguous()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        self.check_headers()
        if id(self) not in memo:
            parts = {name: copy.deepcopy(part, memo) for name, part in self.parts.items()}
            twin = type(self)(parts, self.packing, self.dtype, self.transposed)
            memo[id(self)] = nn.Parameter(twin, self.requires_grad) if isinstance(self, nn.Parameter) else twin
        return cast("Self", memo[id(self)])

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        self.check_headers()
        return pickling.rebuild, (*self.saved(), self.transposed, isinstance(self, nn.Parameter))

    def share_memory_(self) -> Self:
        for part in self.parts.values():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in self.parts.values())

    def __tensor_flatten__(self) -> tuple[list[str], _Context]:
        self.check_headers()
        return list(self.parts), (self.packing, self.dtype, self.transposed)

    @classmethod
    def __tensor_unflatten__(cls, parts: Parts, context: _Context, *outer: Any) -> Self:
        return cls(parts, *context, *outer)

    def _stable_hash_for_caching(self) -> str:
        """For AOTAutograd's cache: the same in every process."""
        layouts = [(name, x.shape, x.stride(), x.dtype, x.device) for name, x in self.parts.items()]
        return hashlib.sha256(repr((layouts, self.__tensor_flatten__(), self.requires_grad)).encode()).hexdigest()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Products are caught whole, before autocast copies the weight or matmul expands it."""
        with torch._C.DisableTorchFunctionSubclass():
            if func is functional.linear:
                x, weight, bias = _linear_arguments(*args, **(kwargs or {}))
                if isinstance(weight, CompressedWeight) and not isinstance(x, CompressedWeight):
                    return products.linear(x, weight, bias)
            elif func in _MATMULS and len(args) == 2 and not kwargs:
                if isinstance(args[1], CompressedWeight) and not isinstance(args[0], CompressedWeight):
                    return products.matmul(*args)
                if (
                    isinstance(args[0], CompressedWeight)
                    and not isinstance(args[1], CompressedWeight)
                    and args[1].dim() > 2
                ):
                    return products.linear(args[1].mT, args[0]).mT
            elif func == _SET_DATA:
                return aten_ops.set_data(*args)
            return attention.UNFUSED.get(func, func)(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: torch._ops.OpOverload, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return aten_ops.dispatch(cls, func, args, kwargs or {})


def _linear_arguments(input: Any, weight: Any, bias: Any = None) -> tuple[Any, Any, Any]:
    return input, weight, bias
