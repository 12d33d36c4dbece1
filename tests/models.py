"""Small models, and what their users do with them."""

import copy
import runpy
import sys

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.nn import functional

from cutlass_backend import quantize_, sparsify_
from tests.weights import dense_twin

LAYERS, VOCABULARY, NEW_TOKENS = 2, 512, 5
FORMATS = {
    "dense": lambda model: None,
    "int8": lambda model: quantize_(model, "int8"),
    "int4": lambda model: quantize_(model, "int4"),
    "sparse": lambda model: sparsify_(model, prune=True),
}


def distance(x, y):
    return float((x.double() - y.double()).norm() / y.double().norm())


def llama(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=LAYERS, vocab_size=VOCABULARY, eos_token_id=None, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device).eval()


def save_llama(folder):
    """With a tokenizer whose words are the numbers of its tokens."""
    llama("cpu").save_pretrained(folder)
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(x): x for x in range(VOCABULARY)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    names = ["input_ids", "attention_mask"]
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_input_names=names).save_pretrained(folder)
    return str(folder)


def run_example(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(f"examples/{name}.py", run_name="__main__")


class Generator:
    """`generate` with a static cache, which compiles each step after the prompt's."""

    def __init__(self, model, **how):
        import transformers

        self._model, self._twin = model, dense_twin(model)
        self._cache = transformers.StaticCache(model.config, max_cache_len=64)
        self._config = transformers.CompileConfig(backend="cutlass", fullgraph=True, **how)

    def __call__(self, length, step=1):
        """Its prompt takes every `step`-th token of a wider tensor. Checks each step's logits against eager's."""
        prompt = torch.randint(VOCABULARY, (2, 128), device=self._model.device)[:, : length * step : step]
        self._cache.reset()
        out = self._model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            past_key_values=self._cache,
            compile_config=self._config,
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        with torch.no_grad():
            expected = self._twin(out.sequences[:, :-1]).logits[:, length - 1 :]
        for found, eager in zip(out.logits, expected.unbind(1), strict=True):
            assert distance(found, eager) < 0.03


def encoder(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_hidden_layers": LAYERS}
    dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=VOCABULARY, **sizes, **dropouts)).to(device)


def losses(model, forward, autocast, steps=12):
    """Of learning one batch by heart."""
    tokens = torch.randint(VOCABULARY, (4, 32), generator=torch.Generator().manual_seed(0)).to(model.device)
    optimiser, found = torch.optim.AdamW(model.parameters(), lr=2e-3), []
    for _ in range(steps):
        with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
            loss = forward(tokens, labels=tokens).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        found.append(loss.item())
    return found


def train_beside_eager(model, compiled, autocast, tolerance):
    eager = copy.deepcopy(model)
    counters.clear()
    ours, theirs = losses(model, compiled, autocast), losses(eager, eager, autocast)
    assert theirs[-1] < 0.7 * theirs[0]
    assert ours == pytest.approx(theirs, rel=tolerance)
    assert not counters["graph_break"]


class DiffusionBlock(nn.Module):
    """A residual block and self-attention, as in a latent diffusion model's U-Net. Five convolutions are 1x1."""

    def __init__(self, width_in=64, width=128):
        super().__init__()
        self.norm_in, self.norm = nn.GroupNorm(8, width_in), nn.GroupNorm(8, width)
        self.conv, self.skip = nn.Conv2d(width_in, width, 3, padding=1), nn.Conv2d(width_in, width, 1)
        self.q, self.k, self.v, self.out = (nn.Conv2d(width, width, 1) for _ in range(4))

    def forward(self, x):
        x = self.conv(functional.silu(self.norm_in(x))) + self.skip(x)
        normed = self.norm(x)
        q, k, v = (layer(normed).flatten(2).mT[:, None].contiguous() for layer in (self.q, self.k, self.v))
        return x + self.out(functional.scaled_dot_product_attention(q, k, v)[:, 0].mT.reshape(x.shape))
