"""The op that stands for a GEMM that we race. It exists only to be lowered.

An op of its own leaves the weights' ops alone in compiles that did not select us.
"""

import torch

from cutlass_backend.inductor.fusion.recipe import Recipe
from cutlass_backend.runtime.operands import torch_dtype

torch.library.define("cutlass_backend::raced_mm", "(Tensor[] operands, str recipe, bool was_column_major) -> Tensor[]")
raced_mm = torch.ops.cutlass_backend.raced_mm.default


def _fake(operands: list[torch.Tensor], recipe: str, was_column_major: bool) -> list[torch.Tensor]:
    """A result for each part, then the stores.

    They keep the strides that the graph was traced with. Inductor restores those wherever they can be seen.
    """
    spec, (a, *rest) = Recipe.loads(recipe).spec, operands

    def result(b: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if was_column_major:
            return a.new_empty((b.shape[1], a.shape[0]), dtype=dtype).t()
        return a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=dtype)

    weights = rest[:: spec.operands_per_part]
    stores = [result(weights[0], torch_dtype(store.dtype)) for store in spec.epilogue.stores]
    return [result(b, torch_dtype(spec.out_dtype)) for b in weights] + stores


torch.library.register_fake(raced_mm, _fake)
