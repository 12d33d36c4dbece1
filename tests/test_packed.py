"""The packed weight and its op, where plain torch computes them."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import cutlass_backend
from cutlass_backend.errors import CutlassBackendWarning, FormatError, SpecError, UnsupportedError, WeightError
from cutlass_backend.ops import mixed_mm
from cutlass_backend.weights.packed import PackedWeight
from tests.weights import ALL_KINDS, convert_, dense_twin, quantized_mlp, random_weight

N, K = 13, 70  # both need padding, and the last group is ragged
X = torch.randn(2, 3, K, generator=torch.Generator().manual_seed(0))
FORMATS = [
    {"bits": 4, "group_size": 32, "zeros": "points", "shuffled": True},
    {"bits": 4, "group_size": 64, "zeros": "offsets"},
    {"bits": 4},
    {"zeros": "points"},
    {"fp8": True, "group_size": 32},
]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def weight():
    return random_weight(N, K, **FORMATS[0])[0]


@pytest.mark.parametrize("how", FORMATS)
def test_codes_keep_their_values(how):
    weight, exact = random_weight(N, K, **how)
    bias = torch.randn(N)
    assert (weight.shape, weight.dtype, weight.scales.dtype) == ((N, K), torch.float32, torch.float16)
    assert torch.equal(weight.dequantize(torch.float64), exact)
    torch.testing.assert_close(functional.linear(X, weight, bias), functional.linear(X, exact.float(), bias))
    b, scales, *_ = weight.operands()
    assert b.stride(1) % 16 == 0 and scales.stride() == (16, 1)


@pytest.mark.parametrize("shape", [(), (1,), (1, N)])
def test_a_bias_broadcasts_as_for_a_dense_weight(weight, shape):
    bias = torch.randn(shape)
    torch.testing.assert_close(functional.linear(X, weight, bias), functional.linear(X, weight.dequantize(), bias))


@pytest.mark.parametrize(("given", "used"), [(256, 128), (96, 32), (600, None), (-1, None)])
def test_larger_groups_become_ours(given, used):
    weight, exact = random_weight(8, 600, group_size=given)
    assert weight.format.group_size == used
    assert torch.equal(weight.dequantize(torch.float64), exact)


def test_scales_and_offsets_of_two_dtypes_lose_nothing():
    scales, offsets = torch.tensor([[1e-20]]).bfloat16(), torch.tensor([[1.001]]).half()
    weight = PackedWeight.from_codes(torch.ones(1, 8, dtype=torch.int8), scales, offsets=offsets, dtype=torch.float16)
    assert weight.scales[0, 0] == scales.item() and weight.offsets[0, 0] == offsets.item()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"codes": torch.full((4, 64), 8, dtype=torch.int8)}, r"must lie in \[-8, 7\]"),
        ({"codes": torch.zeros(4, 64, dtype=torch.uint8)}, "codes must be int8"),
        ({"codes": torch.full((4, 64), -torch.nan).to(torch.float8_e4m3fn), "bits": 8}, "hold NaN"),
        ({"scales": torch.ones(2, 4)}, r"scales must be \[4, 2\]"),
        ({"scales": torch.full((4, 2), torch.inf)}, "scales are not finite"),
        ({"points": torch.full((4, 2), 9)}, r"whole numbers in \[-8, 8\]"),
        ({"points": torch.full((4, 2), 0.5)}, "whole numbers"),
        ({"points": torch.ones(4, 2), "offsets": torch.ones(4, 2)}, "not both"),
        ({"scales": torch.ones(4, 4), "group_size": 16}, "groups of 16 are not supported"),
        ({"order": torch.zeros(64, dtype=torch.int64)}, "each integer from 0 to 63 once"),
        ({"dtype": torch.int8}, "dtype must be"),
    ],
)
def test_bad_codes_are_refused(change, cause):
    good = {"codes": torch.zeros(4, 64, dtype=torch.int8), "scales": torch.ones(4, 2), "bits": 4, "group_size": 32}
    with pytest.raises(WeightError, match=cause):
        PackedWeight.from_codes(**good | {"dtype": torch.float16} | change)


USES = {
    "matmul": lambda w: X @ w.t(),
    "strided": lambda w: torch.matmul(X.transpose(0, 1), w.T),
    "vector": lambda w: functional.linear(X[0, 0], weight=w),
    "mv": lambda w: w @ X[0, 0],
    "left": lambda w: w @ X[0].t(),
    "untransposed": lambda w: X[..., :N] @ w,
    "twice": lambda w: functional.linear(X, w.t().contiguous().transpose(-1, -2)),
    "cast": lambda w: X.double() @ w.to(torch.float64).mT,
    "addmm": lambda w: torch.addmm(X[0, 0, :N], X[0], w.t()),
    "scaled": lambda w: torch.addmm(X[0, :, :N], X[0], w.t(), beta=2, alpha=3),
    "empty": lambda w: functional.linear(X[:0], w),
    "factory": lambda w: w.new_ones(3),
    "vmap": lambda w: torch.vmap(lambda x: functional.linear(x, w))(X),
    "jvp": lambda w: torch.func.jvp(lambda x: functional.linear(x, w), (X,), (X,))[1],
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("use", USES)
def test_it_multiplies_as_the_dense_weight_does(weight, use, mode):
    with mode():
        torch.testing.assert_close(USES[use](weight), USES[use](weight.dequantize()), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "use",
    [
        lambda w: w + 1,
        lambda w: w[0],
        lambda w: w.data.mul_(2),
        lambda w: w.to(torch.int8),
        lambda w: w.copy_(torch.zeros(N, K)),
        lambda w: w @ w.t(),
        lambda w: setattr(w, "data", torch.zeros(N, K)),
        lambda w: functional.embedding(torch.tensor([0]), w),
    ],
)
def test_other_ops_are_refused(weight, use, mode):
    with mode(), pytest.raises(UnsupportedError, match="packed weight"):
        use(weight)


def test_copies_and_assignments_take_every_part(weight):
    other, _ = random_weight(N, K, **FORMATS[0])
    assert torch.equal(weight.clone().copy_(other).dequantize(), other.dequantize())
    assert not torch.equal(weight.dequantize(), other.dequantize())
    with pytest.raises(FormatError, match="int8"):
        weight.copy_(random_weight(N, K)[0])
    weight.data = other.half()
    assert torch.equal(weight.dequantize(), other.dequantize(torch.float16))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((X[..., :-1],), r"x must be \[..., 70\]"),
        ((X.half(),), "x is torch.float16, but the weight is torch.float32"),
        ((X, torch.ones(3)), r"bias must be \[13\]"),
        ((X.to("meta"),), "on meta"),
    ],
)
def test_linear_names_the_mistake(arguments, cause):
    with pytest.raises(SpecError, match=cause):
        cutlass_backend.linear(arguments[0], random_weight(N, K)[0], *arguments[1:])


def test_linear_takes_a_packed_weight(weight):
    bias = torch.randn(N)
    expected = functional.silu(functional.linear(X, weight.dequantize(), bias))
    linear = partial(cutlass_backend.linear, activation="silu")
    for run in (linear, torch.compile(linear, backend="aot_eager", fullgraph=True)):
        torch.testing.assert_close(run(X, weight, bias), expected)
    assert "cutlass_backend.gemm" in make_fx(lambda x: linear(x, weight, bias))(X).code


def test_the_op_passes_torchs_own_checks(weight):
    a, bias = X[0].clone().requires_grad_(), torch.randn(N, requires_grad=True)
    results = torch.library.opcheck(mixed_mm, (a, *weight.operands(), bias, 32))
    assert set(results.values()) == {"SUCCESS"}


def test_the_op_checks_its_operands(weight):
    b, scales, points, _ = weight.operands()
    for arguments, cause in [
        ((X[0, :, :64], b, scales, points, None, None, 32), "cannot multiply"),
        ((X[0], b, scales, points, None, None, 64), r"scales must be \[2, 13\]"),
        ((X[0], b, scales, points.float(), None, None, 32), "as the scales are"),
        ((X[0], b, scales, points, points, None, 32), "not both"),
        ((X[0], b.float(), scales, None, None, None, 32), "codes must be"),
    ]:
        with pytest.raises(SpecError, match=cause):
            mixed_mm(*arguments)
    with pytest.raises(UnsupportedError, match="no gradient"):
        mixed_mm(X[0], b, scales.clone().requires_grad_(), points, None, None, 32)


def test_autocast_rounds_the_activations_and_not_the_scales():
    weight, exact = random_weight(N, K, fp8=True)
    expected = functional.linear(X[0].bfloat16(), exact.bfloat16())
    with torch.autocast("cpu", torch.bfloat16):
        results = functional.linear(X[0], weight), mixed_mm(X[0], *weight.operands(), None, None)
    for result in results:
        torch.testing.assert_close(result, expected, rtol=0, atol=0)


@pytest.mark.parametrize("prepare", [lambda f: f, partial(torch.compile, backend="aot_eager", fullgraph=True)])
def test_gradients_reach_the_input_and_the_bias(weight, prepare):
    def gradients(linear, weight):
        x, bias = X.clone().requires_grad_(), torch.ones(N, requires_grad=True)
        return torch.autograd.grad(linear(x, weight, bias).square().mean(), (x, bias))

    ours = gradients(prepare(lambda *operands: cutlass_backend.linear(*operands, "relu")), weight)
    torch.testing.assert_close(ours, gradients(lambda *xs: functional.linear(*xs).relu(), weight.dequantize()))


def test_training_the_weight_is_refused(weight):
    with pytest.raises(UnsupportedError, match="cannot be trained"):
        functional.linear(X, nn.Parameter(weight))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_one_graph_serves_every_batch(mode, fresh_inductor):
    model = quantized_mlp("int4", group_size=32)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    with mode(), torch._dynamo.config.patch(error_on_recompile=True):
        for x in (torch.randn(2, 5, 64), torch.randn(3, 17, 64)):
            torch.testing.assert_close(compiled(x), model(x))
    assert model.bfloat16()[0].weight.dtype == torch.bfloat16


@pytest.mark.parametrize("use", ["matmul", "strided", "cast", "addmm", "left", "untransposed"])
def test_direct_uses_compile(weight, use):
    compiled = torch.compile(USES[use], backend="aot_eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(weight), USES[use](weight))


def test_cached_graphs_are_found_again_and_tell_formats_apart(fresh_inductor):
    counters = torch._dynamo.utils.counters
    x = torch.randn(4, 64)
    for group_size, hits in ((32, 0), (32, 1), (-1, 0)):
        torch.compiler.reset()
        counters.clear()
        model = quantized_mlp("int8", group_size=group_size)[0]
        with torch.no_grad():
            torch.testing.assert_close(torch.compile(model, fullgraph=True)(x), model(x))
        assert counters["aot_autograd"]["autograd_cache_hit"] == hits


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_model_can_be_duplicated(duplicate):
    model, x = quantized_mlp("int8"), torch.randn(3, 64)
    twin = duplicate(model)
    assert isinstance(twin[0].weight, nn.Parameter) and not twin[0].weight.requires_grad
    assert torch.equal(twin(x), model(x))
    before = model(x)
    twin.load_state_dict(quantized_mlp("int8").state_dict())
    assert torch.equal(model(x), before) and not torch.equal(twin(x), before)


def test_moves_and_casts_keep_the_scales():
    model = quantized_mlp("int4", group_size=32)
    dense, packed_bytes = model[0].weight.dequantize(), model[0].weight.packed_bytes
    assert model.half()(torch.randn(3, 64).half()).dtype == torch.float16
    assert torch.equal(model.float().share_memory()[0].weight.dequantize(), dense)
    assert model[0].weight.is_shared()
    moved = model.to("meta")[0].weight
    assert moved.is_meta and moved.codes.is_meta and moved.packed_bytes == packed_bytes
    assert model(torch.empty(3, 64, device="meta")).shape == (3, 20)


PADDING = torch.arange(5) >= torch.tensor([[5], [3]])
CAUSAL = torch.ones(5, 5, dtype=torch.bool).triu(1)


@pytest.mark.parametrize(
    ("mode", "how", "masks"),
    [
        (torch.enable_grad, {}, ()),
        (torch.no_grad, {"activation": "gelu"}, (None, PADDING)),
        (torch.inference_mode, {"norm_first": True}, (CAUSAL, PADDING)),
    ],
)
def test_an_encoder_layer_reads_the_weights_itself(mode, how, masks):
    model = nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True, **how).eval()
    for vector in (x for x in model.parameters() if x.dim() == 1):
        nn.init.normal_(vector)
    cutlass_backend.quantize_(model, "int8")
    dense = dense_twin(model)
    x = torch.randn(2, 5, 64, requires_grad=True)
    with mode():
        for run in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
            out, expected = run(x, *masks), dense(x, *masks)
            torch.testing.assert_close(out, expected)
            if torch.is_grad_enabled():
                gradients = (torch.autograd.grad(y[..., 0].sum(), x) for y in (out, expected))
                torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("how", [{}, {"need_weights": False}, {"attn_mask": CAUSAL, "average_attn_weights": False}])
@torch.no_grad()
def test_multi_head_attention_reads_the_weight_itself(how):
    model, x = nn.MultiheadAttention(64, 4, batch_first=True).eval(), torch.randn(2, 5, 64)
    with pytest.warns(CutlassBackendWarning, match="the largest are in_proj_weight"):
        cutlass_backend.quantize_(model, "int4", group_size=32)
    expected = dense_twin(model)(x, x, x, **how)
    for run in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        torch.testing.assert_close(run(x, x, x, **how), expected)


def test_a_model_exports_with_the_op():
    model, x = quantized_mlp("int8"), torch.randn(3, 64)
    program = torch.export.export(model, (x,))
    assert torch.equal(program.module()(x), model(x))


def test_a_weight_on_the_left_of_a_batch():
    weight, exact = random_weight(24, 64)
    x = torch.randn(3, 64, 5)
    torch.testing.assert_close(weight @ x, (exact @ x.double()).float())


class Transposing(nn.Linear):
    """As Falcon's layer."""

    def forward(self, x):
        return x.to(self.weight.dtype) @ self.weight.T


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("kind", ALL_KINDS)
@pytest.mark.parametrize("base", [nn.Linear, Transposing, Doubling])
def test_a_compiled_graph_has_no_subclass_among_its_inputs(kind, base):
    layer, x, inputs = convert_(base(64, 32), kind), torch.randn(3, 64), []

    def backend(graph, example_inputs):
        inputs.extend(example_inputs)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    torch.compiler.reset()
    with torch.no_grad():
        assert torch.equal(torch.compile(layer, backend=backend, fullgraph=True)(x), layer(x))
    assert {type(x) for x in inputs} == {type(x) for x in [x, *layer.parameters()]} == {torch.Tensor, nn.Parameter}
    assert isinstance(layer, base) and isinstance(layer.weight, PackedWeight)
    torch.save(layer, file := io.BytesIO())
    twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert type(twin) is type(layer) and torch.equal(twin(x), layer(x))


