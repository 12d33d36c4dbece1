"""Adapters on converted layers, with the real peft."""

import pytest
import torch
from torch import nn

import cutlass_backend
from cutlass_backend import CutlassBackendWarning
from cutlass_backend.integrations import peft as integration
from cutlass_backend.weights.layer import PackedLinear
from tests.integrations.models import WEIGHT_ONLY, assert_near, converted, dense, dequantized, tokens
from tests.weights import ALL_KINDS, convert_, layer_of, random_weight

peft = pytest.importorskip("peft")
X = tokens()


def with_adapter(model, config=peft.LoraConfig, targets=("0", "2"), **options):
    torch.manual_seed(1)
    model = peft.get_peft_model(model, config(target_modules=list(targets), **options))
    for parameter in trainable(model):
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


@pytest.mark.parametrize("kind", WEIGHT_ONLY)
@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"use_dora": True, "lora_dropout": 0.5}])
def test_outputs_and_gradients_are_those_of_the_dequantised_model(kind, options):
    models = [with_adapter(x, **options) for x in (converted(kind), dequantized(converted(kind)))]
    results = []
    for model in models:
        torch.manual_seed(2)
        out = model(X)
        results.append([out, *torch.autograd.grad(out.square().sum(), trainable(model))])
    for got, expected in zip(*results, strict=True):
        assert_near(got, expected)


def test_dora_compiles_to_one_graph():
    model = with_adapter(converted("int4"), use_dora=True)
    assert_near(torch.compile(model, backend="aot_eager", fullgraph=True)(X), model(X))


@pytest.mark.parametrize("kind", ALL_KINDS)
@pytest.mark.parametrize(
    ("options", "safe"), [({}, False), ({}, True), ({"use_dora": True}, False), ({"config": peft.LoHaConfig}, False)]
)
def test_a_merge_requantises_and_says_so(kind, options, safe):
    expected = convert_(with_adapter(dequantized(converted(kind)), **options).merge_and_unload(), kind)
    model = with_adapter(converted(kind), **options)
    with pytest.warns(CutlassBackendWarning, match="merging an adapter (requantises|prunes)"):
        merged = model.merge_and_unload(safe_merge=safe)
    assert type(merged[0]) is PackedLinear
    assert torch.equal(merged(X), expected(X))
    assert not torch.equal(merged(X), converted(kind)(X))


@pytest.mark.parametrize("options", [{"bits": 4, "group_size": 64, "shuffled": True}, {"zeros": "offsets"}, None])
@pytest.mark.filterwarnings("ignore:.*merging an adapter")
def test_an_unmerge_gives_the_first_weight_back(options):
    model = converted("int4")
    if options:
        model[0] = layer_of(torch.zeros(256, 256))
        cutlass_backend.weights.convert.install(random_weight(256, 256, **options)[0], [model[0]])
    model = with_adapter(model)
    expected, address = model(X), model.base_model.model[2].base_layer.weight_codes.data_ptr()
    model.merge_adapter()
    assert_near(model(X), expected, 0.2)
    model.unmerge_adapter()
    assert torch.equal(model(X), expected)
    assert model.base_model.model[2].base_layer.weight_codes.data_ptr() == address


def test_a_merge_that_fails_leaves_the_layer_as_it_was():
    model = with_adapter(converted("int4"))
    trainable(model)[0].data.fill_(torch.nan)
    with pytest.raises(ValueError, match="NaNs"):
        model.merge_adapter(safe_merge=True)
    assert torch.equal(model.unload()(X), converted("int4")(X))


def test_dequantising_first_makes_a_merge_exact():
    model = with_adapter(converted("int4"))
    expected = model(X)
    cutlass_backend.dequantize_(model)
    merged = model.merge_and_unload()
    assert type(merged[0]) is nn.Linear
    assert_near(merged(X), expected)


@pytest.mark.filterwarnings("ignore:.*merging an adapter")
def test_an_unmerge_after_a_load_starts_from_the_loaded_weights():
    model, other = with_adapter(converted("int8")), with_adapter(converted("int8", seed=1))
    expected = other(X)
    for each in (model, other):
        each.merge_adapter()
    model.load_state_dict(other.state_dict())
    model.unmerge_adapter()
    assert_near(model(X), expected, 0.03)


def test_the_base_stays_frozen_and_the_adapters_trainable():
    model = with_adapter(dense())
    before = trainable(model)
    for change in (lambda x: convert_(x, "int4"), cutlass_backend.dequantize_):
        change(model)
        assert list(map(id, trainable(model))) == list(map(id, before))


def test_a_module_to_save_is_trained_dense():
    model = peft.get_peft_model(converted("int4"), peft.LoraConfig(target_modules=["0"], modules_to_save=["2"]))
    assert_near(model(X), converted("int4")(X))
    model(X).sum().backward()
    assert model.base_model.model[2].modules_to_save["default"].weight.grad is not None
    assert not model.base_model.model[2].original_module.weight.requires_grad


def test_a_name_that_moved_in_peft_costs_one_warning(monkeypatch):
    monkeypatch.delattr("peft.utils.other.AuxiliaryTrainingWrapper")
    with pytest.warns(CutlassBackendWarning, match="DoRA, merges .* does not fit this peft"):
        integration.install(peft)
