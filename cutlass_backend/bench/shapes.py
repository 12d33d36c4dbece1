"""The shapes that the benchmarks and the demo use. Nothing else in the package knows them."""

from cutlass_backend.spec import Problem

_LLAMA_3_8B_LINEARS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
SUITE = tuple(Problem(m, n, k) for m in (1, 16, 64, 256, 1024, 4096) for n, k in _LLAMA_3_8B_LINEARS)

DEMO_TOKENS, DEMO_WIDTH = 16, 2048
DEMO_LINEARS = {
    "qkv": Problem(DEMO_TOKENS, 3 * DEMO_WIDTH, DEMO_WIDTH),
    "out": Problem(DEMO_TOKENS, DEMO_WIDTH, DEMO_WIDTH),
    "up": Problem(DEMO_TOKENS, 4 * DEMO_WIDTH, DEMO_WIDTH),
    "down": Problem(DEMO_TOKENS, DEMO_WIDTH, 4 * DEMO_WIDTH),
}
