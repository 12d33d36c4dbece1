"""Whole mixtures of experts, through transformers, accelerate and peft."""

import copy

import peft
import pytest
import torch
from accelerate import cpu_offload

from cutlass_backend import CutlassConfig, dequantize_, load_quantized, quantize_
from cutlass_backend.errors import UnsupportedError, WeightError
from tests.experts import FAMILIES, FORMATS, error, experts_of, moe
from tests.integrations.pretrained import PROMPT, assert_same, load, not_head, output, packed, saved, saved_config

EXPERTS = "model.layers.0.mlp.experts"


@pytest.mark.parametrize("family", FAMILIES)
def test_our_implementation_gives_what_transformers_does(family, tmp_path):
    folder = saved(moe(family), tmp_path)
    ours, theirs = (load(folder, experts_implementation=name) for name in ("cutlass", "eager"))
    with torch.profiler.profile() as profile:
        got = output(ours)
    assert "aten::searchsorted" in {event.name for event in profile.events()}  # our routing, on the CPU
    assert error(got, output(theirs)) < 0.015
    assert ours.generate(PROMPT, max_new_tokens=2, do_sample=False).shape == (1, 6)


@pytest.mark.parametrize(
    ("family", "kind"), [(family, "int4") for family in FAMILIES] + [("Mixtral", "W8A8"), ("GptOss", "fp8 blocks")]
)
def test_quantising_while_loading_and_saving(family, kind, tmp_path):
    folder = saved(moe(family), tmp_path / "dense")
    model, on_load = load(folder), load(folder, quantization_config=CutlassConfig(*FORMATS[kind]))
    quantize_(model, *FORMATS[kind], filter_fn=not_head)
    assert f"{EXPERTS}.down_proj" in packed(model)
    assert_same(on_load, model)
    folder = saved(on_load, tmp_path / "packed")
    assert saved_config(folder)["group_size"] == (-1 if kind == "W8A8" else 128) or kind == "int4"
    assert_same(load(folder), model)
    assert_same(load_quantized(folder), model)
    if kind == "int4":
        dense = load(saved(on_load.dequantize(), tmp_path / "again"), experts_implementation="eager")
        assert error(output(model), output(dense)) < 0.015


def test_experts_can_be_left_dense(tmp_path):
    config = CutlassConfig("int8", modules_to_not_convert=["experts"])
    model = load(saved(moe(), tmp_path / "dense"), quantization_config=config)
    assert isinstance(experts_of(model).down_proj, torch.nn.Parameter)
    folder = saved(model, tmp_path / "packed")
    assert saved_config(folder)["modules_to_not_convert"] == [EXPERTS]
    assert_same(load(folder), model)


def test_the_original_format_cannot_hold_converted_experts(tmp_path):
    quantize_(model := moe(), "int8")
    with pytest.raises(UnsupportedError, match="save_original_format"):
        model.save_pretrained(tmp_path, save_original_format=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("family", ["Mixtral", "GptOss"])
def test_offloading(family, tmp_path):
    dense = saved(moe(family), tmp_path / "dense")
    model = load(dense, quantization_config=CutlassConfig("int4"))
    folder, wanted = saved(model, tmp_path / "packed"), output(model)
    places = {"model.embed_tokens": "cpu", "model.layers": "disk", "model.norm": "cpu", "model.rotary_emb": "cpu"}
    how = {"device_map": places | {"lm_head": "cpu"}, "offload_folder": tmp_path / "offload"}
    for source, options in [(folder, {}), (dense, {"quantization_config": CutlassConfig("int4")})]:
        offloaded = load(source, **how, **options)
        assert experts_of(offloaded).down_proj.weight.is_meta
        assert torch.equal(output(offloaded), wanted)
        assert_same(load(saved(offloaded, tmp_path / "again")), model)
    assert torch.equal(output(cpu_offload(model, "cpu")), wanted)
    with pytest.raises(WeightError, match="gate_up_proj': accelerate has offloaded it"):
        dequantize_(experts_of(model))
    with pytest.raises(WeightError, match="gate_up_proj': accelerate has offloaded it"):
        quantize_(experts_of(cpu_offload(moe(family), "cpu")), "int4")


def test_lora_trains_through_quantised_experts():
    quantize_(model := moe(dtype=torch.float32), "int4")
    dequantize_(twin := copy.deepcopy(model))
    gradients = []
    for each in (model, twin):
        torch.manual_seed(0)
        adapted = peft.get_peft_model(each, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
        adapted(PROMPT, labels=PROMPT).loss.backward()
        gradients.append(torch.cat([x.grad.flatten() for x in adapted.parameters() if x.requires_grad]))
    assert error(*gradients) < 1e-4


@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["q_proj", "down_proj"]},
        {"target_modules": ["q_proj", "gate_proj", "up_proj"]},
        {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj"]},
    ],
)
def test_adapters_on_quantised_experts_are_refused(targets):
    quantize_(model := moe(), "int4")
    before = [name for name, _ in model.named_modules()]
    with pytest.raises(UnsupportedError, match=r"experts\.\w+_proj': quantised experts cannot take an adapter"):
        peft.get_peft_model(model, peft.LoraConfig(**targets))
    assert [name for name, _ in model.named_modules()] == before


def test_experts_that_have_an_adapter_are_refused():
    model = peft.get_peft_model(moe(), peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"]))
    with pytest.raises(WeightError, match="a peft adapter wraps these experts"):
        quantize_(model, "int4")
