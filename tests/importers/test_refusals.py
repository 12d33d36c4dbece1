"""A checkpoint that we cannot follow exactly is refused, with its place and the cause."""

import json
import re

import pytest
import torch
import transformers

from cutlass_backend import load_quantized
from cutlass_backend.errors import FormatError, SpecError, UnsupportedError, WeightError
from tests.importers.folders import LAYER, Checkpoint, SavedLayer, block_fp8_checkpoint, llama

COMPRESSED = "compressed_tensors_act_order"


def assert_refused(folder, kind, text):
    with pytest.raises(kind, match=re.escape(text)):
        load_quantized(folder)


@pytest.mark.parametrize(
    ("name", "changes", "kind", "text"),
    [
        ("awq", {"quant_method": "aqlm"}, UnsupportedError, "quant_method 'aqlm' is not supported"),
        ("awq", {"quant_method": None, "load_in_4bit": True}, UnsupportedError, "'bitsandbytes' is not supported"),
        ("awq", {"quant_method": "torchao"}, UnsupportedError, "then call repack_"),
        ("awq", {"version": "gemv"}, UnsupportedError, "version 'gemv' is not supported"),
        ("awq", {"bits": "4"}, FormatError, "quantization_config: bits must be an integer, not '4'"),
        ("awq", {"group_size": 0}, FormatError, "group_size must be positive or -1"),
        (
            "awq",
            {"group_size": 64},
            FormatError,
            f"'{LAYER}': qzeros has shape [2, 32], but the config implies [4, 32]",
        ),
        ("awq", {"quant_method": "gptq"}, FormatError, f"'{LAYER}': qweight has shape [256, 32]"),
        ("gptq_v1", {"bits": 3}, UnsupportedError, "bits 3 is not supported"),
        ("gptq_v1", {"checkpoint_format": "marlin"}, UnsupportedError, "'marlin' is not supported"),
        ("gptq_v1", {"dynamic": {"+:(": {}}}, FormatError, "'(' is not a regular expression"),
        (COMPRESSED, {"format": "nvfp4-pack-quantized"}, UnsupportedError, "'nvfp4-pack-quantized' is not supported"),
        (COMPRESSED, {"sparsity_config": {"format": "sparse-24-bitmask"}}, UnsupportedError, "'sparse-24-bitmask'"),
        (COMPRESSED, {"transform_config": {"config_groups": {}}}, UnsupportedError, "with transform_config"),
        (COMPRESSED, {"config_groups": {}}, FormatError, f"'{LAYER}': it is quantised, but is not among the targets"),
    ],
)
def test_quantisation_settings(name, changes, kind, text, tmp_path):
    checkpoint = SavedLayer.read(name).inside()
    checkpoint.quantization.update(changes)
    assert_refused(checkpoint.save(tmp_path), kind, text)


@pytest.mark.parametrize(
    ("name", "part", "tensor", "kind", "text"),
    [
        ("awq", "scales", None, FormatError, "scales is missing"),
        ("awq", "scales", torch.full((2, 256), torch.inf), WeightError, "the scales are not finite"),
        ("awq", "qweight", torch.zeros(256, 64).short(), UnsupportedError, "qweight is stored as torch.int16"),
        ("awq", "weight", torch.zeros(256, 256), FormatError, "it has both a quantised weight and a dense one"),
        ("gptq_act_order", "g_idx", None, FormatError, "g_idx is missing"),
        ("gptq_act_order", "g_idx", torch.zeros(256).int(), FormatError, "g_idx does not divide the columns"),
        (COMPRESSED, "weight_g_idx", None, FormatError, "weight_g_idx is missing"),
        (COMPRESSED, "weight_zero_point", None, FormatError, "weight_zero_point is missing"),
        (COMPRESSED, "weight_shape", torch.tensor([256, 250]), FormatError, "weight_shape says [256, 250]"),
    ],
)
def test_a_layer_s_tensors(name, part, tensor, kind, text, tmp_path):
    saved = SavedLayer.read(name)
    saved.parts = {key: x for key, x in (saved.parts | {part: tensor}).items() if x is not None}
    assert_refused(saved.inside().save(tmp_path), kind, f"layer '{LAYER}': {text}")


def test_groups_that_the_kernels_lack(tmp_path):
    saved = SavedLayer.read("awq")
    saved.quantization["group_size"] = 16
    saved.parts |= {part: saved.parts[part].repeat(8, 1) for part in ("scales", "qzeros")}
    assert_refused(saved.inside().save(tmp_path), WeightError, f"layer '{LAYER}': groups of 16 are not supported")


