"""Generates text with int8 weights, a static cache and CUDA graphs. Needs transformers, accelerate and a GPU.

python examples/generate.py HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is"
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig, StaticCache

import cutlass_backend

name, *prompts = sys.argv[1:] if len(sys.argv) > 2 else sys.exit(__doc__)
tokenizer = AutoTokenizer.from_pretrained(name)
int8 = cutlass_backend.CutlassConfig("int8", modules_to_not_convert=[])  # by default, the head would stay dense
model = AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16", quantization_config=int8, device_map="cuda")

# One cache for all prompts keeps each step's shapes and addresses the same, so one CUDA graph serves them all.
cache = StaticCache(model.config, max_cache_len=256)
config = CompileConfig(backend="cutlass", mode="reduce-overhead", fullgraph=True)


def complete(prompt: str) -> str:
    cache.reset()
    tokens = tokenizer(prompt, return_tensors="pt").to("cuda")
    out = model.generate(**tokens, past_key_values=cache, compile_config=config, max_new_tokens=24, do_sample=False)
    return tokenizer.decode(out[0], skip_special_tokens=True)


for prompt in prompts:
    print(complete(prompt))
print(cutlass_backend.report(complete, prompts[0]))
