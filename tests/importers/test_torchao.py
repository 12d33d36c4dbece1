"""`repack_`, on torchao's own tensors."""

from unittest import mock

import pytest
import torch
from torch import nn

from cutlass_backend import CutlassBackendWarning, repack_
from cutlass_backend.errors import FormatError, UnsupportedError, WeightError
from cutlass_backend.weights.packed import PackedWeight

ao = pytest.importorskip("torchao.quantization")


def quantized(config, dtype=torch.bfloat16):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 128), nn.Linear(128, 20, bias=False)).to(dtype)
    ao.quantize_(model, config)
    return model


def int8(**how):
    return ao.Int8WeightOnlyConfig(version=2, set_inductor_config=False, **how)


def holding(weight):
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


@pytest.mark.parametrize(
    ("config", "weights"),
    [
        (int8(), "int8_chfp32"),
        (int8(granularity=ao.PerTensor()), "int8_chfp32"),
        (int8(granularity=ao.PerGroup(64)), "int8_g64fp32"),
        (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC), "int4_g32fp32_point"),
        (ao.IntxWeightOnlyConfig(torch.int6, ao.PerAxis(0)), "int8_chfp32"),
        (ao.Float8WeightOnlyConfig(set_inductor_config=False), "fp8_chfp32"),
    ],
)
def test_weights_equal_torchao_s(config, weights):
    model, x = quantized(config, torch.float32), torch.randn(3, 256)
    references, before = [layer.weight.dequantize() for layer in model], model(x)
    report = repack_(model)
    assert report.converted == ("0", "1") and report.skipped_bytes == 0
    for layer, reference in zip(model, references, strict=True):
        assert str(layer.weight.format) == weights
        assert torch.equal(layer.weight.dequantize(), reference)
    torch.testing.assert_close(model(x), before)
    assert model[1].extra_repr() == nn.Linear(128, 20, bias=False).extra_repr()


def test_scales_stay_wider_than_the_model():
    model = quantized(int8())
    reference = model[0].weight.dequantize(torch.float32)
    repack_(model)
    assert model[0].weight.dtype == torch.bfloat16
    assert torch.equal(model[0].weight.dequantize(torch.float32), reference)


def test_a_refused_state_dict_changes_no_layer():
    model = quantized(int8())
    repack_(model)
    before, state = model[0].weight.dequantize(), model.state_dict()
    state |= {"0.weight.scales": state["0.weight.scales"] * 2, "1.weight.codes": state["1.weight.codes"][1:]}
    with pytest.raises(FormatError, match="layer '1'"):
        model.load_state_dict(state)
    assert torch.equal(model[0].weight.dequantize(), before)


def test_plain_int4():
    """Only a GPU library can make or multiply this one, so its nibbles are laid out here as that library's are."""
    codes, (scales, offsets) = torch.randint(-8, 8, (24, 512), dtype=torch.int8), torch.randn(2, 2, 24).bfloat16()
    nibbles = (codes[:, 0::2] & 15) + 16 * codes[:, 1::2]
    layer = holding(ao.Int4Tensor(nibbles, scales, offsets, [1, 256], codes.shape))
    repack_(layer)
    exact = codes.view(24, 2, 256) * scales.t().double()[..., None] + offsets.t()[..., None]
    assert str(layer.weight.format) == "int4_g128bf16_offset"
    assert torch.equal(layer.weight.dequantize(torch.float64), exact.flatten(1))


def convert_to_tiles(pairs, inner_k_tiles):
    """What CUDA's `_convert_weight_to_int4pack` does, one index at a time. tests/sm90 reads the real op's output."""
    codes = torch.stack([pairs >> 4, pairs & 15], 2).flatten(1).long()
    shape = len(codes) // 8, codes.shape[1] // (16 * inner_k_tiles), 32, inner_k_tiles // 2
    n_tile, k_tile, lane, word = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
    row, column = 8 * n_tile + lane // 4, 16 * inner_k_tiles * k_tile + 32 * word + 2 * (lane % 4)
    return sum(codes[row, column + 8 * (field % 4) + field // 4] << 4 * field for field in range(8)).int()


def test_tile_packed_int4():
    from torchao.quantization.utils import unpack_tinygemm_scales_and_zeros

    dense = torch.randn(20, 192, dtype=torch.bfloat16)
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch.object(torch.ops.aten, "_convert_weight_to_int4pack", side_effect=convert_to_tiles) as convert,
    ):
        weight = ao.Int4TilePackedTo4dTensor.from_hp(dense, [1, 64])
    pairs = convert.call_args.args[0]
    codes = torch.stack([pairs >> 4, pairs & 15], 2).view(24, -1, 64).double()
    scales, offsets = unpack_tinygemm_scales_and_zeros(weight.scale_and_zero)
    exact = ((codes - 8) * scales + offsets).flatten(1)[:20, :192]

    layer = holding(weight)
    repack_(layer)
    assert torch.equal(layer.weight.dequantize(torch.float64), exact)
    assert (exact - dense).abs().max() <= 0.55 * scales.max()


def test_quantised_activations_get_a_warning():
    model = quantized(ao.Int8DynamicActivationInt8WeightConfig(version=2, set_inductor_config=False))
    with pytest.warns(CutlassBackendWarning, match="layer '0' also quantises activations"):
        repack_(model)
    assert isinstance(model[0].weight, PackedWeight)


def test_activations_are_quantised_on_request():
    model = quantized(ao.Int8DynamicActivationInt8WeightConfig(version=2, set_inductor_config=False))
    x = torch.randn(4, model[0].in_features, dtype=model[0].weight.dtype)
    theirs = model[0](x)
    with pytest.raises(WeightError, match="layer '0': activations='fp8' needs fp8 weights"):
        repack_(model, activations="fp8")
    repack_(model, activations="int8")
    assert model[0].weight.activations == "int8"
    assert (model[0](x) - theirs).norm() < 0.02 * theirs.norm()


def test_a_dense_model_gets_a_warning():
    with pytest.warns(CutlassBackendWarning, match="most weights were skipped"):
        assert repack_(nn.Linear(8, 8)).converted == ()


def scaled_before(weight):
    weight.act_pre_scale = torch.ones(128)
    return weight


def not_finite(weight):
    weight.scale[3] = torch.nan
    return weight


def nf4(_):
    from torchao.quantization import to_nf4

    return to_nf4(torch.randn(128, 128))


@pytest.mark.parametrize(
    ("spoil", "kind", "text"),
    [
        (scaled_before, UnsupportedError, "this Int8Tensor has an act_pre_scale"),
        (not_finite, WeightError, "the scales are not finite"),
        (lambda weight: type(weight).from_hp(weight.dequantize(), ao.PerGroup(16)), WeightError, "groups of 16"),
        (nf4, UnsupportedError, "torchao's NF4Tensor is not supported"),
    ],
)
def test_a_refusal_names_the_layer_and_leaves_the_model(spoil, kind, text):
    model = quantized(int8())
    model[1] = holding(spoil(model[1].weight))
    before = list(model.parameters())
    with pytest.raises(kind, match=f"layer '1': {text}"):
        repack_(model)
    assert all(now is then for now, then in zip(model.parameters(), before, strict=True))


def test_a_field_from_a_later_torchao_is_refused(monkeypatch):
    model = quantized(int8())
    kind = type(model[1].weight)
    monkeypatch.setattr(kind, "optional_tensor_data_names", [*kind.optional_tensor_data_names, "rotation"])
    model[1].weight.rotation = torch.eye(128)
    with pytest.raises(UnsupportedError, match="layer '1': this Int8Tensor has an unknown field, rotation"):
        repack_(model)
