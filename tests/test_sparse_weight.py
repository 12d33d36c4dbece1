"""The 2:4 weight and its op, where plain torch computes them."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import cutlass_backend
from cutlass_backend.errors import FormatError, SpecError, UnsupportedError
from cutlass_backend.ops import sparse_mm
from cutlass_backend.runtime import compressed, fallback
from tests.test_packed import CAUSAL, PADDING, USES, K, N, X
from tests.weights import dense_twin, random_weight, sparse_layer, sparse_mlp, two_of_four

aot = partial(torch.compile, backend="aot_eager", fullgraph=True)
each_mode = pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
eager_and_compiled = pytest.mark.parametrize("prepare", [lambda f: f, aot], ids=["eager", "compiled"])


@pytest.fixture
def dense():
    torch.manual_seed(0)
    torch.compiler.reset()
    return two_of_four(N, K)


@pytest.fixture
def weight(dense):
    return sparse_layer(dense).weight


@each_mode
@pytest.mark.parametrize("use", USES)
def test_it_multiplies_as_the_dense_weight_does(weight, dense, use, mode):
    with mode():
        torch.testing.assert_close(USES[use](weight), USES[use](dense))


@pytest.mark.parametrize("use", ["matmul", "cast", "addmm", "left", "untransposed"])
def test_direct_uses_compile(weight, dense, use):
    torch.testing.assert_close(aot(USES[use], dynamic=True)(weight), USES[use](dense))


@each_mode
def test_other_ops_are_refused(weight, dense, mode):
    quantised = random_weight(N, K)[0]
    for use, cause in [
        (lambda: weight + 1, r"call its to_dense\(\)"),
        (lambda: weight.to(torch.int8), "cannot become torch.int8"),
        (lambda: weight.copy_(dense), "a dense tensor cannot be copied"),
        (lambda: weight @ quantised.t(), "cannot do"),
        (lambda: setattr(weight, "data", quantised), "cannot change a layer's format"),
    ]:
        with mode(), pytest.raises(UnsupportedError, match=cause):
            use()
    with pytest.raises(FormatError, match=r"is 2:4 \[13, 70\], but the one to be loaded is int8"):
        weight.copy_(quantised)


@eager_and_compiled
def test_linear_applies_the_activation_and_has_gradients(weight, dense, prepare):
    def results(linear, weight):
        x, bias = X.clone().requires_grad_(), torch.linspace(-1, 1, N).requires_grad_()
        out = linear(x, weight, bias)
        with torch.no_grad():
            return out, linear(x, weight, bias), torch.autograd.grad(out, (x, bias), X[..., :N])

    ours = results(prepare(lambda *operands: cutlass_backend.linear(*operands, "silu")), weight)
    torch.testing.assert_close(ours, results(lambda *xs: functional.silu(functional.linear(*xs)), dense))


def test_training_the_weight_is_refused(weight):
    with pytest.raises(UnsupportedError, match="cannot be trained"):
        functional.linear(X, weight.requires_grad_())


def test_tracers_see_the_op(weight):
    assert "cutlass_backend.gemm" in make_fx(lambda x: cutlass_backend.linear(x, weight))(X).code
    model, x = sparse_mlp(), torch.randn(3, 64)
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))


def test_the_op_passes_torchs_own_checks(weight):
    a, bias = X[0].clone().requires_grad_(), torch.randn(N, requires_grad=True)
    assert set(torch.library.opcheck(sparse_mm, (a, *weight.operands(), bias)).values()) == {"SUCCESS"}


def test_the_op_checks_its_operands(weight):
    b, metadata = weight.operands()
    for arguments, cause in [
        ((X[0, :, :64], b, metadata, None), "cannot multiply"),
        ((X[0], b.half(), metadata, None), "one floating dtype"),
        ((X[0], b, metadata[:, :64], None), r"metadata must be torch.uint8 \[1, 1024\]"),
        ((X[0], b, metadata, torch.ones(3)), r"bias must be \[13\]"),
        ((X[0], b, metadata.to("meta"), None), "the metadata is on meta"),
    ]:
        with pytest.raises(SpecError, match=cause):
            sparse_mm(*arguments)
    with pytest.raises(UnsupportedError, match="no gradient"):
        sparse_mm(X[0], b.clone().requires_grad_(), metadata, None)


@eager_and_compiled
def test_autocast_keeps_each_channel_on_16_bytes(weight, dense, prepare, monkeypatch):
    strides, compute = [], fallback.compute
    monkeypatch.setattr(
        fallback, "compute", lambda *args, **how: strides.append(args[2].stride()) or compute(*args, **how)
    )
    bias, operands = torch.randn(N), weight.operands()
    with torch.autocast("cpu", torch.bfloat16):
        for product in (lambda x: functional.linear(x, weight, bias), lambda x: sparse_mm(x, *operands, bias)):
            torch.testing.assert_close(prepare(product)(X[0]), functional.linear(X[0], dense, bias))
    assert strides == [(1, 40)] * 2


@pytest.mark.parametrize(("mode", "dynamic"), [(torch.enable_grad, True), (torch.inference_mode, False)])
def test_a_model_compiles_whole(mode, dynamic, fresh_inductor):
    model = sparse_mlp()
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic)
    with mode(), torch._dynamo.config.patch(error_on_recompile=dynamic):
        for x in (torch.randn(2, 5, 64), torch.randn(3, 17, 64)):
            torch.testing.assert_close(compiled(x), dense_twin(model)(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_duplicate_is_a_model_of_its_own(duplicate):
    model, x = sparse_mlp(), torch.randn(3, 64)
    twin, before = duplicate(model), model(x)
    assert isinstance(twin[0].weight, nn.Parameter) and torch.equal(twin(x), before)
    twin.load_state_dict(sparse_mlp().state_dict())
    assert torch.equal(model(x), before) and not torch.equal(twin(x), before)


def test_a_transposed_weight_stays_so(weight, dense):
    assert torch.equal(pickle.loads(pickle.dumps(weight.t())).to_dense(), dense.t())


def test_casts_round_the_values_as_they_would_a_dense_weights(dense):
    layer = sparse_layer(dense).bfloat16().share_memory()
    assert layer.weight.kept.dtype == torch.bfloat16 and layer.weight.is_shared()
    assert torch.equal(layer.float().weight.to_dense(), dense.bfloat16().float())
    assert all(part.is_meta for part in layer.to("meta").weight.parts.values())
    assert layer(X.to("meta")).shape == (2, 3, N)


@each_mode
@eager_and_compiled
def test_attention_reads_the_weights_itself(mode, prepare):
    model, x = nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True).eval(), torch.randn(2, 5, 64)
    assert len(cutlass_backend.sparsify_(model, prune=True).converted) == 3
    twin = dense_twin(model)
    with mode():
        torch.testing.assert_close(prepare(model)(x, CAUSAL, PADDING), twin(x, CAUSAL, PADDING))
        torch.testing.assert_close(prepare(model.self_attn)(x, x, x), twin.self_attn(x, x, x))


def test_fp8_operands_have_their_own_metadata_and_pitch():
    dense = two_of_four(70, 264, torch.bfloat16)
    b, metadata = sparse_layer(dense).weight.operands(torch.float8_e4m3fn)
    assert b.stride(1) % 16 == 0
    assert torch.equal(compressed.to_dense(264, b, metadata).T.float(), dense.to(b.dtype).float())
