"""The models, and one step of each."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from cutlass_backend.bench.harness import DEVICE
from cutlass_backend.bench.optional import library

LLAMA_LAYERS = 8
_LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
_VIT = "vit_base_patch16_224"
_CACHED_TOKENS, _CACHE_LENGTH = 128, 256
MOST_STEPS = _CACHE_LENGTH - _CACHED_TOKENS  # between two rewinds


class Step(NamedTuple):
    function: Callable[..., Any]  # of the model and the arguments; the logits are the first of its results
    arguments: tuple[Any, ...]
    rewind: Callable[[], object] = lambda: None


class Workload(NamedTuple):
    name: str
    make_step: Callable[[Any, int], Step]
    size: int  # a batch, or a number of tokens

    def step(self, model: nn.Module) -> Step:
        torch.manual_seed(1)
        with DEVICE:
            return self.make_step(model, self.size)


def llama(layers: int = LLAMA_LAYERS) -> nn.Module:
    transformers = library("transformers")
    torch.manual_seed(0)
    with DEVICE:
        config = transformers.LlamaConfig(num_hidden_layers=layers, **_LLAMA_3_8B)
        model: nn.Module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.eval()


def vit() -> nn.Module:
    torch.manual_seed(0)
    model: nn.Module = library("timm").create_model(_VIT)
    return model.eval().to(DEVICE, torch.float16)


def _decode(model: Any, batch: int) -> Step:
    config = model.config
    cache = library("transformers").StaticCache(config, max_cache_len=_CACHE_LENGTH)
    shape = batch, config.num_key_value_heads, _CACHED_TOKENS, config.head_dim
    for index in range(config.num_hidden_layers):
        cache.update(torch.randn(shape, dtype=model.dtype), torch.randn(shape, dtype=model.dtype), index)

    def rewind() -> None:
        for layer in cache.layers:
            layer.cumulative_length.fill_(_CACHED_TOKENS)

    return Step(_next_logits, (torch.randint(config.vocab_size, (batch, 1)), cache), rewind)


def _next_logits(model: nn.Module, tokens: torch.Tensor, cache: object) -> tuple[torch.Tensor]:
    return (model(tokens, past_key_values=cache, use_cache=True).logits,)


def _prefill(model: Any, tokens: int) -> Step:
    return Step(_last_logits_and_cache, (torch.randint(model.config.vocab_size, (1, tokens)),))


def _last_logits_and_cache(model: nn.Module, tokens: torch.Tensor) -> tuple[Any, ...]:
    """What `generate` asks of a prompt."""
    out = model(tokens, use_cache=True, logits_to_keep=1)
    return out.logits, [(layer.keys, layer.values) for layer in out.past_key_values.layers]


def _classify(model: Any, batch: int) -> Step:
    return Step(_class_logits, (torch.randn(batch, 3, *model.patch_embed.img_size, dtype=torch.float16),))


def _class_logits(model: nn.Module, images: torch.Tensor) -> tuple[torch.Tensor]:
    return (model(images),)


DECODES = tuple(Workload(f"Llama decode, batch {batch}", _decode, batch) for batch in (1, 8))
PREFILL = Workload("Llama prefill, 2048 tokens", _prefill, 2048)
CLASSIFY = Workload("ViT-B/16, batch 64", _classify, 64)
