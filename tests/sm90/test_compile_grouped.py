"""Grouped and block-scaled GEMMs, and transformers' own experts, through torch.compile."""

import pytest
import torch
from torch._inductor.decomposition import decompositions
from torch._inductor.kernel import mm_grouped
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile

from cutlass_backend import ops, report
from cutlass_backend.runtime import compressed
from tests.experts import error, moe
from tests.gpu.checks import ALONE, assert_close_in_norm, assert_rounded_once, ours_alone, poisoned, randn, timed_rows

pytestmark = pytest.mark.usefixtures("fresh_inductor")
BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
WITH_ATEN = ALONE | {"max_autotune_gemm_backends": "ATEN,CUTLASS_PLUGIN", "autotune_num_choices_displayed": None}


def integers(*values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def second_run(work):
    """Its result, and the names of our grouped and block-scaled kernels in it."""
    work()
    out, ours = poisoned(work)
    return out, [name for name in ours if "_grouped" in name or "_block" in name]


def by_groups(a, w, ends):
    pieces = a.double().tensor_split(ends[:-1].tolist())
    return torch.cat([rows @ weight.double().T for rows, weight in zip(pieces, w, strict=True)])


@pytest.mark.parametrize("form", ["dense", "int4", "block"])
def test_our_op_with_a_gather_and_a_gate(form):
    given = {"ends": integers(3, 3, 30, 37), "indices": torch.randint(11, (37,), dtype=torch.int32, device="cuda")}
    if form == "dense":
        given |= {"a": randn(11, 256), "b": randn(4, 256, 256).mT, "bias": randn(4, 256)}
    elif form == "int4":
        codes = compressed.pack_int4(torch.randint(-8, 8, (4 * 256, 256), device="cuda")).unflatten(0, (4, 256))
        given |= {"a": randn(11, 256), "b": codes.mT, "scales": randn(2, 4, 256).transpose(0, 1)}
    else:
        given |= {"a": randn(11, 256).to(E4M3), "b": randn(4, 256, 256).to(E4M3).mT}
        given |= {"scales": randn(4, 2, 2).float(), "a_scales": randn(11, 2).float()}
    options = {"group_size": None if form == "dense" else 128, "activation": "silu", "gated": True, "out_dtype": BF16}
    compiled = ours_alone(lambda tensors: ops.grouped_mm(**tensors, **options))
    out, (name,) = second_run(lambda: compiled(given))
    (row,) = report(compiled, given).gemms
    assert (row.winner, row.shape) == (name, "37x128x256x4") and row.winner_us
    assert_close_in_norm(out.cpu(), ops.grouped_mm(**{key: x.cpu() for key, x in given.items()}, **options).double())


def test_symbolic_rows():
    compiled, w = ours_alone(lambda a, w, ends: torch._grouped_mm(a, w.mT, ends)), randn(4, 136, 128)
    for index, m in enumerate([9, 2, 32]):
        a, ends = randn(m, 128), integers(1, 1, m - 1, m)
        torch._dynamo.mark_dynamic(a, 0, min=2, max=32)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            out, ours = second_run(lambda: compiled(a, w, ends))  # noqa: B023
        assert len(ours) == 1
        assert_rounded_once(out, by_groups(a, w, ends))


def test_grouped_mm_and_both_its_gradients():
    inputs, grad = [x.requires_grad_() for x in (randn(203, 128), randn(4, 136, 128))], randn(203, 136)
    compiled, ends = ours_alone(lambda a, w, ends: torch._grouped_mm(a, w.mT, ends)), integers(3, 3, 150, 203)
    gradients, ours = second_run(lambda: torch.autograd.grad(compiled(*inputs, ends), inputs, grad))
    assert len(set(ours)) == 3 and sum("_grouped_k_" in name for name in ours) == 1
    wide = [x.detach().double().requires_grad_() for x in inputs]
    for found, exact in zip(gradients, torch.autograd.grad(by_groups(*wide, ends), wide, grad.double()), strict=True):
        assert_rounded_once(found, exact)


def test_aten_and_triton_are_timed_and_a_mask_reaches_the_last_rows(capfd, monkeypatch):
    def masked(a, w, ends):
        return torch.where(torch.arange(128, device="cuda")[:, None] < ends[-1], torch._grouped_mm(a, w.mT, ends), 7)

    prune = mm_grouped.early_config_prune
    monkeypatch.setattr(mm_grouped, "early_config_prune", lambda *args: prune(*args)[:2])  # each is slow to compile
    a, w, ends = randn(128, 128), randn(4, 136, 128), integers(3, 3, 50, 100)
    compiled = torch.compile(masked, options=WITH_ATEN | {"max_autotune_gemm_backends": "ATEN,TRITON,CUTLASS_PLUGIN"})
    out, _ = second_run(lambda: compiled(a, w, ends))
    assert {name.strip("_").split("_")[0] for name in timed_rows(capfd, "grouped_mm")} == {
        "cutlass",
        "grouped",
        "triton",
    }
    assert_close_in_norm(out[:100], by_groups(a[:100], w, ends))
    assert (out[100:] == 7).all()


@pytest.mark.parametrize("version", [1, 2])
def test_block_scales_from_torch(version):
    def scaled_mm(a, w, a_scales, w_scales):
        if version == 1:
            return torch._scaled_mm(a, w.T, a_scales.T, w_scales.T[:3], out_dtype=BF16)
        return torch.ops.aten._scaled_mm_v2(a, w.T, [a_scales.T], [of_a], [0], [w_scales.T], [of_b], [0], None, BF16)

    of_a, of_b = functional.ScalingType.BlockWise1x128.value, functional.ScalingType.BlockWise128x128.value
    a, w, a_scales, w_scales = *(randn(rows, 384).to(E4M3) for rows in (64, 256)), randn(3, 64), randn(2, 4)
    compiled = ours_alone(scaled_mm)
    out, ours = second_run(lambda: compiled(a, w, a_scales.float(), w_scales.float()))
    assert len(ours) == 1
    dense = w.double() * w_scales[:, :3].repeat_interleave(128, 0).repeat_interleave(128, 1)
    assert_close_in_norm(out, (a.double() * a_scales.T.repeat_interleave(128, 1)) @ dense.T)


def mlp(family, implementation):
    model = moe(family)
    model.set_experts_implementation(implementation)
    return model.model.layers[0].mlp.cuda().requires_grad_(False)


@pytest.mark.parametrize(
    ("family", "implementation", "tokens", "options"),
    [
        ("Qwen3Moe", "grouped_mm", 37, {}),
        ("Qwen3Moe", "batched_mm", 1, {"triton.cudagraphs": True}),
        ("Qwen3Moe", "batched_mm", 3, {"coordinate_descent_tuning": True}),
        ("GptOss", "batched_mm", 3, {}),
    ],
)
@torch.no_grad()
def test_unchanged_experts_are_two_of_our_gemms(family, implementation, tokens, options):
    def first(result):
        return result[0] if isinstance(result, tuple) else result

    module = mlp(family, implementation)
    compiled = torch.compile(module, options=ALONE | options, fullgraph=True)
    for _ in range(3):  # with new routing each time, and in the end from any CUDA graph
        compiled(x := randn(1, tokens, 128))  # so that no graph is recorded under the profiler
        out, ours = second_run(lambda: first(compiled(x)).clone())
        assert [("_gathered" in name, "_gated" in name) for name in ours] == (
            [(True, False)] * 2 if family == "GptOss" else [(True, True), (False, False)]
        )
        errors = sorted(map(error, out[0], first(module(x))[0]))
        assert errors[tokens // 2] < 0.02  # a near tie may route a token otherwise
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        compiled(x)
        torch.cuda.synchronize()
    if "topk" not in {op.overloadpacket.__name__ for op in decompositions if hasattr(op, "overloadpacket")}:
        assert "pick_experts" in {event.name for event in trace.events()}


@torch.no_grad()
def test_aten_is_timed_with_its_gather_and_its_gate(capfd):
    module, x = mlp("Qwen3Moe", "grouped_mm"), randn(1, 37, 128)
    out = torch.compile(module, options=WITH_ATEN, fullgraph=True)(x)
    assert "aten_unfused" in timed_rows(capfd, "grouped_mm")
    assert sorted(map(error, out[0], module(x)[0]))[18] < 0.02
