"""FP8 linear layers with a scale for each 128x128 block of the weight, and for each 128 values of a token."""

import copy
import json

import pytest
import torch
from torch import nn

from cutlass_backend import quantize_, sparsify_
from cutlass_backend.errors import FormatError, WeightError
from cutlass_backend.weights import saving
from cutlass_backend.weights.packed import PackedWeight
from tests.weights import layer_of, untied_tokens

BLOCKS = ("fp8", 128, "fp8")


def blocked(n=200, k=256):
    torch.manual_seed(0)
    layer = nn.Linear(k, n)
    layer.weight.data[:128, :128] *= 1000
    layer.weight.data[128:, 128:] = 0
    dense = layer.weight.detach().clone()
    quantize_(layer, *BLOCKS)
    return layer.requires_grad_(False), dense


def grouped_tokens(m, k):
    """Each group has a magnitude of its own. Also the values that they round to, in float64."""
    groups = untied_tokens("fp8", m, -(-k // 128), 128)
    scales = groups.double().abs().amax(2, keepdim=True) / 448
    return groups.flatten(1)[:, :k], ((groups / scales).to(torch.float8_e4m3fn).double() * scales).flatten(1)[:, :k]


def test_each_block_has_its_own_scale():
    layer, dense = blocked()
    assert layer.weight.scales.shape == (2, 2)
    assert layer.weight.scales[1, 0] == dense[128:, :128].abs().max() / 448
    steps = layer.weight.scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:200] * 2**-10
    assert ((layer.weight.dequantize() - dense).abs() <= dense.abs() / 16 + steps).all()


@pytest.mark.parametrize("k", [256, 200])
def test_results_and_gradients(k):
    codes, scales = torch.randn(200, k).to(torch.float8_e4m3fn), torch.rand(2, 2).repeat_interleave(128, 0)[:200]
    weight = PackedWeight.from_codes(codes, scales, group_size=128, dtype=torch.float32)
    layer, (x, rounded) = layer_of(weight.with_activations(weight.format.dtype)), grouped_tokens(5, k)
    compiled = torch.compile(lambda x: layer(x), backend="aot_eager", fullgraph=True)
    exact, grad = weight.dequantize(torch.float64), torch.randn(5, 200)
    wanted = nn.functional.linear(rounded, exact, layer.bias.double()).float()
    for call in (layer, compiled, torch.func.vmap(layer)):
        torch.testing.assert_close(call(x.detach()), wanted, rtol=1e-4, atol=1e-3)
        (found,) = torch.autograd.grad(call(x.requires_grad_()), x, grad)
        torch.testing.assert_close(found, (grad.double() @ exact).float(), rtol=1e-4, atol=1e-4)


def test_it_is_saved_in_version_4():
    (layer, _), x = blocked(), torch.randn(3, 256)
    text, parts = layer.weight.saved()
    assert json.loads(text) == {
        "version": 4,
        "shape": [200, 256],
        "dtype": "float32",
        "codes": "fp8",
        "scales": "fp32",
        "activations": "fp8",
        "block": [128, 128],
    }
    other = copy.deepcopy(layer)
    other.weight_scales.zero_()
    other.load_state_dict(layer.state_dict())
    assert torch.equal(other(x), layer(x))
    with pytest.raises(FormatError, match="header is damaged"):
        saving.restore(text.replace("[128, 128]", "[64, 128]"), parts)
    quantize_(per_channel := nn.Linear(256, 200), "fp8", activations="fp8")
    with pytest.raises(FormatError, match=r"the one to be loaded is fp8 .* in 128x128 blocks"):
        per_channel.load_state_dict(layer.state_dict())


def test_layers_that_cannot_have_blocks_are_refused():
    with pytest.raises(WeightError, match="group_size=128 does not divide its K of 192"):
        quantize_(nn.Linear(192, 8), *BLOCKS)
    with pytest.raises(WeightError, match="one scale per channel"):
        quantize_(nn.Linear(256, 8), "int8", 128, "int8")
    sparsify_(layer := nn.Linear(256, 8), prune=True)
    with pytest.raises(WeightError, match="only fp8 without 2:4"):
        quantize_(layer, *BLOCKS)


@pytest.mark.parametrize(("rows", "kept"), [(150, 150), (300, 128)])
def test_a_resized_head_keeps_its_whole_blocks(rows, kept):
    from tests.integrations.pretrained import llama

    quantize_(model := llama(vocab_size=200), *BLOCKS)
    before = model.lm_head.weight.dequantize()
    model.resize_token_embeddings(rows, mean_resizing=False)
    after = model.lm_head.weight
    assert after.describe() == f"fp8 [{rows}, 128] in 128x128 blocks for fp8 activations"
    assert torch.equal(after.dequantize()[:kept], before[:kept])
    torch.testing.assert_close(after.dequantize()[:150], before[:150], rtol=1 / 8, atol=1e-5)
