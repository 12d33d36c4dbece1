"""`quantize_`, and saving what it makes."""

import json
import weakref
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils._python_dispatch import TorchDispatchMode

from cutlass_backend import CutlassBackendWarning, quantize_
from cutlass_backend.errors import FormatError, SpecError, WeightError
from cutlass_backend.weights.packed import PackedWeight
from tests.weights import dense_twin, mlp, quantized_mlp, stack

X = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
FORMATS = [("int4", 32), ("int8", None), ("fp8", None)]
FIXTURES = Path(__file__).parent / "fixtures" / "packed"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def rounded(dense, weights, group_size=None):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(dense)
    quantize_(layer, weights, group_size)
    return layer.weight


def relative_error(packed, dense):
    return (packed.dequantize(torch.float64) - dense).norm() / dense.double().norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("weights", "group_size", "used", "error"),
    [
        ("int4", None, 128, 0.1),
        ("int4", 32, 32, 0.08),
        ("int4", -1, None, 0.12),
        ("int8", None, None, 0.008),
        ("int8", 64, 64, 0.0065),
        ("fp8", None, None, 0.028),
        ("fp8", 128, 128, 0.027),
    ],
)
def test_rounding_is_as_close_as_the_format_allows(weights, group_size, used, error, dtype):
    dense = (0.02 * torch.randn(300, 512)).to(dtype)  # several chunks of rows, and a ragged one
    packed = rounded(dense, weights, group_size)
    assert (packed.format.dtype, packed.format.group_size, packed.dtype) == (weights, used, dtype)
    assert relative_error(packed, dense) < error


def test_int4_is_closer_than_rounding_over_the_whole_range():
    dense = torch.randn(256, 128)
    scales = (dense.amax(1, keepdim=True) - dense.amin(1, keepdim=True)) / 15
    plain_error = ((dense / scales).round() * scales - dense).norm() / dense.norm()
    assert relative_error(rounded(dense, "int4"), dense) < 0.97 * plain_error


def test_int4_keeps_values_that_lie_on_a_grid():
    dense = (torch.arange(128) % 16 - torch.arange(16)[:, None]) * 0.375
    assert torch.equal(rounded(dense, "int4").dequantize(), dense)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("weights", ["int4", "int8", "fp8"])
def test_extreme_rows_stay_finite_and_close(weights, dtype):
    limits, ramp = torch.finfo(dtype), torch.linspace(-1, 1, 128, dtype=torch.float64)
    largest = limits.max if weights == "fp8" else min(limits.max, 2**44 - 2**36)
    rows = [ramp * 0, ramp * 0 + 3, ramp - 5, ramp * largest, ramp.abs() * largest, ramp * limits.tiny]
    dense = torch.stack(rows).to(dtype)
    errors = (rounded(dense, weights).dequantize().double() - dense).abs()
    assert (errors.amax(1) <= 0.14 * dense.double().abs().amax(1)).all()


@pytest.mark.parametrize("weights", ["int4", "int8"])
def test_scales_that_would_overflow_in_the_kernels_are_refused(weights):
    model = stack(2, 128)
    model[1].weight.data[5, 7] = -(2**44)
    with pytest.raises(WeightError, match=r"layer '1': .*too large for integer codes.*row 5, column 7"):
        quantize_(model, weights)
    assert type(model[0].weight) is nn.Parameter

    model[1].weight.data[5, 6:8] = torch.tensor([1, -1]) * (2**44 - 2**36)
    quantize_(model, weights)
    assert model[1].weight.scales.max() < 2**42

    codes, scales = torch.ones(2, 32, dtype=torch.int8), torch.tensor([1, -(2.0**42)])
    with pytest.raises(WeightError, match=r"below 2\^42"):
        PackedWeight.from_codes(codes, scales, dtype=torch.bfloat16, bits=int(weights[-1]))


@pytest.mark.parametrize(("weights", "ratio"), [("int4", 0.27), ("int8", 0.51), ("fp8", 0.51)])
def test_the_report_counts_what_is_held(weights, ratio):
    model = nn.Sequential(nn.Embedding(10, 256), *stack(3, 256))
    report = quantize_(model, weights, filter_fn=lambda layer, name: layer is not model[2] and name != "0")
    assert (report.converted, report.skipped) == (("1", "3"), ("2.weight", "0.weight"))
    assert (report.converted_bytes, report.skipped_bytes) == (2 * 2 * 256 * 256, 2 * 256 * 256 + 4 * 10 * 256)
    held = sum(part.untyped_storage().nbytes() for layer in model[1::2] for part in layer.weight.parts.values())
    assert report.packed_bytes == held <= ratio * report.converted_bytes
    assert str(report).startswith("converted 2 layers from 0.3 MB to ")


