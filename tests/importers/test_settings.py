"""Every field of a checkpoint's settings is read, known to be harmless, or refused by name."""

import json
import re

import pytest
import torch
import transformers

from cutlass_backend import CutlassBackendWarning, load_quantized
from cutlass_backend.errors import FormatError, UnsupportedError
from tests.importers.folders import LAYER, Checkpoint, SavedLayer, digest, llama

pytestmark = pytest.mark.filterwarnings("ignore:.*also quantises activations")
COMPRESSED = "compressed_tensors_act_order"
OTHER = LAYER.replace("q_proj", "o_proj")
MODELOPT_FILE = {
    "producer": {"name": "modelopt", "version": "0.23.0"},
    "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]},
}


def layer(name, **changes):
    """A saved layer, or for the FP8 methods a random one."""
    if name in ("fp8", "fbgemm_fp8", "modelopt"):
        saved = fp8_layer({"quant_method": name} | ({"quant_algo": "FP8"} if name == "modelopt" else {}), (256, 1))
    else:
        saved = SavedLayer.read(name)
    saved.quantization |= changes
    return saved


def fp8_layer(quantization, scale_shape):
    codes, scales = torch.randn(256, 256).to(torch.float8_e4m3fn), torch.rand(scale_shape) + 0.5
    parts = {"weight": codes, "weight_scale": scales, "input_scale": torch.tensor(3.0)}
    return SavedLayer(quantization, parts, digest((codes.float() * scales.reshape(-1, 1)).half()))


def save(saved, folder, **files):
    saved.inside().save(folder)
    for name, settings in files.items():
        (folder / f"{name}.json").write_text(json.dumps(settings))
    return folder


def loaded_digest(folder):
    return digest(load_quantized(folder).get_submodule(LAYER).weight.dequantize(torch.float16))


class TestSymmetricAwq:
    @pytest.mark.parametrize("name", ["quark_signed", "quark_unsigned_in_order"])
    def test_the_zero_points_tell_whether_codes_are_signed(self, name, tmp_path):
        """Older releases of Quark name no pack_method. AutoRound and GPTQModel store unsigned codes around 8."""
        saved = layer(name, pack_method=None, export=None)
        if "in_order" in name:
            nibbles = saved.parts["qweight"][..., None] >> 4 * torch.tensor([0, 2, 4, 6, 1, 3, 5, 7]) & 15
            saved.parts["qweight"] = (nibbles << 4 * torch.arange(8)).sum(2).int()
        assert loaded_digest(save(saved, tmp_path)) == saved.digest

    def test_without_zero_points_only_quark_s_are_known_to_be_signed(self, tmp_path):
        saved = layer("quark_signed")
        del saved.parts["qzeros"]
        assert loaded_digest(save(saved, tmp_path)) == saved.digest
        saved.quantization |= {"pack_method": None, "export": None}
        with pytest.raises(FormatError, match="zero_point: false does not tell"):
            load_quantized(save(saved, tmp_path))

    @pytest.mark.parametrize("absent", ["pack_method", "export"])
    def test_the_order_may_be_named_in_either_place(self, absent, tmp_path):
        saved = layer("quark_signed_in_order", **{absent: None})
        assert loaded_digest(save(saved, tmp_path)) == saved.digest


