"""The GEMMs that a model's eager calls run on our kernels, so that those can be built before the first call."""

from torch import nn

from cutlass_backend.weights import experts
from cutlass_backend.weights.layer import EagerGemm, PackedLinear


def eager_gemms(model: nn.Module) -> list[EagerGemm]:
    """Those of every converted layer and of experts under `model`, each once, with an M of 1. Nothing is launched.

    Layers that are sharded, or are not on a GPU, have none.
    """
    found = [layer.eager_gemm() for layer in model.modules() if isinstance(layer, PackedLinear)]
    for module in filter(experts.is_experts, model.modules()):
        found += experts.dense_gemms(module)
    return list(dict.fromkeys(filter(None, found)))
