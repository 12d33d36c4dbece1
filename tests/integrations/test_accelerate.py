"""Offloading and loading with the real accelerate."""

import pytest
import safetensors.torch
import torch

import cutlass_backend
from cutlass_backend.errors import FormatError, WeightError
from tests.integrations.models import converted, dense, tokens
from tests.weights import ALL_KINDS, convert_

accelerate = pytest.importorskip("accelerate")
X, CPU = tokens(), torch.device("cpu")
OFFLOADS = {
    "cpu": lambda model, _: accelerate.cpu_offload(model, CPU),
    "preloaded": lambda model, _: accelerate.cpu_offload(model, CPU, preload_module_classes=["Sequential"]),
    "disk": lambda model, folder: accelerate.disk_offload(model, folder, CPU),
    "device_map": lambda model, folder: accelerate.dispatch_model(
        model, {"0": "cpu", "1": "cpu", "2": "disk"}, main_device="cpu", offload_dir=folder
    ),
}


@pytest.mark.parametrize("kind", ALL_KINDS)
@pytest.mark.parametrize("how", OFFLOADS)
def test_an_offloaded_model_gives_the_same_output_and_can_come_back(kind, how, tmp_path):
    model = converted(kind)
    expected = model(X)
    OFFLOADS[how](model, tmp_path)
    assert model[2].weight.is_meta
    assert torch.equal(model(X), expected)
    assert torch.equal(model(X), expected)
    accelerate.hooks.remove_hook_from_submodules(model)
    assert torch.equal(model(X), expected)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_sizes_are_those_of_the_packed_weights(kind):
    model = converted(kind)
    sizes = accelerate.utils.compute_module_sizes(model)
    assert sizes["0"] == model[0].weight.packed_bytes + model[0].bias.nbytes
    assert accelerate.infer_auto_device_map(model, {"cpu": 2 * sizes[""]}) == {"": "cpu"}


@pytest.mark.parametrize("kind", ALL_KINDS)
@pytest.mark.parametrize("device_map", [{"": "cpu"}, {"0": "cpu", "1": "cpu", "2": "disk"}])
def test_a_checkpoint_is_loaded_into_an_empty_model(kind, device_map, tmp_path):
    saved = converted(kind)
    safetensors.torch.save_file(saved.state_dict(), path := str(tmp_path / "model.safetensors"), {"format": "pt"})
    model = convert_(dense(device="meta"), kind)
    accelerate.load_checkpoint_and_dispatch(model, path, device_map, offload_folder=tmp_path, dtype=torch.float32)
    assert torch.equal(model(X), saved(X))


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_a_checkpoint_of_another_format_with_the_same_shapes_is_refused(place, tmp_path):
    safetensors.torch.save_file(
        converted("fp8").state_dict(), path := str(tmp_path / "m.safetensors"), {"format": "pt"}
    )
    model = dense(device="meta")
    cutlass_backend.quantize_(model, "int8", filter_fn=lambda _, name: name == "2")
    cutlass_backend.quantize_(model, "fp8", filter_fn=lambda _, name: name == "0")
    with pytest.raises(FormatError, match=r"layer '2'.*int8.*stored one.*fp8"):
        accelerate.load_checkpoint_and_dispatch(
            model, path, {"0": "cpu", "1": "cpu", "2": place}, offload_folder=tmp_path
        )


def test_layers_with_hooks_can_be_converted_both_ways():
    model, expected = dense(), converted("int4")(X)
    accelerate.hooks.add_hook_to_module(model[0], accelerate.hooks.AlignDevicesHook(CPU))
    convert_(model, "int4")
    assert torch.equal(model(X), expected)
    cutlass_backend.dequantize_(model)
    torch.testing.assert_close(model(X), expected)


def test_converting_an_offloaded_model_is_refused():
    model = accelerate.cpu_offload(dense(), CPU)
    with pytest.raises(WeightError, match="layer '0': accelerate has offloaded it"):
        cutlass_backend.quantize_(model, "int8")
    assert torch.equal(model(X), dense()(X))


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_converting_while_weights_are_made_empty(kind):
    with accelerate.init_empty_weights():
        model = convert_(torch.nn.Sequential(torch.nn.Linear(256, 256)), kind)
    model.load_state_dict(converted(kind)[:1].state_dict(), assign=True)
    assert torch.equal(model(X), converted(kind)[0](X))
