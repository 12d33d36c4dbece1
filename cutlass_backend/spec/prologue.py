"""A prologue is what a kernel does to each row of `a` before it multiplies: a residual add, an RMSNorm, quantising."""

from dataclasses import dataclass
from typing import Any

from cutlass_backend.errors import SpecError, require_type
from cutlass_backend.spec.tags import Tag, quoted


class NormWeight(Tag):
    """How an RMSNorm applies its weight to the normalised row `y`, which is in fp32. The result is then rounded."""

    NONE = "none"
    AFTER_ROUNDING = "after_rounding"  # weight * y.to(dtype), as in Llama
    BEFORE_ROUNDING = "before_rounding"  # y * weight, as in torch.nn.RMSNorm
    PLUS_ONE = "plus_one"  # y * (1 + weight), as in Gemma


@dataclass(frozen=True)
class Prologue:
    """Its steps run in this order, and each rounds its result as eager does.

    - `adds_residual`: adds a matrix to `a`, and stores the sum.
    - `eps`: unless it is None, an RMSNorm along K, with any weight in the dtype of `a`.
    - `quantizes`: rounds each row to the 8-bit type of the weight's codes, with a scale of its own, as W8A8 does.
    """

    adds_residual: bool = False
    eps: float | None = None
    weight: NormWeight = NormWeight.NONE
    quantizes: bool = False

    def __post_init__(self) -> None:
        require_type("adds_residual", self.adds_residual, bool)
        require_type("quantizes", self.quantizes, bool)
        vars(self).update(weight=NormWeight(self.weight))
        if self.eps is None:
            if self.adds_residual or self.has_weight or not self.quantizes:
                raise SpecError("a prologue without an eps has no norm, and can only quantise")
        elif type(self.eps) in (int, float) and 0 <= self.eps <= 1:
            vars(self).update(eps=float(self.eps))
        else:
            raise SpecError(f"eps must be a number from 0 to 1, not {quoted(self.eps)}")

    @property
    def normalizes(self) -> bool:
        return self.eps is not None

    @property
    def has_weight(self) -> bool:
        return self.weight is not NormWeight.NONE

    @property
    def operands(self) -> int:
        """How many it takes of the norm's weight, the residual, and the matrix for the sum."""
        return self.has_weight + 2 * self.adds_residual

    @property
    def steps(self) -> list[str]:
        return ["add"] * self.adds_residual + ["rmsnorm"] * self.normalizes + ["quantize"] * self.quantizes

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not False and value is not None}
