"""What to compute, at which size, on which GPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass_backend.errors import SpecError, require_type
from cutlass_backend.spec.epilogue import MAX_INPUTS, Accumulator, Epilogue
from cutlass_backend.spec.tags import Arch, DType, Layout
from cutlass_backend.spec.weights import WeightFormat


@dataclass(frozen=True, init=False)
class GemmSpec:
    """`out = epilogue(a[M, K] @ b[K, N], *inputs)`, with a row-major `out`.

    The default layouts are those of a linear layer, where `b` is `weight.T`.
    With `weights`, `b` is quantised, and its scales and zeros come before the epilogue's inputs.
    """

    dtype: DType
    a_layout: Layout
    b_layout: Layout
    epilogue: Epilogue
    weights: WeightFormat | None

    def __init__(
        self,
        dtype: DType | str,
        *,
        a_layout: Layout | str = Layout.ROW,
        b_layout: Layout | str = Layout.COLUMN,
        epilogue: Epilogue = Accumulator(),
        weights: WeightFormat | None = None,
    ) -> None:
        require_type("epilogue", epilogue, Epilogue)
        indices = [node.index for node in epilogue.inputs]
        if indices != list(range(len(indices))):
            raise SpecError(f"epilogue inputs must be numbered from 0, each with one type; got {indices}")
        if weights is not None:
            require_type("weights", weights, WeightFormat)
            if weights.side_operands + len(indices) > MAX_INPUTS:
                raise SpecError(f"scales, zeros and epilogue inputs must number at most {MAX_INPUTS}")
        layouts = {"a_layout": Layout(a_layout), "b_layout": Layout(b_layout)}
        vars(self).update(dtype=DType(dtype), **layouts, epilogue=epilogue, weights=weights)

    @property
    def side_operands(self) -> int:
        """How many operands stand between `b` and the epilogue's inputs."""
        return self.weights.side_operands if self.weights else 0

    @property
    def a_is_k_major(self) -> bool:
        return self.a_layout is Layout.ROW

    @property
    def b_is_k_major(self) -> bool:
        return self.b_layout is Layout.COLUMN

    def to_json(self) -> dict[str, Any]:
        data = {**vars(self), "epilogue": self.epilogue.to_json(), "weights": self.weights and vars(self.weights)}
        return {key: value for key, value in data.items() if value is not None}

    @staticmethod
    def from_json(data: dict[str, Any]) -> GemmSpec:
        weights = WeightFormat(**data["weights"]) if "weights" in data else None
        return GemmSpec(**{**data, "epilogue": Epilogue.from_json(data["epilogue"]), "weights": weights})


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
