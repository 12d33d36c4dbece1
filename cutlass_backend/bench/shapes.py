"""The shapes that the benchmarks and the demo use. Nothing else in the package knows them."""

from cutlass_backend.spec import Layout, Problem

_LLAMA_3_8B_LINEARS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
SUITE = tuple(Problem(m, n, k) for m in (1, 16, 64, 256, 1024, 4096) for n, k in _LLAMA_3_8B_LINEARS)
LARGEST_LINEARS = SUITE[-len(_LLAMA_3_8B_LINEARS) :]

GELU_LINEARS = (Problem(8192, 3072, 768), Problem(4096, 4096, 1024))
RESIDUAL_LINEARS = (Problem(4096, 4096, 4096),)
GATED_LINEARS = (Problem(16, 14336, 4096), Problem(4096, 14336, 4096))  # N is that of each weight
QKV_LINEARS, QKV_PARTS = (Problem(16, 6144, 4096),), (4, 1, 1)

BATCHED = (  # with the layout of b
    ("q @ k.T", Layout.COLUMN, Problem(512, 512, 64, 96)),
    ("q @ k.T", Layout.COLUMN, Problem(1024, 1024, 128, 32)),
    ("p @ v", Layout.ROW, Problem(1024, 128, 1024, 32)),
    ("1x1 convolution", Layout.ROW, Problem(256, 3136, 64, 32)),
    ("1x1 convolution", Layout.ROW, Problem(128, 784, 512, 64)),
)
BATCHES = 32  # of a size that the user gives
TF32_PRODUCTS = (Problem(4096, 4096, 4096), Problem(1024, 1024, 128, 32))
INT8_PRODUCTS = (Problem(64, 4096, 4096), Problem(4096, 4096, 4096))

DEMO_TOKENS, DEMO_WIDTH = 16, 2048
DEMO_LINEARS = {
    "qkv": Problem(DEMO_TOKENS, 3 * DEMO_WIDTH, DEMO_WIDTH),
    "out": Problem(DEMO_TOKENS, DEMO_WIDTH, DEMO_WIDTH),
    "up": Problem(DEMO_TOKENS, 4 * DEMO_WIDTH, DEMO_WIDTH),
    "down": Problem(DEMO_TOKENS, DEMO_WIDTH, 4 * DEMO_WIDTH),
}
