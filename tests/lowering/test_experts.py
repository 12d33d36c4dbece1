"""transformers' own experts, and a `bmm` by gathered weights, on our grouped kernels."""

import re

import pytest
import torch
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

from tests.lowering.on_cpu import assert_like_eager, run
from tests.lowering.test_selection import ALONE

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
FEWEST = [(True, True), (False, False)]  # whether each GEMM is gathered, and gated


def block(implementation, model="qwen3", experts=8, top_k=2):
    sizes = {"hidden_size": 64, "num_experts_per_tok": top_k}
    if model == "qwen3":
        config = transformers.Qwen3MoeConfig(moe_intermediate_size=48, num_experts=experts, **sizes)
        kind = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeSparseMoeBlock
    else:
        config = transformers.GptOssConfig(intermediate_size=48, num_local_experts=experts, **sizes)
        kind = transformers.models.gpt_oss.modeling_gpt_oss.GptOssMLP
    config._experts_implementation = implementation
    module = kind(config).bfloat16().requires_grad_(False)
    for x in module.parameters():
        nn.init.normal_(x, std=0.2)
    return module


def forms(specs):
    return [(spec.gathered, spec.gated) for spec in specs if spec.grouped]


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm", "cutlass"])
def test_a_block_is_two_gemms_at_any_length(cpu, implementation):
    module = block(implementation)
    compiled = torch.compile(module, options=ALONE, fullgraph=True)
    for tokens in (1, 3, 8):
        x = torch.randn(1, tokens, 64).bfloat16()
        if tokens > 1:
            torch._dynamo.mark_dynamic(x, 1, min=2, max=8)
        compiled(x)
        out, specs = cpu.specs_in(lambda x=x: compiled(x))
        assert forms(specs) == FEWEST
        assert_like_eager(out, module(x))


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
def test_gpt_oss_keeps_its_biases_with_their_rows(cpu, implementation):
    module = block(implementation, "gpt-oss")
    specs = run(cpu, lambda x: module(x)[0], [torch.randn(1, 7, 64).bfloat16()])
    assert forms(specs) == [(True, False), (implementation == "batched_mm", False)]


def test_pairs_with_no_expert_add_nothing(cpu):
    module = block("grouped_mm").experts
    module._is_expert_parallel = True
    ids = torch.tensor([[8, 1], [3, 8], [8, 8], [1, 7]])
    assert forms(run(cpu, module, [torch.randn(4, 64).bfloat16(), ids, torch.rand(4, 2).bfloat16()])) == FEWEST


def test_training(cpu):
    module = block("grouped_mm").requires_grad_()
    x, grad = torch.randn(2, 1, 7, 64).bfloat16()
    inputs = x.requires_grad_(), *module.experts.parameters()
    compiled = torch.compile(module, options=ALONE, fullgraph=True)
    found = torch.autograd.grad(compiled(x), inputs, grad)
    assert len({spec for spec, _ in cpu.launches if spec.has_offsets}) == 3
    for gradient, expected in zip(found, torch.autograd.grad(module(x), inputs, grad), strict=True):
        assert_like_eager(gradient, expected)


def test_training_with_checkpoints_keeps_the_layout_of_a_weights_gradient(cpu):
    module, x = block("cutlass").requires_grad_(), torch.randn(1, 5, 64).bfloat16().requires_grad_()
    compiled = torch.compile(lambda x: checkpoint(module, x, use_reentrant=False), options=ALONE, fullgraph=True)
    found, expected = (torch.autograd.grad(f(x).sum(), module.experts.gate_up_proj)[0] for f in (compiled, module))
    assert_like_eager(found, expected)
    assert {operands[0].shape[0] for spec, operands in cpu.launches if spec.grouped_k} == {64, 96}


