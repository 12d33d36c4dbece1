"""A residual add, an RMSNorm and W8A8's quantising, fused into the GEMM after them."""

import pytest
import torch
from torch.nn import functional

import cutlass_backend
from cutlass_backend.autotune import jobs, warming
from cutlass_backend.autotune.tuner import Tuner
from cutlass_backend.inductor import unfused
from cutlass_backend.kernels import registry
from cutlass_backend.spec import Arch, GemmSpec, Gpu, Problem
from tests.lowering.on_cpu import assert_like_eager, run
from tests.lowering.test_selection import ALONE
from tests.norms import EPS, NORMS, WEIGHTS, Block

K = 128
LLAMA, _ = NORMS["llama"]


def randn(*size, dtype=torch.bfloat16):
    return torch.randn(size, dtype=dtype)


def steps_of(specs):
    return [spec.prologue.steps if spec.prologue else [] for spec in specs]


def run_block(cpu, block, *inputs, options=ALONE, tolerance=0.01):
    compiled = torch.compile(block, options=options, fullgraph=True)
    compiled(*inputs)
    results, specs = cpu.specs_in(lambda: compiled(*inputs))
    for found, expected in zip(results, block(*inputs), strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert (found.float() - expected.float()).norm() < tolerance * expected.float().norm()
    return specs


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_each_way_to_write_a_norm_is_read_with_its_roundings(cpu, name, dtype):
    norm, weight = NORMS[name]
    inputs = randn(2, 2, K, dtype=dtype), randn(K, dtype=dtype), torch.eye(K, dtype=dtype)
    compiled = torch.compile(lambda x, w, b: functional.linear(norm(x, w), b), options=ALONE)
    compiled(*inputs)
    out, (spec,) = cpu.specs_in(lambda: compiled(*inputs))
    assert (spec.prologue.steps, spec.prologue.weight) == (["rmsnorm"], weight)
    assert spec.prologue.eps == pytest.approx(EPS)
    assert (out != norm(*inputs[:2])).float().mean() < 0.02  # another form changes a quarter of the values


@pytest.mark.parametrize(
    ("weights", "winner"),
    [*((x, "cutlass_plugin_") for x in WEIGHTS), ("w8a8-fp8", "plugin_unfused|cutlass_plugin_sm90_dense")],
)
def test_a_block_takes_four_kernels_and_their_unfused_forms_compete(cpu, weights, winner):
    cpu.winner, is_w8a8 = winner, weights.startswith("w8a8")
    specs = run_block(cpu, Block(K, weights), randn(2, 1, K), randn(2, 1, K), tolerance=0.08 if is_w8a8 else 0.01)
    quantising = ["quantize"] * is_w8a8
    fused = [normed := ["add", "rmsnorm", *quantising], [], normed, quantising]
    assert steps_of(specs) == (fused if winner == "cutlass_plugin_" else [[]] * 4)
    assert [(spec.parts, spec.gated) for spec in specs] == [((2, 1, 1), False), ((), False), ((), True), ((), False)]
    is_fused = {"decode" in name and "separatenorm" not in name for name in cpu.timed if "rmsnorm" in name}
    assert "plugin_unfused" in cpu.timed if is_w8a8 else is_fused == {False, True}


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("is_symbolic", [False, True])
def test_more_tokens_have_a_separate_norm_unless_they_are_quantised_or_aten_has_ranges(cpu, weights, is_symbolic):
    inputs, is_w8a8 = (randn(3, 16, K), randn(3, 16, K)), weights.startswith("w8a8")
    for x in inputs * is_symbolic:
        torch._dynamo.mark_dynamic(x, [0, 1])
    specs = run_block(cpu, Block(K, weights), *inputs, tolerance=0.08 if is_w8a8 else 0.01)
    assert steps_of(specs) == (
        [[]] * 4 if is_w8a8 or (is_symbolic and weights == "dense") else [["add", "rmsnorm"], []] * 2
    )


def test_aten_competes_for_a_dense_weight(cpu, monkeypatch):
    monkeypatch.setattr(unfused, "_PROLOGUE_US", 0)  # or its lower bound would lose
    cpu.winner = "aten|mm"
    options = ALONE | {"max_autotune_gemm_backends": "ATEN,CUTLASS_PLUGIN"}
    assert not run_block(cpu, Block(K), randn(1, K), randn(1, K), options=options)


@pytest.mark.parametrize("weights", ["dense", "w8a8-fp8"])
def test_the_result_is_right_when_every_kernel_fails(cpu, weights):
    cpu.validator.faulty = "cutlass_plugin_"
    assert not run_block(cpu, Block(K, weights), randn(1, K), randn(1, K), tolerance=0.08)


def _read_twice(x, r, w, b):
    y = LLAMA(x + r, w)
    return functional.linear(y, b) + y.sum()


def _sum_needed_first(x, r, w, b):
    total = x + r
    return functional.linear(LLAMA(total, w), b) * total.cumsum(0)


def _overwritten(x, r, w, b):
    y = LLAMA(x, w)
    x.add_(r)
    return functional.linear(y, b)


def _mean_over_tokens(x, r, w, b):
    wide = x.float()
    factor = torch.rsqrt(wide.pow(2).view(2, 2, K).mean(1, keepdim=True) + EPS)
    return functional.linear((wide.view(2, 2, K) * factor).to(x.dtype), b)


def _truncated(x, r, w, b):
    wide = x.float()
    return functional.linear((wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)).to(torch.int8) * w, b)


