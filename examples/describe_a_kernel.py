"""Describes silu(0.5 * a @ b + bias) in Python and builds it. On a Hopper GPU, also runs it."""

import torch

import cutlass_backend as cb

epilogue = (cb.Epilogue.acc() * 0.5 + cb.Epilogue.input(0, "row", "bf16")).apply("silu")
kernel = cb.Kernel(cb.GemmSpec("bf16", epilogue=epilogue), cb.LeanConfig(tile_m=128, tile_n=128, tile_k=64, stages=4))
print(f"built {kernel.name} at {cb.build(kernel)}")

if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0):
    x, weight, bias = (torch.randn(size, device="cuda").bfloat16() for size in [(300, 512), (1024, 512), (1024,)])
    expected = torch.nn.functional.silu(0.5 * x.float() @ weight.float().T + bias)
    torch.testing.assert_close(cb.run(kernel, x, weight.T, bias), expected.bfloat16(), rtol=0.02, atol=1e-3)
    print("it matches torch")