def test_a_wrapper_imports_the_routing_op_even_if_aten_wins(cpu):
    cpu.winner, options = "(?!cutlass_plugin_)", ALONE | {"max_autotune_gemm_backends": "ATEN,CUTLASS_PLUGIN"}
    compiled = torch.compile(block("grouped_mm"), options=options, fullgraph=True)
    *_, code = run_and_get_code(compiled, torch.randn(1, 3, 64).bfloat16())[1]
    assert "cutlass_plugin.bind" not in code and "import cutlass_backend.weights.routing" in code


def test_a_token_count_that_depends_on_data():
    module, x = block("cutlass"), torch.randn(1, 5, 64).bfloat16()
    expected = module(x)
    torch._dynamo.decorators.mark_unbacked(x, 1)
    assert_like_eager(torch.compile(module, backend="aot_eager", fullgraph=True)(x), expected)


@pytest.mark.parametrize(("implementation", "tunes_reductions"), [("grouped_mm", False), ("batched_mm", True)])
def test_the_wrapper_for_a_gpu(lowering, implementation, tunes_reductions):
    module = block(implementation)
    parameters = {name: lowering.tensor(*x.shape) for name, x in module.named_parameters()}
    options = ALONE | {"coordinate_descent_tuning": tunes_reductions, "joint_graph_constant_folding": False}
    code = lowering.compile(
        lambda x, given: torch.func.functional_call(module, given, x),
        lowering.tensor(1, 3, 64),
        parameters,
        options=options,
    )
    assert forms(plan.spec for plan in lowering.plans) == FEWEST
    assert len(re.findall(r"= torch.ops.cutlass_backend.route\w*.default\(", code)) == 1
    assert "aten.histc.default(" not in code and "aten.topk.default(" not in code


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm", "cutlass"])
def test_the_routers_top_k_joins_the_sort_except_in_training(cpu, monkeypatch, implementation, is_trained):
    module, x = block(implementation, experts=64, top_k=12).requires_grad_(is_trained), torch.randn(1, 3, 64).bfloat16()
    out, (code, *_) = run_and_get_code(torch.compile(module, options=ALONE, fullgraph=True), x)
    assert ("route_top_k.default(" in code) == (not is_trained) == ("aten.topk.default(" not in code)
    if not is_trained:  # as on a GPU, a tie goes to the first expert
        monkeypatch.setattr(torch, "topk", lambda x, k, dim: [y[:, :k] for y in x.sort(descending=True, stable=True)])
    assert_like_eager(out, module(x))


def test_negative_ids_wrap_and_bad_ones_raise(cpu):
    def function(x, weights, ids):
        return x[:, None] @ weights[ids].mT

    inputs = [torch.randn(4, 64).half(), torch.randn(3, 32, 64).half(), torch.tensor([2, -3, -1, 1])]
    assert forms(run(cpu, function, inputs)) == [(True, False)]
    with pytest.raises(RuntimeError, match="out of bounds"):
        torch.compile(function, options=ALONE)(*inputs[:2], torch.tensor([2, 3, 0, 1]))


def test_rows_are_unsorted_for_an_op_that_tells_them_apart(cpu):
    def function(x, weights, ids, scales):
        return torch.bmm(torch.bmm(x[:, None], weights[ids]) * scales, weights[ids])

    inputs = [torch.randn(size).bfloat16() for size in [(4, 64), (3, 64, 64), (4, 1, 1)]]
    assert forms(run(cpu, function, [*inputs[:2], torch.tensor([2, 0, 2, 1]), inputs[2]])) == [(True, False)] * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x, weights, ids: torch.bmm(x, weights[ids]),
        lambda x, weights, ids: torch.bmm(x[:, :1], (weights * 2)[ids]),
        lambda x, weights, ids: torch.bmm(x[:, :1], picked := weights[ids]) + picked,
    ],
    ids=["two rows", "computed weights", "another user"],
)
def test_other_products_are_left_alone(cpu, function):
    inputs = [torch.randn(4, 2, 64).bfloat16(), torch.randn(3, 64, 32).bfloat16(), torch.tensor([2, 0, 2, 1])]
    assert not forms(run(cpu, function, inputs))
