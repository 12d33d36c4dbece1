"""`torch.compile(backend="cutlass")`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import config

from cutlass_backend.inductor import tokens


class Backend:
    """Inductor, with GEMM autotuning on and our token added."""

    __name__ = "cutlass"

    def __call__(
        self,
        graph: torch.fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Any:
        inductor = torch._TorchCompileInductorWrapper(mode, options, None)  # it expands modes and checks options
        patches = inductor.config
        # Triton's templates take many seconds to compile, so they join only when autotuning was asked for.
        autotunes = any(patches.get(key, getattr(config, key)) for key in ("max_autotune", "max_autotune_gemm"))
        backends = patches.get(tokens.KEY, config.max_autotune_gemm_backends if autotunes else "ATEN")
        patches[tokens.KEY] = ",".join(dict.fromkeys([*tokens.parse(backends), tokens.TOKEN]))
        patches.setdefault("max_autotune_gemm", True)
        return inductor(graph, example_inputs)

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        from torch._inductor.cudagraph_trees import reset_cudagraph_trees

        reset_cudagraph_trees()


backend = Backend()
