"""The language models that `bench` runs, and the manual's recipes for converting them and generating with them.

It imports only the package's public names, and those only to call them, so that a cold process pays what a user's does.
"""

from typing import Any

import torch
from torch import nn

import cutlass_backend
from cutlass_backend.bench.report import DENSE, library
from cutlass_backend.errors import MismatchError, UnsupportedError

DEVICE = torch.device("cuda")
OURS, PLAIN = "cutlass", "inductor"
PROMPT_TOKENS = 100
LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
RANDOM_MODELS: dict[str, dict[str, Any]] = {
    "llama-3-8b": {"model_type": "llama", "num_hidden_layers": 32, **LLAMA_3_8B},
    "qwen3-8b": {
        "model_type": "qwen3",
        "num_hidden_layers": 36,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
    },
    "qwen3-30b-a3b": {
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        **QWEN3_30B_A3B,
    },
}


def config_of(name: str) -> Any:
    """For one of RANDOM_MODELS, a folder or a Hub name. Raises UnsupportedError."""
    configs, shape = library("transformers").AutoConfig, RANDOM_MODELS.get(name)
    try:
        return configs.for_model(**shape) if shape else configs.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise UnsupportedError(f"{name!r} is not {', '.join(RANDOM_MODELS)} or a model that loads: {error}") from None


def random_model(config: Any, device: torch.device) -> Any:
    torch.manual_seed(0)
    with device:
        return library("transformers").AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def load(name: str) -> Any:
    """The dense model in bf16, on the GPU. Raises UnsupportedError."""
    config = config_of(name)
    if name in RANDOM_MODELS:
        return random_model(config, DEVICE).eval()
    return library("transformers").AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(DEVICE).eval()


def convert_(model: nn.Module, weights: str) -> None:
    """To one of `report.BYTES_PER_WEIGHT`'s formats."""
    if weights == "2:4":
        cutlass_backend.sparsify_(model, prune=True)
    elif weights != DENSE:
        codes = weights.removeprefix("w8a8-")
        cutlass_backend.quantize_(model, codes, activations=None if codes == weights else codes)


class Server:
    """Generates at one batch size, by the recipe in docs/models.md."""

    def __init__(self, model: Any, backend: str, batch: int, cache_length: int) -> None:
        transformers = library("transformers")
        self._model, self._batch = model, batch
        self._cache = transformers.StaticCache(model.config, max_cache_len=cache_length)
        how = transformers.CompileConfig(backend=backend, mode="reduce-overhead", fullgraph=True)
        self._recipe = {"past_key_values": self._cache, "compile_config": how}
        self._vocabulary = model.config.get_text_config().vocab_size
        self.use_prompt_of(PROMPT_TOKENS)

    def use_prompt_of(self, length: int) -> None:
        prompt = torch.randint(self._vocabulary, (self._batch, length), device=DEVICE)
        self._tokens = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}

    def generate(self, steps: int, is_compiled: bool = True, **options: Any) -> Any:
        """The first token and `steps` more. No token is the EOS, yet `generate` checks for it as it usually does."""
        if is_compiled:
            self._cache.reset()
        options |= self._recipe if is_compiled else {"disable_compile": True}
        options |= {"do_sample": False, "eos_token_id": self._vocabulary, "pad_token_id": 0}
        out = self._model.generate(**self._tokens, max_new_tokens=1 + steps, **options)
        torch.cuda.synchronize()
        if (count := getattr(out, "sequences", out).shape[1] - self._tokens["input_ids"].shape[1]) != 1 + steps:
            raise MismatchError(f"generate stopped after {count} of {1 + steps} tokens")
        return out
