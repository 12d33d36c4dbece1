"""`from_pretrained` onto the GPU, and transformers' sharding on two ranks that share it."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from cutlass_backend import CutlassConfig, quantize_
from tests import models
from tests.gpu.checks import poisoned
from tests.importers.folders import llama
from tests.integrations import sharded_transformers as checks
from tests.integrations.ranks import Ranks, gathering_on_the_cpu
from tests.integrations.test_distributed_transformers import save_llama

pytest.importorskip("accelerate")
BLOCKS = 4


@torch.no_grad()
def test_quantising_while_loading_and_a_round_trip(tmp_path):
    """Every layer is 1024 x 1024 and sees one M, since each shape costs a build."""
    dense = llama(torch.bfloat16, hidden_size=1024, intermediate_size=1024, num_hidden_layers=BLOCKS)
    dense.save_pretrained(tmp_path / "dense")

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    config = CutlassConfig("int4")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "dense", quantization_config=config, device_map="cuda")
    assert torch.cuda.max_memory_allocated() - before < 0.6 * dense.get_memory_footprint()

    quantize_(dense.cuda().model, "int4")
    torch.testing.assert_close(model.state_dict(), dense.state_dict(), rtol=0, atol=0)

    prompt = torch.arange(3, 7, device="cuda").view(1, 4)
    model(prompt)
    logits, ours = poisoned(lambda: model(prompt).logits)
    assert len(ours) == 7 * BLOCKS and logits.isfinite().all()

    model.save_pretrained(tmp_path / "ours")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "ours", device_map="cuda")
    assert torch.equal(loaded(prompt).logits, logits)

    # The first block waits in host memory, and is brought to the GPU for each call.
    names = ["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"]
    device_map = dict.fromkeys(names, 0) | {f"model.layers.{i}": 0 if i else "cpu" for i in range(BLOCKS)}
    offloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "ours", device_map=device_map)
    assert torch.equal(offloaded(prompt).logits, logits)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    yield (started := Ranks(tmp_path_factory, "cuda"))
    started.close()


@pytest.fixture
def sharded(ranks, tmp_path):
    """Runs a check on both ranks, on a saved model with those changes to its config."""

    def run(check, *arguments, **changes):
        ranks.run(gathering_on_the_cpu, check, "cuda", save_llama(tmp_path, **changes), *arguments)

    return run


@pytest.mark.parametrize("how", ["tp", "fsdp"])
@pytest.mark.parametrize("kind", ["int4", "2:4"])
def test_a_model_that_transformers_has_sharded_is_converted(sharded, kind, how):
    sharded(checks.converted_after_sharding, kind, how)


@pytest.mark.parametrize("how", ["tp", "fsdp"])
def test_a_tied_model_is_quantised_and_sharded_while_it_loads(sharded, how):
    sharded(checks.converted_while_loading, how, tie_word_embeddings=True)


@pytest.mark.parametrize("how", ["tp", "fsdp"])
@pytest.mark.parametrize("kind", ["int4", "2:4"])
def test_a_saved_model_loads_sharded_and_saves_whole(sharded, kind, how):
    sharded(checks.saved_and_loaded, kind, how)


@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_a_plan_is_applied_to_a_converted_model(sharded, kind):
    sharded(checks.converted_before_the_plan_is_applied, kind)


def test_a_plan_that_would_cut_a_group_is_refused(sharded):
    sharded(checks.cutting_a_group_is_refused, intermediate_size=384)


def test_the_example_trains_one_lora_on_both_ranks(ranks, tmp_path):
    pytest.importorskip("peft")
    (text := tmp_path / "text").write_text(" ".join(map(str, [*range(16)] * 16)))
    folder = models.save_llama(tmp_path / "model")
    ranks.run(checks.finetunes, folder, text, tmp_path / "lora", "--window=16", "--steps=4")
    ranks.close()  # the example has changed their settings
    assert (tmp_path / "lora/adapter_model.safetensors").exists()