class TestSeveralFiles:
    @pytest.mark.parametrize(
        ("name", "moved", "file"),
        [
            ("gptq_v2", ["format", "checkpoint_format"], "quantize_config"),
            ("gptq_v2", ["quant_method", "method", "bits"], "quantize_config"),
            ("quark_signed_in_order", ["zero_point", "pack_method", "export"], "quant_config"),
            ("auto_round", ["packing_format"], "quantization_config"),
        ],
    )
    def test_they_are_merged(self, name, moved, file, tmp_path):
        saved = layer(name)
        settings = {field: saved.quantization.pop(field) for field in moved}
        assert loaded_digest(save(saved, tmp_path, **{file: settings})) == saved.digest

    @pytest.mark.parametrize(
        ("name", "settings", "text"),
        [
            ("gptq_v2", {"checkpoint_format": "gptq"}, "checkpoint_format is 'gptq'"),
            ("gptq_v1_zero_points_of_0", {"format": "gptq_v2"}, "format is 'gptq_v2'"),
            ("awq", {"q_group_size": 64}, "q_group_size is 64"),
            ("awq", {"version": "GEMV"}, "version is 'GEMV'"),
            ("quark_signed", {"pack_method": "order"}, "pack_method is 'order'"),
        ],
    )
    def test_a_conflict_is_named(self, name, settings, text, tmp_path):
        with pytest.raises(FormatError, match=rf"conflict: .*/config\.json.*/quantize_config\.json: {text}"):
            load_quantized(save(layer(name), tmp_path, quantize_config=settings))

    @pytest.mark.parametrize(
        "settings",
        [{"damp_percent": 0.1, "desc_act": True, "sym": True}, {"quant_method": "awq", "version": "gemv", "bits": 8}],
    )
    def test_differences_that_cannot_change_the_weights_are_allowed(self, settings, tmp_path):
        saved = layer("gptq_v1", damp_percent=0.01)
        assert loaded_digest(save(saved, tmp_path, quantize_config=settings)) == saved.digest

    @pytest.mark.parametrize("field", ["rotation", "interleave"])
    def test_a_refused_field_is_found_in_any(self, field, tmp_path):
        with pytest.raises(UnsupportedError, match=rf"quantize_config\.json: .*{field}"):
            load_quantized(save(layer("gptq_v1"), tmp_path, quantize_config={field: "hadamard"}))


@pytest.mark.parametrize(("stored", "claimed"), [("gptq", "gptq_v2"), ("gptq_v2", "gptq")])
def test_symmetric_gptq_under_the_wrong_format_is_refused(stored, claimed, tmp_path):
    saved = layer("gptq_symmetric", checkpoint_format=claimed)
    saved.parts["qzeros"] += 0x11111111 * (stored == "gptq_v2")
    with pytest.raises(FormatError, match=f"qzeros is stored as in '{stored}'"):
        load_quantized(save(saved, tmp_path))