class PeakMemory(TorchDispatchMode):
    """The most bytes held at once by the given tensors and by those made under it."""

    def __init__(self, tensors):
        super().__init__()
        self._live = weakref.WeakSet(x.untyped_storage() for x in tensors)
        self.start = self.peak = self.now()

    def now(self):
        return sum(storage.nbytes() for storage in self._live)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Tensor:
            self._live.add(result.untyped_storage())
            self.peak = max(self.peak, self.now())
        return result


@pytest.mark.parametrize("weights", ["int4", "int8", "fp8"])
def test_conversion_frees_each_layer_as_it_goes(weights):
    model = stack(12, 768)
    with PeakMemory(model.parameters()) as memory:
        report = quantize_(model, weights)
    assert 0 < memory.peak - memory.start < 2 * memory.start / 12
    assert memory.now() == report.packed_bytes


def test_skipping_most_of_a_model_warns_at_the_caller():
    model = mlp()
    model.experts = nn.Parameter(torch.zeros(8, 64, 64))
    with pytest.warns(CutlassBackendWarning, match="most weights were skipped.*the largest are experts") as caught:
        quantize_(model, "int8")
    assert caught[0].filename == __file__
    with pytest.warns(CutlassBackendWarning, match="converted 0 layers"):
        quantize_(nn.ReLU(), "int8")


def poison(value):
    return lambda layer: layer.weight.data[7, 5:].fill_(value)


