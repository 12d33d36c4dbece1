"""Compiled graphs with quantised weights, autotuned and run on the CPU."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config

from cutlass_backend import CutlassBackendWarning, quantize_
from tests.lowering.on_cpu import assert_like_eager, pretend, run
from tests.lowering.quantised import BF16, FORMS, FP8, K, M, N, gpt_fast, spec
from tests.lowering.test_mixed import SINGLE_ROWS_REDUCE, WITH_ATEN
from tests.lowering.test_selection import ALONE


def operands_of(form):
    def random(dtype, *size):
        if dtype == torch.int8:
            return torch.randint(-128, 128, size, dtype=dtype)
        return torch.randn(size).to(FP8).view(dtype) if dtype == torch.uint8 else torch.randn(size).to(dtype)

    return [random(*operand) for operand in form.operands]


@pytest.mark.parametrize("name", FORMS)
def test_values(cpu, name):
    form = FORMS[name]
    assert run(cpu, form.function, operands_of(form)) == [form.spec]


@pytest.mark.parametrize(
    ("name", "winner"),
    [
        ("torchao", "cast_mm"),
        ("cast, residual in addmm", "cast_mm"),
        ("grouped", "dequantize_mm"),
        ("int8pack, bias", "weight_int8pack_mm"),
        ("gpt-fast, one row", "cast_reduction"),
    ],
)
def test_atens_choices_are_timed_and_right(cpu, name, winner):
    cpu.winner = f"{winner}|mm|addmm"
    form = FORMS[name]
    assert run(cpu, form.function, operands_of(form), ALONE | WITH_ATEN | SINGLE_ROWS_REDUCE) == []
    assert winner in cpu.timed


@pytest.mark.parametrize(
    ("config_name", "codes"), [("Int8WeightOnlyConfig", "int8"), ("Float8WeightOnlyConfig", "fp8")]
)
def test_torchao(cpu, config_name, codes):
    torchao = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(K, N, dtype=BF16)).requires_grad_(False)
    torchao.quantize_(model, getattr(torchao, config_name)(set_inductor_config=False))
    (found,) = run(cpu, model, [torch.randn(2, M, K, dtype=BF16)])
    assert found.weights.dtype == codes
    assert found.b.extra_tensors == len(found.epilogue.inputs) == 1


def small_model():
    model = nn.Sequential(nn.Linear(K, N, dtype=BF16))
    quantize_(model, "int4")
    return model.requires_grad_(False)


def test_tuning_uses_valid_codes_and_rotates_the_scales_with_them(cpu):
    def with_points(x, b, scales, points):
        return torch.ops.cutlass_backend.mixed_mm(x, b.T, scales, points, None, None, 32)

    sides = torch.ones(2, K // 32, N, dtype=BF16)
    inputs = torch.randn(M, K, dtype=BF16), torch.zeros(N, K // 2, dtype=torch.uint8), *map(torch.clone, sides)
    torch.compile(with_points, options=ALONE)(*inputs)
    *tuning, _ = (operands for _, operands in cpu.launches)
    for _, b, scales, points in tuning:
        assert b.unique().numel() > 200
        assert scales.unique().numel() > 50
        assert torch.equal(points, points.round().clamp(-8, 8))
    assert [len({x.data_ptr() for x in operand}) for operand in zip(*tuning, strict=True)] == [1, 2, 2, 2]
    assert all(name.startswith("cutlass_plugin_") for name in cpu.timed)


def test_a_wrong_kernel_is_dropped_and_a_packed_weight_is_still_right(cpu):
    cpu.spoil = True
    model, x = small_model(), torch.randn(M, K, dtype=BF16)
    with pytest.warns(CutlassBackendWarning, match="was dropped"):
        assert_like_eager(torch.compile(model, options=ALONE)(x), model(x))


def test_a_quantised_model_serves_every_m_without_recompiling(cpu):
    model, x = small_model(), torch.randn(1, 60, K, dtype=BF16)
    torch._dynamo.decorators.mark_unbacked(x, 1)  # or Dynamo itself would recompile for a size of 1
    compiled = torch.compile(model, options=ALONE, fullgraph=True)
    compiled(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in (torch.randn(1, m, K, dtype=BF16) for m in (1, 17)):
            out, specs = cpu.specs_in(lambda x=x: compiled(x))
            assert [spec.weights for spec in specs] == [model[0].weight.format]
            assert_like_eager(out, model(x))


@pytest.mark.parametrize("name", ["gpt-fast", "before", "packed"])
def test_training(cpu, name):
    if name == "packed":
        function, inputs = small_model(), [torch.randn(M, K, dtype=BF16)]
    else:
        function, inputs = FORMS[name].function, operands_of(FORMS[name])
    leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    out, eager = torch.compile(function, options=ALONE, fullgraph=True)(*inputs), function(*inputs)
    grad = torch.randn_like(eager)
    found, expected = ([y, *torch.autograd.grad(y, leaves, grad)] for y in (out, eager))
    for pair in zip(found, expected, strict=True):
        assert_like_eager(*pair)
    assert name != "packed" or any(spec.weights for spec, _ in cpu.launches)


@pytest.mark.parametrize("size", [(N,), ()])
def test_frozen_weights(cpu, size):
    layer = nn.Linear(K, N, dtype=BF16).eval()
    layer.register_buffer("codes", torch.randint(-128, 128, (N, K), dtype=torch.int8))
    layer.bias, layer.scales = (nn.Parameter(torch.randn(size, dtype=BF16)) for _ in range(2))

    def forward(x):
        return gpt_fast(x, layer.codes, layer.scales) + layer.bias

    with torch.no_grad(), config.patch(freezing=True):
        (found,) = run(cpu, forward, [torch.randn(M, K, dtype=BF16)])
    assert found == spec(scales="bf16", bias="bf16", broadcast="row" if size else "scalar")


def test_a_weight_that_the_graph_then_overwrites(cpu):
    def step(x, w, scales):
        y = gpt_fast(x, w, scales)
        w.neg_()
        scales.add_(1)
        return y

    inputs = operands_of(FORMS["gpt-fast"])
    twins = [x.clone() for x in inputs]
    assert_like_eager(torch.compile(step, options=ALONE)(*inputs), step(*twins))
    assert all(map(torch.equal, inputs, twins))
    assert cpu.launches[-1][0] == spec(scales="bf16")


def report_on_the_cache():
    with pytest.MonkeyPatch.context() as monkeypatch:
        cpu = pretend(monkeypatch)
        (spec,) = run(cpu, gpt_fast, operands_of(FORMS["gpt-fast"]))
    print(spec.weights, counters["inductor"]["fxgraph_cache_hit"], len(cpu.timed))


def test_a_cached_wrapper_runs_in_a_new_process(fresh_inductor, empty_cache):
    script = f"from {__name__} import report_on_the_cache; report_on_the_cache()"
    lines = [subprocess.check_output([sys.executable, "-c", script], text=True).split() for _ in range(2)]
    assert lines == [["int8_chbf16", "0", "2"], ["int8_chbf16", "1", "0"]]
