"""Which convolutions become GEMMs, and that they keep their values and strides."""

import logging

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import standalone_compile
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from cutlass_backend import GemmSpec
from cutlass_backend.inductor import convolution
from tests.lowering.on_cpu import assert_like_eager, run
from tests.lowering.test_gemms import UNTIMED_FUSION
from tests.lowering.test_selection import ALONE
from tests.precision import CUDNN_SWITCHES, no_tf32_in_convolutions, tf32

CONVOLVE = {3: functional.conv1d, 4: functional.conv2d, 5: functional.conv3d}


def convolve(x, weight, bias=None):
    return CONVOLVE[x.dim()](x, weight, bias, stride=weight.shape[2:])


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def random(*size):
    return torch.randn(size).bfloat16()


def nhwc(lowering, n, c, h, w, **how):
    return lowering.tensor(n, c, h, w, stride=(c * h * w, 1, c * w, c), **how)


@pytest.fixture
def timed_problems(monkeypatch, empty_cache):
    """Makes the GEMM faster than cuDNN, and lists the problems that were timed."""
    problems = []
    monkeypatch.setattr(convolution, "_time_both", lambda *args: problems.append(args[-1]) or [2.0, 1.0])
    return problems


@pytest.mark.parametrize(
    ("x", "weight", "layout", "is_batched"),
    [
        ((2, 3, 16, 24), (40, 3, 4, 4), torch.clone, False),
        ((2, 3, 16, 24), (40, 3, 4, 4), channels_last, False),
        ((2, 3, 30, 17), (20, 3, 7, 5), torch.clone, False),  # a ragged K, and pixels left over
        ((2, 16, 4, 6), (40, 16, 1, 1), channels_last, False),
        ((2, 16, 4, 6), (40, 16, 1, 1), torch.clone, True),
        ((2, 16, 3, 3), (40, 16, 1, 1), torch.clone, False),  # TMA cannot read nine pixels
        ((2, 16, 24), (40, 16, 1), torch.clone, True),
        ((1, 3, 4, 8, 8), (24, 3, 2, 4, 4), torch.clone, False),
    ],
)
def test_values_and_strides(cpu, x, weight, layout, is_batched):
    cpu.winner = "GEMM|cutlass_plugin_"
    inputs = layout(random(*x)), layout(random(*weight)), random(weight[0])
    out, eager = torch.compile(convolve, options=ALONE)(*inputs), convolve(*inputs)
    assert_like_eager(out, eager)
    assert out.stride()[1:] == eager.stride()[1:]
    assert cpu.launches[-1][0].batched == is_batched


@pytest.mark.parametrize("layout", [channels_last, torch.clone])
def test_the_bias_and_the_epilogue_of_a_1x1_are_fused(cpu, layout):
    cpu.winner = "GEMM|cutlass_plugin_"
    inputs = layout(random(2, 16, 4, 6)), random(40, 16, 1, 1), random(40), layout(random(2, 40, 4, 6))
    (spec,) = run(cpu, lambda x, weight, bias, skip: (convolve(x, weight, bias) + skip).relu(), inputs)
    assert (spec.epilogue.function, len(spec.epilogue.inputs)) == ("relu", 2)


