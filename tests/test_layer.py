"""A converted layer holds plain parameters, and code that walks or replaces those must not break it."""

import copy
import pickle

import pytest
import torch
from torch import fx, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.nn.utils import parametrize
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import cutlass_backend
from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.weights import formats
from tests.weights import ALL_KINDS, convert_

X = torch.randn(3, 128, generator=torch.Generator().manual_seed(0)).bfloat16()


def dense_model():
    return nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128, bias=False)).bfloat16().requires_grad_(False)


@pytest.fixture(params=ALL_KINDS)
def model(request):
    convert_(model := dense_model(), request.param)
    return model


def test_averaging_is_refused_since_it_would_change_the_codes(model):
    with pytest.raises(UnsupportedError, match="AveragedModel would corrupt the packed weight of 0"):
        AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9999))
    AveragedModel(dense_model())


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_cast_of_each_parameter_as_peft_does_it(model, backend):
    expected = copy.deepcopy(model).float()(X.float())
    for parameter in model.parameters():
        if parameter.dtype == torch.bfloat16:
            parameter.data = parameter.data.float()
    torch.compiler.reset()
    call = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    torch.testing.assert_close(call(X.float()), expected)
    torch.testing.assert_close(copy.deepcopy(model)(X.float()), expected)


def test_a_compile_traces_the_steps_of_each_layer_once(model, monkeypatch):
    expected, traced, call = model(X), [], formats._call
    monkeypatch.setattr(formats, "_call", lambda *arguments: traced.append(1) or call(*arguments))
    torch.compiler.reset()
    assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(X), expected)
    assert len(traced) == len(model)


def test_a_jagged_input(model):
    pieces = [torch.randn(rows, model[0].in_features, dtype=model[0].weight.dtype) for rows in (3, 5)]
    x = torch.nested.nested_tensor(pieces, layout=torch.jagged)
    assert model(x).shape[:2] == x.shape[:2]
    torch.testing.assert_close(list(model(x).unbind()), [model(each) for each in pieces])


def test_an_input_of_integers_is_refused(model):
    with pytest.raises(SpecError, match="int32"):
        model[1](X.int())


def test_loading_keeps_a_parametrisation_of_the_bias(model):
    parametrize.register_parametrization(model[0], "bias", nn.Tanh())
    expected = model(X)
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    assert torch.equal(model(X), expected)


@pytest.mark.parametrize("kind", ALL_KINDS)
@pytest.mark.parametrize("swaps", [False, True])
def test_loading_while_a_weight_from_inference_mode_is_held(kind, swaps, monkeypatch):
    model, source = dense_model(), dense_model()
    convert_(model, kind)
    convert_(source, kind)
    with torch.inference_mode():
        _held = model[0].weight
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", swaps)
    model.load_state_dict(source.state_dict())
    assert torch.equal(model(X), source(X))


def test_symbolic_trace_keeps_the_layers_whole(model):
    traced = fx.symbolic_trace(model)
    assert [node.target for node in traced.graph.nodes if node.op == "call_module"] == ["0", "1"]
    assert torch.equal(traced(X), model(X))


def test_tied_2_4_weights_stay_tied_in_fp8():
    model = dense_model()
    model[1].weight = model[0].weight
    cutlass_backend.sparsify_(model, prune=True)
    cutlass_backend.quantize_(model, "fp8", activations="fp8")
    assert model[0].weight is model[1].weight


@pytest.mark.parametrize("flag", [True, False])
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_inside_cond(model, flag, backend):
    def either(x, flag):
        return torch.cond(flag, lambda y: model[0](y), lambda y: model[1](y), (x,))

    torch.compiler.reset()
    call = torch.compile(either, backend=backend, fullgraph=True) if backend else either
    torch.testing.assert_close(call(X, torch.tensor(flag)), model[not flag](X))


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_inside_a_nested_compile_region(model, needs_gradient):
    @torch.compiler.nested_compile_region
    def block(layer, x):
        return layer(x).relu()

    def both(x):
        return block(model[1], block(model[0], x))

    torch.compiler.reset()
    x = X.clone().requires_grad_(needs_gradient)
    results = [call(x) for call in (torch.compile(both, backend="aot_eager", fullgraph=True), both)]
    torch.testing.assert_close(*results)
    if needs_gradient:
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in results))


@pytest.mark.parametrize("kind", ALL_KINDS)
@pytest.mark.parametrize("compiled", [False, True])
def test_distributed_state_dicts_round_trip(kind, compiled):
    model, source = convert_(dense_model(), kind), convert_(dense_model(), kind)
    target = torch.compile(model, backend="eager") if compiled else model
    set_model_state_dict(target, get_model_state_dict(source))
    assert torch.equal(model(X), source(X))
    trained = get_model_state_dict(target, options=StateDictOptions(ignore_frozen_params=True))
    assert not trained


def test_dequantising_gives_plain_layers_that_stay_tied_and_can_be_trained(model):
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_()
    expected = model[0].weight.to_dense()
    cutlass_backend.dequantize_(model)
    assert [type(layer) for layer in model] == [nn.Linear, nn.Linear]
    assert model[1].weight is model[0].weight
    assert torch.equal(model[0].weight, expected)
    assert model.state_dict().keys() == dense_model().state_dict().keys()
    model.load_state_dict(dense_model().state_dict())
    model(X).sum().backward()
    assert model[0].weight.grad is not None
    assert b"cutlass_backend" not in pickle.dumps(model)
