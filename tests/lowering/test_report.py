"""`report`, on graphs that run on the CPU."""

import re

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.nn import functional

from cutlass_backend import quantize_, report
from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.inductor import gemm_report
from tests.lowering.test_selection import ALONE
from tests.precision import tf32

BF16 = torch.bfloat16
WITH_ATEN = ALONE | {"max_autotune_gemm_backends": "ATEN,CUTLASS_PLUGIN"}


class Upcasting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64, bias=False, dtype=BF16) for _ in range(2))
        self.router = nn.Linear(64, 32, bias=False, dtype=BF16)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).softmax(-1)
        return functional.linear(x.float(), self.router.weight.float())


@torch.no_grad()
def test_it_gives_each_winner_and_decline_and_points_out_fp32_even_for_a_cached_graph(cpu):
    model, x = Upcasting(), torch.randn(48, 64, dtype=BF16)
    found = report(torch.compile(model, options=WITH_ATEN), x)
    first, second, router = found.gemms
    assert (first.layer, second.layer) == ("layers.0", "layers.1")
    assert (first.op, first.shape, first.a, first.b, first.out) == ("mm", "48x64x64", "bf16", "bf16", "bf16")
    assert first.winner.startswith("cutlass_plugin_sm90_dense_bf16")
    assert (round(first.winner_us, 3), round(first.runner_up_us, 3), first.declined) == (1, 1, None)
    assert (router.a, router.winner, router.winner_us) == ("fp32", "mm", None)
    assert "does not allow TF32" in router.declined
    assert found.wide == (router,)
    assert re.search(r"^2 +layers.0 +mm +48x64x64 +bf16 x bf16 -> bf16 +cutlass_plugin_\w+ +1.0 ", str(found), re.M)
    assert "Wide: mm 48x32x64 runs in fp32 inside a half-precision model" in str(found)

    torch.compiler.reset()
    counters.clear()
    compiled = torch.compile(model, options=WITH_ATEN)
    compiled(x)
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
    assert report(compiled, x) == found


@torch.no_grad()
def test_tf32_is_wide_only_in_a_model_of_half_precision(cpu):
    cpu.winner = "mm"
    compiled = torch.compile(torch.mm, options=WITH_ATEN)
    upcasting = torch.compile(lambda a, b: a.float() @ b.float(), options=WITH_ATEN)
    a, b = torch.randn(48, 64), torch.randn(32, 64).t()
    with tf32(True):
        plain, mixed = report(compiled, a, b), report(upcasting, a.bfloat16(), b.bfloat16())
    ((_, _, _, kind, *_, winner, winner_us, runner_up, runner_up_us, _),) = plain.gemms
    assert (kind, winner, round(winner_us), runner_up_us) == ("tf32", "mm", 1, 2)
    assert runner_up.startswith("cutlass_plugin_")
    assert (plain.wide, mixed.wide) == ((), mixed.gemms)


def test_a_training_step_has_its_backward_gemms(cpu):
    compiled = torch.compile(nn.Sequential(nn.Linear(64, 32, bias=False, dtype=BF16)), options=ALONE)
    x = torch.randn(48, 64, dtype=BF16, requires_grad=True)
    found = report(lambda: compiled(x).backward(torch.ones(48, 32, dtype=BF16)))
    assert sorted(gemm.shape for gemm in found.gemms) == ["32x64x48", "48x32x64", "48x64x32"]


@torch.no_grad()
def test_fused_quantised_and_symbolic_gemms_and_a_pin(cpu, pin):
    model = nn.Sequential(nn.Linear(128, 64, dtype=BF16), nn.ReLU())
    quantize_(model, "int4")
    x = torch.randn(8, 128, dtype=BF16)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=16)
    (gemm,) = report(torch.compile(model, options=ALONE), x).gemms
    assert (gemm.op, gemm.b) == ("mm + relu", "int4")
    assert re.fullmatch(r"s\d+x64x128", gemm.shape)
    assert "_by_m_" in gemm.winner

    pin("8x64x128 aten")
    (gemm,) = report(
        torch.compile(torch.mm, options=ALONE, dynamic=False), x.clone(), torch.randn(128, 64, dtype=BF16)
    ).gemms
    assert (gemm.winner, gemm.winner_us, gemm.runner_up) == ("mm", None, None)


def test_what_has_nothing_to_report_is_explained(cpu):
    x = torch.randn(16, 16, dtype=BF16)
    theirs, ours = torch.compile(lambda: x @ x), torch.compile(lambda: x @ x, options=ALONE)
    for function, cause in [(x.neg, "ran no graph"), (theirs, "compiled without CUTLASS_PLUGIN")]:
        with pytest.raises(UnsupportedError, match=cause):
            report(function)
    with pytest.raises(SpecError, match="not a Tensor"):
        report(x)
    assert "Not listed: 1 more" in str(report(lambda: (ours(), theirs())))


def test_a_graph_that_cannot_be_listed_still_compiles(cpu, monkeypatch):
    monkeypatch.setattr(gemm_report, "describe_graph", lambda _: 1 / 0)
    compiled, x = torch.compile(torch.mm, options=ALONE), torch.eye(16, dtype=BF16)
    assert torch.equal(compiled(x, x), x)
    with pytest.raises(UnsupportedError, match=r"could not be listed.*ZeroDivisionError"):
        report(compiled, x, x)


def test_int8_gemms_do_not_make_a_model_one_of_half_precision(cpu):
    compiled = torch.compile(lambda x, codes: (x @ x, torch._int_mm(codes, codes.t())), options=ALONE)
    found = report(compiled, torch.randn(32, 32), torch.ones(32, 32, dtype=torch.int8))
    assert ({gemm.a for gemm in found.gemms}, found.wide) == ({"fp32", "int8"}, ())


def test_the_winner_is_what_a_users_filter_leaves(cpu):
    options = WITH_ATEN | {"test_configs.autotune_choice_name_regex": "cutlass_plugin_.*_swap$"}
    x = torch.randn(48, 64, dtype=BF16)
    (gemm,) = report(torch.compile(functional.linear, options=options), x, x[:32].clone()).gemms
    assert gemm.winner.endswith("_swap")
