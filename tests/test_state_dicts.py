"""A converted layer's state dict is its own memory, as a dense layer's is, and a load never moves that memory."""

import copy
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from cutlass_backend import CutlassBackendWarning, load_quantized
from cutlass_backend.errors import FormatError
from cutlass_backend.weights.convert import install
from cutlass_backend.weights.packed import PackedWeight
from tests.weights import ALL_KINDS, convert_, mlp, quantized_mlp, random_weight

X = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
OLD = Path(__file__).parent / "fixtures" / "versions_1_and_2"  # never regenerate: it stands for what users have saved
each_kind = pytest.mark.parametrize("kind", ALL_KINDS)
each_kind_with_scales = pytest.mark.parametrize("kind", [kind for kind in ALL_KINDS if kind != "2:4"])
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
    torch.compiler.reset()


def converted(kind, dtype=torch.float32):
    return convert_(mlp().to(dtype), kind)


def storage(model):
    """What a CUDA graph of the model depends on."""
    return [(part.data_ptr(), part.dtype) for layer in model[::2] for part in layer.weight.parts.values()]


def values(layer):
    return layer.weight.to_dense(torch.float32)


def load_in_place(model, source, folder):
    checkpoint.save(source.state_dict(), checkpoint_id=folder)
    state = model.state_dict()
    checkpoint.load(state, checkpoint_id=folder)
    return state


def layer_with(weight):
    layer = nn.Linear(1, 1, bias=False)
    install(weight, [layer])
    return layer


@each_kind
def test_a_distributed_checkpoint_loads_in_place(kind, tmp_path):
    model, other = converted(kind), converted(kind)
    before = storage(model)
    state = load_in_place(model, other, tmp_path)
    assert all(type(x) is torch.Tensor for x in state.values())
    assert torch.equal(model(X), other(X))
    model.load_state_dict(state)
    assert torch.equal(model(X), other(X)) and storage(model) == before


@each_kind
def test_a_state_dict_follows_later_loads(kind):
    model, other = converted(kind), converted(kind)
    state, snapshot, first = model.state_dict(), copy.deepcopy(model.state_dict()), model(X)
    model.load_state_dict(other.state_dict())
    model.load_state_dict(state)
    assert torch.equal(model(X), other(X))
    model.load_state_dict(snapshot)
    assert torch.equal(model(X), first)


@each_kind
def test_assigning_shares_every_part(kind):
    model, twin, other = (converted(kind) for _ in range(3))
    twin.load_state_dict(model.state_dict(), assign=True)
    model.load_state_dict(other.state_dict())
    assert torch.equal(twin(X), other(X))


@each_kind
def test_torchs_distributed_state_dict_makes_a_round_trip(kind):
    model, other = converted(kind), converted(kind)
    set_model_state_dict(model, get_model_state_dict(other))
    assert torch.equal(model(X), other(X))


@each_kind
def test_a_compiled_model_sees_loads(kind, tmp_path):
    model, other, third = (converted(kind) for _ in range(3))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        compiled(X)
        model.load_state_dict(other.state_dict())
        assert torch.equal(compiled(X), other(X))
        load_in_place(model, third, tmp_path)
        assert torch.equal(compiled(X), third(X))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_loading_in_place_casts_two_of_four_values(dtype, tmp_path):
    model, other = converted("2:4"), converted("2:4", dtype)
    model.load_state_dict(load_in_place(model, other, tmp_path))
    assert torch.equal(model(X), other.float()(X))


def test_loading_in_place_ignores_the_dtype_of_a_quantised_model(tmp_path):
    model, other = converted("int4"), converted("int4").double()
    state = load_in_place(model, other, tmp_path)
    assert torch.equal(model(X), other.float()(X))
    assert b"float32" in bytes(state["0.weight"].tolist())


@pytest.mark.parametrize(("kind", "saved"), [(a, b) for a in ALL_KINDS for b in ALL_KINDS if a != b])
def test_a_distributed_checkpoint_of_another_kind_is_refused(kind, saved, tmp_path):
    model = converted(kind)
    before = model(X)
    with pytest.raises(checkpoint.CheckpointException, match=r"Size mismatch|Missing key"):
        load_in_place(model, converted(saved), tmp_path)
    assert torch.equal(model(X), before)


