"""Layers whose activations are quantised too, on the CPU."""

import copy
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.autograd import forward_ad

import cutlass_backend
from cutlass_backend import quantize_, sparsify_
from cutlass_backend.errors import FormatError, SpecError, UnsupportedError, WeightError
from cutlass_backend.ops import scaled_mm
from cutlass_backend.runtime.compressed import LARGEST_CODES
from cutlass_backend.weights import activations
from tests.test_quantize import through_safetensors, through_torch, with_header
from tests.weights import (
    SCALED_KINDS,
    cancelling_int8,
    dense_twin,
    mlp,
    quantized_mlp,
    scale_,
    sparse_mlp,
    untied_tokens,
    with_rounded_tokens,
)

FIXTURES = Path(__file__).parent / "fixtures/scaled"
X = torch.randn(3, 5, 64, generator=torch.Generator().manual_seed(0))
each_kind = pytest.mark.parametrize("kind", SCALED_KINDS)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@each_kind
@pytest.mark.parametrize(("m", "n", "k"), [(1, 64, 128), (16, 20, 70), (5, 3, 1), (2, 9, 48), (0, 8, 16)])
def test_a_layer_multiplies_rounded_tokens(kind, m, n, k):
    layer, x = scale_(nn.Linear(k, n), kind), untied_tokens(kind, 2, m, k)
    expected = with_rounded_tokens(layer, x).float()
    torch.testing.assert_close(layer(x), expected)
    with torch.no_grad():
        torch.testing.assert_close(cutlass_backend.linear(x, layer.weight, layer.bias, "relu"), expected.relu())
        torch.testing.assert_close(torch.addmm(layer.bias, x[0], layer.weight.t()), expected[0])
        torch.testing.assert_close(layer(x.mT.contiguous().mT), expected)


@each_kind
def test_the_weight_is_rounded_as_without_activations(kind):
    model = sparse_mlp() if "2:4" in kind else mlp()
    alone, codes = dense_twin(model), kind.split()[0]
    report = quantize_(model, codes, activations=codes)
    quantize_(alone, codes)
    assert report.converted == ("0", "2")
    assert torch.equal(model[0].weight.dequantize(), alone[0].weight.dequantize())
    assert model[0].weight.format == alone[0].weight.format
    assert 0 < (model(X) - alone(X)).norm() / alone(X).norm() < (0.02 if kind == "int8" else 0.05)


@each_kind
@pytest.mark.parametrize("value", [0, torch.nan, torch.inf, -torch.inf])
def test_an_odd_token_affects_only_its_own_row(kind, value):
    layer, x = scale_(nn.Linear(64, 24), kind), X[0].clone()
    x[2, slice(None) if value == 0 else 7] = value
    out = layer(x)
    assert torch.equal(out[2], layer.bias) if value == 0 else not out[2].isfinite().any()
    assert torch.equal(out[[0, 1, 3, 4]], layer(X[0])[[0, 1, 3, 4]])


@pytest.mark.parametrize("codes", LARGEST_CODES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_no_finite_value_overflows_its_code(codes, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    values = values[values.isfinite(), None]
    found, scales = activations.quantize(values, codes)
    torch.testing.assert_close(found.double() * scales, values.double(), rtol=1e-6, atol=1e-36)


@each_kind
def test_gradients_pass_straight_through_the_rounding(kind):
    layer, x, grad = scale_(nn.Linear(64, 24), kind), X.clone().requires_grad_(), torch.randn(3, 5, 24)
    found, expected = (torch.autograd.grad(each(x), [x, each.bias], grad) for each in (layer, dense_twin(layer)))
    torch.testing.assert_close(found, expected)


def with_a_tangent(layer, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x))).primal


TRANSFORMS = {
    "vmap": lambda layer, x: torch.vmap(layer)(x),
    "vmap twice": lambda layer, x: torch.vmap(torch.vmap(layer))(x),
    "compiled vmap": lambda layer, x: torch.compile(torch.vmap(layer), backend="aot_eager", fullgraph=True)(x),
    "jvp": lambda layer, x: torch.func.jvp(layer, (x,), (x,))[0],
    "vjp": lambda layer, x: torch.func.vjp(layer, x)[0],
    "forward mode": with_a_tangent,
}


