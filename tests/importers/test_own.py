"""Models that were converted here, and saved by transformers."""

import pytest
import torch
from torch import nn

from cutlass_backend import load_quantized, quantize_, sparsify_
from cutlass_backend.errors import FormatError, SpecError
from cutlass_backend.weights.base import CompressedWeight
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
    assert all(isinstance(layer.weight, CompressedWeight) for layer in loaded.modules() if isinstance(layer, nn.Linear))
    assert torch.equal(loaded(PROMPT).logits, model(PROMPT).logits)


def test_an_imported_model_saves_and_loads_again(tmp_path):
    model = load_quantized(SavedLayer.read("gptq_act_order").inside().save(tmp_path / "gptq"), dtype=torch.float32)
    model.save_pretrained(tmp_path / "ours")
    assert torch.equal(load_quantized(tmp_path / "ours")(PROMPT).logits, model(PROMPT).logits)


def test_a_shard_that_splits_a_weight_is_refused():
    model = quantized_mlp("int8")
    shard = {key: x for key, x in model.state_dict().items() if key != "0.weight"}
    with pytest.raises(FormatError, match=r"'0'.*without the header"):
        model.load_state_dict(shard, strict=False)


def test_a_device_map_is_refused(tmp_path):
    with pytest.raises(SpecError, match="one device"):
        load_quantized(tmp_path, device="auto")
