"""The section that times one block of a diffusion transformer, under our backend and under plain torch.compile."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from cutlass_backend.bench import harness
from cutlass_backend.bench.fusion import COLUMNS, Implementation, add_row
from cutlass_backend.bench.harness import DEVICE, Timed, with_defaults, with_our_backend
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.runtime.operands import TORCH_DTYPES

WIDTH, HEADS = 3072, 24
BATCHES = ((1, 4096), (4, 1024))  # images, and the tokens of each


class Block(nn.Module):
    """DiT's block, with adaLN-Zero conditioning."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.norm = nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x: torch.Tensor, conditioning: torch.Tensor) -> torch.Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(conditioning)[:, None].chunk(6, -1)
        x = x + gate * self.attention(self.norm(x) * (1 + scale) + shift)
        out: torch.Tensor = x + mlp_gate * self.mlp(self.norm(x) * (1 + mlp_scale) + mlp_shift)
        return out

    def attention(self, x: torch.Tensor) -> Any:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.out(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


@dataclass(frozen=True)
class Batch:
    images: int
    tokens: int

    def __str__(self) -> str:
        return f"{self.images} x {self.tokens} tokens"

    def prepared(self, options: Options) -> Iterator[tuple[str, Implementation, torch.Tensor, list[Any]]]:
        """As for a Comparison. The other arguments are the conditioning and the block."""
        torch.manual_seed(0)
        dtype = TORCH_DTYPES[options.dtype]
        with DEVICE:
            block = Block(WIDTH, HEADS).to(dtype).requires_grad_(False)
            x = torch.randn(self.images, self.tokens, WIDTH, dtype=dtype)
            conditioning = torch.randn(self.images, WIDTH, dtype=dtype)
        for layer in block.modules():
            if isinstance(layer, nn.Linear):  # with small gates, the residual would hide a wrong branch from the check
                nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
        for name, compiled in {"default": with_defaults(_forward), "ours": with_our_backend(_forward)}.items():
            yield name, Implementation(compiled), x, [conditioning, block]


def _forward(x: torch.Tensor, conditioning: torch.Tensor, block: nn.Module) -> Any:
    return block(x, conditioning)


def batches(_options: Options) -> list[Batch]:
    return [Batch(*sizes) for sizes in BATCHES]


@torch.no_grad()
def block_time(options: Options) -> Report:
    report = Report(f'A diffusion transformer block of width {WIDTH}, with backend="cutlass"', COLUMNS)
    for batch in batches(options):
        options.announce(f"compiling a diffusion block for {batch}")
        timed: Timed = {}
        for name, each, x, (conditioning, block) in batch.prepared(options):
            exact = copy.deepcopy(block).double()(x.double(), conditioning.double())
            run = partial(each.run, block=block)
            harness.check_model(run(x, conditioning), block(x, conditioning), exact)
            timed[name] = run, [[x, conditioning]]  # the block's weights overflow L2 without any copies
        add_row(report, "diffusion block", str(batch), timed, options)
    return report
