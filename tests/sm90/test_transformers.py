"""`from_pretrained` onto the GPU. Every layer is 1024 x 1024 and sees one M, since each shape costs a build."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from cutlass_backend import CutlassConfig, quantize_
from tests.gpu.checks import poisoned
from tests.importers.folders import llama

pytest.importorskip("accelerate")
BLOCKS = 4


@torch.no_grad()
def test_quantising_while_loading_and_a_round_trip(tmp_path):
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
