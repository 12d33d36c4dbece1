import torch

from cutlass_backend.runtime.operands import RandomOperands
from cutlass_backend.runtime.profiling import our_launches

ALONE = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "CUTLASS_PLUGIN"}


def randn(*size, dtype=torch.bfloat16):
    return torch.randn(size, dtype=dtype, device="cuda")


def operands_of(kernel, problem):
    return RandomOperands(kernel.spec, torch.device("cuda"))(problem)


def assert_rounded_once(out, exact):
    """Within one rounding of float64, plus what fp32 accumulation loses near zero."""
    assert out.shape == exact.shape
    allowed = torch.finfo(out.dtype).eps * (0.51 * exact.abs() + 0.1 * exact.abs().mean()) + 1e-6
    wrong = ~((out - exact).abs() <= allowed)
    assert not wrong.any(), f"{int(wrong.sum())} wrong values, the first at {wrong.nonzero()[0].tolist()}"


def assert_pdl_changes_nothing(chain, launches):
    """`chain(settle)` calls `settle` between kernels. Synchronising there must give the same bits as a tight replay."""
    expected = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    _, ours = our_launches(lambda: [graph.replay() for _ in range(5)])
    assert len(ours) == 5 * launches
    assert expected.abs().max() > 0
    assert torch.equal(result, expected)


def poisoned(work):
    """Runs `work` with NaN in the memory that its outputs will get. Returns its result and our launches."""
    torch.cuda.empty_cache()
    blocks = [torch.full((size,), 255, dtype=torch.uint8, device="cuda") for size in [2**26] + [2**16] * 64]
    del blocks
    return our_launches(work)


def check(compiled, function, *inputs, launches=1):
    """Compiles, then checks a second run against float64. Returns the names of our kernels in that run."""
    compiled(*inputs)
    out, ours = poisoned(lambda: compiled(*inputs))
    assert len(ours) == launches
    exact = function(*(x.double() for x in inputs))
    if launches:
        assert_rounded_once(out, exact)
    else:
        torch.testing.assert_close(out.double(), exact, rtol=0.02, atol=0.2)
    return ours


def ours_alone(function):
    return torch.compile(function, options=ALONE, fullgraph=True)


def assert_close_in_norm(out, exact):
    """For results that are rounded more than once, as by grouped scales or by ATen."""
    assert (out - exact).norm() < 0.01 * exact.norm()


def timed_rows(capfd, op):
    table = capfd.readouterr().err.partition(f"AUTOTUNE {op}(")[2]
    rows = [line.split() for line in table.splitlines() if line.startswith("  ") and " ms " in line]
    return [name for name, ms, *_ in rows if float(ms) < float("inf")]
