"""`sparsify_`, and saving what it makes."""

from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune as torch_prune
from torch.sparse import SparseSemiStructuredTensorCUSPARSELT, SparseSemiStructuredTensorCUTLASS
from torch.sparse._semi_structured_conversions import sparse_semi_structured_from_dense_cutlass

from cutlass_backend import CutlassBackendWarning, quantize_, sparsify_
from cutlass_backend.errors import FormatError, SpecError, WeightError
from tests.test_quantize import PeakMemory, X, through_safetensors, through_torch, with_header
from tests.weights import (
    convert_,
    dense_twin,
    layer_of,
    mlp,
    quantized_mlp,
    sparse_layer,
    sparse_mlp,
    stack,
    two_of_four,
)

FIXTURES = Path(__file__).parent / "fixtures" / "sparse"
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of SparseSemiStructuredTensor")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("prune", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("n", "k"), [(1, 1), (3, 2), (13, 7), (65, 129), (256, 448), (300, 510)])
def test_a_two_of_four_weight_keeps_its_values(n, k, dtype, prune):
    dense, x = two_of_four(n, k, dtype), torch.randn(48, k, dtype=dtype)
    layer = sparse_layer(dense, prune=prune)
    assert (layer.weight.shape, layer.weight.dtype) == (dense.shape, dtype)
    assert torch.equal(layer.weight.to_dense(), dense)
    assert layer.weight.operands()[0].stride(1) % 8 == 0
    torch.testing.assert_close(layer(x), functional.linear(x, dense, layer.bias))


def test_extreme_values_and_strided_weights_are_kept():
    dense = torch.tensor([[0, torch.inf, 1e-40, 0], [torch.nan, 0, 0, -torch.inf]]).bfloat16().t().contiguous().t()
    torch.testing.assert_close(sparse_layer(dense).weight.to_dense(), dense, rtol=0, atol=0, equal_nan=True)


def test_pruning_keeps_the_two_largest_and_the_earlier_of_equals():
    dense = torch.tensor([[1, -4, 3, 2, -1, 2, -3], [5, -5, 5, 5, 7, 8, torch.nan]])
    expected = torch.tensor([[0, -4, 3, 0, 0, 2, -3], [5, -5, 0, 0, 0, 8, torch.nan]])
    pruned = sparse_layer(dense, prune=True).weight.to_dense()
    torch.testing.assert_close(pruned, expected, rtol=0, atol=0, equal_nan=True)


def test_three_non_zeros_are_named_and_change_nothing():
    model = nn.Sequential(*(layer_of(two_of_four(448, 448)) for _ in range(2)))
    model[1].weight[400, 20:24] = torch.tensor([1, 0, 1e-30, 1])
    before = [(x, x.clone()) for x in model.parameters()]
    with pytest.raises(WeightError, match=r"layer '1': .*row 400 has 3 non-zeros .* column 20; pass prune=True"):
        sparsify_(model)
    assert all(now is x and torch.equal(x, old) for now, (x, old) in zip(model.parameters(), before, strict=True))


@pytest.mark.parametrize(
    ("spoil", "how", "error", "message"),
    [
        (None, ("yes",), SpecError, "prune must be of type bool"),
        (None, (True, "2"), SpecError, "filter_fn must be a function"),
        (nn.Module.double, (True,), WeightError, "layer '2': its weight is torch.float64"),
        (lambda layer: torch_prune.identity(layer, "weight"), (True,), WeightError, "layer '2': .* is computed"),
        (lambda layer: sparsify_(layer, True), (True,), WeightError, "layer '2': it is already 2:4; start from"),
        (lambda layer: quantize_(layer, "fp8"), (True,), WeightError, "layer '2': .*both quantised and 2:4"),
    ],
)
def test_bad_input_is_refused_before_any_change(spoil, how, error, message):
    model = mlp()
    first = model[0].weight
    if spoil:
        spoil(model[2])
    with pytest.raises(error, match=message):
        sparsify_(model, *how)
    assert model[0].weight is first


def test_a_model_may_hold_both_kinds_but_a_layer_may_not():
    model = mlp()
    sparsify_(model[0], prune=True)
    with pytest.raises(WeightError, match=r"layer '0': it is already 2:4, and a weight is both"):
        quantize_(model, "fp8")
    assert quantize_(model, "fp8", filter_fn=lambda _, name: name == "2").skipped == ()
    torch.testing.assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(X), dense_twin(model)(X))


