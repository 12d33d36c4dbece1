"""A transformers model's own methods, once it is converted."""

import pickle

import pytest
import torch
import transformers

from cutlass_backend import CutlassBackendWarning, CutlassConfig, dequantize_, quantize_, sparsify_
from cutlass_backend.integrations.transformers import install as install_patches
from cutlass_backend.weights.convert import install
from cutlass_backend.weights.packed import PackedWeight
from tests.integrations.pretrained import assert_same, build, llama, load, output, packed, saved
from tests.weights import scale_

pytestmark = pytest.mark.filterwarnings("ignore:.*most weights were skipped")


def imported(head, bits, group_size, zeros=None, **more):
    """Formats that only other libraries make."""
    groups = 96, -(-128 // group_size)
    codes, scales = torch.randint(-8, 8, (96, 128), dtype=torch.int8), torch.rand(groups) / 100
    more |= {zeros: torch.randint(-8, 8, groups).float()} if zeros else {}
    install(
        PackedWeight.from_codes(codes, scales, dtype=torch.float32, bits=bits, group_size=group_size, **more), [head]
    )


HEADS = {
    "int4": lambda head: quantize_(head, "int4", 32),
    "fp8": lambda head: quantize_(head, "fp8"),
    "w8a8": lambda head: quantize_(head, "int8", activations="int8"),
    "2:4": lambda head: sparsify_(head, prune=True),
    "fp8 2:4": lambda head: scale_(head, "fp8 2:4"),
    "symmetric and permuted": lambda head: imported(head, 4, 64, order=torch.randperm(128)),
    "offsets": lambda head: imported(head, 4, 96, "offsets"),
    "int8 with zero points": lambda head: imported(head, 8, 128, "points"),
}


@pytest.mark.parametrize("kind", HEADS)
@pytest.mark.parametrize(("tied", "size"), [(True, 163), (False, 163), (True, 45)])
def test_resizing_keeps_the_rows_of_a_converted_head(kind, tied, size, tmp_path):
    model = llama(tied=tied)
    HEADS[kind](model.lm_head)
    old, kept = model.lm_head.weight.to_dense(), min(size, 96)
    model.resize_token_embeddings(size, mean_resizing=False)
    new = model.lm_head.weight.to_dense()
    assert packed(model) == ["lm_head"] and output(model).shape == (1, 4, size)
    assert torch.equal(new[:kept], old[:kept]) and new[kept:].any(1).all()
    if tied:
        rows = model.model.embed_tokens.weight[kept:]
        assert (new[kept:] - rows).norm() <= (0.45 if "2:4" in kind else 0.15) * rows.norm()
    assert_same(load(saved(model, tmp_path)), model)


def test_new_rows_start_at_the_mean_and_a_bias_is_kept():
    model = llama()
    bias = model.lm_head.bias = torch.nn.Parameter(torch.randn(96))
    quantize_(model, "int8")
    mean = model.lm_head.weight.to_dense().mean(0)
    model.resize_token_embeddings(97, pad_to_multiple_of=8)
    torch.testing.assert_close(model.lm_head.weight.to_dense()[96:], mean.expand(8, -1), atol=1e-4, rtol=0)
    assert torch.equal(model.lm_head.bias[:96], bias)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "BertForMaskedLM"])  # the second ties by patterns
def test_tie_weights_leaves_a_converted_head(name):
    quantize_(model := build(name, tie_word_embeddings=True), "int4")
    before = output(model)
    model.tie_weights()
    model.resize_token_embeddings(96)
    assert isinstance(model.get_output_embeddings().weight, PackedWeight) and torch.equal(output(model), before)


@pytest.mark.parametrize("kind", ["int4", "2:4"])
def test_sizes(kind):
    model = llama()
    count, without_table, footprint = (
        model.num_parameters(),
        model.num_parameters(exclude_embeddings=True),
        model.get_memory_footprint(),
    )
    report = HEADS[kind](model)
    assert (model.num_parameters(), model.num_parameters(exclude_embeddings=True)) == (count, without_table)
    assert model.num_parameters(only_trainable=True) == count - report.converted_bytes // 4
    assert model.get_memory_footprint() == footprint - report.converted_bytes + report.packed_bytes


def test_casts_and_dequantize(tmp_path):
    model = load(saved(expected := llama(), tmp_path), quantization_config=CutlassConfig("int4"))
    quantize_(expected.model, "int4")
    for cast in (lambda x: x.half(), lambda x: x.to("cpu", torch.bfloat16), lambda x: x.float()):
        assert_same(cast(model), cast(expected))
    assert model.is_quantized and model.dequantize(torch.bfloat16) is model
    assert {x.dtype for x in model.parameters()} == {torch.bfloat16}
    assert not any(hasattr(x, name) for x in (model, model.config) for name in ("is_quantized", "quantization_config"))


def test_a_release_that_lacks_a_method_costs_one_warning(monkeypatch):
    monkeypatch.delattr(transformers.PreTrainedModel, "_finalize_model_loading")
    with pytest.warns(CutlassBackendWarning, match="cannot load converted models.*_finalize_model_loading is missing"):
        install_patches(transformers.modeling_utils)


def test_a_head_that_is_dense_again_is_not_tied_again():
    model = llama(tie_word_embeddings=True)
    quantize_(model, "int4", 32)
    dequantize_(model.lm_head)
    expected = output(model)
    model.tie_weights()
    model.resize_token_embeddings(model.config.vocab_size)
    assert torch.equal(output(model), expected)


def test_a_layer_that_was_given_a_packed_weight_is_saved(tmp_path):
    model, donor = llama(), llama()
    quantize_(donor, "int8")
    model.lm_head.weight = donor.lm_head.weight
    model.save_pretrained(tmp_path)
    assert torch.equal(output(load(tmp_path)), output(model))


def test_patched_methods_can_still_be_pickled():
    assert pickle.loads(pickle.dumps(llama().num_parameters))() == llama().num_parameters()