@each_kind
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("autocast", [False, True])
def test_function_transforms_round_the_input_too(kind, transform, autocast):
    torch.compiler.reset()
    layer, x = scale_(nn.Linear(64, 24), kind), X.clone()
    x[0, 0] = 0
    with torch.autocast("cpu", enabled=autocast):
        torch.testing.assert_close(TRANSFORMS[transform](layer, x), layer(x))


@each_kind
@pytest.mark.parametrize("jacobian", [torch.func.jacfwd, torch.func.jacrev])
def test_function_transforms_differentiate_straight_through_the_rounding(kind, jacobian):
    layer = scale_(nn.Linear(64, 24), kind)
    for token in (X[0, 0], torch.zeros(64)):
        torch.testing.assert_close(jacobian(layer)(token), layer.weight.dequantize())


@each_kind
def test_autocast_and_casts_keep_the_codes(kind):
    layer = scale_(nn.Linear(64, 24), kind)
    with torch.autocast("cpu"):
        out = layer(X)
    cast = copy.deepcopy(layer).bfloat16()
    assert torch.equal(out, cast(X.bfloat16()))
    assert torch.equal(cast.weight.dequantize(torch.float64), layer.weight.dequantize(torch.float64))


@each_kind
@pytest.mark.parametrize("dynamic", [False, True])
def test_it_traces_whole_with_and_without_gradients(kind, dynamic):
    torch.compiler.reset()
    model, x = scale_(nn.Sequential(nn.Linear(64, 35), nn.Linear(35, 9)), kind), X.clone().requires_grad_()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    torch.testing.assert_close(*(torch.autograd.grad(run(x).square().sum(), x) for run in (compiled, model)))
    with torch.inference_mode():
        assert torch.equal(compiled(X), model(X))


def poisoned_sparse_mlp():
    model = sparse_mlp()
    model[2].weight.kept[7, 3] = torch.inf
    return model


@pytest.mark.parametrize(
    ("make", "how", "error", "message"),
    [
        (mlp, ("int4", None, "int8"), UnsupportedError, "activations='int8' needs weights of that type, not 'int4'"),
        (mlp, ("int8", None, "fp8"), UnsupportedError, "activations='fp8' needs weights of that type"),
        (mlp, ("int4", None, "int4"), SpecError, 'activations must be "int8", "fp8", or None'),
        (mlp, ("fp8", None, True), SpecError, "activations must be"),
        (mlp, ("fp8", 32, "fp8"), WeightError, "one scale per channel, not group_size=32"),
        (sparse_mlp, ("int8", None, "int8"), WeightError, 'already 2:4.*activations="fp8"'),
        (sparse_mlp, ("fp8",), WeightError, 'already 2:4.*activations="fp8"'),
        (poisoned_sparse_mlp, ("fp8", None, "fp8"), WeightError, "layer '2'.*not finite: row 7, column [4-7] is inf"),
        (lambda: scale_(mlp(), "fp8"), ("fp8", None, "fp8"), WeightError, "already quantised, as fp8 .* activations"),
    ],
)
def test_other_mixes_are_refused_and_change_nothing(make, how, error, message):
    model = make()
    before = list(model.parameters())
    with pytest.raises(error, match=message):
        quantize_(model, *how)
    assert all(now is then for now, then in zip(model.parameters(), before, strict=True))


def test_sparsifying_afterwards_names_the_right_order():
    with pytest.raises(WeightError, match="only after sparsify_ and then quantize_"):
        sparsify_(scale_(mlp(), "fp8"), prune=True)


def test_one_model_may_have_dense_and_sparse_layers():
    model = mlp()
    sparsify_(model, prune=True, filter_fn=lambda _, name: name == "0")
    quantize_(model, "fp8", activations="fp8")
    assert ["2:4" in model[index].weight.describe() for index in (0, 2)] == [True, False]