@pytest.mark.parametrize(
    ("name", "other", "changes"),
    [
        ("awq", "awq", {"group_size": 32, "dynamic": {"-:.*mlp": {}, r"+:.*\.[qo]_proj": {"group_size": 128}}}),
        ("awq", "quark_signed", {"dynamic": {".*o_proj": {"zero_point": False}}}),
        ("auto_round_gptq", "gptq_8_bits", {"extra_config": {OTHER: {"bits": 8, "group_size": -1}}}),
        ("auto_round_gptq", "gptq_8_bits", {"extra_config": {r"\.o_": {"bits": 8, "group_size": -1}, "q_": {}}}),
        ("awq", "awq", {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq", "version": None}),
    ],
)
def test_layers_may_have_their_own_settings(name, other, changes, tmp_path):
    first, second = layer(name, **changes), layer(other)
    checkpoint = Checkpoint.of(llama(), first.quantization, {LAYER: first.parts, OTHER: second.parts})
    model = load_quantized(checkpoint.save(tmp_path))
    found = [digest(model.get_submodule(name).weight.dequantize()) for name in (LAYER, OTHER)]
    assert found == [first.digest, second.digest]


class TestFp8:
    @pytest.mark.parametrize(
        ("quantization", "scale_shape"),
        [
            ({"quant_method": "fp8", "activation_scheme": "dynamic"}, (256,)),
            (transformers.FbgemmFp8Config().to_dict(), (256, 1)),
            ({"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, (256,)),
            ({"quant_algo": "FP8", "quant_library": "modelopt", "config_groups": {"group_0": {}}}, ()),
        ],
    )
    def test_scales_per_channel_or_tensor(self, quantization, scale_shape, tmp_path):
        saved = fp8_layer(quantization, scale_shape)
        assert loaded_digest(save(saved, tmp_path)) == saved.digest

    def test_modelopt_with_only_its_own_file(self, tmp_path):
        saved = fp8_layer(None, ())
        assert loaded_digest(save(saved, tmp_path, hf_quant_config=MODELOPT_FILE)) == saved.digest

    def test_modelopt_s_other_algorithms_are_refused(self, tmp_path):
        folder = save(fp8_layer(None, ()), tmp_path, hf_quant_config={"quantization": {"quant_algo": "NVFP4"}})
        with pytest.raises(UnsupportedError, match=r"hf_quant_config\.json: quantization: quant_algo 'NVFP4' is not"):
            load_quantized(folder)


@pytest.mark.parametrize("name", ["fp8", "awq", COMPRESSED])
def test_codes_without_settings_are_not_called_unquantised(name, tmp_path):
    saved = layer(name)
    saved.quantization = None
    with pytest.raises(FormatError, match=rf"{LAYER}\.\w+ is quantised") as caught:
        load_quantized(save(saved, tmp_path))
    assert "quantize_(" not in str(caught.value) and "with transformers" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gptq_v1", transformers.GPTQConfig(4, dataset="c4", sym=False).to_dict()),
        ("gptq_v1", {"model_file_base_name": "model", "static_groups": False, "is_marlin_format": False}),
        ("gptq_v1", {"use_exllama": True, "use_cuda_fp16": False, "exllama_config": {"version": 1}}),
        ("gptq_v1", {"provider": "auto-round", "iters": 1000, "lr": 0.001, "data_type": "int", "act_bits": 16}),
        ("awq", transformers.AwqConfig().to_dict()),
        ("awq", {"backend": "autoawq", "do_fuse": False, "fuse_max_seq_len": 512, "new_option": None, "more": []}),
        (COMPRESSED, {"version": "0.9.1", "sparsity_config": {"format": "dense", "global_sparsity": 0.5}}),
        ("fp8", {"fmt": "e4m3", "scale_fmt": "ue8m0", "ignored_layers": ["lm_head"], "kv_cache_scheme": "static"}),
    ],
)
def test_harmless_fields_are_allowed(name, settings, tmp_path):
    saved = layer(name, **settings)
    assert loaded_digest(save(saved, tmp_path)) == saved.digest


@pytest.mark.parametrize("value", [False, "columns"])
@pytest.mark.parametrize("name", ["gptq_v1", "awq", "auto_round", COMPRESSED, "fp8", "fbgemm_fp8", "modelopt"])
def test_an_unknown_field_is_refused(name, value, tmp_path):
    with pytest.raises(UnsupportedError, match="quantization_config: interleave is an unknown field"):
        load_quantized(save(layer(name, interleave=value), tmp_path))


def group(weights=(), **others):
    arguments = {"num_bits": 4, "group_size": 128, "symmetric": False} | dict(weights)
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": arguments, **others}}}


@pytest.mark.parametrize(
    ("name", "changes", "text"),
    [
        ("awq", {"pack_method": "snake"}, "pack_method 'snake' is not supported"),
        ("awq", {"export": {"weight_format": "fake_quantized"}}, "weight_format 'fake_quantized' is not supported"),
        ("awq", {"export": {"transposed": True}}, "export: transposed is an unknown field"),
        ("awq", {"dynamic": {".*q_proj": {"version": "gemv"}}}, "q_proj: version is an unknown field"),
        ("gptq_v1", {"dynamic": {".*q_proj": {"adapter": {"rank": 8}}}}, "checkpoints with adapter"),
        ("gptq_v1", {"pack_dtype": "int16"}, "pack_dtype 'int16' is not supported"),
        ("gptq_v1", {"data_type": "nf4"}, "data_type 'nf4' is not supported"),
        ("auto_round", {"packing_format": "auto_round:mlx"}, "packing_format 'auto_round:mlx' is not supported"),
        ("auto_round", {"spinquant_config": {"r3": True}}, "checkpoints with spinquant_config"),
        ("fp8", {"fmt": "e5m2"}, "fmt 'e5m2' is not supported"),
        ("fp8", {"scale_fmt": "log2"}, "scale_fmt 'log2' is not supported"),
        ("fp8", {"activation_scheme": "smooth"}, "activation_scheme 'smooth' is not supported"),
        (COMPRESSED, group(smoothing=True), "group_0: smoothing is an unknown field"),
        (COMPRESSED, group({"sub_block_structure": [1, 16]}), "weights: sub_block_structure is an unknown field"),
        (COMPRESSED, group({"actorder": "rows"}), "actorder 'rows' is not supported"),
        (COMPRESSED, group({"dynamic": True}), "weights: checkpoints with dynamic"),
    ],
)
def test_unknown_values_and_nested_fields_are_refused(name, changes, text, tmp_path):
    with pytest.raises(UnsupportedError, match=re.escape(text)):
        load_quantized(save(layer(name, **changes), tmp_path))


@pytest.mark.parametrize("changes", [{"activation": "w4afp8"}, {"act_bits": 8}])
def test_quantised_activations_get_a_warning(changes, tmp_path):
    with pytest.warns(CutlassBackendWarning, match="also quantises activations"):
        load_quantized(save(layer("gptq_v1", **changes), tmp_path))
