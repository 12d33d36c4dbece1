"""Quantising in `from_pretrained`, with a CutlassConfig."""

import copy
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from cutlass_backend import CutlassBackendWarning, CutlassConfig, quantize_
from cutlass_backend.errors import SpecError, WeightError
from cutlass_backend.weights import quantize
from tests.integrations.pretrained import PROMPT, assert_same, build, llama, load, not_head, output, packed, saved, t5

pytestmark = pytest.mark.filterwarnings("ignore:.*most weights were skipped")


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return saved(llama(attention_bias=True), tmp_path_factory.mktemp("dense"), max_shard_size="100KB")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [("int4",), ("int4", 32), ("int8", 64), ("fp8",), ("int8", None, "int8")], ids=str)
def test_it_gives_the_bits_that_quantize_does(options, dtype, dense):
    expected = load(dense, dtype=dtype)
    quantize_(expected, *options, filter_fn=not_head)
    model, info = load(dense, dtype=dtype, quantization_config=CutlassConfig(*options), output_loading_info=True)
    assert_same(model, expected)
    assert model.is_quantized and not any(info.values())


@pytest.mark.parametrize("stored", [["model.embed_tokens"], ["lm_head"], ["model.embed_tokens", "lm_head"]], ids=str)
@pytest.mark.parametrize("skipped", [None, []])
def test_a_tied_head_stays_dense_unless_it_is_asked_for(skipped, stored, tmp_path):
    file = saved(llama(tied=True), tmp_path) / "model.safetensors"
    tensors = {key: x.clone() for key, x in load_file(file).items()}
    table = tensors.pop("model.embed_tokens.weight")
    save_file(tensors | {f"{name}.weight": table * (1 + index) for index, name in enumerate(stored)}, file)

    expected = load(tmp_path)
    quantize_(expected, "int4", filter_fn=not_head if skipped is None else None)
    model = load(tmp_path, quantization_config=CutlassConfig("int4", modules_to_not_convert=skipped))
    assert_same(model, expected)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (skipped is None and len(stored) == 1)


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"modules_to_not_convert": ["model.layers.*.self_attn", "up_proj"]}, ["gate_proj", "down_proj", "lm_head"]),
        ({"filter_fn": lambda layer, _: layer.out_features == 96}, ["lm_head"]),
        (
            {"filter_fn": lambda _, name: "mlp" in name, "modules_to_not_convert": ["up_proj"]},
            ["gate_proj", "down_proj"],
        ),
    ],
)
def test_choosing_layers(choice, names, dense):
    model = load(dense, quantization_config=CutlassConfig("int8", **choice))
    assert [name.rpartition(".")[2] for name in packed(model)] == names
    assert_same(pickle.loads(pickle.dumps(model)), model)


@pytest.mark.parametrize("make", [lambda: build("NomicBertForMaskedLM"), t5], ids=["merged", "fp32 layers"])
def test_other_architectures(make, tmp_path):
    model_class = type(model := make())
    expected = model_class.from_pretrained(saved(model, tmp_path), dtype=torch.float16)
    quantize_(expected, "int4")
    config = CutlassConfig("int4", modules_to_not_convert=[])
    assert_same(model_class.from_pretrained(tmp_path, dtype=torch.float16, quantization_config=config), expected)


def test_each_dense_weight_is_freed_before_the_next_is_quantised(dense, monkeypatch):
    seen = []

    def watch(weight, *options, original=quantize.round_to_nearest):
        if not weight.is_meta:
            assert not any(storage() for storage in seen)
            seen.append(weakref.ref(weight.untyped_storage()))
        return original(weight, *options)

    monkeypatch.setattr(quantize, "round_to_nearest", watch)
    load(dense, dtype=torch.bfloat16, quantization_config=CutlassConfig("int8"))
    assert len(seen) == 7


def test_a_new_head_is_dense_and_a_wrong_shape_is_reported(dense):
    config = CutlassConfig("int8", modules_to_not_convert=[])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(dense, quantization_config=config)
    assert len(packed(model)) == 7 and model.score.weight.requires_grad and output(model).isfinite().all()
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        load(dense, quantization_config=config, vocab_size=100)
    model = load(dense, quantization_config=config, vocab_size=100, ignore_mismatched_sizes=True)
    assert model.model.embed_tokens.weight.shape == (100, 128) and output(model).shape == (1, 4, 100)


