"""Small transformers models, and ways to compare them."""

import json

import torch
import transformers

from cutlass_backend.weights.layer import PackedLinear
from tests.importers import folders

PROMPT = torch.tensor([[5, 17, 40, 3]])
SIZES = {"vocab_size": 96, "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
load = transformers.AutoModelForCausalLM.from_pretrained


def llama(dtype=torch.float32, tied=False, **changes):
    return folders.llama(dtype, **SIZES | {"tie_word_embeddings": tied} | changes)


def build(name, **changes):
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    return model_class(model_class.config_class(**SIZES, num_hidden_layers=1, **changes)).eval()


def t5():
    config = transformers.T5Config(vocab_size=96, d_model=128, d_ff=128, num_layers=1, num_heads=2)
    return transformers.T5ForConditionalGeneration(config).eval()


def saved(model, folder, **how):
    model.save_pretrained(folder, **how)
    return folder


def saved_config(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def packed(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, PackedLinear)]


def not_head(_, name):
    return name != "lm_head"


@torch.no_grad()
def output(model):
    more = {"decoder_input_ids": PROMPT} if getattr(model.config, "is_encoder_decoder", False) else {}
    return model(PROMPT, use_cache=False, **more)[0]


def assert_same(loaded, model):
    assert packed(loaded) == packed(model)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(output(loaded), output(model))
