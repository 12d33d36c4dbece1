"""The demo's model: one transformer block, with the race behind each of its GEMMs."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch._inductor.select_algorithm import get_algorithm_selector_cache
from torch.nn import functional

from cutlass_backend.bench.accuracy import check_model
from cutlass_backend.bench.harness import DEVICE, QUIET
from cutlass_backend.bench.shapes import DEMO_LINEARS, DEMO_TOKENS, DEMO_WIDTH
from cutlass_backend.inductor.backend import backend
from cutlass_backend.inductor.choices import Choice
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.spec import Problem

_HEAD_WIDTH = 128


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linears = nn.ModuleDict({name: nn.Linear(k, n, bias=False) for name, (_, n, k, _) in DEMO_LINEARS.items()})

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.linears["qkv"](functional.rms_norm(x, [DEMO_WIDTH]))
        q, k, v = qkv.unflatten(-1, (3, -1, _HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.linears["out"](attended.transpose(1, 2).flatten(2))
        hidden = functional.gelu(self.linears["up"](functional.rms_norm(x, [DEMO_WIDTH])))
        return torch.add(x, self.linears["down"](hidden))


@dataclass(frozen=True)
class Outcome:
    races: dict[Problem, dict[str, float]]  # microseconds, by the name of the choice
    launches: Sequence[str]
    our_error: float
    eager_error: float


@torch.no_grad()
def compile_and_check() -> Outcome:
    races: dict[Problem, dict[str, float]] = {}

    def keep(timings: dict[Any, float], *_: Any, **__: Any) -> None:
        if ours := next((choice for choice in timings if isinstance(choice, Choice)), None):
            races[ours.site.problem] = {choice.name: 1000 * ms for choice, ms in timings.items()}

    torch.manual_seed(0)
    with DEVICE:
        block, x = Block().bfloat16(), torch.randn(1, DEMO_TOKENS, DEMO_WIDTH, dtype=torch.bfloat16)
    compiled = torch.compile(block, backend=backend, options=QUIET)
    listeners = get_algorithm_selector_cache().feedback_saver_fns
    listeners.append(keep)
    try:
        with torch._inductor.config.patch(fx_graph_cache=False):  # a cached graph would have no races to show
            compiled(x)
    finally:
        listeners.remove(keep)
    output, launches = our_launches(lambda: compiled(x))
    return Outcome(races, launches, *check_model(output, block(x), copy.deepcopy(block).double()(x.double())))
