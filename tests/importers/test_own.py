"""Models that were converted here, and saved by transformers."""

import json

import pytest
import torch
import transformers
from torch import nn

from cutlass_backend import load_quantized, quantize_, sparsify_
from cutlass_backend.errors import FormatError, SpecError
from cutlass_backend.weights.packed import PackedWeight
from tests.importers.folders import SavedLayer, llama
from tests.weights import quantized_mlp, scale_

PROMPT = torch.tensor([[5, 17, 40, 3]])
CONVERSIONS = {
    "int4": lambda model: quantize_(model, "int4"),
    "2:4": lambda model: sparsify_(model, prune=True),
    "fp8 2:4": lambda model: scale_(model, "fp8 2:4"),
}


@pytest.mark.parametrize("kind", CONVERSIONS)
@pytest.mark.parametrize("tied", [False, True])
def test_a_saved_model_loads_from_its_shards(kind, tied, tmp_path):
    model = llama(torch.float32, tie_word_embeddings=tied)
    CONVERSIONS[kind](model)
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 3

    loaded = load_quantized(tmp_path)
    assert all(isinstance(layer.weight, PackedWeight) for layer in loaded.modules() if isinstance(layer, nn.Linear))
    assert torch.equal(loaded(PROMPT).logits, model(PROMPT).logits)


def test_an_imported_model_saves_and_loads_again(tmp_path):
    model = load_quantized(SavedLayer.read("gptq_act_order").inside().save(tmp_path / "gptq"), dtype=torch.float32)
    model.save_pretrained(tmp_path / "ours")
    assert torch.equal(load_quantized(tmp_path / "ours")(PROMPT).logits, model(PROMPT).logits)


SIZES = {"vocab_size": 96, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}


def assert_same_state(loaded, model):
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", CONVERSIONS)
@pytest.mark.parametrize("name", ["NomicBertModel", "NomicBertForMaskedLM", "JinaEmbeddingsV3Model", "HrmTextModel"])
def test_layers_that_transformers_merges_on_saving(name, kind, tmp_path):
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**SIZES, num_attention_heads=4)).eval()
    CONVERSIONS[kind](model)
    model.save_pretrained(tmp_path / "first", max_shard_size="50KB", save_original_format=True)
    assert "qkv" in (tmp_path / "first" / "model.safetensors.index.json").read_text()

    loaded = load_quantized(tmp_path / "first")
    assert_same_state(loaded, model)
    assert torch.equal(loaded(PROMPT, use_cache=False)[0], model(PROMPT, use_cache=False)[0])
    loaded.save_pretrained(tmp_path / "second")
    assert_same_state(load_quantized(tmp_path / "second"), model)


MIXES = {
    "group sizes": ({"weights": "int4", "group_size": 32}, {"weights": "int4", "group_size": 64}),
    "header lengths": ({"weights": "int4", "group_size": -1}, {"weights": "int4"}),
    "activations": ({"weights": "int8"}, {"weights": "int8", "activations": "int8"}),
    "2:4": (None, {"weights": "int8"}),
    "2:4 and zero points": ({"weights": "int4"}, None),
}


@pytest.mark.filterwarnings("ignore:.*most weights were skipped")
@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("name", ["NomicBertModel", "HrmTextModel"])
def test_merged_layers_may_differ_in_format(name, mix, tmp_path):
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**SIZES, num_attention_heads=4)).eval()
    filters = (lambda _, name: name.endswith("k_proj")), (lambda _, name: not name.endswith("k_proj"))
    for how, filter_fn in zip(MIXES[mix], filters, strict=True):
        if how:
            quantize_(model, **how, filter_fn=filter_fn)
        else:
            sparsify_(model, prune=True, filter_fn=filter_fn)
    model.save_pretrained(tmp_path, save_original_format=True)
    assert_same_state(load_quantized(tmp_path), model)


@pytest.mark.parametrize("shard_size", ["1GB", "200KB"])
@pytest.mark.parametrize("old_shards", [1, 2])
def test_saving_over_the_checkpoint_that_was_imported(old_shards, shard_size, tmp_path):
    saved = SavedLayer.read("gptq_v1")
    saved.inside().save(tmp_path, old_shards)
    (tmp_path / "quantize_config.json").write_text(json.dumps(saved.quantization))
    model = load_quantized(tmp_path)
    model.model.norm.weight.data += 1
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    assert_same_state(load_quantized(tmp_path), model)
    assert_same_state(type(model).from_pretrained(tmp_path), model)


def test_a_config_that_still_names_another_library(tmp_path):
    """As it does after `repack_`."""
    model = llama()
    model.config.quantization_config = {"quant_method": "torchao"}
    quantize_(model, "int8")
    model.save_pretrained(tmp_path)
    assert_same_state(load_quantized(tmp_path), model)


def test_a_shard_that_splits_a_weight_is_refused():
    model = quantized_mlp("int8")
    shard = {key: x for key, x in model.state_dict().items() if key != "0.weight"}
    with pytest.raises(FormatError, match=r"'0'.*without the header"):
        model.load_state_dict(shard, strict=False)


def test_a_refused_state_dict_changes_no_layer_of_a_loaded_model(tmp_path):
    model = llama(torch.float32)
    quantize_(model, "int8")
    model.save_pretrained(tmp_path)
    loaded = load_quantized(tmp_path)
    state = {key: x * 2 if x.is_floating_point() else x for key, x in model.state_dict().items()}
    state["lm_head.weight.codes"] = state["lm_head.weight.codes"][1:]
    with pytest.raises(FormatError, match="lm_head"):
        loaded.load_state_dict(state)
    assert_same_state(loaded, model)


def test_a_device_map_is_no_device(tmp_path):
    with pytest.raises(SpecError, match="one device"):
        load_quantized(tmp_path, device="auto")
