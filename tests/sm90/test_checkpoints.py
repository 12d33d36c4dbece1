"""Imported weights on our kernels. Each format costs a build, so there is one M and few formats."""

import pytest
import torch

from cutlass_backend import load_quantized
from cutlass_backend.weights.importers.torchao import unpack_tiles
from tests.gpu.checks import poisoned, randn
from tests.importers.folders import LAYER, SavedLayer, block_fp8_checkpoint, digest, llama


def assert_runs_on_our_kernel(layer, exact):
    """Each weight may be rounded to the dtype of the activations, and then the sum."""
    x = randn(4, exact.shape[1], dtype=layer.weight.dtype)
    layer(x)
    out, ours = poisoned(lambda: layer(x))
    assert len(ours) == 1
    expected = x.double() @ exact.t()
    allowed = torch.finfo(x.dtype).eps * (0.51 * expected.abs() + 3 * expected.abs().mean())
    assert ((out - expected).abs() <= allowed).all()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("awq", torch.float16), ("compressed_tensors_act_order", torch.float16), ("gptq_v1", torch.bfloat16)],
)
def test_a_saved_layer(name, dtype, tmp_path):
    saved = SavedLayer.read(name)
    layer = load_quantized(saved.inside().save(tmp_path), dtype=dtype, device="cuda").get_submodule(LAYER)
    assert digest(layer.weight.dequantize(torch.float16)) == saved.digest
    assert_runs_on_our_kernel(layer, layer.weight.dequantize(torch.float64))


@pytest.mark.filterwarnings("ignore:.*also quantises activations")
def test_a_sharded_fp8_model_generates(tmp_path):
    dense = llama(torch.bfloat16, intermediate_size=256, tie_word_embeddings=True)
    checkpoint, exact = block_fp8_checkpoint(dense)
    model = load_quantized(checkpoint.save(tmp_path, shards=2), device="cuda")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_runs_on_our_kernel(model.get_submodule(LAYER), exact[LAYER].cuda())

    prompts = torch.arange(3, 7, device="cuda").view(4, 1)  # so that every step has the M that was tuned above
    tokens, ours = poisoned(lambda: model.generate(prompts, min_new_tokens=3, max_new_tokens=3))
    assert tokens.shape == (4, 4) and len(ours) == 3 * len(exact)

    dense.double().load_state_dict({f"{name}.weight": weight for name, weight in exact.items()}, strict=False)
    expected = dense(prompts.cpu()).logits
    assert (model(prompts).logits.cpu() - expected).norm() < 0.03 * expected.norm()


def test_torchao_s_tiles_are_read_as_cuda_writes_them():
    codes = torch.randint(16, (24, 1024), dtype=torch.uint8, device="cuda")
    tiles = torch._convert_weight_to_int4pack(codes[:, 0::2] << 4 | codes[:, 1::2], 8)
    assert torch.equal(unpack_tiles(tiles), codes.to(torch.int8) - 8)
