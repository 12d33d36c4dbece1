"""Checkpoints that hold a quantised layer for each expert, against transformers' model of the dequantised layers."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from cutlass_backend import dequantize_, load_quantized
from cutlass_backend.errors import FormatError, UnsupportedError
from tests.experts import error, experts_of, moe
from tests.importers.folders import LAYER, Checkpoint, SavedLayer
from tests.integrations.pretrained import assert_same, load, output, saved

pytestmark = pytest.mark.filterwarnings("ignore:.*also quantises activations")
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2"}


def words(codes):
    """Eight unsigned nibbles of each row in an int32, lowest first."""
    return (codes.unflatten(1, (-1, 8)).long() << 4 * torch.arange(8)).sum(2).to(torch.int32)


def grid(n, k, groups=None):
    codes, points = torch.randint(16, (n, k)), torch.randint(6, 10, (n, k // 32))
    scales = ((torch.rand(n, k // 32) + 0.5) / 32).half()
    groups = torch.arange(k) // 32 if groups is None else groups
    return codes, points, scales, (codes - points[:, groups]) * scales.float()[:, groups]


def gptq(n, k, _expert, groups=None):
    codes, points, scales, exact = grid(n, k, groups)
    return {"qweight": words(codes).t(), "qzeros": words(points.t()), "scales": scales.t()}, exact


def gptq_act_order(n, k, expert):
    """The first expert has its columns in order."""
    groups = torch.randperm(k, generator=torch.Generator().manual_seed(expert)) if expert else torch.arange(k)
    parts, exact = gptq(n, k, expert, groups // 32)
    return parts | {"g_idx": (groups // 32).int()}, exact


def awq(n, k, _expert):
    codes, points, scales, exact = grid(n, k)
    order = (torch.arange(0, n, 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).flatten()
    return {"qweight": words(codes[order].t()), "qzeros": words(points[order].t()), "scales": scales.t()}, exact


def compressed_tensors(n, k, _expert):
    codes, _, scales, _ = grid(n, k)
    parts = {"weight_packed": words(codes), "weight_scale": scales, "weight_shape": torch.tensor([n, k])}
    return parts, (codes - 8) * scales.float().repeat_interleave(32, 1)


def fp8(n, k, _expert):
    codes, scales = torch.randn(n, k).to(torch.float8_e4m3fn), (torch.rand(-(-n // 128), -(-k // 128)) + 0.5) / 8
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * torch.kron(scales, torch.ones(128, 128))[
        :n, :k
    ]


SCHEME = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}
SETTINGS = {
    gptq: GPTQ,
    gptq_act_order: GPTQ | {"desc_act": True},
    awq: {"quant_method": "awq", "bits": 4, "group_size": 32},
    compressed_tensors: {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"all": SCHEME},
    },
    fp8: {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


def checkpoints(model, quantize, folder, pattern=r"experts\.(\d+)\.\w+"):
    """With the experts under the names that transformers saves: quantised, and dense with the same values."""
    tensors = {key: x.clone() for key, x in load_file(saved(model, folder) / "model.safetensors").items()}
    config = json.loads((folder / "config.json").read_text())
    dense, quantized = Checkpoint(config, tensors), Checkpoint(config | {"quantization_config": SETTINGS[quantize]}, {})
    for key, x in list(tensors.items()):
        if found := re.search(rf"{pattern}\.weight$", key):
            parts, tensors[key] = quantize(*x.shape, int(found[1]))
            quantized.tensors |= {f"{key.removesuffix('weight')}{part}": y for part, y in parts.items()}
        else:
            quantized.tensors[key] = x
    return quantized, load(dense.save(folder), experts_implementation="eager", dtype=torch.float32)


@pytest.mark.parametrize(
    ("family", "quantize"),
    [("Qwen3Moe", each) for each in SETTINGS] + [("Mixtral", gptq_act_order), ("Mixtral", awq), ("DeepseekV3", fp8)],
)
def test_no_value_changes(family, quantize, tmp_path):
    # With more than ten experts, their names are not in the order of their numbers.
    model = moe(family, **{"num_experts": 11, "moe_intermediate_size": 128} if family == "Qwen3Moe" else {})
    checkpoint, reference = checkpoints(model, quantize, tmp_path / "dense")
    model = load_quantized(checkpoint.save(tmp_path / "quantised", shards=2))
    assert error(output(model), output(reference)) < 0.015
    assert_same(load(saved(model, tmp_path / "ours")), model)
    assert error(output(model.float()), output(reference)) < 1e-5
    dequantize_(model)
    torch.testing.assert_close(experts_of(model).state_dict(), experts_of(reference).state_dict(), rtol=0, atol=0)


def test_blocks_with_quantised_activations(tmp_path):
    checkpoint, reference = checkpoints(moe("DeepseekV3", hidden_size=256), fp8, tmp_path / "dense")
    model = load_quantized(checkpoint.save(tmp_path / "fp8"), activations="fp8", dtype=torch.float32)
    assert "128x128 blocks" in experts_of(model).gate_up_proj.weight.describe()
    assert 1e-3 < error(output(model), output(reference)) < 0.09
    dequantize_(model)
    torch.testing.assert_close(experts_of(model).state_dict(), experts_of(reference).state_dict(), rtol=0, atol=0)


def test_blocks_that_overhang_an_expert_run_only_with_16_bit_activations(tmp_path):
    checkpoint, reference = checkpoints(moe(hidden_size=256, moe_intermediate_size=192), fp8, tmp_path / "dense")
    folder = checkpoint.save(tmp_path / "fp8")
    assert error(output(load_quantized(folder, dtype=torch.float32)), output(reference)) < 1e-5
    with pytest.raises(UnsupportedError, match=r"gate_up_proj': .* whole blocks of 128 rows, not 192"):
        load_quantized(folder, activations="fp8")


def test_one_projection_may_stay_dense(tmp_path):
    checkpoint, reference = checkpoints(moe(), awq, tmp_path / "dense", r"experts\.(\d+)\.down_proj")
    model = load_quantized(checkpoint.save(tmp_path / "awq"), dtype=torch.float32)
    assert error(output(model), output(reference)) < 1e-5
    assert_same(load(saved(model, tmp_path / "ours")), model)


def test_a_layer_that_another_library_saved(tmp_path):
    layer = SavedLayer.read("gptq_act_order")
    weight = load_quantized(layer.inside().save(tmp_path / "llama")).get_submodule(LAYER).weight.to_dense(torch.float32)
    checkpoint, _ = checkpoints(moe("Mixtral", hidden_size=256), gptq, tmp_path / "dense")
    checkpoint.config["quantization_config"] = layer.quantization
    for name in {key.removesuffix(".qweight") for key in checkpoint.tensors if key.endswith(".qweight")}:
        checkpoint.tensors |= {f"{name}.{part}": x.clone() for part, x in layer.parts.items()}
    stacked = experts_of(load_quantized(checkpoint.save(tmp_path / "moe"))).gate_up_proj.weight
    assert torch.equal(stacked.to_dense(torch.float32), weight.repeat(8, 1))


def test_layouts_that_are_refused(tmp_path):
    checkpoint, _ = checkpoints(moe(), gptq_act_order, tmp_path / "dense")
    first = "model.layers.0.mlp.experts.1"

    def refused(kind, message, changes, **settings):
        config = checkpoint.config | {"quantization_config": checkpoint.quantization | settings}
        with pytest.raises(kind, match=message):
            load_quantized(Checkpoint(config, checkpoint.tensors | changes).save(tmp_path / "changed"))

    shuffled = {f"{first}.up_proj.g_idx": checkpoint.tensors[f"{first}.up_proj.g_idx"].flip(0)}
    refused(UnsupportedError, rf"{first}.gate_proj and {first}.up_proj run as one GEMM, but differ", shuffled)
    extra = {"model.layers.0.mlp.experts.4.up_proj.qweight": torch.zeros(1)}
    refused(FormatError, "experts.4.up_proj': the config has only 4 experts", extra)
    wide = {
        f"{first}.up_proj.{part}": checkpoint.tensors[f"{first}.up_proj.{part}"][:1] for part in ("scales", "qzeros")
    }
    wide[f"{first}.up_proj.g_idx"] = torch.zeros(128, dtype=torch.int32)
    rule = {r".*\.1\.up_proj": {"group_size": -1}}
    refused(UnsupportedError, f"must share a format, .* {first}.up_proj is int4 .* per channel", wide, dynamic=rule)
    biased = {f"{first}.up_proj.bias": torch.ones(256)}
    refused(UnsupportedError, f"{first}.up_proj.bias, which this model cannot apply", biased)


def test_experts_that_are_stored_stacked_are_refused(tmp_path):
    checkpoint = Checkpoint.of(moe("GptOss"), SETTINGS[fp8], {LAYER: fp8(128, 128, 0)[0]})
    key = "model.layers.0.mlp.experts.down_proj"
    checkpoint.tensors |= {
        key: checkpoint.tensors[key].to(torch.float8_e4m3fn),
        f"{key}_scale_inv": torch.ones(4, 2, 1),
    }
    with pytest.raises(FormatError, match=f"{key} is stored as torch.float8_e4m3fn"):
        load_quantized(checkpoint.save(tmp_path))
