import os
import subprocess
import sys

import pytest
import torch

from cutlass_backend.errors import SpecError
from cutlass_backend.weights.routing import MAX_PICKED, MAX_PICKED_FROM, combine, route

IDS = torch.tensor([[2, 0], [3, 2], [0, -1], [2, 2]])  # of three experts


def test_pairs_are_sorted_stably_and_those_without_an_expert_come_last():
    routing = route(IDS, 3)
    assert routing.ends.tolist() == [2, 2, 6]
    assert routing.tokens.tolist() == [0, 2, 0, 1, 3, 3, 1, 2]
    assert routing.rows.tolist() == [[2, 0], [-1, 3], [1, -1], [4, 5]]
    assert routing.experts().tolist() == [0, 0, 2, 2, 2, 2, 2, 2]


def test_rows_without_an_expert_reach_neither_the_sum_nor_a_gradient():
    results = torch.tensor([1.0, 2, 4, 8, 16, 32, torch.nan, torch.nan]).unsqueeze(1).requires_grad_()
    weights = torch.tensor([[1.0, 3]] * 4, requires_grad=True)
    out = combine(results, route(IDS, 3).rows, weights, torch.float32)
    assert out.flatten().tolist() == [7, 24, 2, 112]
    out.sum().backward()
    assert results.grad.flatten().tolist() == [3, 1, 1, 3, 1, 3, 0, 0]
    assert weights.grad.tolist() == [[4, 1], [0, 8], [2, 0], [16, 32]]


def test_malformed_routing_is_refused():
    with pytest.raises(SpecError, match=r"int32 or int64 \[tokens, top_k\], not torch.float32 \[4, 2\]"):
        route(IDS.float(), 3)
    with pytest.raises(SpecError, match=r"routing weights must be \[4, 2\], as the ids are, not \[4, 3\]"):
        combine(torch.ones(8, 1), route(IDS, 3).rows, torch.ones(4, 3), torch.float32)


def test_the_ops_are_well_formed():
    ops, checks = torch.ops.cutlass_backend, ("test_schema", "test_faketensor")
    torch.library.opcheck(ops.route, (IDS.t(), 3), test_utils=checks)
    torch.library.opcheck(ops.route_top_k, (torch.randn(5, 4).t(), 2, 1), test_utils=checks)


def check_kernels(device):
    """Against the torch forms, on the CPU. Some sizes cross the kernels' blocks."""
    from cutlass_backend.weights import routing_kernels

    torch.manual_seed(0)
    for tokens, top_k, experts, width in [(1, 8, 16, 64), (0, 2, 2, 8), (37, 3, 5, 1030), (5200, 2, 3, 0)]:
        ids = torch.randint(-1, experts + 1, (tokens, top_k))
        expected = route(ids, experts)
        found = [torch.full_like(x, 99, device=device) for x in expected]
        routing_kernels.route(ids.to(device), *found)
        torch.testing.assert_close([x.cpu() for x in found], list(expected))
        if tokens and width:
            results, weights = torch.randn(ids.numel(), width).half(), torch.rand(ids.shape)
            results[expected.ends[-1] :] = torch.nan
            total = routing_kernels.combine(results.to(device), found[2], weights.to(device), torch.float16)
            torch.testing.assert_close(total.cpu(), combine(results, expected.rows, weights, torch.float16))


def check_top_k(device):
    """Scores have many ties, and some that are not finite. Some sizes are on each side of one program's tokens."""
    from cutlass_backend.weights import routing_kernels

    torch.manual_seed(0)
    for tokens, experts, k, top_k in [(1, 128, 8, 8), (16, 128, 8, 8), (17, 128, 8, 8), (0, 8, 2, 1), (5, 60, 6, 1)]:
        scores = (4 * torch.randn(tokens, experts)).round() + 0.5
        scores[:1, 3], scores[1:2, :-2], scores[2:3, 1] = -torch.nan, -torch.inf, torch.inf
        expected = torch.ops.cutlass_backend.route_top_k(scores, k, top_k)
        torch.testing.assert_close(expected[0], scores.topk(k).values, equal_nan=True)
        found = [torch.full_like(x, 99, device=device) for x in expected]
        routing_kernels.route_top_k(scores.to(device), *found)
        torch.testing.assert_close([x.cpu() for x in found], list(expected), equal_nan=True)


def test_the_kernels_in_the_interpreter():
    pytest.importorskip("triton")
    program = "from tests import test_routing as tests; tests.check_kernels('cpu'); tests.check_top_k('cpu')"
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.slow
def test_the_kernels_compile_for_hopper(tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from cutlass_backend.weights import routing_kernels as kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    most = [MAX_PICKED_FROM, MAX_PICKED, 1, kernels.PICK_TOKENS, MAX_PICKED_FROM, MAX_PICKED]
    for kernel, types, constants, warps in [
        (kernels.sort_pairs, ["*i64", *["*i32"] * 3, "i32"], [128, 8, kernels.SORT_BLOCK], kernels.SORT_WARPS),
        (kernels.sum_pairs, ["*bf16", "*i32", "*fp32", "*bf16"], [2048, 8, kernels.SUM_BLOCK], kernels.SUM_WARPS),
        (kernels.pick_experts, ["*bf16", "*bf16", "*i64", *["*i32"] * 3, "i32"], most, kernels.PICK_WARPS),
    ]:
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        values = dict(zip(kernel.arg_names[len(types) :], constants, strict=True))
        source = triton.compiler.ASTSource(kernel, signature, values)
        assert triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": warps}).asm["cubin"]
