"""Converted transformers models on two real ranks, on the CPU."""

import pytest
import torch

from tests import models

transformers = pytest.importorskip("transformers")
from tests.integrations import sharded_transformers as checks  # noqa: E402


def save_llama(folder, **changes):
    config = models.llama("meta").config
    config.update({"attention_bias": True} | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, x in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(x, std=0.1)
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(params=[False, True], ids=["untied", "tied"])
def folder(request, tmp_path):
    return save_llama(tmp_path, tie_word_embeddings=request.param)


@pytest.mark.parametrize("how", ["tp", "fsdp"])
@pytest.mark.parametrize("kind", ["int4", "2:4"])
def test_a_model_that_transformers_has_sharded_is_converted(ranks, folder, kind, how):
    ranks.run(checks.converted_after_sharding, "cpu", folder, kind, how)


@pytest.mark.parametrize("how", ["tp", "fsdp"])
def test_a_model_is_quantised_and_sharded_while_it_loads(ranks, folder, how):
    ranks.run(checks.converted_while_loading, "cpu", folder, how)


@pytest.mark.parametrize("how", ["tp", "fsdp"])
@pytest.mark.parametrize("kind", ["int4", "2:4"])
def test_a_saved_model_loads_sharded_and_saves_whole(ranks, folder, kind, how):
    ranks.run(checks.saved_and_loaded, "cpu", folder, kind, how)


@pytest.mark.parametrize("kind", ["int4", "int8", "2:4"])
def test_a_plan_is_applied_to_a_converted_model(ranks, folder, kind):
    ranks.run(checks.converted_before_the_plan_is_applied, "cpu", folder, kind)


def test_a_plan_that_would_cut_a_group_is_refused(ranks, tmp_path):
    ranks.run(checks.cutting_a_group_is_refused, "cpu", save_llama(tmp_path, intermediate_size=384))


def test_the_example_trains_one_lora_on_both_ranks(ranks, tmp_path):
    (text := tmp_path / "text").write_text(" ".join(map(str, [*range(16)] * 16)))
    ranks.run(
        checks.finetunes, models.save_llama(tmp_path / "model"), text, tmp_path / "lora", "--window=16", "--steps=4"
    )
    assert (tmp_path / "lora/adapter_model.safetensors").exists()