@pytest.mark.parametrize(
    ("function", "steps"),
    [
        (_mean_over_tokens, []),
        (_truncated, []),
        (_read_twice, []),
        (_sum_needed_first, []),
        (_overwritten, ["rmsnorm"]),
        (lambda x, r, w, b: functional.linear(LLAMA(x + x, w), b), ["add", "rmsnorm"]),
        (lambda x, r, w, b: functional.linear(LLAMA(x + r[0], w), b), []),
        (lambda x, r, w, b: functional.linear(LLAMA(torch.add(x, r, alpha=2), w), b), []),
        (lambda x, r, w, b: functional.linear(LLAMA(x.sin(), w), b), []),
        (lambda x, r, w, b: functional.linear(LLAMA(x, r), b), []),
        (lambda x, r, w, b: functional.linear(LLAMA(x, w.float()).to(x.dtype) * 2, b), []),
        (lambda x, r, w, b: functional.linear(LLAMA(x.view(4, 2, -1), w[:64]).view(4, -1), b), []),
        (lambda x, r, w, b: functional.linear(LLAMA(x, w)[-1:], b), []),
        (lambda x, r, w, b: functional.linear(functional.layer_norm(x, [K], w), b), []),
        (lambda x, r, w, b: functional.linear(y := LLAMA(x, w), b) + y, []),
    ],
)
def test_only_what_saves_a_kernel_and_means_the_same_is_fused(cpu, function, steps):
    x, *others = randn(4, K), randn(4, K), randn(K), randn(K, K)
    compiled = torch.compile(function, options=ALONE, fullgraph=True)
    compiled(x.clone(), *others)
    out, specs = cpu.specs_in(lambda: compiled(x.clone(), *others))
    assert_like_eager(out, function(x, *others))
    assert steps_of(specs) == [steps]


def _layer(x, w, b):
    return functional.linear(LLAMA(x, w), b)


def test_a_strided_weight_is_copied(cpu):
    inputs = randn(4, K), randn(2 * K)[::2], randn(K, K)
    assert steps_of(run(cpu, _layer, inputs)) == [["rmsnorm"]]


@pytest.mark.parametrize("case", ["many tokens", "deterministic", "pinned", "pinned over ATen"])
def test_the_norm_is_left_to_inductor(cpu, case, pin):
    x = randn(65 if case == "many tokens" else 4, K)
    if case.startswith("pinned"):
        kernel = registry.candidates(GemmSpec("bf16"), Problem(4, K, K), Gpu())[0]
        pin(f"4x{K}x{K} {kernel.name}", *[f"*x{K}x{K} aten"] * ("ATen" in case))
    options = ALONE | {"deterministic": case == "deterministic"}
    assert steps_of(run(cpu, _layer, (x, randn(K), randn(K, K)), options)) == [[]]


