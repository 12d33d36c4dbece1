"""Our pass alone, on traced graphs: what each epilogue becomes, and whether the graph still means the same."""

import cProfile
import importlib.util
import logging
import math
from functools import partial

import pytest
import torch
from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.virtualized import V
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.nn.functional import gelu, linear, silu

from cutlass_backend import Epilogue
from cutlass_backend.inductor import epilogue_fusion, fusion
from cutlass_backend.inductor.fused_op import FusedSpec, fused_gemm
from cutlass_backend.runtime import reference
from cutlass_backend.runtime.operands import torch_dtype
from cutlass_backend.spec import Arch, Gpu
from cutlass_backend.spec.functions import FUNCTIONS, Function
from cutlass_backend.spec.tensors import parts_of
from tests import epilogues
from tests.epilogues import B, K, N, T
from tests.lowering.on_cpu import assert_like_eager, pretend

RAW, RAW_GATE = Epilogue.acc(), Epilogue.acc(1)
ACC, GATE = RAW.apply("to_bf16"), RAW_GATE.apply("to_bf16")  # as eager would store them
ROW, FULL = (Epilogue.input(0, broadcast, "bf16") for broadcast in ("row", "full"))


@pytest.fixture(autouse=True)
def machine(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "cutlass_backend")
    with config.patch(max_autotune_gemm_backends="CUTLASS_PLUGIN"):
        yield pretend(monkeypatch)


class Fused(torch.fx.Interpreter):
    """A function after our pass. The float64 reference runs our op."""

    def __init__(self, function, *inputs):
        graph = make_fx(lambda *inputs: function(*inputs), select_decomp_table(), tracing_mode="fake")(*inputs)
        view_to_reshape(graph)
        graph.graph.eliminate_dead_code()
        with V.set_fake_mode(next(iter(graph.graph.nodes)).meta["val"].fake_mode):
            fusion.fuse_gemms(graph.graph)
        graph.graph.lint()
        super().__init__(graph)
        self.specs = [FusedSpec.loads(node.args[1]).spec for node in graph.graph.nodes if node.target is fused_gemm]
        self.epilogues = [spec.epilogue for spec in self.specs]
        self.pointwise = [x.name for x in graph.graph.nodes if torch.Tag.pointwise in getattr(x.target, "tags", ())]

    def call_function(self, target, args, kwargs):
        if target is not fused_gemm:
            return super().call_function(target, args, kwargs)
        (a, *rest), spec = args[0], FusedSpec.loads(args[1]).spec
        widths = [b.shape[-1] for b in rest[:: spec.operands_per_part]]
        operands = []
        for part, n in zip(parts_of(spec, rest, sum(widths)), widths, strict=True):
            operands += [x for weight in part.weights for x in weight]
            for x, node in zip(part.inputs, spec.epilogue.inputs, strict=True):
                down, across = node.broadcast.varies
                operands.append(x.reshape(-1, a.shape[-2] if down else 1, n if across else 1).squeeze(0))
        dtypes = [spec.out_dtype, *(store.dtype for store in spec.epilogue.stores)]
        out, *stores = (torch.empty(*a.shape[:-1], sum(widths), dtype=torch_dtype(dtype)) for dtype in dtypes)
        reference.run(spec, a, *operands, *stores, out=out)
        return [*out.split(widths, -1), *stores]


def fuse(function, *shapes):
    """Each shape may start with a dtype. Checks the values too."""

    def random(dtype, *size):
        return (
            torch.randint(-8, 8, size).to(dtype) if not dtype.is_floating_point else (torch.randn(size) / 3).to(dtype)
        )

    inputs = [
        random(*shape) if shape and isinstance(shape[0], torch.dtype) else random(torch.bfloat16, *shape)
        for shape in shapes
    ]
    fused = Fused(function, *inputs)
    found, expected = (run(*(x.clone() for x in inputs)) for run in (fused.run, function))
    for pair in zip(*map(torch.utils._pytree.tree_leaves, (found, expected)), strict=True):
        assert_like_eager(*pair)
    return fused


