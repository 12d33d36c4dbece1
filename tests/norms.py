"""RMSNorms as models write them, and blocks in which one comes before linear layers."""

import torch
from torch import nn
from torch.nn import functional

from cutlass_backend import quantize_

EPS = 1e-5


def _normalized(x):
    wide = x.float()
    return wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)


NORMS = {  # each with the kind of weight that it should be read as
    "llama": (lambda x, w: w * _normalized(x).to(x.dtype), "after_rounding"),
    "gemma": (lambda x, w: (_normalized(x) * (1.0 + w.float())).type_as(x), "plus_one"),
    "olmo": (lambda x, w: (w * _normalized(x)).to(x.dtype), "before_rounding"),
    "torch": (lambda x, w: functional.rms_norm(x, w.shape, w, EPS), "before_rounding"),
    "no weight": (lambda x, w: functional.rms_norm(x, w.shape, None, EPS), "none"),
    "t5": (lambda x, w: w * (x * (x.float().pow(2).mean(-1, True) + EPS).rsqrt()).to(w.dtype), "after_rounding"),
    "divided": (
        lambda x, w: (x.float() / (EPS + (x.float() * x.float()).mean(-1, True)).sqrt()).to(x.dtype) * w,
        "after_rounding",
    ),
}
WEIGHTS = {
    "dense": None,
    "int4": {"weights": "int4"},
    "w8a8-fp8": {"weights": "fp8", "activations": "fp8"},
    "w8a8-int8": {"weights": "int8", "activations": "int8"},
}


class Block(nn.Module):
    """A decoder layer without its attention. It returns the next layer's two addends."""

    def __init__(self, width, weights="dense", device="cpu"):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(width, n) for n in (width, width // 2, width // 2))
        self.gate, self.up = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.o = nn.Linear(width, width, bias=False)
        self.down = nn.Linear(2 * width, width, bias=False)
        self.first, self.second = (nn.Parameter(1 + torch.randn(width) / 4) for _ in range(2))
        self.to(device, torch.bfloat16).requires_grad_(False)
        if options := WEIGHTS[weights]:
            quantize_(self, **options)

    def forward(self, x, residual):
        norm, _ = NORMS["llama"]
        residual = residual + x
        y = norm(residual, self.first)
        mixed = self.q(y).sin() + torch.cat([self.k(y), self.v(y)], -1)
        y = norm(residual := self.o(mixed) + residual, self.second)
        return self.down(functional.silu(self.gate(y)) * self.up(y)), residual