def test_a_distributed_checkpoint_of_another_group_size_is_refused(tmp_path):
    model, other = (layer_with(random_weight(8, 128, group_size=size)[0]) for size in (32, 64))
    with pytest.raises(checkpoint.CheckpointException, match="Size mismatch"):
        load_in_place(model, other, tmp_path)


# The tensors of each pair have the same shapes, headers included, so the loader sees nothing wrong.
LOOKALIKES = {
    "codes": ({"fp8": True, "dtype": torch.bfloat16}, {}),
    "zero points": ({"dtype": torch.bfloat16}, {"zeros": "points"}),
    "order": ({}, {"shuffled": True, "dtype": torch.bfloat16}),
    "K": ({}, {"k": 62}),
}


@pytest.mark.parametrize("difference", LOOKALIKES)
def test_a_weight_overwritten_with_another_format_cannot_be_used(difference, tmp_path):
    model, other = (layer_with(random_weight(**{"n": 8, "k": 64} | how)[0]) for how in LOOKALIKES[difference])
    x, snapshot = X.to(model.weight.dtype), copy.deepcopy(model.state_dict())
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    before = compiled(x)
    state = load_in_place(model, other, tmp_path)

    for use in (lambda m: m(x), values, nn.Module.state_dict, nn.Module.double, copy.deepcopy, pickle.dumps):
        with pytest.raises(FormatError, match="overwritten in place"):
            use(model)
    with pytest.raises(RuntimeError, match="overwritten in place"):
        compiled(x)
    with pytest.raises(FormatError):
        model.load_state_dict(state)
    model.load_state_dict(snapshot)
    assert torch.equal(model(x), before)


@each_kind
def test_every_kind_notices_a_header_that_is_not_its_own(kind):
    model = converted(kind)
    model.state_dict()["2.weight"].zero_()
    with pytest.raises(FormatError, match=r"'2\.weight' .* overwritten in place"):
        model(X)


@each_kind_with_scales
def test_scales_that_must_be_rounded_are_loaded_in_place_with_a_warning(kind):
    model, other = converted(kind, torch.bfloat16), converted(kind, torch.float16)
    before, state = storage(model), other.state_dict()
    with pytest.warns(CutlassBackendWarning, match="rounds the saved scales.*assign=True"):
        model.load_state_dict(state)
    assert storage(model) == before
    torch.testing.assert_close(values(model[0]), values(other[0]), rtol=2**-8, atol=0)
    model.load_state_dict(state, assign=True)
    assert torch.equal(values(model[0]), values(other[0]))


@each_kind_with_scales
def test_scales_that_fit_another_dtype_are_loaded_exactly(kind):
    model, other = converted(kind, torch.float16), converted(kind, torch.bfloat16)
    before = storage(model)
    model.load_state_dict(other.state_dict())
    assert storage(model) == before and torch.equal(values(model[0]), values(other[0]))


@each_kind_with_scales
@pytest.mark.parametrize("scale", [1e6, 1e-9])
def test_scales_that_overflow_or_vanish_change_no_layer(kind, scale):
    model, state = converted(kind, torch.float16), converted(kind, torch.bfloat16).state_dict()
    state["2.weight.scales"][0, 3] = scale
    before = storage(model), model(X.half())
    with pytest.raises(FormatError, match=r"layer '2': its scales are torch.float16, which cannot hold .*assign=True"):
        model.load_state_dict(state)
    assert storage(model) == before[0] and torch.equal(model(X.half()), before[1])


def test_offsets_are_cast_with_the_scales():
    def layer(dtype, offset):
        scales, offsets = torch.ones(8, dtype=dtype), torch.full((8,), offset, dtype=dtype)
        codes = torch.ones(8, 64, dtype=torch.int8)
        return layer_with(PackedWeight.from_codes(codes, scales, offsets=offsets, dtype=torch.float32))

    model = layer(torch.float16, 0)
    model.load_state_dict(layer(torch.float32, 2).state_dict())
    with pytest.raises(FormatError, match=r"its offsets are torch\.float16"):
        model.load_state_dict(layer(torch.float32, 1e6).state_dict())
    assert (values(model) == 3).all()