def after_linear(epilogue, *shapes):
    return fuse(lambda x, w, *rest: epilogue(linear(x, w), *rest), (B, T, K), (N, K), *shapes)


@pytest.mark.parametrize("seed", range(150))
def test_random_epilogues_fuse_whole_and_keep_their_meaning(seed):
    function, inputs = (
        epilogues.random_epilogue(seed),
        epilogues.operands("cpu", [torch.bfloat16, torch.float16][seed % 2]),
    )
    fused = Fused(function, *inputs)
    assert (len(fused.specs), fused.pointwise) == (1, [])
    epilogues.assert_like_float64(fused.run(*inputs), function, inputs)


@pytest.mark.parametrize("seed", range(60))
def test_overflows_comparisons_and_ties_are_eagers(seed):
    function = epilogues.random_comparisons(seed)
    inputs = epilogues.tying_operands("cpu", [torch.bfloat16, torch.float16][seed % 2])
    fused = Fused(function, *inputs)
    assert (len(fused.specs), fused.pointwise) == (1, [])
    epilogues.assert_same(fused.run(*inputs), function(*inputs))


ROOT = math.sqrt(2 / math.pi)
ACTIVATIONS = [
    ("gelu", gelu),
    ("gelu", lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))),
    ("gelu", lambda x: x * (0.5 * (1 + torch.erf(x / 1.41421)))),
    ("gelu_tanh", lambda x: gelu(x, approximate="tanh")),
    ("gelu_tanh", lambda x: 0.5 * x * (1.0 + torch.tanh(ROOT * (x + 0.044715 * torch.pow(x, 3.0))))),
    ("gelu_tanh", lambda x: 0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x)))),
    ("silu", silu),
    ("silu", lambda x: torch.sigmoid(x) * x),
    ("sigmoid", lambda x: 1 / (1 + torch.exp(-x))),
]


@pytest.mark.parametrize(("name", "activation"), ACTIVATIONS)
def test_activations_are_folded_back(name, activation):
    assert after_linear(lambda y, s: activation(y * s), (N,)).epilogues == [(ACC * ROW).apply(name)]


@pytest.mark.parametrize(
    "lookalike", [lambda x: 0.5 * x * (1 + torch.erf(x * 0.7)), lambda x: x * torch.sigmoid(1.702 * x)]
)
def test_lookalikes_are_not(lookalike):
    fused = after_linear(lookalike)
    assert not fused.pointwise
    assert not {"gelu", "silu"} & {getattr(node, "function", "") for node in fused.epilogues[0].nodes()}


