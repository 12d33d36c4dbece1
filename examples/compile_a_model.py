"""Compiles an MLP once, and runs it at several batch sizes. Needs a Hopper GPU."""

import torch
from torch import nn

import cutlass_backend  # noqa: F401  (registers CUTLASS_PLUGIN)

model = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)).cuda().bfloat16()
compiled = torch.compile(
    model, dynamic=True, options={"max_autotune_gemm": True, "max_autotune_gemm_backends": "ATEN,CUTLASS_PLUGIN"}
)

with torch.no_grad():
    for tokens in (2048, 8, 300):
        x = torch.randn(tokens, 1024, device="cuda", dtype=torch.bfloat16)
        torch.testing.assert_close(compiled(x), model(x), rtol=0.02, atol=0.02)
        print(f"{tokens} tokens match eager")
