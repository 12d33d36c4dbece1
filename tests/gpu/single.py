"""Every listed kernel, alone, against float64."""

import subprocess
import sys

import pytest
import torch

import cutlass_backend
from cutlass_backend.runtime import compressed
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.spec import Accumulator, DType, Problem, WeightType, Zeros
from tests.gpu.checks import (
    assert_right,
    assert_rounded_once,
    bits,
    exact,
    is_usual,
    operands_of,
    randn,
    unrounded_operands,
)
from tests.gpu.ragged import check_ragged_problems
from tests.gpu.suite import LISTED, ROUND, STOCK, Matrix, each
from tests.supported import fitted


def kernels(condition):
    return each("kernel", [kernel for kernel in LISTED if is_usual(kernel.spec) and condition(kernel.spec)])


def is_plain(spec):
    return isinstance(spec.epilogue, Accumulator)


def check_in_turn(indices):
    for kernel in (STOCK[index] for index in indices):
        operands = unrounded_operands(kernel, ROUND)
        out, ours = our_launches(lambda: cutlass_backend.run(kernel, *operands))  # noqa: B023
        assert ours == [kernel.name]
        assert_rounded_once(out, exact(kernel, *operands))


class SingleKernels(Matrix):
    @each("kernel", LISTED)
    def test_ragged_problems_inside_guard_bands(self, kernel):
        check_ragged_problems(kernel)

    @each("kernel", LISTED)
    def test_results_repeat_bit_for_bit_in_a_cuda_graph_on_a_side_stream(self, kernel):
        """Stream-K takes a workspace that it must clear each time, and a smaller M may need a larger one."""
        calls = [unrounded_operands(kernel, fitted(kernel.spec, ROUND._replace(m=m))) for m in (4104, 304, 8, 1032)]
        firsts = [cutlass_backend.run(kernel, *operands) for operands in calls]
        for first, operands in zip(firsts, calls, strict=True):
            assert_right(kernel, operands, first)

        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.graph(graph, stream=stream):
            outs = [cutlass_backend.run(kernel, *operands) for operands in calls]

        def replay():
            with torch.cuda.stream(stream):
                for out in outs:
                    bits(out).fill_(-1)
                graph.replay()
                return all(map(torch.equal, map(bits, outs), map(bits, firsts)))

        repeats, ours = our_launches(lambda: [replay() for _ in range(10)])
        assert ours == [kernel.name] * 10 * len(calls)
        assert all(repeats)

    @pytest.mark.nvcc
    @pytest.mark.parametrize("order", [(0, 1, 0), (1, 0, 1)], ids=["forwards", "backwards"])
    def test_two_stock_libraries_share_a_process(self, order):
        """Each has its own CUDA runtime and instances of CUTLASS's templates, which must not bind to the other's."""
        own = [index for index, kernel in enumerate(STOCK) if kernel.arch is self.arch][1:3]
        script = f"from {__name__} import check_in_turn; check_in_turn({[own[turn] for turn in order]})"
        child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
        assert child.returncode == 0, child.stderr

    @kernels(lambda spec: spec.weights and is_plain(spec))
    @pytest.mark.parametrize("size", [1, 2**-10, 2**10])
    def test_each_weight_is_rounded_once_whatever_its_scale(self, kernel, size):
        a, b, *sides = operands_of(kernel, Problem(512, 272, 512))
        a.copy_(torch.eye(512))
        for side in sides[: 2 if kernel.spec.weights.zeros is Zeros.OFFSET else 1]:
            side.mul_(size)
        out, ours = our_launches(lambda: cutlass_backend.run(kernel, a, b, *sides))
        assert ours == [kernel.name]
        precision = torch.finfo(out.dtype)
        expected = exact(kernel, a, b, *sides)
        torch.testing.assert_close(
            out.double(), expected, rtol=0.51 * precision.eps, atol=precision.tiny * precision.eps
        )

    @kernels(lambda spec: spec.weights and spec.dtype is DType.FP16 and spec.b.extra_tensors and spec.weights.bits == 8)
    def test_fp16_does_not_overflow_before_it_is_scaled(self, kernel):
        a, b, scales, *zeros = unrounded_operands(kernel, Problem(4, 64, 4096))
        a.abs_().mul_(8)
        b.view(torch.uint8).bitwise_and_(0x7E)  # all positive, and no NaN
        assert (a.double() @ b.double()).min() > torch.finfo(torch.float16).max
        out, ours = our_launches(lambda: cutlass_backend.run(kernel, a, b, scales, *zeros))
        assert ours == [kernel.name]
        assert_rounded_once(out, exact(kernel, a, b, scales, *zeros))

    @kernels(lambda spec: spec.weights and spec.weights.dtype is WeightType.FP8 and is_plain(spec))
    def test_every_e4m3_code_has_its_value(self, kernel):
        a, b, *sides = unrounded_operands(kernel, Problem(2, 256, 128))
        a.zero_()[:, 77] = 1
        b.view(torch.uint8)[77] = torch.arange(256)
        out, ours = our_launches(lambda: cutlass_backend.run(kernel, a, b, *sides))
        assert ours == [kernel.name]
        assert out.isnan().sum() == 4
        torch.testing.assert_close(out, exact(kernel, a, b, *sides).to(out.dtype), equal_nan=True, atol=0, rtol=0)

    @kernels(lambda spec: spec.sparse and not spec.semi_structured and is_plain(spec))
    def test_every_value_of_a_compressed_weight_is_in_its_place(self, kernel):
        n, k = 200, 448
        identity = operands_of(kernel, Problem(k, n, k))[0].copy_(torch.eye(k))
        keep = torch.rand(n, k // 4, 4, device="cuda").argsort() < torch.randint(3, (n, k // 4, 1), device="cuda")
        weight = (randn(n, k) * keep.flatten(1)).to(identity.dtype)
        values, positions = compressed.compress(weight, keep.flatten(1))
        metadata = compressed.to_metadata(positions, weight.element_size())
        out, ours = our_launches(lambda: cutlass_backend.run(kernel, identity, values.T, metadata))
        assert ours == [kernel.name]
        assert torch.equal(out, weight.T.to(out.dtype))
