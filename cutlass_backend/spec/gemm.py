"""What to compute, at which size, on which GPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass_backend.errors import SpecError, require_type
from cutlass_backend.spec.epilogue import Accumulator, Epilogue
from cutlass_backend.spec.tags import Arch, DType, Layout


@dataclass(frozen=True, init=False)
class GemmSpec:
    """`out = epilogue(a[M, K] @ b[K, N], *inputs)`, with a row-major `out`.

    The default layouts are those of a linear layer, where `b` is `weight.T`.
    """

    dtype: DType
    a_layout: Layout
    b_layout: Layout
    epilogue: Epilogue

    def __init__(
        self,
        dtype: DType | str,
        *,
        a_layout: Layout | str = Layout.ROW,
        b_layout: Layout | str = Layout.COLUMN,
        epilogue: Epilogue = Accumulator(),
    ) -> None:
        require_type("epilogue", epilogue, Epilogue)
        indices = [node.index for node in epilogue.inputs]
        if indices != list(range(len(indices))):
            raise SpecError(f"epilogue inputs must be numbered from 0, each with one type; got {indices}")
        vars(self).update(dtype=DType(dtype), a_layout=Layout(a_layout), b_layout=Layout(b_layout), epilogue=epilogue)

    @property
    def a_is_k_major(self) -> bool:
        return self.a_layout is Layout.ROW

    @property
    def b_is_k_major(self) -> bool:
        return self.b_layout is Layout.COLUMN

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "epilogue": self.epilogue.to_json()}

    @staticmethod
    def from_json(data: dict[str, Any]) -> GemmSpec:
        return GemmSpec(**{**data, "epilogue": Epilogue.from_json(data["epilogue"])})


class Problem(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


@dataclass(frozen=True)
class Gpu:
    """What ranking needs to know about a device. The defaults are an H100 SXM's."""

    arch: Arch = Arch.SM90
    sms: int = 132
    peak_bytes_per_us: float = 3.35e6