def test_a_layer_follows_its_weight_and_turns_back_into_a_plain_one():
    (layer, _, _), (other, _, _), x = quantized_mlp("int8"), quantized_mlp("int8"), torch.randn(3, 64)
    compiled = torch.compile(lambda x: layer(x), backend="aot_eager", fullgraph=True)
    assert layer.weight is layer.weight and layer.get_parameter("weight") is layer.weight
    for change in (
        lambda: setattr(layer.weight, "data", other.weight),
        lambda: setattr(layer, "weight", quantized_mlp("int4", group_size=32)[0].weight),
        lambda: setattr(layer, "weight", nn.Parameter(torch.randn(96, 64))),
    ):
        before = compiled(x)
        change()
        assert not torch.equal(compiled(x), before)
        torch.testing.assert_close(compiled(x), functional.linear(x, layer.weight.to_dense(), layer.bias))
    assert type(layer) is nn.Linear and list(layer.state_dict()) == ["weight", "bias"]


def test_a_change_that_a_layer_cannot_follow_is_refused_and_loses_nothing():
    layer = quantized_mlp("int8")[0]
    dense = layer.weight.dequantize()
    with pytest.raises(UnsupportedError, match="cannot be trained"):
        layer.weight.requires_grad = True
    with pytest.raises(UnsupportedError, match="format or dtype"):
        layer.weight.data = layer.weight.half()
    with pytest.raises(TypeError, match="Parameter"):
        layer.weight = dense
    assert torch.equal(layer.weight.dequantize(), dense)


def test_a_dense_layer_that_was_given_a_packed_weight_can_be_cast():
    layer, dense = quantized_mlp("int8")[0], nn.Linear(64, 96)
    dense.weight = layer.weight
    assert dense.half().weight.dtype == torch.float16
    assert torch.equal(dense.weight.dequantize(torch.float32), layer.weight.dequantize())
