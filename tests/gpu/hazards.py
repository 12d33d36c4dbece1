"""Inputs and circumstances that are known to break GEMM libraries, for both archs."""

import shutil
from functools import cache
from unittest import mock

import pytest
import torch
from torch import nn
from torch.cuda.green_contexts import GreenContext

import cutlass_backend
from cutlass_backend import eager as eager_linear
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.kernels import registry
from cutlass_backend.runtime import launcher
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.runtime.launcher import Library
from cutlass_backend.runtime.operands import empty_output
from cutlass_backend.runtime.reference import Reference
from cutlass_backend.spec import Arch, Family, Problem
from tests.gpu.checks import assert_right, bits, operands_of, ours_alone, poisoned, randn, unrounded_operands
from tests.gpu.placing import assert_nothing_written_around, blank, guarded_launches
from tests.gpu.random_layers import assert_is_linear, check_call, compressed, exact_weight
from tests.gpu.suite import DESIGNS, ROUND, Matrix, each, one_kernel_for_each_spec, require_memory
from tests.stock_sm80_kernels import STOCK_SM80_KERNELS
from tests.stock_sm90_kernels import STOCK_SM90_KERNELS
from tests.weights import sparse_layer, two_of_four

STREAM_K = {Arch.SM80: (STOCK_SM80_KERNELS[0], "gelu"), Arch.SM90: (STOCK_SM90_KERNELS[0], "silu")}
TUNED = Problem(4096, 1024, 8192)
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@cache
def green_context(sms):
    """It is never destroyed, since torch's allocator keeps blocks for its streams."""
    return GreenContext.create(sms, 0)


def check_eager_and_compiled(layer, x):
    for run in (layer, ours_alone(layer)):
        check_call(lambda run=run: run(x), x, exact_weight(layer), layer.bias)


