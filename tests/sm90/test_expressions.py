"""Random epilogues on each kind of kernel, and each function on every 16-bit number."""

import pytest
import torch

import cutlass_backend
from cutlass_backend import Epilogue, GemmSpec, Kernel, LeanConfig
from cutlass_backend.kernels import registry
from cutlass_backend.runtime import evaluation, fallback, reference
from cutlass_backend.runtime.operands import RandomOperands, empty_output, torch_dtype
from cutlass_backend.spec import Problem
from cutlass_backend.spec.functions import FUNCTIONS, UNARY
from tests.gpu.checks import poisoned
from tests.gpu.expressions import random_kernel
from tests.gpu.ragged import check_ragged_problems
from tests.test_reference import FORMS

SEEDS = range(len(FUNCTIONS))


def alone(function, dtype):
    """Of an input, when the sums are zero. Subtracting them keeps the sign of a zero."""
    epilogue = (Epilogue.input(0, "full", dtype) - Epilogue.acc()).apply(function)
    return Kernel(GemmSpec(dtype, epilogue=epilogue), LeanConfig(64, 64, 64, 4))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_epilogue(seed):
    registry.start_builds(map(random_kernel, SEEDS[seed : seed + 4]))
    check_ragged_problems(random_kernel(seed), [Problem(5, 72, 128), Problem(77, 333, 1001), Problem(300, 528, 256)])


@pytest.mark.parametrize("function", UNARY)
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_function_of_every_number_is_within_the_outputs_rounding(function, dtype):
    registry.start_builds(alone(each, dtype) for each in UNARY[UNARY.index(function) :][:4])
    kernel = alone(function, dtype)
    x = torch.arange(-(2**15), 2**15, device="cuda").short().view(torch_dtype(kernel.spec.dtype)).view(256, 256)
    zeros = x.new_zeros(256, 64)
    out, ours = poisoned(lambda: cutlass_backend.run(kernel, zeros, zeros.T, x))
    assert ours == [kernel.name]

    exact, precision = evaluation.TORCH_FUNCTIONS[function](x.double()), torch.finfo(x.dtype)
    allowed = 0.51 * precision.eps * exact.abs().clamp(min=precision.tiny) + 2**-118
    if function.startswith("gelu"):  # its tail is a difference of numbers near one, in eager too
        allowed += 1e-6 * x.double().abs().clamp(max=16)
    is_close = exact.isfinite() & ((out - exact).abs() <= allowed)
    wrong = ~(is_close | (out == exact.to(x.dtype)) | (out.isnan() & exact.isnan()))
    assert not wrong.any(), (
        f"{wrong.sum()} are wrong: {x[wrong][:5]} gave {out[wrong][:5]}, and should give {exact[wrong][:5]}"
    )


@pytest.mark.parametrize("spec", FORMS.values(), ids=FORMS)
def test_aten_can_stand_in_for_any_kernel(spec):
    for problem in [Problem(64, 96, 128, 3), Problem(1, 96, 32, 1), Problem(5, 42, 72, 2)]:
        operands, out = RandomOperands(spec, torch.device("cuda"))(problem), empty_output(spec, problem, "cuda")
        right = reference.Reference(spec, *operands)
        right.poison(out)
        fallback.run(spec, *operands, out=out)
        right.check(f"at {problem}, ATen", out)
