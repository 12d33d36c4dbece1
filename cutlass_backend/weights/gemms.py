"""The GEMMs that a model's eager calls run on our kernels, so that those can be built before the first call."""

from torch import nn

from cutlass_backend.weights import experts
from cutlass_backend.weights.convert import is_linear
from cutlass_backend.weights.layer import EagerGemm, PackedLinear


def eager_gemms(model: nn.Module) -> list[EagerGemm]:
    """Those of every converted layer and of experts under `model`, each once, for one token. Nothing is launched.

    Layers that are sharded, or are not on a GPU, have none.
    """
    found = [layer.eager_gemm() for layer in model.modules() if isinstance(layer, PackedLinear) and is_linear(layer)]
    for module in filter(experts.is_experts, model.modules()):
        own = [*experts.dense_gemms(module), *(layer.eager_gemm() for layer in experts.converted(module).values())]
        rows = experts.rows_per_token(module)
        found += [(spec, problem._replace(m=rows), device) for spec, problem, device in filter(None, own)]
    return list(dict.fromkeys(filter(None, found)))
