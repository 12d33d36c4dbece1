"""The model that `load_quantized` makes."""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from cutlass_backend import CutlassBackendWarning, load_quantized
from cutlass_backend.weights.packed import PackedWeight
from tests.importers.folders import LAYER, Checkpoint, SavedLayer, block_fp8_checkpoint, digest, llama

pytestmark = pytest.mark.filterwarnings("ignore:.*also quantises activations")
PROMPT = torch.tensor([[5, 17, 40, 3]])


def packed_layers(model):
    return [name for name, layer in model.named_modules() if isinstance(getattr(layer, "weight", None), PackedWeight)]


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("tied", [False, True])
def test_it_generates_what_the_dequantised_model_does(shards, tied, tmp_path):
    dense = llama(torch.float32, tie_word_embeddings=tied, attention_bias=True, num_hidden_layers=2)
    torch.nn.init.normal_(dense.get_submodule(LAYER).bias)
    checkpoint, exact = block_fp8_checkpoint(dense)
    checkpoint.save(tmp_path, shards)
    transformers.GenerationConfig(max_new_tokens=6).save_pretrained(tmp_path)
    dense.load_state_dict({f"{name}.weight": weight for name, weight in exact.items()}, strict=False)

    model = load_quantized(str(tmp_path))
    assert type(model) is type(dense) and not model.training and packed_layers(model) == list(exact)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert torch.equal(model.model.rotary_emb.inv_freq, dense.model.rotary_emb.inv_freq)
    torch.testing.assert_close(model(PROMPT).logits, dense(PROMPT).logits)
    assert torch.equal(model.generate(PROMPT), dense.generate(PROMPT, max_new_tokens=6, eos_token_id=None))


def test_it_compiles_as_one_graph(tmp_path, fresh_inductor):
    model = load_quantized(SavedLayer.read("gptq_act_order").inside().save(tmp_path), dtype=torch.float32)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        torch.testing.assert_close(compiled(PROMPT, use_cache=False).logits, model(PROMPT).logits)


class LargestFloats(TorchDispatchMode):
    """The most bytes behind any floating-point tensor, wider than fp8, that an op makes."""

    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        is_new = type(out) is torch.Tensor and out.is_cpu and not func.is_view
        if is_new and out.is_floating_point() and out.itemsize > 1:
            self.size = max(self.size, out.untyped_storage().nbytes())
        return out


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_no_quantised_layer_is_ever_dense(dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the mode watches this thread alone
    block_fp8_checkpoint(llama())[0].save(tmp_path)
    with LargestFloats() as largest:
        model = load_quantized(tmp_path, dtype=dtype)
    assert largest.size == model.lm_head.weight.nbytes < 2 * 256 * 256


def test_the_model_outlives_its_files(tmp_path):
    model = load_quantized(block_fp8_checkpoint(llama())[0].save(tmp_path))
    before, file = model(PROMPT).logits, tmp_path / "model.safetensors"
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert torch.equal(model(PROMPT).logits, before)


def test_the_dtype_is_the_config_s_or_else_the_tensors(tmp_path):
    checkpoint = SavedLayer.read("awq").inside()
    del checkpoint.config["dtype"]
    assert {x.dtype for x in load_quantized(checkpoint.save(tmp_path)).state_dict(keep_vars=True).values()} == {
        torch.float16
    }
    checkpoint.config["torch_dtype"] = "bfloat16"
    assert {x.dtype for x in load_quantized(checkpoint.save(tmp_path)).state_dict(keep_vars=True).values()} == {
        torch.bfloat16
    }


def test_a_quantised_head_leaves_the_embedding_that_it_was_tied_to(tmp_path):
    saved, dense = SavedLayer.read("awq"), llama(vocab_size=256, tie_word_embeddings=True)
    model = load_quantized(saved.inside(dense, "lm_head").save(tmp_path))
    assert digest(model.lm_head.weight.dequantize()) == saved.digest
    assert torch.equal(model.model.embed_tokens.weight, dense.model.embed_tokens.weight)


def test_layers_that_transformers_renames_are_found(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlavaConfig(vision_config=transformers.CLIPVisionConfig(**vision), text_config=llama().config)
    dense, saved = transformers.LlavaForConditionalGeneration(config), SavedLayer.read("awq")
    name = "model.language_model.layers.0.self_attn.q_proj"
    checkpoint = saved.inside(dense, name)
    checkpoint.tensors = {
        key.replace("model.language_model.", "language_model.model."): x for key, x in checkpoint.tensors.items()
    }
    model = load_quantized(checkpoint.save(tmp_path), dtype=torch.float16)
    assert packed_layers(model) == [name]
    assert digest(model.get_submodule(name).weight.dequantize()) == saved.digest


def test_layers_that_the_model_keeps_in_fp32_stay_so(tmp_path):
    config = transformers.T5Config(vocab_size=96, d_model=256, d_ff=256, num_layers=1, num_heads=2)
    names = [f"encoder.block.0.layer.1.DenseReluDense.{name}" for name in ("wi", "wo")]
    saved, dense = SavedLayer.read("awq"), transformers.T5ForConditionalGeneration(config)
    checkpoint = Checkpoint.of(dense, saved.quantization, {name: SavedLayer.read("awq").parts for name in names})
    model = load_quantized(checkpoint.save(tmp_path), dtype=torch.float16)
    assert [model.get_submodule(name).weight.dtype for name in names] == [torch.float16, torch.float32]
    assert model(PROMPT, decoder_input_ids=PROMPT).logits.isfinite().all()


def test_layers_that_the_model_is_known_to_leave_out_are_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_keys_to_ignore_on_load_unexpected", [r"^draft\."])
    saved = SavedLayer.read("awq")
    checkpoint = Checkpoint.of(llama(), saved.quantization, {LAYER: saved.parts, "draft": SavedLayer.read("awq").parts})
    assert packed_layers(load_quantized(checkpoint.save(tmp_path))) == [LAYER]


@pytest.mark.parametrize(
    "key",
    ["value_head.weight", "model.layers.1.eh_proj.weight", "model.layers.0.self_attn.masked_bias", "model.norm.bias"],
)
def test_a_tensor_that_cannot_change_the_output_gets_a_warning(key, tmp_path):
    checkpoint = SavedLayer.read("awq").inside()
    checkpoint.tensors[key] = torch.zeros(256) if key == "model.norm.bias" else torch.ones(1, 256)
    with pytest.warns(CutlassBackendWarning, match=f"{key}, which the model does not use") as caught:
        load_quantized(checkpoint.save(tmp_path))
    assert __file__ in [warning.filename for warning in caught]


def test_peft_applies_an_adapter_from_its_own_folder(tmp_path):
    peft = pytest.importorskip("peft")
    dense = llama(torch.float32)
    checkpoint, exact = block_fp8_checkpoint(dense)
    checkpoint.save(tmp_path / "model")
    dense.load_state_dict({f"{name}.weight": weight for name, weight in exact.items()}, strict=False)
    tuned = peft.get_peft_model(dense, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "adapter")
    model = peft.PeftModel.from_pretrained(load_quantized(tmp_path / "model"), tmp_path / "adapter")
    torch.testing.assert_close(model(PROMPT).logits, tuned(PROMPT).logits)