@each_kind
@pytest.mark.parametrize("through", [through_torch, through_safetensors])
def test_it_saves_and_loads(kind, through, tmp_path):
    model, copied = (scale_(mlp().to(dtype), kind).float() for dtype in (torch.bfloat16, torch.float16))
    with torch.device("meta"):
        assigned = scale_(mlp(), kind)
    state = through(model.state_dict(), tmp_path / "state")
    copied.load_state_dict(state)
    assigned.load_state_dict(state, assign=True)
    torch.save(model, tmp_path / "whole")
    for twin in (copied, assigned, copy.deepcopy(model), torch.load(tmp_path / "whole", weights_only=False)):
        assert torch.equal(twin(X), model(X))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (
            lambda _: quantized_mlp("fp8").state_dict(),
            "for fp8 activations, but the one to be loaded is fp8 .* channel",
        ),
        (lambda _: scale_(mlp(), "fp8").state_dict(), "the weight is fp8 2:4"),
        (lambda state: with_header(state, activations="int8"), "header is damaged.*activations 'int8'"),
        (lambda state: with_header(state, version=1), "no format in version 1"),
        (lambda state: state | {"0.weight.metadata": state["0.weight.metadata"] * 0}, "do not ascend"),
    ],
)
def test_a_state_dict_that_does_not_fit_is_refused(spoil, cause):
    model = scale_(mlp(), "fp8 2:4")
    with pytest.raises(FormatError, match=cause):
        model.load_state_dict(spoil(model.state_dict()))


def test_each_kind_is_saved_in_the_oldest_version_that_fits():
    models = quantized_mlp("fp8"), sparse_mlp(), scale_(mlp(), "fp8"), scale_(mlp(), "fp8 2:4")
    assert [json.loads(model[0].weight.saved()[0])["version"] for model in models] == [1, 3, 2, 3]


def test_files_of_format_version_2_still_open():
    """Never regenerate these files: they stand for what users have saved."""
    values = safetensors.torch.load_file(FIXTURES / "v2_values.safetensors")
    pickled = torch.load(FIXTURES / "v2_weights.pt", weights_only=True)
    model = scale_(nn.ModuleDict({name: nn.Linear(70, 5, bias=False) for name in values}), "int8")
    model.load_state_dict(safetensors.torch.load_file(FIXTURES / "v2_state_dict.safetensors"), assign=True)
    assert len(values) == 3
    for name, expected in values.items():
        assert model[name].weight.activations == name.partition("_")[0]
        torch.testing.assert_close(model[name](torch.eye(70)).t(), expected)
        assert torch.equal(pickled[name].dequantize(), expected)


def op_arguments(kind="int8", **changes):
    layer = scale_(nn.Linear(64, 24), kind)
    b, metadata, b_scales = layer.weight.operands()
    a, a_scales = activations.quantize(X[0], b.dtype)
    given = {"a": a, "b": b, "metadata": metadata, "a_scales": a_scales, "b_scales": b_scales, "bias": layer.bias}
    return tuple((given | {"out_dtype": torch.bfloat16} | changes).values())


def test_int8_sums_are_exact():
    arguments, exact = cancelling_int8(40, 24, 16384)
    assert torch.equal(scaled_mm(*arguments), exact)


def test_the_op_is_registered_properly():
    assert set(torch.library.opcheck(scaled_mm, op_arguments()).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": X[0]}, SpecError, "must both be int8 or both be float8_e4m3fn"),
        ({"a": X[0, :, :32].char()}, SpecError, r"cannot multiply \[5, 32\] by \[64, 24\]"),
        ({"a_scales": torch.ones(5)}, SpecError, r"a_scales must be torch.float32 \[5, 1\]"),
        ({"b_scales": torch.ones(24, 1)}, SpecError, r"b_scales must be \[1, 24\]"),
        ({"out_dtype": torch.int32}, SpecError, "out_dtype must be"),
        ({"b_scales": torch.ones(1, 24, requires_grad=True)}, UnsupportedError, "no gradient for codes or scales"),
    ],
)
def test_the_op_names_what_is_wrong(changes, error, message):
    with pytest.raises(error, match=message):
        scaled_mm(*op_arguments(**changes))
