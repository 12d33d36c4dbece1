"""Each format against the weight that its own library computes."""

import warnings

import pytest
import torch
import transformers

from cutlass_backend import CutlassBackendError, CutlassBackendWarning, load_quantized
from cutlass_backend.weights.packed import PackedWeight
from tests.importers.folders import LAYER, Checkpoint, SavedLayer, block_fp8_checkpoint, digest, llama

SAVED = {
    "gptq_v1": "int4_g128fp16_point",
    "gptq_v1_zero_points_of_0": "int4_g64fp16_point",
    "gptq_v2": "int4_g64fp16_point",
    "gptq_symmetric": "int4_g128fp16",
    "gptq_act_order": "int4_g32fp16_point",
    "gptq_8_bits": "int8_chfp16_point",
    "awq": "int4_g128fp16_point",
    "quark_signed": "int4_g128fp16",
    "quark_signed_in_order": "int4_g128fp16",
    "quark_unsigned_in_order": "int4_g128fp16",
    "auto_round": "int4_g128fp16_point",
    "auto_round_gptq": "int4_g128fp16_point",
    "compressed_tensors_act_order": "int4_g128fp16_point",
}


def weight_of(model, name=LAYER):
    return model.get_submodule(name).weight


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", SAVED)
def test_a_saved_layer_equals_its_reference_whatever_the_activations(name, dtype, tmp_path):
    saved = SavedLayer.read(name)
    weight = weight_of(load_quantized(saved.inside().save(tmp_path), dtype=dtype))
    assert (weight.dtype, str(weight.format)) == (dtype, SAVED[name])
    assert (weight.order is not None) == ("act_order" in name)
    assert digest(weight.dequantize(torch.float16)) == saved.digest


def test_act_order_multiplies_the_right_columns(tmp_path):
    saved = SavedLayer.read("gptq_act_order")
    layer = load_quantized(saved.inside().save(tmp_path)).get_submodule(LAYER)
    assert digest(layer(torch.eye(256, dtype=torch.float16)).t()) == saved.digest


def test_gptq_may_set_bits_by_layer(tmp_path):
    four, eight = SavedLayer.read("gptq_v1"), SavedLayer.read("gptq_8_bits")
    other = LAYER.replace("q_proj", "o_proj")
    rules = {r"-:.*mlp.*": {}, r"+:.*\.o_proj": {"bits": 8, "group_size": -1}}
    checkpoint = Checkpoint.of(llama(), four.quantization | {"dynamic": rules}, {LAYER: four.parts, other: eight.parts})
    model = load_quantized(checkpoint.save(tmp_path))
    assert [digest(weight_of(model, name).dequantize()) for name in (LAYER, other)] == [four.digest, eight.digest]


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("gptq_v1", "quantize_config.json", '{"bits": 4, "group_size": 128, "desc_act": false}'),
        ("awq", "quant_config.json", '{"w_bit": 4, "q_group_size": 128, "version": "GEMM", "zero_point": true}'),
    ],
)
def test_folders_from_before_transformers_knew_the_format(name, file, settings, tmp_path):
    saved = SavedLayer.read(name)
    checkpoint = saved.inside()
    del checkpoint.config["quantization_config"]
    if name == "gptq_v1":
        del checkpoint.tensors[f"{LAYER}.g_idx"]
        checkpoint.tensors[f"{LAYER}.bias"] = torch.zeros(256, dtype=torch.float16)
    checkpoint.tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(32)
    checkpoint.save(tmp_path)
    (tmp_path / file).write_text(settings)
    (tmp_path / "model.safetensors").rename(tmp_path / "model-4bit-128g.safetensors")
    assert digest(weight_of(load_quantized(tmp_path)).dequantize()) == saved.digest


def compress(model, folder, groups):
    """Rounds to nearest and saves, all by compressed-tensors. Returns its reference weights by layer."""
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    library.apply_quantization_config(model, library.QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    references = {}
    for name, layer in model.named_modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            arguments, grid = scheme.weights, layer.weight_scale.shape
            rows, columns = grid if len(grid) == 2 else (1, 1)
            blocks = layer.weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
            scale, point = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments)
            layer.weight_scale.data = scale = scale.reshape(grid)
            if hasattr(layer, "weight_zero_point"):
                layer.weight_zero_point.data = point = point.reshape(grid)
            references[name] = library.fake_quantize(layer.weight, scale, point.reshape(grid), arguments)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return references


def group(weights, targets=("Linear",), **others):
    return {"targets": list(targets), "weights": weights, **others}


PER_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
STATIC_FP8 = {"type": "float", "strategy": "tensor"}
SCHEMES = {
    "int4_g128bf16": group({"num_bits": 4, "group_size": 128}),
    "int4_g32bf16_point": group({"num_bits": 4, "group_size": 32, "symmetric": False, "actorder": "weight"}),
    "int4_chbf16_point": group({"num_bits": 4, "strategy": "channel", "symmetric": False}),
    "int8_g64bf16_point": group({"num_bits": 8, "group_size": 64, "symmetric": False}),
    "int8_chbf16_point": group({"num_bits": 8, "strategy": "tensor", "symmetric": False}),
    "int8_chbf16": group({"num_bits": 8, "strategy": "channel"}, input_activations=PER_TOKEN),
    "int4_g64bf16": group({"num_bits": 4, "group_size": 64}, input_activations=PER_TOKEN),
    "fp8_chbf16": group(STATIC_FP8, input_activations=STATIC_FP8),
    "fp8_g128bf16": group({"type": "float", "strategy": "block", "block_structure": [128, 128]}),
}


