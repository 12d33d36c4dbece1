import torch
from torch._inductor import config
from torch.nn import functional

from cutlass_backend.runtime import reference
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.runtime.operands import RandomOperands, output_size
from cutlass_backend.runtime.reference import Reference
from cutlass_backend.spec import Call, DType, WeightType, Zeros
from cutlass_backend.spec.functions import ACTIVATIONS
from cutlass_backend.spec.tensors import n_of, parts_of

ALONE = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "CUTLASS_PLUGIN"}


def randn(*size, dtype=torch.bfloat16):
    return torch.randn(size, dtype=dtype, device="cuda")


def operands_of(kernel, problem, device="cuda"):
    return RandomOperands(kernel.spec, torch.device(device))(problem)


def unrounded_operands(kernel, problem, device="cuda"):
    """Scales are powers of two and offsets are multiples of them, so that no weight is rounded.

    FP8 operands are small whole numbers, whose sums fit the tensor cores' short accumulators. TF32 ones fit TF32.
    """
    spec, weights = kernel.spec, kernel.spec.weights
    a, *after_a = operands = operands_of(kernel, problem, device)
    every_weight = [weight for part in parts_of(spec, after_a, problem.n) for weight in part.weights]
    for x in [a, *(b for b, *_ in every_weight)] if spec.operands or spec.tf32 else []:
        x.copy_(x.half() if spec.tf32 else x.float().round())
    if weights and not weights.scale_dtype and spec.dtype is DType.FP16:
        a.mul_(2**-5)
    for _, scales, *zeros in every_weight if weights and weights.scale_dtype else []:
        scales.copy_(2.0 ** torch.randint_like(scales, -9, -5))
        if weights.zeros is Zeros.OFFSET:
            zeros[0].copy_(scales * torch.randint_like(scales, -8, 8))
    return operands


def exact(kernel, a, b, *rest):
    """In float64. What the epilogue stores is overwritten."""
    *rows, width = output_size(kernel.spec, [a, b, *rest])
    out = a.new_empty(*rows, n_of(kernel.spec, width), dtype=torch.float64)
    reference.run(kernel.spec, a, b, *rest, out=out)
    return out


def is_usual(spec):
    """Whether it has one weight and one output, and is of a kind that every arch has."""
    return not (spec.hopper_feature or spec.prologue or spec.grouped or spec.gated or spec.parts)


def assert_right(kernel, operands, out, where=""):
    """Checks any kernel's output and stores on `unrounded_operands`, and that it passes validation."""
    spec = kernel.spec
    functions = {node.function for node in spec.epilogue.nodes() if isinstance(node, Call)}
    is_smooth = functions <= {"add", "mul", *ACTIVATIONS} and spec.operands is not WeightType.INT8
    if is_smooth and spec.dtype is not DType.FP32 and is_usual(spec):
        assert_rounded_once(out, exact(kernel, *operands), where)
    else:
        assert_within_bounds(spec, operands, out, where)
    Reference(spec, *operands, strict=True).check(f"{where}by the tuner's check, it", out)


def assert_within_bounds(spec, operands, out, where=""):
    """Of float64, on `unrounded_operands`: everywhere, or on a fine grid if there are millions of values."""
    grid = max(256, *out.shape) if out.numel() < 2**21 else 1024
    slack = 0 if spec.prologue else 2**-11  # a prologue does round
    Reference(spec, *operands, strict=True, grid=grid, slack=slack).check(f"{where}it", out)


def bits(x):
    return x.view({2: torch.int16, 4: torch.int32}[x.element_size()])


def assert_rounded_once(out, exact, where=""):
    """Within one rounding of float64, plus what fp32 accumulation loses near zero."""
    assert out.shape == exact.shape
    allowed = torch.finfo(out.dtype).eps * (0.51 * exact.abs() + 0.1 * exact.abs().mean()) + 1e-6
    wrong = ~((out - exact).abs() <= allowed)
    assert not wrong.any(), f"{where}{int(wrong.sum())} wrong values, the first at {wrong.nonzero()[0].tolist()}"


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
    expected = function(*(x.double() for x in inputs))
    if launches:
        assert_rounded_once(out, expected)
    else:
        torch.testing.assert_close(out.double(), expected, rtol=0.02, atol=0.2)
    return ours


def check_gradients(linear, m, n, k):
    """Its three GEMMs, each in another layout, must be ours."""
    inputs, grad = [x.requires_grad_() for x in (randn(m, k), randn(n, k), randn(n))], randn(m, n)
    torch.autograd.grad(linear(*inputs), inputs, grad)
    grads, ours = poisoned(lambda: torch.autograd.grad(linear(*inputs), inputs, grad))
    assert sorted(name.split("_")[5] for name in ours) == ["cr", "rc", "rr"]
    wide = [x.detach().double().requires_grad_() for x in inputs]
    for found, expected in zip(grads, torch.autograd.grad(functional.linear(*wide), wide, grad.double()), strict=True):
        assert_rounded_once(found, expected)


def ours_alone(function, **how):
    return torch.compile(function, options=ALONE, fullgraph=True, **how)


def assert_close_in_norm(out, exact):
    """For results that are rounded more than once, as by grouped scales or by ATen."""
    assert (out - exact).norm() < 0.01 * exact.norm()


def with_recorded_tables():
    """Inductor otherwise prints no table for times that another compile has recorded."""
    return config.patch({"trace.log_autotuning_results": True})


def timed_rows(capfd, op):
    table = capfd.readouterr().err.partition(f"AUTOTUNE {op}(")[2]
    rows = [line.split() for line in table.splitlines() if line.startswith("  ") and " ms " in line]
    return [name for name, ms, *_ in rows if float(ms) < float("inf")]
