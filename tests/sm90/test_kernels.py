"""Single kernels against float64."""

import pytest
import torch

import cutlass_backend
from cutlass_backend import GemmSpec, Kernel, LeanConfig
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.kernels import DecodeConfig
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.spec import Problem
from tests.gpu.checks import assert_pdl_changes_nothing, assert_rounded_once, exact, operands_of, randn
from tests.gpu.suite import require_memory
from tests.kernels import KERNELS

PLAIN = KERNELS[0]
SPLIT = Kernel(GemmSpec("bf16"), LeanConfig(64, 16, 128, 5, split_k=3, swap=True))
DECODE = Kernel(GemmSpec("bf16"), DecodeConfig(8, 8, 8, 4))
STREAM_K = Kernel(GemmSpec("bf16"), LeanConfig(128, 128, 64, 4, stream_k=True))
DESIGNS = {"plain": PLAIN, "split": SPLIT, "decode": DECODE, "stream-K": STREAM_K}
every_design = pytest.mark.parametrize("kernel", DESIGNS.values(), ids=DESIGNS)
every_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)


@every_kernel
def test_results_repeat_and_do_not_depend_on_other_rows(kernel):
    a, b, *inputs = operands_of(kernel, Problem(200, 520, 3584))
    results, ours = our_launches(lambda: [cutlass_backend.run(kernel, a, b, *inputs) for _ in range(20)])
    assert len(ours) == 20
    assert all(torch.equal(result, results[0]) for result in results)
    tail = [x if len(x) == 1 else x[40:] for x in inputs]
    assert torch.equal(cutlass_backend.run(kernel, a[40:], b, *tail), results[0][40:])


@every_design
def test_nan_and_infinity_stay_in_their_rows(kernel):
    a, w = randn(13, 200), randn(264, 200)
    cutlass_backend.run(kernel, torch.full((256, 200), torch.nan).to(a), w.T)  # leaves NaN in shared memory
    a[3, 199], a[7, 0] = torch.nan, torch.inf
    out, ours = our_launches(lambda: cutlass_backend.run(kernel, a, w.T))
    assert ours == [kernel.name]
    torch.testing.assert_close(out, exact(kernel, a, w.T).bfloat16(), equal_nan=True, atol=0.01, rtol=0.01)


@every_design
def test_operands_that_the_previous_kernel_has_just_written(kernel):
    """With PDL each launch starts before the one that writes its weight and activations has ended."""
    first = randn(1024, 1024) / 32

    def chain(settle):
        x = first
        for _ in range(6):
            x = cutlass_backend.run(kernel, x, x.T)
            x = cutlass_backend.run(kernel, first, x.T)
            x.mul_(0.25).clamp_(-0.06, 0.06)
            settle()
        return x

    assert_pdl_changes_nothing(chain, launches=12)


@pytest.mark.parametrize("problem", [Problem(777, 3584, 1024), Problem(300, 264, 9000), Problem(2100, 2000, 512)])
def test_stream_k_repeats_its_bits_while_other_streams_take_sms(problem):
    """Its CTAs wait for each other, so it must also finish when only some of them are running."""
    a, b = operands_of(STREAM_K, problem)
    first, streams = cutlass_backend.run(STREAM_K, a, b), [torch.cuda.Stream() for _ in range(4)]
    assert_rounded_once(first, exact(STREAM_K, a, b))
    torch.cuda.synchronize()

    def together():
        results = []
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(10**7)
                results += [cutlass_backend.run(STREAM_K, a, b) for _ in range(10)]
        return results

    results, ours = our_launches(together)
    assert ours == [STREAM_K.name] * 40
    assert all(torch.equal(result, first) for result in results)


def test_a_replay_of_stream_k_takes_no_sums_from_the_one_before():
    a, b = operands_of(STREAM_K, Problem(777, 3584, 1024))
    cutlass_backend.run(STREAM_K, a, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = cutlass_backend.run(STREAM_K, a, b)
    for _ in range(5):
        a.normal_()
        assert our_launches(graph.replay)[1] == [STREAM_K.name]
        assert_rounded_once(out, exact(STREAM_K, a, b))


def test_the_stream_is_read_at_each_launch():
    a, w = randn(16, 4096), randn(512, 4096)
    cutlass_backend.run(SPLIT, a, w.T)
    torch.cuda.synchronize()

    def on_two_streams():
        results = []
        for scale, stream in enumerate([torch.cuda.Stream(), torch.cuda.Stream()], 1):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(10**7)  # a launch on any other stream would run before its input exists
                results.append(cutlass_backend.run(SPLIT, a * scale, w.T))
        return results

    results, ours = our_launches(on_two_streams)
    assert len(ours) == 2
    for scale, result in enumerate(results, 1):
        assert_rounded_once(result, exact(SPLIT, a * scale, w.T))


def test_operands_and_outputs_above_4_gb():
    require_memory(16)
    huge, small = randn(49152, 65536), randn(16, 65536)
    thin = huge[:, :8], huge[:, -8:].T
    for kernel, a, b in [(PLAIN, huge, small.T), (SPLIT, small, huge.T), (DECODE, small, huge.T), (PLAIN, *thin)]:
        out, ours = our_launches(lambda: cutlass_backend.run(kernel, a, b))  # noqa: B023
        assert ours == [kernel.name]
        assert_rounded_once(out[-16:, -16:], exact(kernel, a[-16:], b[:, -16:]))


def test_run_refuses_a_misaligned_operand():
    with pytest.raises(UnsupportedError, match="a does not start on a 16-byte boundary"):
        cutlass_backend.run(PLAIN, randn(1 + 64 * 64)[1:].view(64, 64), randn(64, 64).T)
