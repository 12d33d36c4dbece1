"""Hub names, device maps and attention implementations, in each of the ways to load a converted model."""

import shutil
from functools import partial

import huggingface_hub
import pytest
import torch

from cutlass_backend import CutlassConfig, load_quantized, quantize_, sparsify_
from cutlass_backend.errors import FormatError, SpecError
from tests.importers.folders import block_fp8_checkpoint
from tests.integrations.pretrained import assert_same, llama, load, output, packed, saved

pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("ignore:.*(also quantises activations|most weights were skipped|offloaded)")


@pytest.fixture(scope="module", params=["CutlassConfig", "from_pretrained", "load_quantized", "imported"])
def way(request, tmp_path_factory):
    """A loader, its folder, and the model that it should give."""
    folder, model = tmp_path_factory.mktemp("model"), llama(tied=True, num_hidden_layers=2, attention_bias=True)
    if request.param == "imported":
        return load_quantized, folder, load_quantized(block_fp8_checkpoint(model)[0].save(folder))
    if request.param == "CutlassConfig":
        saved(model, folder)
        quantize_(model, "int4")
        return partial(load, quantization_config=CutlassConfig("int4", modules_to_not_convert=[])), folder, model
    sparsify_(model.model.layers[0], prune=True)
    quantize_(model.model.layers[1], "fp8")
    quantize_(model.lm_head, "int4")
    return load if request.param == "from_pretrained" else load_quantized, saved(model, folder), model


def test_a_hub_name(way, tmp_path):
    loader, folder, expected = way
    repository, commit = tmp_path / "models--owner--model", "a" * 40
    shutil.copytree(folder, repository / "snapshots" / commit / "inner")
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    where = {"cache_dir": tmp_path, "revision": "v2", "subfolder": "inner", "local_files_only": True, "token": False}
    assert_same(loader("owner/model", **where), expected)


def test_attn_implementation(way):
    loader, folder, expected = way
    model = loader(folder, attn_implementation="eager", device_map="cpu")
    assert model.config._attn_implementation == "eager"
    torch.testing.assert_close(output(model), output(expected))


@pytest.mark.parametrize(
    "on_disk", [["model.layers.1"], ["model.layers.0", "lm_head"], ["model.embed_tokens"]], ids=str
)
def test_offloading_to_disk(on_disk, way, tmp_path):
    loader, folder, expected = way
    names = ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head"]
    if "lm_head" not in packed(expected):  # a tied pair goes to one device
        on_disk = {*on_disk, names[0], names[-1]} if {names[0], names[-1]} & {*on_disk} else on_disk
    device_map = {name: "disk" if name in on_disk else "cpu" for name in names}
    model = loader(folder, device_map=device_map, offload_folder=tmp_path / "offload")
    assert packed(model) == packed(expected)
    assert torch.equal(output(model), output(expected))
    assert all(x.is_meta for name in on_disk for x in model.get_submodule(name).parameters())
    assert_same(load(saved(model, tmp_path / "again")), expected)


@pytest.mark.parametrize("share", [1.6, 0.9])
def test_an_automatic_map_counts_packed_bytes(share, way, tmp_path):
    loader, folder, expected = way
    limit = int(share * expected.get_memory_footprint())  # transformers keeps room for the largest block
    assert limit < 4 * expected.num_parameters()
    model = loader(folder, device_map="auto", max_memory={"cpu": limit}, offload_folder=tmp_path)
    assert any(x.is_meta for x in model.parameters()) == (share < 1)
    assert torch.equal(output(model), output(expected))


def test_load_quantized_s_wrong_options(tmp_path):
    with pytest.raises(SpecError, match="does not take variant"):
        load_quantized(tmp_path, variant="fp16")
    with pytest.raises(SpecError, match="not both"):
        load_quantized(tmp_path, device="cpu", device_map="auto")
    with pytest.raises(FormatError, match="owner/model is not a folder, and cannot be had from the Hub"):
        load_quantized("owner/model", cache_dir=tmp_path, local_files_only=True)


def test_only_the_files_that_are_read_are_downloaded(tmp_path, monkeypatch):
    quantize_(model := llama(), "int8")
    saved(model, tmp_path / "int8")
    listed = ["config.json", "int8/config.json", "int8/model.safetensors", "int8/model.bin", "int8/old/a.safetensors"]

    def download(name, **patterns):
        assert list(huggingface_hub.utils.filter_repo_objects(listed, **patterns)) == listed[1:3]
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert_same(load_quantized("owner/model", subfolder="int8"), model)
