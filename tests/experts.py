"""Small mixtures of experts from transformers, and what their experts should compute."""

import copy

import torch
import transformers

import cutlass_backend
from cutlass_backend.weights import experts

_COMMON = {"vocab_size": 96, "hidden_size": 128, "num_hidden_layers": 1, "num_experts_per_tok": 2}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4}
_LATENT = {"kv_lora_rank": 128, "q_lora_rank": 128, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
FAMILIES = {
    "Qwen3Moe": {"num_experts": 4, "moe_intermediate_size": 256, "norm_topk_prob": True},
    "Mixtral": {"num_local_experts": 4, "intermediate_size": 256},
    "DeepseekV3": _LATENT
    | {"n_routed_experts": 4, "moe_intermediate_size": 256, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0},
    "GptOss": {"num_local_experts": 4, "intermediate_size": 256, "head_dim": 32},
}
# The arguments of quantize_.
FORMATS = {
    "int4": ("int4",),
    "int8": ("int8",),
    "fp8": ("fp8", 64),
    "W8A8": ("int8", None, "int8"),
    "fp8 W8A8": ("fp8", None, "fp8"),
    "fp8 blocks": ("fp8", 128, "fp8"),
}


def moe(family="Qwen3Moe", dtype=torch.bfloat16, **changes):
    config = getattr(transformers, f"{family}Config")(**_COMMON | _HEADS | FAMILIES.get(family, {}) | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for parameter in experts_of(model).parameters():  # large enough to reach gpt-oss's limits, and biases that matter
        torch.nn.init.normal_(parameter, std=0.2)
    return model


def experts_of(model):
    return next(module for module in model.modules() if experts.is_experts(module))


def layer(family="Qwen3Moe", kind=None, dtype=torch.bfloat16, device="cpu", **changes):
    """An experts module that runs our implementation."""
    model = moe(family, dtype, **changes)
    model.set_experts_implementation("cutlass")
    module = experts_of(model).to(device).requires_grad_(False)
    if kind:
        cutlass_backend.quantize_(module, *FORMATS[kind])
    return module


def plain(module, dtype=torch.float32):
    """The same values in dense experts that run transformers' own loop."""
    twin = copy.deepcopy(module).to(dtype)
    cutlass_backend.dequantize_(twin)
    twin.config._experts_implementation = "eager"
    return twin


def routed(tokens, count=4, top_k=2, width=128, dtype=torch.bfloat16, device="cpu", seed=0):
    """The arguments of an experts module."""
    generator = torch.Generator().manual_seed(seed)
    weights, ids = torch.rand(tokens, count, generator=generator).topk(top_k)
    x = torch.randn(tokens, width, generator=generator)
    return x.to(device, dtype), ids.to(device), weights.to(device, dtype)


def expected(module, x, ids, weights):
    return plain(module)(x.float(), ids, weights.float())


def error(got, exact):
    assert got.shape == exact.shape
    return float((got.detach().double() - exact.detach().double()).norm() / exact.detach().double().norm())


def tolerance(kind):
    """Rounded activations are not in the reference."""
    return {"W8A8": 0.04, "fp8 W8A8": 0.09, "fp8 blocks": 0.09}.get(kind, 0.01)