def test_skipping_most_of_a_model_warns_at_the_caller():
    with pytest.warns(CutlassBackendWarning, match=r"most weights were skipped.*largest are 0\.weight") as caught:
        report = sparsify_(mlp(), True, lambda _, name: name == "2")
    assert caught[0].filename == __file__ and report.converted == ("2",)


def held_by_cutlass(dense, tiled=False):
    """Torch's own constructors need a GPU. `tiled` shapes the metadata as `prune_dense_static_sort` does."""
    n, k = dense.shape
    padded = functional.pad(dense, (0, -k % 128, 0, -n % 64)) if tiled else dense
    values, meta = sparse_semi_structured_from_dense_cutlass(padded)
    meta = meta.view(-1, len(padded), 2).permute(1, 2, 0) if tiled else meta
    return SparseSemiStructuredTensorCUTLASS(dense.shape, values, meta, None, None, None)


@pytest.fixture
def held_by_cusparselt(monkeypatch):
    """With a dense product in the place of the library's."""
    monkeypatch.setattr(torch, "_cslt_sparse_mm", lambda packed, b, **_: packed @ b)
    return lambda dense: SparseSemiStructuredTensorCUSPARSELT(dense.shape, dense, None, None, None, None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("n", "k"), [(32, 64), (96, 448), (256, 1216)])
def test_torchs_sparse_tensors_keep_their_values(n, k, dtype, held_by_cusparselt):
    dense = two_of_four(n, k, dtype)
    for held in (held_by_cutlass(dense), held_by_cutlass(dense, tiled=True), held_by_cusparselt(dense)):
        with torch.autocast("cpu", torch.bfloat16):
            layer = sparse_layer(held)
        assert torch.equal(layer.weight.to_dense(), dense)


def test_torchs_fp32_tensor_keeps_one_of_two():
    dense = torch.randn(32, 160) * torch.eye(2)[torch.randint(2, (32, 80))].flatten(1)
    assert torch.equal(sparse_layer(held_by_cutlass(dense)).weight.to_dense(), dense)


def test_torchs_tensors_that_cannot_be_read_are_refused(held_by_cusparselt):
    dense = two_of_four(64, 64, torch.float16)
    with pytest.raises(WeightError, match="not 2:4 along K"):
        sparse_layer(held_by_cutlass(dense).t())
    dense[5, :4] = torch.tensor([0, 0, torch.inf, 0])
    with pytest.raises(WeightError, match="row 5 of its weight is not finite"):
        sparse_layer(held_by_cusparselt(dense))


@pytest.mark.parametrize(("source", "layers"), [("pruned", 2.5), ("dense", 2.5), ("cutlass", 3.5)])
def test_conversion_frees_each_layer_as_it_goes(source, layers):
    hold = held_by_cutlass if source == "cutlass" else torch.clone
    model = nn.Sequential(*(layer_of(hold(two_of_four(768, 768, torch.bfloat16)), bias=False) for _ in range(6)))
    with PeakMemory(x.packed if source == "cutlass" else x for x in model.parameters()) as memory:
        report = sparsify_(model, prune=source == "pruned")
    assert 0 < memory.peak - memory.start < layers * report.converted_bytes / 6
    assert memory.now() == report.packed_bytes <= 0.57 * report.converted_bytes


def test_a_shared_weight_stays_shared_and_a_tied_embedding_stays_dense(tmp_path):
    model, other = stack(3, 64), stack(3, 64)
    for each in (other, model):
        each[1] = nn.Embedding(64, 64)
        each[2].weight = each[1].weight = each[0].weight
        table = each[1].weight.detach().clone()
        report = sparsify_(each, prune=True)
    assert report.converted_bytes == 2 * 64 * 64 and torch.equal(model[1].weight, table)
    safetensors.torch.save_model(model, tmp_path / "model")
    safetensors.torch.load_model(other, tmp_path / "model")
    assert other.half()[2].weight is other[0].weight
    assert torch.equal(other[2](X.half()), model.half()[2](X.half()))


def test_gradients_pass_through_layers_converted_in_inference_mode():
    model, x = mlp(), X.clone().requires_grad_()
    with torch.inference_mode():
        sparsify_(model, prune=True)
    torch.testing.assert_close(*(torch.autograd.grad(m(x).square().sum(), x) for m in (model, dense_twin(model))))