def test_a_model_without_linear_layers_gets_a_warning(tmp_path):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=96, n_embd=32, n_layer=1, n_head=1))
    with pytest.warns(CutlassBackendWarning, match="most weights were skipped, such as transformer.h.0.mlp"):
        loaded = load(saved(model, tmp_path), quantization_config=CutlassConfig("int8"))
    assert not hasattr(loaded.config, "quantization_config")


def test_errors_name_the_layer_and_the_cause(dense, tmp_path):
    with pytest.raises(WeightError, match=r"^layer 'model.layers.0.self_attn.q_proj': group_size=48 is not supported"):
        load(dense, quantization_config=CutlassConfig("int4", 48))
    model = llama()
    model.model.layers[0].mlp.up_proj.weight.data[3, 5] = torch.nan
    with pytest.raises(WeightError, match=r"up_proj': its weight is not finite: row 3, column 5"):
        load(saved(model, tmp_path), quantization_config=CutlassConfig("int4"))
    with pytest.raises(SpecError, match="needs weights="):
        load(dense, quantization_config=CutlassConfig(None))


@pytest.mark.parametrize(
    "wrong",
    [
        {"weights": "int3"},
        {"activations": "int4"},
        {"filter_fn": ["lm_head"]},
        {"modules_to_not_convert": "lm_head"},
        {"modules_to_not_convert": ["("]},
    ],
    ids=str,
)
def test_a_wrong_option(wrong):
    with pytest.raises(SpecError):
        CutlassConfig(**{"weights": "int8"} | wrong)


def test_a_loaded_model_s_config_quantises_another_alike(dense):
    model = load(dense, quantization_config=CutlassConfig("int4", 32, filter_fn=lambda _, name: "mlp" in name))
    config = model.config.quantization_config
    assert config == CutlassConfig.from_dict(config.to_dict()) == copy.deepcopy(config) != CutlassConfig("int4")
    assert_same(load(dense, quantization_config=config.to_dict()), model)


def test_generate_compiles(dense, fresh_inductor):
    model, graphs = load(dense, quantization_config=CutlassConfig("int4")), []
    config = transformers.CompileConfig(backend=lambda graph, *_, **__: graphs.append(graph) or graph, fullgraph=True)
    config._compile_all_devices = True
    tokens = model.generate(PROMPT, max_new_tokens=3, cache_implementation="static", compile_config=config)
    assert "cutlass_backend.packed_linear" in graphs[0].code
    assert torch.equal(tokens, model.generate(PROMPT, max_new_tokens=3))


def test_trainer_trains_an_adapter_that_from_pretrained_then_applies(dense, tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(
        load(dense, quantization_config=CutlassConfig("int4")), peft.LoraConfig(target_modules=["v_proj"])
    )
    before = output(model)
    arguments = transformers.TrainingArguments(tmp_path, max_steps=2, learning_rate=0.1, use_cpu=True, report_to=[])
    transformers.Trainer(model, arguments, train_dataset=[{"input_ids": PROMPT[0], "labels": PROMPT[0]}]).train()
    assert not torch.equal(output(model.eval()), before)
    loaded = load(saved(model, tmp_path / "adapter"), quantization_config=CutlassConfig("int4"))
    assert len(packed(loaded)) == 7 and torch.equal(output(loaded), output(model))


@pytest.mark.parametrize("first", ["import transformers.modeling_utils", "pass"])
def test_either_may_be_imported_first(first, dense):
    script = f"""
import sys
{first}
before = {{"torch", "transformers"}} & sys.modules.keys()
import cutlass_backend
assert before == {{"torch", "transformers"}} & sys.modules.keys()
config = cutlass_backend.CutlassConfig("int8")
from transformers import LlamaForCausalLM
print(type(LlamaForCausalLM.from_pretrained(sys.argv[1], quantization_config=config).model.layers[0].mlp.up_proj))
"""
    command = [sys.executable, "-c", script, dense]
    assert "PackedLinear" in subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