class Hazards(Matrix):
    @each("kernel", DESIGNS)
    def test_empty_problems_launch_nothing(self, kernel):
        a, *rest = operands_of(kernel, ROUND)
        out, ours = our_launches(lambda: cutlass_backend.run(kernel, a[:0], *rest))
        assert (out.shape, ours) == ((0, ROUND.n), [])
        with pytest.raises(UnsupportedError, match="K is zero"):
            launcher.Launcher(kernel, 0)(a[:, :0], *rest, out=empty_output(kernel.spec, ROUND, a.device))

    @pytest.mark.parametrize("family", Family)
    def test_activations_above_4_gb_and_small_views_far_into_them(self, family):
        require_memory(16)
        huge = randn(49152, 65536)
        for kernel in (x for x in DESIGNS if (x.arch, x.family) == (self.arch, family)):
            for a in (huge, huge[-48:, -512:], huge[16383::16384, -512:]):
                _, *rest = operands_of(kernel, Problem(1, 64, a.shape[1]))
                out, ours = our_launches(lambda: cutlass_backend.run(kernel, a, *rest))  # noqa: B023
                assert ours == [kernel.name]
                Reference(kernel.spec, a[-16:], *rest, strict=True).check(kernel.name, out[-16:])

    @pytest.mark.nvcc
    def test_a_kernel_with_a_workspace_serves_smaller_and_larger_m_than_it_was_tuned_at(self, monkeypatch):
        kernel, activation = STREAM_K[self.arch]
        monkeypatch.setattr(
            eager_linear, "linear_epilogue", lambda *_: kernel.spec.epilogue
        )  # which saves a stock build
        monkeypatch.setattr(registry, "candidates", lambda *_, **__: [kernel])
        for m in (TUNED.m, 1, 17, 300, 8192):
            a, b, bias = operands = operands_of(kernel, TUNED._replace(m=m))
            cutlass_backend.linear(a, b.T, bias[0], activation)
            with guarded_launches():
                out, ours = poisoned(lambda: cutlass_backend.linear(a, b.T, bias[0], activation))  # noqa: B023
            assert ours == [kernel.name]
            assert_right(kernel, operands, out, f"at M = {m}, ")

    @each("kernel", DESIGNS)
    def test_a_kernel_runs_in_the_callers_green_context_in_order_with_its_stream(self, kernel):
        a, *rest = operands = unrounded_operands(kernel, ROUND)
        cutlass_backend.run(kernel, *operands)
        for sms in (16, 48):
            context = green_context(sms)
            torch.cuda.synchronize()
            context.set_context()
            try:
                torch.cuda._sleep(10**8)  # a launch that is not ordered after these would see the old values
                a.neg_()
                out = cutlass_backend.run(kernel, a, *rest).clone()
                torch.cuda.current_stream().synchronize()
            finally:
                context.pop_context()
            assert_right(kernel, operands, out, f"on {sms} SMs, ")
            with torch.cuda.stream(context.Stream()):  # now the stream alone names the context
                torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
                again = cutlass_backend.run(kernel, a, *rest)
                torch.cuda.current_stream().synchronize()
            assert_right(kernel, operands, again, f"on a stream of {sms} SMs, ")

    @pytest.mark.nvcc
    def test_launches_in_flight_on_four_streams_share_no_workspace(self):
        kernel, _ = STREAM_K[self.arch]
        a, *rest = operands_of(kernel, TUNED._replace(m=17))
        inputs, streams = [a * scale for scale in (1, -1, 2, -0.5)], [torch.cuda.Stream() for _ in range(4)]
        alone = [cutlass_backend.run(kernel, x, *rest) for x in inputs]
        torch.cuda.synchronize()

        def launch(x, stream):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(10**8)  # so that every stream's launches are queued before any starts
                return [cutlass_backend.run(kernel, x, *rest) for _ in range(10)]

        together, ours = our_launches(lambda: list(map(launch, inputs, streams)))
        assert ours == [kernel.name] * 40
        for x, expected, outs in zip(inputs, alone, together, strict=True):
            assert_right(kernel, [x, *rest], expected)
            assert all(torch.equal(bits(out), bits(expected)) for out in outs)

    @each("kernel", DESIGNS)
    @pytest.mark.parametrize("order", [1, -1], ids=["as-loaded", "reversed"])
    def test_two_libraries_with_the_same_symbols(self, kernel, order, tmp_path):
        """If they shared a static, the second would take the first one's set-up for its own."""
        launchers = []
        for name in ("first.so", "second.so"):
            library = Library(shutil.copy(cutlass_backend.build(kernel), tmp_path / name))
            with mock.patch.object(launcher, "_open", return_value=library):
                launchers.append(launcher.Launcher(kernel, 0))
        operands = unrounded_operands(kernel, ROUND)
        for launch in launchers[::order]:
            out = blank(empty_output(kernel.spec, ROUND, operands[0].device), (ROUND.n, 1))
            assert our_launches(lambda: launch(*operands, out=out))[1] == [kernel.name]  # noqa: B023
            assert_right(kernel, operands, out)
            assert_nothing_written_around(out)

    def test_a_masked_2_4_weight_with_negative_zeros_and_a_k_that_needs_padding(self, fresh_inductor):
        dense, x = two_of_four(256, 448, torch.bfloat16, "cuda"), randn(48, 448)
        assert (dense.signbit() & (dense == 0)).any()
        layer = sparse_layer(dense)
        assert torch.equal(exact_weight(layer), dense.double())
        check_eager_and_compiled(layer, x)

    def test_an_int4_shard_with_groups_of_64_and_an_odd_n(self, fresh_inductor):
        layer = nn.Linear(10944, 1003, dtype=torch.bfloat16, device="cuda").requires_grad_(False)
        cutlass_backend.quantize_(layer, "int4", 64)
        check_eager_and_compiled(layer, randn(5, 10944))

    @needs_two_gpus
    @each("kernel", DESIGNS)
    def test_a_kernel_runs_on_a_gpu_that_is_not_current(self, kernel):
        operands = unrounded_operands(kernel, ROUND, "cuda:1")
        out = cutlass_backend.run(kernel, *operands)
        assert (out.get_device(), torch.cuda.current_device()) == (1, 0)
        assert_right(kernel, operands, out)

    @needs_two_gpus
    @pytest.mark.parametrize("op", ["dense", "int4"])
    @torch.no_grad()
    def test_a_layer_is_tuned_and_runs_on_a_gpu_that_is_not_current(self, op, monkeypatch, fresh_inductor):
        one_kernel_for_each_spec(monkeypatch)
        layer = compressed(nn.Linear(512, 256, dtype=torch.bfloat16, device="cuda:1"), op)
        x = randn(48, 512).to("cuda:1")
        for run in (lambda x: cutlass_backend.linear(x, layer.weight, layer.bias), ours_alone(layer)):
            run(x)
            with guarded_launches() as ours:
                out = run(x)
            assert (len(ours), out.get_device(), torch.cuda.current_device()) == (1, 1, 0)
            assert_is_linear(out, x, exact_weight(layer), layer.bias)
