"""Checkpoint folders of a small Llama, whose query projection may be a layer that another library saved."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file

FIXTURES = Path(__file__).parent / "fixtures"
LAYER = "model.layers.0.self_attn.q_proj"


def llama(dtype=torch.float16, **changes):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes | {"vocab_size": 96, "architectures": ["LlamaForCausalLM"]} | changes)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def digest(weight):
    """Stands in for a reference weight, which is four times the size of its codes. Adding 0 turns -0.0 into 0.0."""
    return hashlib.sha256((weight.cpu().float() + 0).contiguous().numpy().tobytes()).hexdigest()


@dataclass
class Checkpoint:
    config: dict
    tensors: dict

    @classmethod
    def of(cls, model, quantization, layers):
        """`layers` gives, by a layer's name, the tensors that replace its weight."""
        tied = model.all_tied_weights_keys
        tensors = {key: tensor for key, tensor in model.state_dict().items() if key not in tied}
        for name, parts in layers.items():
            tensors.pop(f"{name}.weight", None)
            tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
        config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
        return cls(config | {"quantization_config": quantization}, tensors)

    @property
    def quantization(self):
        return self.config["quantization_config"]

    def save(self, folder, shards=1):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        files = [f"model-{shard + 1:05}-of-{shards:05}.safetensors" for shard in range(shards)]
        files = files if shards > 1 else ["model.safetensors"]
        # Dealt out in turn, so that the parts of one layer land in different shards.
        file_of = {key: files[index % shards] for index, key in enumerate(self.tensors)}
        for file in files:
            save_file({key: x.contiguous() for key, x in self.tensors.items() if file_of[key] == file}, folder / file)
        if shards > 1:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": file_of}, indent=2))
        return folder


@dataclass
class SavedLayer:
    """A 256 x 256 layer from make_fixtures.py, with the digest of the fp16 weight that its library computes."""

    quantization: dict
    parts: dict
    digest: str

    @classmethod
    def read(cls, name):
        with safe_open(FIXTURES / f"{name}.safetensors", "pt") as file:
            notes = file.metadata()
            parts = {part: file.get_tensor(part).clone() for part in file.keys()}  # noqa: SIM118
        return cls(json.loads(notes["quantization_config"]), parts, notes["digest"])

    def inside(self, model=None, name=LAYER):
        return Checkpoint.of(model or llama(), self.quantization, {name: self.parts})


def block_fp8_checkpoint(model):
    """Random codes in each projection of the decoder, and their values in float64 by layer."""
    layers, exact = {}, {}
    for name, layer in model.model.named_modules(prefix="model"):
        if isinstance(layer, torch.nn.Linear):
            n, k = layer.weight.shape
            codes = torch.randn(n, k).to(torch.float8_e4m3fn)
            scales = (torch.rand(-(-n // 128), -(-k // 128)) + 0.5) / 50
            layers[name] = {"weight": codes, "weight_scale_inv": scales}
            exact[name] = codes.double() * torch.kron(scales, torch.ones(128, 128))[:n, :k]
    return Checkpoint.of(model, {"quant_method": "fp8", "weight_block_size": [128, 128]}, layers), exact