def test_symbolic_batch_and_image(cpu):
    cpu.winner = "GEMM|cutlass_plugin_"
    weight = torch.nn.Parameter(random(40, 3, 4, 4), requires_grad=False)
    compiled = torch.compile(lambda x: convolve(x, weight), options=ALONE)
    for size in [(2, 3, 16, 24), (5, 3, 32, 12), (4, 3, 21, 18)]:
        x = random(*size)
        assert_like_eager(compiled(x), convolve(x, weight))
        assert cpu.launches[-1][1][0].shape == (size[0] * (size[2] // 4) * (size[3] // 4), 48)


def test_gradients(cpu):
    cpu.winner = "GEMM|cutlass_plugin_"
    inputs = [random(*size).requires_grad_() for size in [(2, 3, 16, 24), (40, 3, 4, 4), (40,)]]

    def loss(*inputs):
        return convolve(*inputs).float().square().sum()

    ours, eager = (torch.autograd.grad(f(*inputs), inputs) for f in (torch.compile(loss, options=ALONE), loss))
    assert cpu.launches
    for pair in zip(ours, eager, strict=True):
        assert_like_eager(*pair)


def test_cudnn_keeps_what_it_wins_and_the_result_is_remembered(cpu, caplog, pin):
    pin("*x40x48 aten")  # which says nothing of convolutions
    caplog.set_level(logging.INFO, "cutlass_backend")
    cpu.winner = "CUDNN"
    for function in (convolve, lambda *inputs: convolve(*inputs).relu()):
        torch.compile(function, options=ALONE)(random(2, 3, 16, 24), random(40, 3, 4, 4))
    assert (cpu.timed, cpu.launches) == (["CUDNN", "GEMM"], [])
    assert caplog.text.count("cuDNN takes") == 2


def test_vit_takes_a_copy_and_a_gemm_with_its_bias(lowering, timed_problems):
    def embed(*inputs):
        return functional.layer_norm(convolve(*inputs).flatten(2).mT, [768])

    tensors = lowering.tensor(64, 3, 224, 224), lowering.tensor(768, 3, 16, 16), lowering.tensor(768)
    code = lowering.compile(embed, *tensors, options=UNTIMED_FUSION)
    assert timed_problems == [(64 * 196, 768, 768, 1)]
    assert [len(plan.spec.epilogue.inputs) for plan in lowering.plans] == [1]
    assert code.count(".run(") == 2  # the copy, and the norm


def test_a_channels_last_1x1_takes_no_timing_and_no_copy(lowering, timed_problems):
    def block(x, weight):
        y = x.sin()
        return convolve(y, weight).amax(1), y

    code = lowering.compile(
        block, nhwc(lowering, 8, 64, 14, 14), lowering.tensor(128, 64, 1, 1), options=UNTIMED_FUSION
    )
    assert ([plan.spec for plan in lowering.plans], timed_problems) == ([GemmSpec("bf16")], [])
    assert code.count("tl.store(") == 2  # the two results


def test_conv_1x1_as_mm_needs_no_timing(lowering, timed_problems):
    tensors = lowering.tensor(8, 64, 16, 16), lowering.tensor(128, 64, 1, 1)
    code = lowering.compile(convolve, *tensors, options=UNTIMED_FUSION | {"conv_1x1_as_mm": True})
    assert ([plan.spec for plan in lowering.plans], timed_problems) == (
        [GemmSpec("bf16", b_layout="row", batched=True)],
        [],
    )
    assert ".run(" not in code


def test_a_network_that_inductor_makes_channels_last_stays_so(lowering, timed_problems):
    def network(x, spatial, pointwise):
        return convolve(functional.conv2d(x, spatial, padding=1).relu(), pointwise)

    tensors = lowering.tensor(8, 128, 16, 16), lowering.tensor(128, 128, 3, 3), lowering.tensor(256, 128, 1, 1)
    lowering.compile(network, *tensors, options=UNTIMED_FUSION)
    assert ([plan.spec for plan in lowering.plans], timed_problems) == ([GemmSpec("bf16")], [])


@pytest.mark.parametrize("how", [{"stride": 1}, {"padding": 1}, {"dilation": 2}, {"groups": 2}])
def test_other_convolutions_are_left_alone(lowering, timed_problems, how):
    tensors = lowering.tensor(8, 16, 32, 32), lowering.tensor(64, 16 // how.get("groups", 1), 2, 2)
    code = lowering.compile(lambda *x: functional.conv2d(*x, **{"stride": 2, **how}), *tensors, options=UNTIMED_FUSION)
    assert "extern_kernels.convolution(" in code
    assert not timed_problems


@pytest.mark.parametrize("window", [1, 4])
@pytest.mark.parametrize(("in_matmuls", "in_convolutions"), [(True, True), (True, False), (False, True)])
def test_fp32_needs_tf32_in_both(lowering, timed_problems, monkeypatch, window, in_matmuls, in_convolutions):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", in_convolutions)
    x, weight = nhwc(lowering, 8, 16, 32, 32, dtype=torch.float32), (64, 16, window, window)
    with tf32(in_matmuls):
        lowering.compile(convolve, x, lowering.tensor(*weight, dtype=torch.float32), options=UNTIMED_FUSION)
    assert bool(lowering.plans) == (in_matmuls and in_convolutions)
    if not in_convolutions:  # ATen's mm would round to TF32 just as ours does
        assert "extern_kernels.mm(" not in lowering.code


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("switch", CUDNN_SWITCHES)
def test_an_fp32_convolution_follows_cudnns_setting(cpu, switch, is_cached):
    cpu.winner = "GEMM|cutlass_plugin_"
    inputs = torch.randn(2, 4, 16, 24), torch.randn(40, 4, 4, 4)
    compiled = torch.compile(convolve, options=ALONE)

    def is_ours():
        out, specs = cpu.specs_in(lambda: compiled(*inputs))
        assert_like_eager(out, convolve(*inputs))
        return bool(specs)

    with tf32(True):
        assert is_ours()
        if is_cached:
            torch.compiler.reset()
            counters.clear()
            assert is_ours()
            assert counters["inductor"]["fxgraph_cache_hit"] == 1
        with no_tf32_in_convolutions(switch):
            assert not is_ours()
        torch.compiler.reset()
        assert is_ours()


def test_an_fp32_convolution_stays_with_cudnn_where_no_guard_is_checked(cpu):
    cpu.winner = "GEMM|cutlass_plugin_"
    inputs = [torch.randn(2, 4, 16, 24), torch.randn(40, 4, 4, 4)]
    graph = make_fx(lambda x, weight: (convolve(x, weight),))(*inputs)
    with tf32(True):
        artifact = standalone_compile(
            graph, inputs, dynamic_shapes="from_example_inputs", options={"config_patches": ALONE}
        )
        torch.testing.assert_close(*artifact(*inputs), convolve(*inputs))
    assert not cpu.launches


def test_other_graphs_do_not_recompile_for_cudnns_setting(cpu):
    compiled, x = torch.compile(torch.mm, options=ALONE), torch.eye(16)
    with tf32(True):
        compiled(x, x)
        with no_tf32_in_convolutions(), torch.compiler.set_stance("fail_on_recompile"):
            assert torch.equal(compiled(x, x), x)