@pytest.mark.parametrize(
    ("key", "tensor", "kind", "text"),
    [
        ("model.norm.weight", None, FormatError, "lacks model.norm.weight"),
        ("model.norm.weight", torch.ones(8), FormatError, "norm.weight has shape [8], but the config implies [256]"),
        (f"{LAYER}.weight_scale_inv", None, FormatError, f"{LAYER}.weight is stored as torch.float8_e4m3fn"),
        (f"{LAYER}.bias", torch.ones(256), UnsupportedError, f"{LAYER}.bias, which this model cannot apply"),
        ("model.layers.0.mlp.act.scales", torch.ones(384), UnsupportedError, "act.scales, which this model cannot"),
        (f"{LAYER}.lora_A.weight", torch.ones(8, 256), UnsupportedError, "lora_A.weight, which this model cannot"),
        ("model.layers.0.mlp.rotation", torch.eye(8), UnsupportedError, "mlp.rotation, which this model cannot"),
        ("model.norm.bias", torch.ones(256), UnsupportedError, "model.norm.bias, which this model cannot"),
        ("lm_head.weight", torch.ones(96, 256).byte(), FormatError, "lm_head.weight is stored as torch.uint8"),
        ("model.layers.7.up.weight_scale", torch.ones(1), FormatError, "'model.layers.7.up': a LlamaForCausalLM with"),
        ("model.embed_tokens.weight_scale", torch.ones(1), UnsupportedError, "it is a quantised Embedding"),
    ],
)
def test_tensors_that_do_not_fit_the_model(key, tensor, kind, text, tmp_path):
    checkpoint, _ = block_fp8_checkpoint(llama())
    checkpoint.tensors = {name: x for name, x in (checkpoint.tensors | {key: tensor}).items() if x is not None}
    assert_refused(checkpoint.save(tmp_path), kind, text)


def test_experts_of_which_only_some_are_quantised(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_local_experts": 2}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=96, **sizes))
    saved, name = SavedLayer.read("awq"), "model.layers.0.block_sparse_moe.experts.0.w1"
    checkpoint = Checkpoint.of(model, saved.quantization, {name: saved.parts})
    assert_refused(
        checkpoint.save(tmp_path), UnsupportedError, "experts.gate_up_proj': 1 of its 4 layers are quantised"
    )


@pytest.mark.parametrize(
    ("changes", "kind", "text"),
    [
        ({"quantization_config": None}, FormatError, "qweight is quantised"),
        ({"quantization_config": {"quant_method": "fp8"}}, FormatError, "has no weight_scale_inv or weight_scale"),
        ({"architectures": ["HomeMadeModel"]}, UnsupportedError, "has no HomeMadeModel"),
        ({"architectures": None}, FormatError, "architectures is missing"),
        ({"hidden_size": "wide"}, FormatError, "config.json does not describe a LlamaForCausalLM"),
    ],
)
def test_the_model_s_config(changes, kind, text, tmp_path):
    checkpoint = SavedLayer.read("awq").inside()
    checkpoint.config |= changes
    assert_refused(checkpoint.save(tmp_path), kind, text)


def test_an_unquantised_model(tmp_path):
    llama().save_pretrained(tmp_path)
    assert_refused(tmp_path, FormatError, "then call quantize_")


SHARD, INDEX = "model-00002-of-00002.safetensors", "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("file", "damage", "text"),
    [
        ("config.json", None, "config.json: No such file"),
        ("config.json", lambda data: data[:-9], "config.json is not valid JSON"),
        (SHARD, None, SHARD),
        (SHARD, lambda data: data[:-9], f"{SHARD} is truncated"),
        (SHARD, lambda _: b"version https://git-lfs.github.com/spec/v1", "is not a safetensors file"),
        (INDEX, None, f"has no {INDEX} to choose among"),
        (INDEX, lambda _: b"{}", "has no weight_map"),
        (INDEX, lambda data: data.replace(b'"model-', b'"../model-'), "is not the name of a .safetensors file beside"),
        (INDEX, lambda data: data.replace(b"lm_head", b"head"), "lists head.weight, which model-"),
    ],
)
def test_damaged_files(file, damage, text, tmp_path):
    path = SavedLayer.read("awq").inside().save(tmp_path, shards=2) / file
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    assert_refused(tmp_path, FormatError, text)


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"])
@pytest.mark.parametrize("alone", [False, True])
def test_an_adapter_in_the_folder(file, alone, tmp_path):
    if not alone:
        SavedLayer.read("awq").inside().save(tmp_path)
    (tmp_path / file).write_text("{}")
    assert_refused(tmp_path, UnsupportedError, f"holds a LoRA or other PEFT adapter ({file})")


def test_wrong_arguments(tmp_path):
    assert_refused(tmp_path / "owner" / "model", FormatError, "is not a folder")
    (tmp_path / "config.json").write_text(json.dumps(SavedLayer.read("awq").inside().config))
    assert_refused(tmp_path, FormatError, "has no .safetensors file")
    with pytest.raises(SpecError, match="dtype must be"):
        load_quantized(tmp_path, dtype=torch.int8)