@pytest.mark.parametrize("weights", SCHEMES)
def test_compressed_tensors(weights, tmp_path):
    dense = llama(torch.bfloat16)
    for parameter in dense.parameters():
        parameter.data += 0.02  # off centre, so that no asymmetric scheme finds a zero point of 0
    references = compress(dense, tmp_path, {"group_0": SCHEMES[weights]})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = load_quantized(tmp_path)
    assert any("also quantises activations" in str(w.message) for w in caught) == (
        "input_activations" in SCHEMES[weights]
    )
    assert len(references) == 7
    for name, reference in references.items():
        assert str(weight_of(model, name).format) == weights
        assert torch.equal(weight_of(model, name).dequantize(), reference)
    assert not isinstance(model.lm_head.weight, PackedWeight)


def test_activations_are_quantised_on_request(tmp_path):
    references = compress(llama(torch.bfloat16), tmp_path / "w8a8", {"group_0": SCHEMES["int8_chbf16"]})
    model = load_quantized(tmp_path / "w8a8", activations="int8")
    for name, reference in references.items():
        assert weight_of(model, name).activations == "int8"
        assert torch.equal(weight_of(model, name).dequantize(), reference)
    checkpoint, exact = block_fp8_checkpoint(llama(intermediate_size=328))
    model = load_quantized(checkpoint.save(tmp_path / "blocks"), activations="fp8")
    for name, reference in exact.items():
        assert "in 128x128 blocks for fp8 activations" in weight_of(model, name).describe()
        assert torch.equal(weight_of(model, name).dequantize(torch.float64), reference)
    by_group = group({"type": "float", "group_size": 128})
    compress(llama(torch.bfloat16), tmp_path / "groups", {"group_0": by_group})
    with pytest.raises(CutlassBackendError, match=r"one scale per channel, or for each .* in groups of 128"):
        load_quantized(tmp_path / "groups", activations="fp8")


def test_compressed_tensors_prefers_a_name_to_a_pattern_and_that_to_a_class(tmp_path):
    groups = {
        "by_class": SCHEMES["int4_g128bf16"],
        "by_pattern": SCHEMES["fp8_g128bf16"] | {"targets": ["re:.*self_attn.*_proj"]},
        "by_name": SCHEMES["int8_g64bf16_point"] | {"targets": [LAYER]},
    }
    references = compress(llama(torch.bfloat16), tmp_path, groups)
    model = load_quantized(tmp_path)
    assert [str(weight_of(model, name).format.dtype) for name in references] == ["int8"] + ["fp8"] * 3 + ["int4"] * 3
    assert all(torch.equal(weight_of(model, name).dequantize(), exact) for name, exact in references.items())


@pytest.mark.filterwarnings("ignore:.*also quantises activations")
class TestFp8:
    @pytest.mark.parametrize(("scale_fmt", "weights"), [("float", "fp8_g128fp32"), ("ue8m0", "fp8_g128bf16")])
    def test_blocks_made_by_transformers(self, scale_fmt, weights, tmp_path):
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
        from transformers.quantizers import AutoHfQuantizer

        config = transformers.FineGrainedFP8Config(scale_fmt=scale_fmt)
        quantizer, model, name = (
            AutoHfQuantizer.from_config(config),
            llama(torch.bfloat16),
            "model.layers.0.mlp.up_proj",
        )
        made = Fp8Quantize(quantizer).convert({f"{name}.weight": weight_of(model, name).detach()})
        parts = {key.removeprefix(f"{name}."): tensor for key, tensor in made.items()}
        reference = Fp8Dequantize(quantizer)._dequantize_one(parts["weight"], parts["weight_scale_inv"], torch.float32)
        weight = weight_of(load_quantized(Checkpoint.of(model, config.to_dict(), {name: parts}).save(tmp_path)), name)
        assert str(weight.format) == weights
        assert torch.equal(weight.dequantize(torch.float32), reference)

    def test_blocks_may_overhang_the_layer(self, tmp_path):
        checkpoint, exact = block_fp8_checkpoint(llama(intermediate_size=328))
        model = load_quantized(checkpoint.save(tmp_path))
        assert all(torch.equal(weight_of(model, name).dequantize(torch.float64), exact[name]) for name in exact)

    def test_one_scale_for_the_tensor(self, tmp_path):
        codes, scale = torch.randn(256, 256).to(torch.float8_e4m3fn), torch.tensor(0.01)
        parts = {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(3.0)}
        checkpoint = Checkpoint.of(llama(), {"quant_method": "fp8", "activation_scheme": "static"}, {LAYER: parts})
        with pytest.warns(CutlassBackendWarning, match="also quantises activations"):
            weight = weight_of(load_quantized(checkpoint.save(tmp_path)))
        assert torch.equal(weight.dequantize(torch.float32), codes.float() * scale)
