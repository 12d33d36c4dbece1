"""`torch.compile(backend="cutlass")`."""

from collections.abc import Sequence
from typing import Any

import torch

from cutlass_backend.inductor import backend_list, compat


class Backend:
    """Inductor, with GEMM autotuning on and CUTLASS_PLUGIN added to the backend list."""

    __name__ = "cutlass"

    def __call__(
        self,
        graph: torch.fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Any:
        from cutlass_backend.inductor import head_start

        head_start.start(example_inputs)
        patches = backend_list.with_ours(_config_patches(mode, options))
        if not compat.apply(compat.ENTRY):
            patches = backend_list.without_ours(patches)
        return torch._inductor.compile(graph, list(example_inputs), patches)

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        if compat.apply(compat.RESET):
            from torch._inductor.cudagraph_trees import reset_cudagraph_trees

            reset_cudagraph_trees()


def _config_patches(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    if compat.apply(compat.OPTIONS):
        return torch._TorchCompileInductorWrapper(mode, options, None).config  # this expands modes and checks options
    return {**torch._inductor.list_mode_options(mode or "default"), **(options or {})}


backend = Backend()