FP32, FP16 = torch.float32, torch.float16
EPILOGUES = {
    "bias first": (lambda y, c: c + y, [(N,)], RAW + ROW),
    "a cast bias": (lambda y, c: y + c.to(y.dtype), [(FP32, N)], RAW + Epilogue.input(0, "row", "fp32")),
    "by heads": (lambda y, s: y.view(B, T, 4, -1) * s, [(4, N // 4)], ACC * ROW),
    "flattened": (lambda y, r: y.flatten() + r, [(B * T * N,)], ACC + FULL),
    "channels first": (lambda y, s: (y.transpose(1, 2) * s).relu(), [(N, 1)], (ACC * ROW).apply("relu")),
    "another 16-bit type": (lambda y: (y.half() * 3).bfloat16(), [], ACC.apply("to_fp16") * 3),
    "up to what we lack": (lambda y: y.relu().sin().exp(), [], ACC.apply("relu")),
    "saved for backward": (lambda y: (gelu(y), y, y.flatten()), [], ACC.store(0, "bf16").apply("gelu")),
    "its own view": (lambda y: ((z := y.relu()), z.flatten()), [], ACC.apply("relu")),
    "bias before a norm": (lambda y, c, r: functional.rms_norm(y + c + r, [N]), [(N,), (B, T, N)], RAW + ROW),
    "a shared operand": (lambda y, r: (y * (z := r.exp()), z.sin()), [(B, T, N)], ACC * FULL.apply("exp")),
    "a residual stream": (lambda y, r: (y + (z := r * 2), z.softmax(-1)), [(B, T, N)], ACC + FULL),
    "beside a bias's gradient": (lambda y, r: ((z := y * r), z.sum((0, 1))), [(B, T, N)], ACC * FULL),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_what_an_epilogue_becomes(name):
    epilogue, shapes, expected = EPILOGUES[name]
    assert after_linear(epilogue, *shapes).epilogues == [expected]


@pytest.mark.parametrize(("dtype", "name"), [(FP32, "fp32"), (FP16, "fp16")])
def test_the_result_has_the_dtype_that_the_epilogue_ends_in(dtype, name):
    (spec,) = after_linear(lambda y: y.to(dtype)).specs
    assert (spec.dtype, spec.out_dtype, spec.epilogue) == ("bf16", name, ACC)


LEFT_ALONE = {
    "broadcasts over a part of M": (lambda y, p: y + p, [(T, 1)]),
    "is not row-major": (lambda y, r: y + r.transpose(1, 2), [(B, N, T)]),
    "just to be read here": (lambda y, r: y + r.sin(), [(B, T, N)]),
    "folds it into the reduction": (lambda y, r: functional.layer_norm(y + r, [N]), [(B, T, N)]),
    "reads an intermediate": (lambda y: (y.relu(), y.sin()), []),
    "more to read": (lambda y: y.float().sin(), []),
    "not a tensor of floats": (lambda y, n: y * n, [(torch.int64, N)]),
    "the exponent": (lambda y: y**7, []),
    "": (lambda y: y * y.sin().sum(), []),
}


@pytest.mark.parametrize("reason", LEFT_ALONE)
def test_what_is_left_alone(caplog, reason):
    epilogue, shapes = LEFT_ALONE[reason]
    assert not after_linear(epilogue, *shapes).specs
    assert reason in caplog.text


def test_a_new_function_is_translated_from_the_aten_op_of_its_name(monkeypatch):
    monkeypatch.setitem(FUNCTIONS, "sin", Function(1, "sinf(x)"))
    spec = importlib.util.find_spec("cutlass_backend.inductor.pointwise")
    spec.loader.exec_module(reloaded := importlib.util.module_from_spec(spec))
    monkeypatch.setattr(epilogue_fusion, "pointwise", reloaded)
    assert Fused(lambda x, w: linear(x, w).sin(), *epilogues.operands("cpu")[:2]).epilogues == [ACC.apply("sin")]


def test_numbers_are_compared_in_the_tensors_dtype():
    def masked(x, w, levels):
        return linear(x, w) * (levels == 0.1)

    inputs = *epilogues.operands("cpu")[:2], torch.full([N], 0.1, dtype=torch.bfloat16)
    assert torch.equal(Fused(masked, *inputs).run(*inputs), linear(*inputs[:2]))


def test_limits_shorten_an_epilogue():
    (many_inputs,) = after_linear(lambda y, *rows: sum(rows, y), *[(N,)] * 10).specs
    (many_stores,) = after_linear(lambda y: [y, *((y := y.tanh()) for _ in range(4))]).specs
    (doubling,) = after_linear(lambda y: [(y := y * 0.5 + y * 0.25) for _ in range(40)][-1].isfinite()).specs
    assert (len(many_inputs.epilogue.inputs), len(many_stores.epilogue.stores)) == (8, 2)
    assert 64 < len([*doubling.epilogue.nodes()]) <= 256


def test_an_operand_that_comes_later():
    def late(x, w, v):
        y = linear(x, w)
        return y + linear(x.sin(), v)

    def too_late(x, w, v):
        y = linear(x, w)
        return y.cumsum(0), y + linear(x.sin(), v)

    assert fuse(late, (T, K), (N, K), (N, K)).epilogues == [ACC + FULL]
    fused = fuse(too_late, (T, K), (N, K), (N, K))
    assert fused.epilogues == [ACC + FULL]
    assert [node.name for node in fused.module.graph.nodes if node.name.startswith("mm")] == ["mm"]


def test_nothing_moves_across_a_mutation(caplog):
    def overwrites(x, w):
        y = linear(x, w)
        x.copy_(x * 2)
        return y.relu()

    assert not fuse(overwrites, (T, K), (N, K)).specs
    assert "overwritten" in caplog.text


def test_no_fusion_when_eagers_roundings_are_asked_for():
    with config.patch(emulate_precision_casts=True):
        assert not after_linear(torch.relu).specs


def test_batched_and_8_bit_gemms():
    def scaled(a, w, rows, columns):
        return gelu(torch._int_mm(a, w.T) * rows * columns / 64).bfloat16()

    (spec,) = fuse(scaled, (torch.int8, T, K), (torch.int8, N, K), (FP32, T, 1), (FP32, N)).specs
    assert (spec.dtype, spec.operands, spec.epilogue.function) == ("bf16", "int8", "gelu")
    (spec,) = fuse(lambda a, b, r: (a @ b + r).relu(), (2, 3, T, K), (2, 3, K, N), (2, 3, T, N)).specs
    assert (spec.batched, spec.epilogue) == (True, (ACC + FULL).apply("relu"))


def two_weights(x, gate, up):
    return silu(linear(x, gate)) * linear(x, up)


@pytest.mark.parametrize(
    "halves",
    [lambda y: y.chunk(2, -1), lambda y: y.split([N, N], 2), lambda y: (y[..., :N], y[..., N:])],
    ids=["chunk", "split", "slices"],
)
def test_gated_from_halves(halves):
    def mlp(x, w, c):
        gate, up = halves(linear(x, w, c))
        return gelu(gate) * up

    second = Epilogue.input(1, "row", "bf16")
    expected = (RAW + ROW).apply("to_bf16").apply("gelu") * (RAW_GATE + second).apply("to_bf16")
    assert fuse(mlp, (B, T, K), (2 * N, K), (2 * N,)).epilogues == [expected]


def test_gated_from_two_weights():
    assert fuse(two_weights, (B, T, K), (N, K), (N, K)).epilogues == [ACC.apply("silu") * GATE]


def test_no_gate_once_another_kernel_has_taken_a_gemms_scales():
    def mlp(x, h, w, gate_codes, up_codes, gate_scales, up_scales):
        other = linear(h, w)
        gate = linear(x, gate_codes.bfloat16()) * gate_scales
        return silu(gate) * (linear(x, up_codes.bfloat16()) * up_scales), other + gate

    fused = fuse(mlp, (T, K), (T, K), (N, K), *[(torch.int8, N, K)] * 2, (N,), (N,))
    assert [spec.gated for spec in fused.specs] == [False] * 3


def test_halves_keep_the_epilogue_before_them():
    def mlp(a, w, scales):
        up, gate = (torch._int_mm(a, w.T) * scales / 64).bfloat16().chunk(2, -1)
        return silu(gate) * up

    fused = fuse(mlp, (torch.int8, T, K), (torch.int8, 2 * N, K), (FP32, 2 * N))
    assert ([spec.gated for spec in fused.specs], fused.pointwise) == ([True], [])


@pytest.mark.parametrize(
    "use",
    [
        lambda y: (y, torch.mul(*y.chunk(2, -1))),
        lambda y: torch.mul(*y.chunk(2, 0)),
        lambda y: y[..., ::2] * y[..., 1::2],
        lambda y: ((gate := y[..., :N]), gate * y[..., N:]),
    ],
    ids=["whole is needed", "rows", "interleaved", "half is needed"],
)
def test_what_are_not_halves(use):
    assert not fuse(lambda x, w: use(linear(x, w)), (B, T, K), (2 * N, K)).specs


def test_sm80_gets_the_longest_epilogue_that_it_serves(machine):
    machine.gpu = Gpu.typical(Arch.SM80)
    assert after_linear(lambda y: (y.relu() * 2).float()).epilogues == [ACC.apply("relu") * 2]
    assert [spec.gated for spec in fuse(two_weights, (T, K), (N, K), (N, K)).specs] == [True]


def attend(x, *weights):
    q, k, v = (
        linear(x, w, c).unflatten(-1, (-1, 64)).transpose(1, 2)
        for w, c in zip(weights[::2], weights[1::2], strict=True)
    )
    return functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)


QKV = [(512, K), (512,), (128, K), (128,), (128, K), (128,)]


def test_linears_that_share_a_small_input_are_fused_horizontally():
    (spec,) = fuse(attend, (B, 8, K), *QKV).specs
    assert (spec.parts, spec.epilogue) == ((4, 1, 1), RAW + ROW)
    assert not fuse(attend, (B, 40, K), *QKV).specs


@pytest.mark.parametrize(("m", "parts"), [(1, [(1, 1, 1), (1, 1)]), (8, [])])
def test_horizontally_fused_results_are_returned_only_with_eagers_strides(m, parts):
    fused = fuse(lambda x, *weights: [linear(x, w) for w in weights], (m, K), *[(128, K)] * 5)
    assert [spec.parts for spec in fused.specs] == parts


@pytest.mark.parametrize(
    ("m", "use", "is_joined"),
    [
        (1, lambda y: y.split(64, 1)[0].as_strided([4], [2]), False),
        (1, lambda y: y.as_strided_scatter(y.new_ones(4), [4], [2]), False),
        (8, lambda y: y.slice_scatter(y[:1] * 2, 0, 1, 2), False),
        (8, lambda y: y.slice_scatter(y[:1] * 2, 0, 1, 2).sin(), True),
    ],
)
def test_horizontally_fused_results_are_followed_through_splits_and_writes(m, use, is_joined):
    fused = fuse(lambda x, *weights: [use(linear(x, w)) for w in weights], (m, K), *[(128, K)] * 2)
    assert any(spec.parts for spec in fused.specs) == is_joined


def test_a_gemm_is_not_fused_horizontally_with_one_that_it_depends_on():
    def chained(x, v, w):
        return linear(x, w * linear(x, v).mean()).sin()

    assert not fuse(chained, (8, K), (128, K), (128, K)).specs


def calls_in_our_pass(function, *inputs):
    """A measure of work that does not depend on the machine."""
    with cProfile.Profile() as profile:
        Fused(function, *inputs)
    ours = [x for x in profile.getstats() if "cutlass_backend" in getattr(x.code, "co_filename", "")]
    return sum(x.callcount for x in ours)


def test_work_grows_linearly_with_the_linears_that_share_an_input():
    def project(x, *weights):
        return [linear(x, w) for w in weights]

    x, weights = torch.zeros(1, K).bfloat16(), [torch.zeros(128, K).bfloat16() for _ in range(150)]
    assert calls_in_our_pass(project, x, *weights) < 8 * calls_in_our_pass(project, x, *weights[:30])


def test_work_grows_linearly_with_the_ops_in_a_gated_epilogue():
    def mlp(steps, x, gate, up):
        y = two_weights(x, gate, up)
        for _ in range(steps):
            y = y.tanh()
        return y

    inputs = [torch.zeros(rows, K).bfloat16() for rows in (T, N, N)]
    assert calls_in_our_pass(partial(mlp, 200), *inputs) < 15 * calls_in_our_pass(partial(mlp, 20), *inputs)
