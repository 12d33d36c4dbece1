"""Random tensors that fit a spec."""

import torch

from cutlass_backend.runtime.operands import size_of, torch_dtype
from cutlass_backend.spec import DType, GemmSpec, Layout, Problem
from cutlass_backend.spec.operands import ALIGNMENT_BYTES, Bits, Operand, operands_of


class RandomOperands:
    """From a generator of their own, so that the user's is untouched."""

    def __init__(self, spec: GemmSpec, device: torch.device) -> None:
        self._spec = spec
        self._generator = torch.Generator(device).manual_seed(0)

    def __call__(self, problem: Problem) -> list[torch.Tensor]:
        return [self._matrix(operand) for operand in operands_of(self._spec, problem)]

    def _matrix(self, operand: Operand) -> torch.Tensor:
        is_row_major = operand.layout is Layout.ROW
        lines, width = operand.shape if is_row_major else reversed(operand.shape)
        # No better aligned than the spec promises, or cuBLAS would race on easier operands than it will get.
        skipped_bytes = self._spec.alignment % ALIGNMENT_BYTES if operand.name in ("a", "b") else 0
        skipped = skipped_bytes // torch_dtype(operand.element).itemsize
        size = (*size_of(operand)[:-2], lines, skipped + operand.pitch)
        values = self._values(operand, size)[..., skipped : skipped + width]
        return values if is_row_major else values.mT

    def _values(self, operand: Operand, size: tuple[int, ...]) -> torch.Tensor:
        element, generator = operand.element, self._generator
        if isinstance(element, Bits):  # any of the six pairs of places, in every group, so the layout does not matter
            pairs = torch.randint(6, (*size, 2), generator=generator, device=generator.device, dtype=torch.uint8)
            low, high = (4 + pairs + 3 * (pairs >= 1).byte() + 2 * (pairs >= 3).byte()).unbind(2)  # 4, 8, 9, 12, 13, 14
            return torch.bitwise_or(low, high << 4)
        dtype = torch_dtype(element)
        if dtype == torch.bool:
            return torch.randint(2, size, generator=generator, device=generator.device, dtype=dtype)
        if not dtype.is_floating_point:
            return (
                torch.empty(size, dtype=torch.uint8, device=generator.device).random_(generator=generator).view(dtype)
            )
        drawn = dtype if isinstance(element, DType) else torch.bfloat16
        values = torch.randn(size, generator=generator, device=generator.device, dtype=drawn).mul_(operand.spread)
        if limit := operand.whole_up_to:
            values.round_().clamp_(-limit, limit)
        return values.to(dtype)