def test_a_last_layer_of_another_format_changes_no_layer():
    model = nn.ModuleDict({"inner": converted("int4")})
    state = quantized_mlp("int4", group_size=32).state_dict(prefix="inner.")
    state |= quantized_mlp("int4", group_size=-1)[2].state_dict(prefix="inner.2.")
    before = model.inner(X)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with pytest.raises(FormatError, match=r"layer 'inner\.2': .*per channel"):
            each.load_state_dict(state)
        assert torch.equal(each.inner(X), before)


def test_a_transposed_weight_is_still_transposed_when_assigned():
    model, other = layer_with(random_weight(64, 64)[0].t()), layer_with(random_weight(64, 64)[0])
    other.load_state_dict(model.state_dict(), assign=True)
    assert torch.equal(values(other), values(model))


@pytest.fixture
def old_values():
    return safetensors.torch.load_file(OLD / "values.safetensors")


def model_like_old(kinds=ALL_KINDS):
    return nn.ModuleDict({kind: convert_(nn.Linear(160, 5, bias=False, dtype=torch.bfloat16), kind) for kind in kinds})


def assert_holds(model, expected):
    assert len(model) and all(torch.equal(values(layer), expected[kind]) for kind, layer in model.items())


@pytest.mark.parametrize("assign", [False, True])
def test_an_old_state_dict_loads(assign, old_values):
    model = model_like_old()
    model.load_state_dict(safetensors.torch.load_file(OLD / "state_dict.safetensors"), assign=assign)
    assert_holds(model, old_values)


def test_an_old_pickled_model_loads_and_saves_again(old_values):
    model, other = torch.load(OLD / "model.pt", weights_only=False), model_like_old()
    other.load_state_dict(model.state_dict())
    assert_holds(other, old_values)


def test_an_old_file_with_a_shared_weight_loads(old_values):
    model = nn.Sequential(*(nn.Linear(160, 5, bias=False, dtype=torch.bfloat16) for _ in range(2)))
    model[1].weight = model[0].weight
    missing, unexpected = safetensors.torch.load_model(convert_(model, "2:4"), OLD / "shared.safetensors")
    assert not missing and not unexpected and torch.equal(values(model[1]), old_values["shared"])


def test_an_old_pretrained_folder_loads(old_values):
    pytest.importorskip("transformers")
    model = load_quantized(OLD / "pretrained")
    layers = {name: layer for name, layer in model.named_modules() if name.endswith("_proj")}
    assert len(layers) == len(ALL_KINDS)
    assert_holds(layers, old_values)


def test_an_old_distributed_checkpoint_of_quantised_layers_loads_in_place(old_values):
    model = model_like_old([kind for kind in ALL_KINDS if "2:4" not in kind])
    checkpoint.load(model.state_dict(), checkpoint_id=OLD / "distributed")
    assert_holds(model, old_values)


@pytest.mark.parametrize("kind", ["2:4", "fp8 2:4"])
@pytest.mark.parametrize("partial", [False, True])
def test_an_old_distributed_checkpoint_of_two_of_four_layers_is_refused(kind, partial):
    model, planner = model_like_old([kind]), checkpoint.DefaultLoadPlanner(allow_partial_load=partial)
    before = {kind: values(model[kind])}
    with pytest.raises(checkpoint.CheckpointException, match="Size mismatch"):
        checkpoint.load(model.state_dict(), checkpoint_id=OLD / "distributed", planner=planner)
    assert_holds(model, before)


def test_an_old_distributed_checkpoint_loads_once_converted(old_values, tmp_path):
    model = model_like_old()
    dcp_to_torch_save(OLD / "distributed", tmp_path / "state.pt")
    model.load_state_dict(torch.load(tmp_path / "state.pt"))
    assert_holds(model, old_values)