@pytest.mark.parametrize("through", [through_torch, through_safetensors])
def test_a_state_dict_is_copied_or_assigned(through, tmp_path):
    model, copied, wider = sparse_mlp(), sparse_mlp(), sparse_mlp().double()
    with torch.device("meta"):
        assigned, emptied = mlp(), mlp()
    sparsify_(assigned)
    sparsify_(emptied)
    state = through(model.state_dict(), tmp_path / "state")
    assert list(assigned.state_dict()) == list(model.state_dict()) and "0.weight.metadata" in state

    addresses = [part.data_ptr() for part in copied[0].weight.parts.values()]  # which a CUDA graph may hold
    for each in (copied, wider, emptied.to_empty(device="cpu")):
        each.load_state_dict(state)
    assigned.load_state_dict(state, assign=True)
    assert all(torch.equal(each(X), model(X)) for each in (copied, assigned, emptied))
    assert torch.equal(wider[0].weight.to_dense(), model[0].weight.to_dense(torch.float64))
    assert [part.data_ptr() for part in copied[0].weight.parts.values()] == addresses


def test_whole_weights_are_assigned_to_a_dense_model(tmp_path):
    model, dense = sparse_mlp(), mlp().requires_grad_(False)
    dense.load_state_dict(through_torch(model.state_dict(keep_vars=True), tmp_path / "state"), assign=True)
    assert torch.equal(dense(X), model(X))


def without(state, name):
    return {key: x for key, x in state.items() if key != f"0.weight.{name}"}


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda state: with_header(state, version=5), "format version 5, and this release reads versions 1 to 4"),
        (lambda state: with_header(state, sparsity="4:8"), "header is damaged.*4:8"),
        (lambda state: with_header(state, metadata="sm100"), "header is damaged.*sm100"),
        (lambda state: state | {"0.weight.values": state["0.weight.values"].char()}, "'values' is torch.int8"),
        (lambda state: without(state, "values"), "'values' is absent"),
        (lambda state: without(state, "metadata"), "'metadata' is absent"),
        (lambda state: state | {"0.weight.metadata": state["0.weight.metadata"] & 15}, "do not ascend"),
        (lambda _: quantized_mlp("int8").state_dict(), "to be loaded is int8"),
        (lambda _: mlp().state_dict(), "to be loaded is dense"),
    ],
)
def test_a_state_dict_that_does_not_fit_is_refused(spoil, cause):
    model = sparse_mlp()
    before = model(X)
    with pytest.raises(FormatError, match=f"layer '0': .*{cause}"):
        model.load_state_dict(spoil(sparse_mlp().state_dict()))
    assert torch.equal(model(X), before)


def test_missing_values_and_dense_models_are_never_ignored():
    with pytest.raises(RuntimeError, match=r'Missing key.*"0\.weight\.values"'):
        sparse_mlp().load_state_dict(without(without(sparse_mlp().state_dict(), "values"), "metadata"))
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        mlp().load_state_dict(sparse_mlp().state_dict(), strict=False)


def test_the_saved_form_is_values_and_metadata():
    state = sparse_layer(torch.tensor([[0, 1, 0, 2, 3, 0, 4, 0, 0, 5.0]]), bias=False).state_dict()
    assert state["weight.values"].tolist() == [[1, 2, 3, 4, 0, 5, 0, 0]]
    assert state["weight.metadata"].tolist() == [[0b10_00_11_01] + [0b01_00_01_00] * 1023]
    header = b'{"version": 3, "sparsity": "2:4", "metadata": "sm90", "shape": [1, 10]}'
    assert bytes(state["weight"].tolist()) == header


def test_a_file_of_format_version_3_still_opens():
    """Never regenerate this file: it fixes the metadata's layout, which the kernels alone could otherwise change."""
    state = safetensors.torch.load_file(FIXTURES / "v3_state_dict.safetensors")
    expected = {name: state.pop(f"expected.{name}") for name in ("2:4", "fp8 2:4")}
    model = nn.ModuleDict({name: convert_(nn.Linear(132, 66, bias=False), name) for name in expected})
    model.load_state_dict(state)
    assert all(torch.equal(model[name].weight.to_dense(), expected[name].float()) for name in expected)


def test_files_of_format_version_1_still_open():
    """Never regenerate these files: they stand for what users have saved."""
    values = safetensors.torch.load_file(FIXTURES / "v1_values.safetensors")
    pickled = torch.load(FIXTURES / "v1_weights.pt", weights_only=True)
    model = nn.ModuleDict({name: nn.Linear(70, 5, bias=False, device="meta") for name in values})
    sparsify_(model)
    model.load_state_dict(safetensors.torch.load_file(FIXTURES / "v1_state_dict.safetensors"), assign=True)
    assert len(values) == 3
    for name, expected in values.items():
        assert torch.equal(model[name](torch.eye(70, dtype=expected.dtype)).t(), expected)
        assert torch.equal(pickled[name].to_dense(), expected)