def test_a_pin_at_any_m_keeps_the_norm_of_a_symbolic_m_apart(cpu, pin):
    block, inputs = Block(K, "int4"), (randn(3, K), randn(3, K))
    for x in inputs:
        torch._dynamo.mark_dynamic(x, 0)
    qkv, _, gated, _ = run_block(cpu, block, *inputs)
    kernel = registry.candidates(gated.replace(prologue=None), Problem(512, 2 * K, K), Gpu())[0]
    pin(
        f"512-*x{2 * K}x{K} {kernel.name}",
        f"*x{2 * K}x{K} {registry.candidates(qkv, Problem(9, 2 * K, K), Gpu())[0].name}",
    )
    torch.compiler.reset()
    with pytest.warns(cutlass_backend.CutlassBackendWarning, match="names another op"):  # the two have one shape
        assert steps_of(run_block(cpu, block, *inputs)) == [["add", "rmsnorm"], [], [], []]


def test_a_fused_prologue_is_validated_at_a_size_that_it_can_run():
    spec, gpu = GemmSpec("bf16", prologue=cutlass_backend.Prologue(eps=EPS)), Gpu.typical(Arch.SM80)
    tuner = Tuner(jobs.Job(jobs.Way.SYMBOLIC, spec, tuple(Problem(m, 1024, 8192) for m in (1, 8, 64))), gpu)
    validated = [(size, x) for size, kernels in tuner._by_size(tuner._needed).items() for x in kernels]
    assert any(not x.config.has_separate_norm(spec) for _, x in validated)
    assert all(x.can_run(size, gpu) for size, x in validated)


def test_tokens_that_overflow_shared_memory_get_a_separate_norm(cpu):
    m, k = 3, 28672
    (spec,) = run(cpu, _layer, (randn(m, k), randn(k), randn(16, k) / 16))
    assert spec.prologue
    assert all(x.config.has_separate_norm(spec) for x in registry.candidates(spec, Problem(m, 16, k), Gpu()))


@pytest.mark.parametrize(("winner", "steps"), [(".*quantize", [["quantize"], []]), ("(?!.*quantize)", [[]])])
def test_warming_gives_a_prologue_a_pin_only_where_it_wins(cpu, monkeypatch, tmp_path, winner, steps):
    monkeypatch.setenv("CUTLASS_BACKEND_RECORD", str(tmp_path / "run"))
    monkeypatch.setattr(warming, "_SEPARATE_PROLOGUE_US", 0)
    cpu.winner = winner
    torch.compile(Block(K, "w8a8-fp8").o, options=ALONE)(randn(4, K))
    tuners = [Tuner(job, Gpu()) for job in jobs.read(tmp_path / "run")]
    winners = warming.tune_all(tuners, torch.device("cpu"), lambda *_: None)
    assert sorted(steps_of(x.spec for x in winners), reverse=True) == steps


def test_the_report_names_the_steps(cpu):
    compiled, x = torch.compile(Block(K, "w8a8-int8"), options=ALONE), randn(1, K)
    compiled(x, x.clone())
    first, *_, last = cutlass_backend.report(compiled, x, x.clone()).gemms
    assert (first.op, first.shape, first.a) == ("add, rmsnorm, quantize + 3 x mm", f"1x{2 * K}x{K}", "int8")
    assert last.op == "quantize + mm"


def test_a_llama_has_no_norm_left_but_the_first(cpu):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": K, "intermediate_size": 2 * K, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, vocab_size=256, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    specs = run(cpu, lambda tokens: model(tokens, use_cache=False, logits_to_keep=1).logits, [torch.tensor([[1]])])
    normed = ["rmsnorm"]  # with one token, each residual is the bias of the GEMM before
    assert steps_of(specs) == [[], [], normed, [], normed, [], normed, [], normed]
