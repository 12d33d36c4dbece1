"""Fused GEMMs under torch.compile, end to end."""

import copy

import pytest
import torch
from torch import nn
from torch._inductor.select_algorithm import AlgorithmSelectorCache
from torch.nn.functional import gelu, linear, silu

from cutlass_backend import quantize_, sparsify_
from cutlass_backend.autotune.records import Record
from cutlass_backend.inductor import timing, unfused
from tests import epilogues
from tests.gpu.checks import ALONE, assert_close_in_norm, assert_rounded_once, ours_alone, poisoned, randn

pytestmark = pytest.mark.usefixtures("fresh_inductor")
M, N, K = 200, 384, 256
ALL_THREE = ALONE | {"max_autotune_gemm_backends": "ATEN,TRITON,CUTLASS_PLUGIN"}
FORMATS = {
    "dense": lambda model: None,
    "int4": lambda model: quantize_(model, "int4"),
    "fp8": lambda model: quantize_(model, "fp8", activations="fp8"),
    "sparse": lambda model: sparsify_(model, prune=True),
}


@pytest.fixture
def only_fused(monkeypatch):
    """So that no near-tie decides what is tested."""
    monkeypatch.setattr(unfused, "kernel_tuners", lambda *_: {})


def run(compiled, *inputs):
    with torch.no_grad():
        compiled(*inputs)
        return poisoned(lambda: compiled(*inputs))


def layers(name, *widths):
    model = nn.ModuleList(nn.Linear(K, n, device="cuda", dtype=torch.bfloat16) for n in widths).requires_grad_(False)
    FORMATS[name](model)
    return model


@pytest.mark.parametrize("seed", range(16))
def test_random_epilogues_with_nan_and_infinity(only_fused, seed):
    function, inputs = (
        epilogues.random_epilogue(seed),
        epilogues.operands("cuda", [torch.bfloat16, torch.float16][seed % 2]),
    )
    found, ours = run(ours_alone(function), *inputs)
    assert len(ours) == 1
    epilogues.assert_like_float64(found, function, inputs, 2**-7)  # later steps magnify a fast function's error


@pytest.mark.parametrize("seed", range(12))
def test_overflows_comparisons_and_ties_are_plain_inductors(only_fused, seed):
    function = epilogues.random_comparisons(seed)
    inputs = epilogues.tying_operands("cuda", [torch.bfloat16, torch.float16][seed % 2])
    found, ours = run(ours_alone(function), *inputs)
    assert len(ours) == 1
    torch.compiler.reset()
    epilogues.assert_same(found, torch.compile(function)(*inputs))


@pytest.mark.parametrize("name", FORMATS)
def test_an_epilogue_sees_the_stored_value_in_every_format(only_fused, name):
    layer, x = epilogues.overflowing_layer(FORMATS[name], "cuda")
    out, (kernel,) = run(ours_alone(epilogues.widened(layer)), x)
    assert "_to_fp16_" in kernel
    epilogues.assert_saw_fp16(out)


def test_gelu_sees_the_rounded_sum_with_its_bias(only_fused):
    x, w, bias = randn(2, M, K).round(), randn(N, K).mul(16).round() / 128, randn(N)
    out, (name,) = run(ours_alone(lambda *inputs: gelu(linear(*inputs))), x, w, bias)
    assert name.endswith("_bias_to_bf16_gelu")
    assert_rounded_once(out, gelu((linear(x.float(), w.float()) + bias).bfloat16().double()))


@pytest.mark.parametrize(("name", "is_split"), [("dense", False), ("dense", True), ("int4", True), ("fp8", False)])
def test_gated(only_fused, name, is_split):
    model, x = layers(name, *([2 * N] if is_split else [N, N])), randn(2, 9, K)

    def mlp(x):
        gate, up = model[0](x).chunk(2, -1) if is_split else (layer(x) for layer in model)
        return silu(gate) * up

    out, ours = run(ours_alone(mlp), x)
    assert ["_gated_" in kernel for kernel in ours] == [True]
    assert (out - mlp(x)).norm() < (0.05 if name == "fp8" else 0.01) * out.norm()


@pytest.mark.parametrize("name", ["dense", "int4", "sparse"])
def test_parts(only_fused, name):
    model, x = layers(name, 512, 128, 128), randn(2, 3, K)

    def project(x):
        return torch.cat([layer(x).sin() for layer in model], -1)

    out, ours = run(ours_alone(project), x)
    assert ["_parts4x1x1_" in kernel for kernel in ours] == [True]
    assert_close_in_norm(out, project(x))


