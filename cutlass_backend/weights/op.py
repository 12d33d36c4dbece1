"""`torch.ops.cutlass_backend.mixed_mm`: 16-bit activations times a quantised weight."""

import torch

torch.library.define(
    "cutlass_backend::mixed_mm",
    "(Tensor a, Tensor b, Tensor? scales, Tensor? points, Tensor? offsets, Tensor? bias, int? group_size) -> Tensor",
)
mixed_mm = torch.ops.cutlass_backend.mixed_mm.default


@torch.library.register_fake(mixed_mm)
def _fake(a: torch.Tensor, b: torch.Tensor, *_: object) -> torch.Tensor:
    return a.new_empty(a.shape[0], b.shape[1])
