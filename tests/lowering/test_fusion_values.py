"""Compiled models with fused GEMMs, autotuned and run on the CPU."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from cutlass_backend import Epilogue, quantize_, sparsify_
from cutlass_backend.inductor import unfused
from cutlass_backend.runtime import fallback
from tests import epilogues
from tests.lowering.on_cpu import assert_like_eager, run
from tests.lowering.test_mixed import WITH_ATEN
from tests.lowering.test_selection import ALONE

BF16, WIDTH = torch.bfloat16, 128
ACC, BIAS = Epilogue.acc(), Epilogue.input(0, "row", "bf16")
FORMATS = {
    "dense": lambda model: None,
    "int4": lambda model: quantize_(model, "int4", group_size=64),
    "int8 activations": lambda model: quantize_(model, "int8", activations="int8"),
    "fp8 activations": lambda model: quantize_(model, "fp8", activations="fp8"),
    "2:4": lambda model: sparsify_(model, prune=True),
}


@pytest.fixture
def fused(cpu, monkeypatch):
    """Drops `plugin_unfused`, which would have a C++ compiler build each epilogue."""
    monkeypatch.setattr(unfused, "kernel_tuners", lambda *_: {})
    return cpu


class Mlp(nn.Module):
    """Gate and up are halves of one weight, as in Phi-3."""

    def __init__(self):
        super().__init__()
        self.gate_up = nn.Linear(WIDTH, 4 * WIDTH)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return up * functional.silu(gate)


class VisionBlock(nn.Module):
    """The MLP of a timm block, with its layer scale."""

    def __init__(self):
        super().__init__()
        self.norm, self.gamma = nn.LayerNorm(WIDTH), nn.Parameter(torch.rand(WIDTH))
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, x):
        return x + self.mlp(self.norm(x)) * self.gamma


def llama(part):
    modeling = pytest.importorskip("transformers.models.llama.modeling_llama")
    sizes = {
        "hidden_size": 2 * WIDTH,
        "intermediate_size": 3 * WIDTH,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    config = modeling.LlamaConfig(**sizes, attention_bias=True, attn_implementation="sdpa")
    return modeling.LlamaMLP(config) if part == "mlp" else modeling.LlamaAttention(config, 0)


def in_format(model, name):
    model = model.to(BF16).requires_grad_(False)
    FORMATS[name](model)
    return model


def run_two_layers(cpu, function, inputs):
    """Where the second quantises its input, a rounding in the first can change a code."""
    compiled = torch.compile(function, options=ALONE, fullgraph=True)
    compiled(*inputs)
    (out, specs), eager = cpu.specs_in(lambda: compiled(*inputs)), function(*inputs)
    assert (out - eager).norm() < (0.04 if specs[0].operands else 0.01) * eager.norm()
    return specs


@pytest.mark.parametrize("seed", range(6))
def test_random_epilogues(fused, seed):
    function, inputs = epilogues.random_epilogue(seed), epilogues.operands("cpu")
    epilogues.assert_like_float64(torch.compile(function, options=ALONE)(*inputs), function, inputs)
    assert fused.launches[-1][0].epilogue != ACC + BIAS


@pytest.mark.parametrize(("seed", "winner"), [(1, "cutlass_plugin_"), (3, "aten_unfused"), (6, "aten_unfused")])
def test_overflows_comparisons_and_ties_are_plain_inductors(fused, seed, winner):
    function, inputs = (
        epilogues.random_comparisons(seed),
        epilogues.tying_operands("cpu", [BF16, torch.float16][seed % 2]),
    )
    fused.winner = winner
    found = torch.compile(function, options=ALONE | WITH_ATEN if winner == "aten_unfused" else ALONE)(*inputs)
    assert any(name.startswith(winner) for name in fused.timed)
    torch.compiler.reset()
    epilogues.assert_same(found, torch.compile(function)(*inputs))


@pytest.mark.parametrize("name", FORMATS)
def test_an_epilogue_sees_the_stored_value_in_every_format_and_in_the_fallback(fused, name):
    layer, x = epilogues.overflowing_layer(FORMATS[name], "cpu")
    epilogues.assert_saw_fp16(out := torch.compile(epilogues.widened(layer), options=ALONE)(x))
    spec, operands = fused.launches[-1]
    assert spec.out_dtype == "fp32"
    fallback.run(spec, *operands, out=out.zero_())
    epilogues.assert_saw_fp16(out)


@pytest.mark.parametrize("name", FORMATS)
def test_llamas_mlp(fused, name):
    specs = run_two_layers(fused, in_format(llama("mlp"), name), [torch.randn(2, 40, 2 * WIDTH, dtype=BF16)])
    assert [spec.gated for spec in specs] == ([False] * 3 if name == "2:4" else [True, False])


@pytest.mark.parametrize("name", ["dense", "int4", "int8 activations"])
def test_halves_are_views_of_the_weight(fused, name):
    (spec,) = run(fused, in_format(Mlp(), name), [torch.randn(2, 40, WIDTH, dtype=BF16)])
    _, *weights = fused.launches[-1][1][: 1 + spec.weight_operands]
    assert spec.gated
    assert len({x.untyped_storage().data_ptr() for x in weights}) == len(weights) // 2


@pytest.mark.parametrize("name", ["dense", "int4", "fp8 activations", "2:4"])
def test_llamas_attention(fused, name):
    attention = in_format(llama("attention"), name)
    inputs = [torch.randn(2, 5, width, dtype=BF16) for width in (2 * WIDTH, 64, 64)]
    specs = run_two_layers(fused, lambda x, *angles: attention(x, angles, None)[0], inputs)
    assert [spec.parts for spec in specs] == [(2, 1, 1), ()]


def train(cpu, model, x, options=ALONE):
    """Checks the result and every gradient against fp32. Returns the specs of the forward and the backward pass."""
    compiled, grad = torch.compile(model, options=options, fullgraph=True), torch.randn_like(x)
    compiled(x.requires_grad_()).backward(grad)
    out, forward = cpu.specs_in(lambda: compiled(x))
    grads, backward = cpu.specs_in(lambda: torch.autograd.grad(out, [x, *model.parameters()], grad))
    wide, wide_x = copy.deepcopy(model).float(), x.detach().float().requires_grad_()
    exact = wide(wide_x)
    expected = [exact, *torch.autograd.grad(exact, [wide_x, *wide.parameters()], grad.float())]
    for ours, theirs in zip([out, *grads], expected, strict=True):
        assert_like_eager(ours, theirs.to(ours.dtype))
    return forward, backward


def test_training_a_vision_block(fused):
    forward, backward = train(fused, VisionBlock().to(BF16), torch.randn(2, 40, WIDTH, dtype=BF16))
    assert forward[0].epilogue == (ACC + BIAS).apply("to_bf16").store(0, "bf16").apply("gelu")
    assert [len(forward[1].epilogue.stores), len(forward[1].epilogue.inputs)] == [1, 3]
    assert any("erf" in str(spec.epilogue) for spec in backward)


def test_training_llamas_mlp(fused):
    forward, backward = train(fused, llama("mlp").to(BF16), torch.randn(2, 40, 2 * WIDTH, dtype=BF16))
    assert [(spec.gated, len(spec.epilogue.stores)) for spec in forward] == [(True, 2), (False, 0)]
    assert len(backward) == 6
    assert not any(spec.epilogue.stores for spec in backward)  # Inductor writes both gradients in one pass


@pytest.mark.parametrize("winner", ["aten_unfused|mm|addmm", "plugin_unfused"])
def test_unfused_choices_are_timed_and_right(cpu, winner):
    cpu.winner = winner
    forward, _ = train(cpu, llama("mlp").to(BF16), torch.randn(1, 72, 2 * WIDTH, dtype=BF16), ALONE | WITH_ATEN)
    assert {"aten_unfused", "plugin_unfused"} <= set(cpu.timed)
    assert not any(spec.gated for spec in forward)


def test_one_graph_serves_every_batch_and_length(fused):
    model = in_format(nn.Sequential(Mlp(), nn.Linear(2 * WIDTH, WIDTH), nn.ReLU()), "dense")
    compiled = torch.compile(model, options=ALONE, fullgraph=True)
    x = torch.randn(3, 10, WIDTH, dtype=BF16)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=4)
    torch._dynamo.mark_dynamic(x, 1, min=2, max=12)
    compiled(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        x = torch.randn(2, 7, WIDTH, dtype=BF16)
        out, specs = fused.specs_in(lambda: compiled(x))
    assert_like_eager(out, model(x))
    assert [spec.epilogue.function for spec in specs] == ["mul", "relu"]


def test_inputs_and_caches_that_the_graph_overwrites(fused):
    def decode(x, residual, cache, place, k, v):
        cache[:, place] = functional.linear(x, k).tanh()
        y = functional.linear(x, v).tanh() * 2 + residual
        residual.copy_(y)
        return y.neg()

    shapes = [(2, 1, WIDTH), (2, 1, WIDTH), (2, 6, WIDTH), (WIDTH, WIDTH), (WIDTH, WIDTH)]
    inputs = [torch.randn(shape, dtype=BF16) / 4 for shape in shapes]
    inputs.insert(3, torch.tensor([4]))
    twins = [x.clone() for x in inputs]
    for pair in zip([torch.compile(decode, options=ALONE)(*inputs), *inputs], [decode(*twins), *twins], strict=True):
        assert_like_eager(*pair)
    assert any(spec.epilogue.inputs for spec, _ in fused.launches)


@torch.library.custom_op("fusion_tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


def test_a_custom_op_that_overwrites_queries_and_keys(fused):
    def rotate(x, *weights):
        results = [functional.linear(x, w) for w in weights]
        for y in results:
            double_(y.view(2, -1))
        return results

    inputs = [torch.randn(rows, WIDTH, dtype=BF16) for rows in (1, WIDTH, WIDTH)]
    for pair in zip(torch.compile(rotate, options=ALONE)(*inputs), rotate(*inputs), strict=True):
        assert_like_eager(*pair)


def test_an_unfused_winner_keeps_equal_results_apart(fused):
    def overwrites(x, w, rows):
        y = functional.linear(x, w)
        scaled = y * 1.0  # which torch 2.11 leaves for us to fuse
        scaled[rows] = x[0]
        return y, scaled

    fused.winner = "aten_unfused"
    inputs = *torch.randn(2, WIDTH, WIDTH, dtype=BF16), torch.arange(0, WIDTH, 2)
    for pair in zip(torch.compile(overwrites, options=ALONE | WITH_ATEN)(*inputs), overwrites(*inputs), strict=True):
        assert_like_eager(*pair)


def test_a_result_that_nothing_reads_after_all(fused):
    def wasteful(x, w):
        y = functional.linear(x, w)
        return y, torch.cat([y.relu(), x])[len(x) :]

    x, w = torch.randn(2, WIDTH, WIDTH, dtype=BF16)
    for pair in zip(torch.compile(wasteful, options=ALONE)(x, w), wasteful(x, w), strict=True):
        assert_like_eager(*pair)


def in_fp8(a, w, scale, bias):
    a, w = (x.to(torch.float8_e4m3fn) for x in (a, w))
    return torch._scaled_mm(a, w.T, scale.float(), scale.float().abs(), bias, out_dtype=BF16).tanh()


SQUARE, CUBE = (64, 64), (3, 64, 64)
CORNERS = {
    "one tensor in every role": (lambda x: (x @ x + x) * x[0] - x[:, :1] * x[3, 5], [SQUARE]),
    "alpha and beta": (lambda c, a, b: torch.baddbmm(c, a, b, alpha=0.5, beta=-2).relu(), [(3, 1, 64), CUBE, CUBE]),
    "no beta": (lambda c, a, b: torch.addmm(c, a, b, alpha=3, beta=0).relu(), [SQUARE] * 3),
    "a scale for each batch": (lambda a, b, s, r: a.mT @ b * s + r, [CUBE, CUBE, (3, 1, 1), SQUARE]),
    "a bias after a reshape": (lambda x, w, c: c + x @ w, [CUBE, SQUARE, (1, 1, 64)]),
    "ragged, with one row": (lambda x, w, r: (x @ w.T).relu() * r, [(1, 64), (37, 64), (1, 37)]),
    "one column": (lambda x, w, r: (x @ w.T + r).sigmoid(), [SQUARE, (1, 64), (64, 1)]),
    "computed and column-major": (lambda x, w: ((x.T * 2) @ w).float().exp(), [SQUARE, SQUARE]),
    "a transposed result": (lambda x, w, r: (x @ w).T * r.T, [SQUARE] * 3),
    "a constant tensor": (lambda x, w: x @ w * torch.tensor(0.5) + torch.ones(64), [SQUARE] * 2),
    "halves": (lambda x, w, c: torch.mul(*functional.linear(x, w, c).chunk(2, -1)), [CUBE, SQUARE, (64,)]),
    "gated batches": (lambda a, b, c: (a @ b).relu() * (a @ c), [CUBE] * 3),
    "fp8": (in_fp8, [SQUARE, SQUARE, (), (64,)]),
}


@pytest.mark.parametrize("winner", ["cutlass_plugin_", "aten_unfused"])
@pytest.mark.parametrize("name", CORNERS)
def test_values_and_strides_are_eagers(fused, name, winner):
    function, shapes = CORNERS[name]
    inputs = [torch.randn(shape, dtype=BF16) / 4 for shape in shapes]
    fused.winner = winner
    out = torch.compile(function, options=ALONE | WITH_ATEN if winner == "aten_unfused" else ALONE)(*inputs)
    assert_like_eager(out, eager := function(*inputs))
    assert out.stride() == eager.stride()
    assert any(spec.epilogue != ACC for spec, _ in fused.launches)
    assert winner != "aten_unfused" or winner in fused.timed


def test_training_under_autocast(fused):
    class Autocast(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", BF16, enabled=torch.compiler.is_compiling()):
                return super().forward(x).float()

    forward, backward = train(fused, Autocast(llama("mlp")), torch.randn(2, 40, 2 * WIDTH))
    assert [(spec.gated, spec.out_dtype) for spec in forward] == [(True, "bf16"), (False, "fp32")]
    assert sum(spec.out_dtype == "fp32" for spec in backward) >= 3


def test_a_convolution_keeps_its_activation(fused):
    x = torch.randn(2, WIDTH, 8, 8, dtype=BF16).contiguous(memory_format=torch.channels_last)
    inputs = x, torch.randn(48, WIDTH, 1, 1, dtype=BF16), torch.randn(48, 1, 1, dtype=BF16)
    (spec,) = run(fused, lambda x, w, scales: functional.silu(functional.conv2d(x, w) * scales), inputs)
    assert spec.epilogue == (ACC.apply("to_bf16") * BIAS).apply("silu")