def test_training_stores_what_backward_needs(only_fused):
    model = nn.Sequential(nn.Linear(K, N), nn.GELU(), nn.Linear(N, K)).to("cuda", torch.bfloat16)
    x, grad = randn(M, K), randn(M, K)

    def gradients(model, x):
        return torch.autograd.grad(model(x), [*model.parameters()], grad.to(x.dtype))

    compiled = ours_alone(model)
    gradients(compiled, x)
    found, ours = poisoned(lambda: gradients(compiled, x))
    assert [sum(function in kernel for kernel in ours) for function in ("gelu", "erf")] == [1, 1]
    for pair in zip(found, gradients(copy.deepcopy(model).double(), x.double()), strict=True):
        assert_close_in_norm(*pair)


def test_symbolic_m():
    def mlp(x, gate, up, residual):
        return silu(linear(x, gate)) * linear(x, up) + residual

    compiled, weights = ours_alone(mlp), [randn(N, K) / 16 for _ in range(2)]
    for m in (40, 3, 64):
        x, residual = randn(m, K), randn(m, N)
        for tensor in (x, residual):
            torch._dynamo.mark_dynamic(tensor, 0, min=2, max=64)
        out, ours = run(compiled, x, *weights, residual)
        assert len(ours) == 1
        assert_close_in_norm(out, mlp(*(each.double() for each in (x, *weights, residual))))


def masked(x, w, mask, bias):
    return gelu(linear(x, w, bias)).masked_fill(mask, -3).clamp(max=2)


def int8(a, w, scales):
    return (torch._int_mm(a, w.T) * scales).relu().bfloat16()


@pytest.mark.parametrize(
    ("function", "winner"), [(masked, "aten_unfused"), (masked, "plugin_unfused"), (masked, "triton"), (int8, "triton")]
)
def test_every_choice_is_timed_and_is_right(monkeypatch, function, winner):
    rig(monkeypatch, winner)
    if function is int8:
        inputs = *(randn(rows, K).mul(20).to(torch.int8) for rows in (M, N)), randn(N, dtype=torch.float32)
    else:
        inputs = randn(M, K), randn(N, K) / 16, randn(M, N) > 1, randn(N)
    out, ours = run(torch.compile(function, options=ALL_THREE), *inputs)
    assert len(ours) == (winner == "plugin_unfused")
    assert_close_in_norm(out, function(*inputs))


@pytest.mark.parametrize("winner", ["aten_unfused", "plugin_unfused", "triton"])
def test_every_row_sees_the_stored_value(monkeypatch, winner):
    def compare(x, w, stored, _maxima):
        y = linear(x, w)
        return torch.where(y == stored, torch.nan_to_num(y), 0)

    rig(monkeypatch, winner)
    inputs = epilogues.tying_operands("cuda", torch.float16)
    epilogues.assert_same(torch.compile(compare, options=ALL_THREE)(*inputs), torch.nan_to_num(inputs[2]))


def rig(monkeypatch, winner):
    def rigged(gemm, arguments, choices, time_all=timing.time_all):
        times = time_all(gemm, arguments, choices)
        makers = {choice.name.split("_")[0] for choice, us in times.items() if us < float("inf")}
        assert makers == {"aten", "plugin", "triton", "cutlass"}
        return {choice: us / 1000 if choice.name.startswith(winner) else us for choice, us in times.items()}

    def few_templates(choices):
        templates = [choice for choice in choices if not AlgorithmSelectorCache._is_extern(choice)]
        return [choice for choice in choices if choice not in templates[3:]]

    selector = torch._inductor.select_algorithm.get_algorithm_selector_cache()
    monkeypatch.setattr(selector, "preprocessing_fns", [*selector.preprocessing_fns, few_templates])
    monkeypatch.setattr(timing, "time_all", rigged)
    monkeypatch.setattr(unfused, "_may_win", lambda *_: True)
    monkeypatch.setattr(unfused, "_LAUNCH_US", -1000)  # so that no lower bound loses
    monkeypatch.setattr(Record, "load", lambda _: None)  # or another case's rigged timing would answer


@pytest.mark.parametrize("name", ["dense", "int4"])
def test_a_gate_for_each_sample_and_an_embedding_for_each_position(only_fused, name):
    (layer,) = layers(name, N)

    def function(x, gate, positions):
        return gate * layer(x) + positions

    inputs = randn(3, 77, K), randn(3, 1, N), randn(77, N)
    found, ours = run(ours_alone(function), *inputs)
    assert len(ours) == 1 and "_mul_" in ours[0] and "_add_" in ours[0]
    assert_close_in_norm(found, function(*inputs).double())
