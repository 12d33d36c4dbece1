"""`save_pretrained`, then `from_pretrained`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from cutlass_backend import CutlassConfig, dequantize_, load_quantized, quantize_, repack_, sparsify_
from cutlass_backend.errors import FormatError
from tests.importers.folders import SavedLayer
from tests.integrations.pretrained import assert_same, build, llama, load, output, packed, saved, saved_config, t5
from tests.weights import scale_

pytestmark = pytest.mark.filterwarnings("ignore:.*most weights were skipped")
OLD = Path(__file__).parent.parent / "fixtures/versions_1_and_2/pretrained"


def mixed(model):
    quantize_(model, "int4", filter_fn=lambda _, name: name.endswith(("q_proj", ".q")))
    sparsify_(model, prune=True, filter_fn=lambda _, name: name.endswith(("v_proj", ".v")))
    quantize_(model, "fp8", activations="fp8", filter_fn=lambda _, name: name.endswith(("o_proj", ".wo")))


CONVERSIONS = {
    "int4": lambda model: quantize_(model, "int4"),
    "fp8 2:4": lambda model: scale_(model, "fp8 2:4"),
    "mixed": mixed,
    "submodule": lambda model: quantize_(model.model.layers, "int8"),
}


@pytest.mark.parametrize("kind", CONVERSIONS)
@pytest.mark.parametrize(("tied", "shard_size"), [(False, "1GB"), (True, "30KB")])
def test_a_round_trip(kind, tied, shard_size, tmp_path):
    model = llama(torch.bfloat16, tied)
    CONVERSIONS[kind](model)
    loaded, info = load(saved(model, tmp_path / "first", max_shard_size=shard_size), output_loading_info=True)
    assert_same(loaded, model)
    assert not any(info.values())
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == (tied and "lm_head" not in packed(model))
    assert_same(load(saved(loaded, tmp_path / "second")), model)


@pytest.mark.parametrize("kind", ["int4", "mixed"])
@pytest.mark.parametrize("name", ["NomicBertForMaskedLM", "HrmTextModel", "T5"])
def test_models_that_transformers_stores_in_another_form(name, kind, tmp_path):
    model = t5() if name == "T5" else build(name)
    model = type(model).from_pretrained(saved(model, tmp_path / "dense"), dtype=torch.float16)
    CONVERSIONS[kind](model)
    assert_same(type(model).from_pretrained(saved(model, tmp_path / "ours")), model)


def test_layers_that_share_a_weight_still_do(tmp_path):
    class Shared(transformers.LlamaForCausalLM):
        _tied_weights_keys = {"model.layers.0.mlp.up_proj.weight": "model.layers.0.mlp.gate_proj.weight"}  # noqa: RUF012

    dense = saved(model := Shared(llama(tied=True).config).eval(), tmp_path / "dense")
    quantize_(model, "int4")
    config = CutlassConfig("int4", modules_to_not_convert=[])
    for folder, how in ((dense, {"quantization_config": config}), (saved(model, tmp_path / "ours"), {})):
        loaded = Shared.from_pretrained(folder, **how)
        assert_same(loaded, model)
        assert loaded.model.layers[0].mlp.up_proj.weight is loaded.model.layers[0].mlp.gate_proj.weight


def test_the_config_describes_the_layers(tmp_path):
    model = llama()
    quantize_(model.model, "int4", 64)
    described = {"weights": "int4", "group_size": 64, "activations": None, "modules_to_not_convert": ["lm_head"]}
    assert saved_config(saved(model, tmp_path)) == {"quant_method": "cutlass"} | described
    sparsify_(model.lm_head, prune=True)
    assert saved_config(saved(model, tmp_path))["weights"] is None


def test_another_dtype_and_another_head(tmp_path):
    model = llama()
    mixed(model)
    quantize_(model.lm_head, "int8")
    saved(model, tmp_path)
    base = transformers.AutoModel.from_pretrained(tmp_path)
    assert_same(base, model.model)
    assert packed(load(saved(base, tmp_path / "base"))) == packed(model)[:-1]
    state = load(tmp_path, dtype=torch.bfloat16).state_dict()
    torch.testing.assert_close(state, model.bfloat16().state_dict(), rtol=0, atol=0)


def test_an_imported_model(tmp_path):
    model = load_quantized(SavedLayer.read("gptq_act_order").inside().save(tmp_path / "gptq"), dtype=torch.float32)
    assert_same(load(saved(model, tmp_path / "ours")), model)


def test_a_model_that_torchao_quantised_while_loading(tmp_path):
    quantization = pytest.importorskip("torchao.quantization")
    config = transformers.TorchAoConfig(quantization.Int8WeightOnlyConfig(version=2, set_inductor_config=False))
    model = load(saved(llama(), tmp_path / "dense"), quantization_config=config)
    assert saved_config(saved(model, tmp_path / "theirs"))["quant_method"] == "torchao"
    repack_(model)
    assert_same(load(saved(model, tmp_path / "ours")), model)
    dequantize_(model)
    assert saved_config(saved(model, tmp_path / "ours")) is None


@pytest.mark.parametrize("undo", [dequantize_, lambda model: model.dequantize()], ids=["ours", "theirs"])
@pytest.mark.parametrize("reloaded", [False, True])
def test_a_dequantised_model_is_an_ordinary_one(undo, reloaded, tmp_path):
    model = llama(tied=True)
    quantize_(model, "int4")
    model = load(saved(model, tmp_path)) if reloaded else model
    before = output(model)
    undo(model)
    assert not hasattr(model, "is_quantized") and not hasattr(model.config, "quantization_config")
    assert not packed(model) and saved_config(saved(model, tmp_path / "dense")) is None
    torch.testing.assert_close(output(model), before)
    assert_same(load(tmp_path / "dense"), model)


def test_no_config_is_saved_once_a_submodule_is_dequantised(tmp_path):
    model = load(saved(llama(), tmp_path), quantization_config=CutlassConfig("int8"))
    dequantize_(model.model.layers)
    assert saved_config(saved(model, tmp_path / "dense")) is None


def test_a_state_dict_that_is_given_is_the_one_saved(tmp_path):
    quantize_(model := llama(), "int8")
    model = load(saved(model, tmp_path))
    state = model.state_dict() | {"model.norm.weight": torch.full((128,), 2.0)}
    assert load(saved(model, tmp_path, state_dict=state)).model.norm.weight.eq(2).all()


def test_the_model_outlives_its_files(tmp_path):
    mixed(model := llama())
    loaded, file = load(saved(model, tmp_path)), tmp_path / "model.safetensors"
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert_same(loaded, model)


@pytest.mark.parametrize(
    "how", [{}, {"ignore_mismatched_sizes": True}, {"quantization_config": CutlassConfig("int8")}], ids=list
)
def test_a_folder_without_a_quantization_config_points_to_load_quantized(how):
    with pytest.raises(FormatError, match=r"load it with cutlass_backend\.load_quantized"):
        load(OLD, **how)


def test_such_a_folder_loads_once_it_is_saved_again(tmp_path):
    model = load_quantized(OLD)
    torch.testing.assert_close(load(saved(model, tmp_path)).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_damaged_folders(tmp_path):
    config = saved(model := llama(), tmp_path) / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"quantization_config": CutlassConfig("int8").to_dict()})
    )
    with pytest.raises(FormatError, match="no weight is quantised"):
        load(tmp_path)
    quantize_(model, "int8")
    file = saved(model, tmp_path) / "model.safetensors"
    tensors = {key: x.clone() for key, x in load_file(file).items()}
    for lost, text in (("lm_head.weight", "not that weight's header"), ("lm_head.weight.scales", "'scales' is absent")):
        save_file({key: x for key, x in tensors.items() if key != lost}, file)
        with pytest.raises(FormatError, match=text):
            load(tmp_path)


def test_a_process_without_this_package_refuses_the_folder(tmp_path):
    quantize_(model := llama(), "int8")
    script = "import sys, transformers; transformers.LlamaForCausalLM.from_pretrained(sys.argv[1])"
    result = subprocess.run([sys.executable, "-c", script, saved(model, tmp_path)], capture_output=True, text=True)
    assert result.returncode and "Unknown quantization type, got cutlass" in result.stderr