@pytest.mark.parametrize(
    ("spoil", "how", "error", "message"),
    [
        (None, ("int4", 64), WeightError, "layer '2': group_size=64 does not divide its K of 96.* are 32, -1"),
        (None, ("int4",), WeightError, "layer '0': group_size=128 does not divide its K of 64"),
        (None, ("int4", 16), WeightError, "layer '0': group_size=16 is not supported"),
        (None, ("int8", 32.0), WeightError, "group_size=32.0 is not supported"),
        (None, ("nf4",), SpecError, "unknown weight type 'nf4'; expected one of int4, int8, fp8"),
        (None, ("fp8", None, None, "2"), SpecError, "filter_fn must be a function"),
        (poison(torch.nan), ("int8",), WeightError, "layer '2': .*not finite: row 7, column 5 is nan"),
        (poison(-torch.inf), ("int4", 32), WeightError, "layer '2': .*not finite: row 7, column 5 is -inf"),
        (nn.Module.double, ("int8",), WeightError, "layer '2': its weight is torch.float64"),
        (parametrizations.weight_norm, ("int8",), WeightError, "layer '2': its weight is computed"),
        (lambda layer: quantize_(layer, "fp8"), ("int8",), WeightError, "layer '2': it is already quantised"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(spoil, how, error, message):
    model = mlp()
    if spoil:
        spoil(model[2])
    before, first = list(model.parameters()), model[0](X)
    with pytest.raises(error, match=message):
        quantize_(model, *how)
    assert all(now is then for now, then in zip(model.parameters(), before, strict=True))
    assert torch.equal(model[0](X), first)


def test_a_shared_weight_is_packed_once_and_stays_shared(tmp_path):
    model, other = stack(3, 64), stack(3, 64)
    for each in (other, model):
        each[2].weight = each[0].weight
        report = quantize_(each, "int8")
    assert report.converted_bytes == 2 * 2 * 64 * 64
    safetensors.torch.save_model(model, tmp_path / "model")
    safetensors.torch.load_model(other, tmp_path / "model")
    assert other.half()[2].weight is other[0].weight
    assert torch.equal(other(X.half()), model.half()(X.half()))


def test_a_language_model_with_tied_embeddings_generates():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 100, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True, initializer_range=0.5)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 100, (1, 5))
    table = model.lm_head.weight.detach().clone()
    assert quantize_(model, "int4").skipped == ("model.embed_tokens.weight",)
    assert isinstance(model.lm_head.weight, PackedWeight) and torch.equal(model.model.embed_tokens.weight, table)

    twin = dense_twin(model)
    assert torch.equal(model.generate(prompt, max_new_tokens=8), twin.generate(prompt, max_new_tokens=8))
    with torch.no_grad():
        logits = torch.compile(model, backend="aot_eager", fullgraph=True)(prompt).logits
        torch.testing.assert_close(logits, twin(prompt).logits)


def test_an_adapter_trains_through_layers_quantised_in_inference_mode():
    model, adapter = mlp(), nn.Linear(64, 64)
    with torch.inference_mode():
        quantize_(model, "int4", 32)
    gradients = (torch.autograd.grad(m(adapter(X)).square().sum(), adapter.weight) for m in (model, dense_twin(model)))
    torch.testing.assert_close(*gradients)


def through_torch(state, path):
    torch.save(state, path)
    return torch.load(path, weights_only=True)


def through_safetensors(state, path):
    safetensors.torch.save_file(state, path)
    return safetensors.torch.load_file(path)


@pytest.mark.parametrize("through", [through_torch, through_safetensors])
@pytest.mark.parametrize(("weights", "group_size"), FORMATS)
def test_a_state_dict_is_copied_or_assigned(weights, group_size, through, tmp_path):
    model, copied = (quantized_mlp(weights, group_size=group_size) for _ in range(2))
    with torch.device("meta"):
        assigned = quantized_mlp("int8", group_size=32)
    state, address = through(model.state_dict(), tmp_path / "state"), copied[0].weight.codes.data_ptr()
    copied.load_state_dict(state)
    assigned.load_state_dict(state, assign=True)
    assert torch.equal(copied(X), model(X)) and torch.equal(assigned(X), model(X))
    assert copied[0].weight.codes.data_ptr() == address  # which a CUDA graph may hold
    assert assigned.state_dict().keys() == state.keys()


@pytest.mark.parametrize(("weights", "group_size"), FORMATS)
def test_whole_weights_are_assigned_to_a_dense_model(weights, group_size, tmp_path):
    model, dense = quantized_mlp(weights, group_size=group_size), mlp().requires_grad_(False)
    dense.load_state_dict(through_torch(model.state_dict(keep_vars=True), tmp_path / "state"), assign=True)
    assert isinstance(dense[0].weight, PackedWeight) and torch.equal(dense(X), model(X))


def with_header(state, **changes):
    fields = json.loads(bytes(state["0.weight"].tolist())) | changes
    return state | {"0.weight": torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)}


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda state: with_header(state, version=5), "format version 5, and this release reads versions 1 to 4"),
        (lambda state: with_header(state, codes="nf4"), "header is damaged.*nf4"),
        (lambda state: with_header(state, shape=[96.0, 64]), "header is damaged"),
        (lambda state: state | {"0.weight": state["0.weight"][:-5]}, "header is damaged"),
        (lambda state: {key: x.half() for key, x in state.items()}, "header should be torch.uint8"),
        (lambda state: {key: x for key, x in state.items() if "scales" not in key}, "'scales' is absent"),
        (lambda state: state | {"0.weight.codes": state["0.weight.codes"][1:]}, r"'codes' is torch.int8 \[95, 64\]"),
        (lambda _: quantized_mlp("int4", group_size=32).state_dict(), "to be loaded is int4 .* in groups of 32"),
        (lambda _: mlp().state_dict(), "to be loaded is dense"),
    ],
)
def test_a_state_dict_that_does_not_fit_is_refused(spoil, cause):
    model = quantized_mlp("int8")
    before = model(X)
    with pytest.raises(FormatError, match=f"layer '0': .*{cause}"):
        model.load_state_dict(spoil(quantized_mlp("int8").state_dict()))
    assert torch.equal(model(X), before)


def test_a_weight_without_its_parts_is_missing():
    model = quantized_mlp("int8")
    state = {key: x for key, x in model.state_dict().items() if not key.startswith("2.weight.")}
    with pytest.raises(RuntimeError, match=r'Missing key.*"2\.weight\.codes", "2\.weight\.scales"'):
        model.load_state_dict(state)


def test_a_dense_model_never_ignores_packed_weights():
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        mlp().load_state_dict(quantized_mlp("int8").state_dict(), strict=False)


def test_files_of_format_version_1_still_open():
    """Never regenerate these files: they stand for what users have saved."""
    values = safetensors.torch.load_file(FIXTURES / "v1_values.safetensors")
    pickled = torch.load(FIXTURES / "v1_weights.pt", weights_only=True)
    model = nn.ModuleDict({name: nn.Linear(70, 5, bias=False) for name in values})
    quantize_(model, "int8")
    model.load_state_dict(safetensors.torch.load_file(FIXTURES / "v1_state_dict.safetensors"), assign=True)
    assert len(values) == 5
    for name, expected in values.items():
        assert torch.equal(model[name](torch.eye(70)).t(), expected)
        assert torch.equal(pickled[name].dequantize(), expected)
