"""One experts module, dense and quantised, against transformers' own loop over the same values."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.autograd import forward_ad

from cutlass_backend import CutlassBackendWarning, dequantize_, quantize_, sparsify_
from cutlass_backend.errors import FormatError, SpecError, UnsupportedError, WeightError
from cutlass_backend.weights.convert import layer_holding
from cutlass_backend.weights.layer import PackedLinear
from tests.experts import FAMILIES, FORMATS, error, expected, experts_of, layer, moe, plain, routed, tolerance

KINDS = [None, *FORMATS]
LAYOUTS = ["Qwen3Moe", "GptOss"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_results(family, kind):
    module, inputs = layer(family, kind), routed(19)
    got = module(*inputs)
    assert got.dtype == torch.bfloat16
    assert error(got, expected(module, *inputs)) < tolerance(kind)
    assert module(*routed(0)).shape == (0, 128)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("family", LAYOUTS)
def test_each_expert_computes_what_a_linear_layer_of_that_format_does(family, kind):
    dense, (x, _, _) = layer(family, dtype=torch.float32), routed(5, dtype=torch.float32)
    linears = nn.ModuleList()
    for name in ("gate_up_proj", "down_proj"):
        weight = getattr(dense, name)[2].t() if dense.is_transposed else getattr(dense, name)[2]
        linears.append(nn.Linear(*reversed(weight.shape), bias=False))
        linears[-1].weight = nn.Parameter(weight.clone())
        linears[-1].bias = nn.Parameter(getattr(dense, f"{name}_bias")[2]) if dense.has_bias else None
    quantize_(linears, *FORMATS[kind])
    got = layer(family, kind, torch.float32)(x, torch.full((5, 1), 2), torch.ones(5, 1))
    assert error(got, linears[1](dense._apply_gate(linears[0](x)))) < 1e-3


@pytest.mark.parametrize("kind", [None, "int4"])
@pytest.mark.parametrize(("family", "changes"), [("Mixtral", {"hidden_act": x}) for x in ("gelu", "relu2")])
def test_other_activations(family, changes, kind):
    module, inputs = layer(family, kind, torch.float32, **changes), routed(7, dtype=torch.float32)
    assert error(module(*inputs), expected(module, *inputs)) < 1e-5


@pytest.mark.parametrize("kind", [None, "int4"])
def test_experts_without_a_gate(kind):
    from transformers.models.nemotron_h import modeling_nemotron_h as nemotron

    config = nemotron.NemotronHConfig(hidden_size=128, moe_intermediate_size=128, n_routed_experts=4)
    config._experts_implementation = "cutlass"
    module, inputs = nemotron.NemotronHExperts(config).requires_grad_(False), routed(7, dtype=torch.float32)
    for parameter in module.parameters():
        parameter.normal_(std=0.1)
    if kind:
        assert quantize_(module, kind).converted == ("up_proj", "down_proj")
    assert error(module(*inputs), expected(module, *inputs)) < 1e-5


@pytest.mark.parametrize("kind", [None, "int4", "fp8 blocks"])
@pytest.mark.parametrize("family", LAYOUTS)
def test_gradients_and_pairs_without_an_expert(family, kind):
    module = layer(family, kind, torch.float32)
    twin, (x, ids, weights) = plain(module), routed(9, dtype=torch.float32)
    is_elsewhere = ids == 1
    found = []
    for each, sentinel in [(module, 4), (twin, 0)]:
        trained = [p for name, p in sorted(each.named_parameters()) if not kind or name.endswith("bias")]
        leaves = [x.requires_grad_(), weights.requires_grad_(), *(p.requires_grad_() for p in trained)]
        out = each(x, ids.masked_fill(is_elsewhere, sentinel), weights if sentinel else weights * ~is_elsewhere)
        found.append([out, *torch.autograd.grad(out, leaves, x.detach().flip(0))])
    limit = 0.25 if kind == "fp8 blocks" else 1e-5  # a rounded input moves gpt-oss's clamps
    assert max(error(*pair) for pair in zip(*found, strict=True)) < limit
    with torch.no_grad():
        assert error(module(x, ids.masked_fill(is_elsewhere, 4), weights), found[0][0]) < 1e-3


@pytest.mark.parametrize(("family", "kind"), [("Qwen3Moe", kind) for kind in KINDS] + [("GptOss", "int4")])
def test_one_graph_with_plain_inputs_serves_every_token_count(family, kind):
    module, graphs = layer(family, kind), []

    def backend(graph, inputs):
        graphs.append(graph)
        assert {type(x) for x in inputs} <= {torch.Tensor, nn.Parameter, torch.SymInt}
        return graph

    torch.compiler.reset()
    compiled = torch.compile(module, backend=backend, fullgraph=True)
    for tokens in (5, 9, 33):
        inputs = routed(tokens)
        for x in inputs:
            torch._dynamo.mark_dynamic(x, 0)
        assert torch.equal(compiled(*inputs), module(*inputs))
    (graph,) = graphs
    ours = [str(node.target).split(".")[1] for node in graph.graph.nodes if "cutlass_backend" in str(node.target)]
    assert ours == ["route", "grouped_mm", "grouped_mm"]


@pytest.mark.parametrize("kind", [None, "int4", "fp8 blocks"])
def test_compiled_gradients(kind):
    module, (x, ids, weights) = layer(kind=kind), routed(6)
    torch.compiler.reset()
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    leaves = x.requires_grad_(), weights.requires_grad_()
    got, wanted = (torch.autograd.grad(each(x, ids, weights), leaves, x.detach()) for each in (compiled, module))
    assert max(map(error, got, wanted)) < 0.01


@pytest.mark.parametrize("kind", [None, "int8"])
def test_autocast_keeps_the_dtype_of_the_input(kind):
    module, inputs = layer(kind=kind), routed(6, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        got = module(*inputs)
    assert got.dtype == torch.float32
    assert error(got, expected(module, *inputs)) < 0.01


def test_calls_that_are_refused():
    module, (x, ids, weights) = layer(kind="int4"), routed(6)
    with pytest.raises(SpecError, match=r"not \[5, 128\] and \[6, 2\]"):
        module(x[:5], ids, weights)
    with pytest.raises(SpecError, match=r"must be \[rows, 128\] for these experts, not \[6, 120\]"):
        module(x[:, :120], ids, weights)
    with pytest.raises(UnsupportedError, match="forward-mode"):
        torch.func.jvp(lambda x: module(x, ids, weights), (x,), (x,))


def test_dense_experts_never_drop_a_tangent():
    module, (x, ids, weights) = layer(dtype=torch.float32), routed(6, dtype=torch.float32)
    twin = plain(module)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x)
        try:
            tangent = forward_ad.unpack_dual(module(dual, ids, weights)).tangent
        except NotImplementedError as refusal:  # in releases whose grouped_mm has no rule either
            assert "_grouped_mm" in str(refusal)
        else:
            assert error(tangent, forward_ad.unpack_dual(twin(dual, ids, weights)).tangent) < 1e-5


def test_the_filter_sees_the_experts_module_and_the_report_counts_it():
    model, seen = moe(), {}
    dense_bytes = sum(x.nbytes for x in experts_of(model).parameters())
    report = quantize_(model, "int4", filter_fn=lambda x, name: seen.setdefault(name, x) is experts_of(model))
    assert seen["model.layers.0.mlp.experts"] is experts_of(model)
    assert report.converted == tuple(f"model.layers.0.mlp.experts.{name}_proj" for name in ("gate_up", "down"))
    assert (report.converted_bytes, report.packed_bytes) == (dense_bytes, dense_bytes * 17 // 64)
    assert not any("experts" in name for name in report.skipped)
    assert model.num_parameters() == moe().num_parameters()


def test_converted_experts_ignore_the_implementation_that_the_model_asks_for():
    model = moe()
    quantize_(model, "int8")
    before = experts_of(model)(*routed(3))
    model.set_experts_implementation("batched_mm")
    assert torch.equal(experts_of(model)(*routed(3)), before)
    dequantize_(model)
    assert experts_of(model).config is model.config


def test_a_router_that_is_a_linear_layer_stays_dense():
    model = moe("Phimoe", num_local_experts=4, intermediate_size=128)
    router = model.model.layers[0].mlp.router
    assert "model.layers.0.mlp.router.weight" in quantize_(model, "int8").skipped
    quantize_(router, "int8")
    assert isinstance(router, PackedLinear)


@pytest.mark.filterwarnings("ignore:.*most weights were skipped", "ignore:.*holds dense experts")
@pytest.mark.parametrize(("device", "is_sparse"), [("cpu", False), ("meta", False), ("cpu", True)])
def test_a_state_dict_with_every_linear_layer_quantised_and_no_experts_loads(device, is_sparse):
    saved, model = (moe("Phimoe", num_local_experts=4, intermediate_size=72).model.layers[0].mlp for _ in range(2))
    arguments = FORMATS["fp8 W8A8" if is_sparse else "int4"]
    for each in (saved, model) if is_sparse else ():
        sparsify_(each, prune=True)
    quantize_(saved.router, *arguments)
    quantize_(model.to(device), *arguments)
    state = safetensors.torch.load(safetensors.torch.save(saved.state_dict()))
    with pytest.raises(FormatError, match=r"'router'.*'scales' is absent"):
        model.load_state_dict({key: x for key, x in state.items() if "scales" not in key})
    with pytest.warns(CutlassBackendWarning, match="holds quantised routers"):
        model.load_state_dict(state, assign=device == "meta")
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    x = routed(5)[0][None]
    assert torch.equal(model(x), saved(x))


def test_a_filter_that_knows_only_linear_layers_leaves_experts_dense():
    model = moe()
    with pytest.warns(CutlassBackendWarning) as caught:
        report = quantize_(model, "int4", filter_fn=lambda layer, _: layer.out_features > 100)
    assert "filter_fn reads 'out_features'" in str(caught[0].message)
    assert [name.rpartition(".")[2] for name in report.converted] == ["q_proj", "k_proj", "v_proj", "o_proj"]
    with pytest.raises(AttributeError, match="num_expert"):
        quantize_(moe(), "int4", filter_fn=lambda layer, name: "experts" in name and layer.num_expert > 2)


@pytest.mark.parametrize(("kind", "width"), [("int4", 200), ("int4", 48), ("fp8", 72)])
def test_the_last_group_of_an_expert_may_be_short(kind, width):
    module, inputs = layer(moe_intermediate_size=width), routed(5)
    padded = nn.functional.pad(module.down_proj.flatten(0, 1), (0, 256 - width))
    quantize_(module, *FORMATS[kind])
    quantize_(linear := layer_holding(padded), *FORMATS[kind])
    assert torch.equal(module.down_proj.weight.to_dense(), linear.weight.to_dense()[:, :width])
    module.load_state_dict(safetensors.torch.load(safetensors.torch.save(module.state_dict())), assign=True)
    assert error(module(*inputs), expected(module, *inputs)) < tolerance(kind)


def test_sparsify_leaves_experts_to_quantize():
    model = moe()
    with pytest.warns(CutlassBackendWarning, match="most weights were skipped"):
        sparsify_(model, prune=True)
    quantize_(model, "fp8", activations="fp8")
    assert experts_of(model).down_proj.weight.describe() == "fp8 [512, 256] for fp8 activations"


def poison(model):
    experts_of(model).down_proj.data[3, 1, 7] = torch.inf


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (poison, "experts.down_proj': its weight is not finite: row 385, column 7"),
        (lambda x: quantize_(experts_of(x), "int8"), "experts.gate_up_proj': it is already quantised"),
        (lambda x: nn.utils.parametrizations.weight_norm(experts_of(x), "down_proj"), "computed, not stored"),
    ],
)
def test_a_refusal_changes_nothing(change, message):
    change(model := moe())
    before = [(name, id(x)) for name, x in model.named_parameters()]
    with pytest.raises(WeightError, match=message):
        quantize_(model, "int4")
    assert [(name, id(x)) for name, x in model.named_parameters()] == before


@pytest.mark.parametrize("family", LAYOUTS)
def test_dequantize_gives_back_the_original_parameters(family):
    model, original = moe(family), moe(family)
    quantize_(model, "int8")
    dequantize_(model, lambda _, name: not name.endswith("experts"))
    assert isinstance(experts_of(model).down_proj, PackedLinear)
    dequantize_(model)
    assert list(experts_of(model).state_dict()) == list(experts_of(original).state_dict())
    for name, x in experts_of(model).named_parameters():
        assert x.is_contiguous() and x.requires_grad
        assert error(x, getattr(experts_of(original), name)) < 0.01
    assert b"cutlass_backend" not in pickle.dumps(experts_of(model))


def test_experts_that_share_parameters_still_share_them():
    first, second = layer("GptOss"), layer("GptOss")
    second.down_proj = first.down_proj
    quantize_(both := nn.ModuleList([first, second]), "int4")
    assert second.down_proj.weight_codes is first.down_proj.weight_codes
    dequantize_(both)
    assert second.down_proj is first.down_proj


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("family", LAYOUTS)
def test_state_dicts_copies_and_pickles(family, kind):
    module, inputs = layer(family, kind), routed(4)
    state = safetensors.torch.load(safetensors.torch.save(module.state_dict()))
    in_place, assigned = copy.deepcopy(module), layer(family, kind, device="meta")
    in_place.down_proj.weight_scales.zero_()
    in_place.load_state_dict(state)
    assigned.load_state_dict(state, assign=True)
    torch.save(module, file := io.BytesIO())
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in (in_place, assigned, unpickled, copy.deepcopy(module).float().bfloat16()):
        assert torch.equal(other(*inputs), module(*inputs))
    with pytest.raises(FormatError, match="gate_up_proj': the weight is"):
        layer(family, "int8" if kind == "int4" else "int4").load_state_dict(state)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_state_dict_whose_experts_were_left_dense_loads(device):
    saved, model = moe("GptOss"), moe("GptOss").to(device)
    with pytest.warns(CutlassBackendWarning, match="most weights were skipped"):
        quantize_(saved, "int4", filter_fn=lambda x, _: isinstance(x, nn.Linear))
    quantize_(model, "int4")
    with pytest.warns(CutlassBackendWarning, match="holds dense experts"):
        model.load_state_dict(saved.state_dict(), assign=device == "meta")
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)
