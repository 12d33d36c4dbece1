"""Grouped and block-scaled GEMMs under torch.compile: our ops, and torch's."""

import pytest
import torch
from torch._inductor.kernel import mm
from torch.nn import functional

from cutlass_backend import offline, ops, report
from cutlass_backend.autotune import jobs
from cutlass_backend.inductor import lookahead
from cutlass_backend.runtime import compressed
from cutlass_backend.spec import Problem
from tests.grouped import SPECS
from tests.lowering.on_cpu import assert_like_eager, run
from tests.lowering.test_selection import ALL_THREE, ALONE

E4M3, BF16, FP32, INT32 = torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.int32
ENDS = torch.tensor([3, 3, 10, 12], dtype=INT32)
INDICES = torch.tensor([4, 0, 2, 2, 1, 3, 0, 4, 1, 1, 3, 2], dtype=INT32)


def randn(*size, dtype=BF16):
    return torch.randn(size).to(dtype)


def experts(form):
    """The arguments of `grouped_mm` for five tokens and four experts."""
    if form == "dense":
        return {"a": randn(5, 64), "b": randn(4, 32, 64).mT, "bias": randn(4, 32)}
    if form == "int4":
        codes = compressed.pack_int4(torch.randint(-8, 8, (4 * 32, 64))).unflatten(0, (4, 32))
        return {"a": randn(5, 64), "b": codes.mT, "scales": randn(2, 4, 32).transpose(0, 1), "group_size": 32}
    block = {"block": 128, "w8a8": None}[form]
    scales = {"a_scales": torch.rand(5, 2 if block else 1), "scales": torch.rand((4, 2, 2) if block else (4, 1, 256))}
    a, b = randn(5, 256, dtype=E4M3), randn(4, 256, 256, dtype=E4M3).mT
    return {"a": a, "b": b, "group_size": block, "out_dtype": BF16, **scales}


def gated(given):
    return ops.grouped_mm(**given, activation="silu", gated=True)


@pytest.mark.parametrize("form", ["dense", "int4", "w8a8", "block"])
def test_our_op_is_timed_on_real_routing(cpu, form):
    given = experts(form) | {"ends": ENDS, "indices": INDICES}
    compiled = torch.compile(gated, options=ALONE, fullgraph=True)
    compiled(given)
    spec, timed = cpu.launches[0]
    ends, indices = timed[1 + spec.weight_operands + spec.block_scaled :][:2]
    assert ends[-1] == 12 > ends[0] > 0 == indices.min() < indices.max() < 5

    out, specs = cpu.specs_in(lambda: compiled(given))
    assert specs == [spec] and spec.gated and spec.gathered
    assert_like_eager(out, gated(given))
    (row,) = report(compiled, given).gemms
    assert (row.op, row.shape) == ("gated gathered grouped_mm", f"12x{out.shape[1]}x{given['a'].shape[1]}x4")
    assert row.winner.startswith("cutlass_plugin_")


def test_our_op_is_right_when_every_kernel_fails(cpu):
    cpu.validator.faulty = "cutlass"
    given = experts("int4") | {"ends": ENDS, "indices": INDICES}
    out, specs = cpu.specs_in(lambda: torch.compile(gated, options=ALONE)(given))
    assert not specs
    assert_like_eager(out, gated(given))


def test_symbolic_rows_recorded_runs_and_pins(lowering, monkeypatch, tmp_path, pin):
    def function(a, w, ends, indices):
        return ops.grouped_mm(a, w.mT, ends, indices, activation="silu", gated=True)

    monkeypatch.setenv("CUTLASS_BACKEND_RECORD", str(tmp_path / "run"))
    monkeypatch.setenv("CUTLASS_BACKEND_CANDIDATES", "2")
    inputs = [lowering.tensor(50, 256), lowering.tensor(8, 512, 256)]
    inputs += lowering.tensor(8, dtype=INT32), lowering.tensor(100, dtype=INT32)
    assert "ops.cutlass_backend" not in lowering.compile(function, *inputs, options=ALONE)
    spec = lowering.plans[0].spec
    pinned = offline.candidates(spec, 4096, 256, 256, groups=8)[0]
    pin(f"1-128x256x256x8 {pinned.name}")
    torch._dynamo.mark_dynamic(inputs[3], 0)
    lowering.compile(function, *inputs, options=ALONE)
    (plan,) = lowering.plans
    assert plan.kernel_for(2) == plan.kernel_for(128) == pinned

    static, symbolic = jobs.read(tmp_path / "run")
    assert (static.problems, static.strides[1]) == ((Problem(100, 256, 256, 8),), (512 * 256, 1, 256))
    assert symbolic.problems[-1] == Problem(4096, 256, 256, 8)


def test_lookahead_lists_the_routed_rows(cpu):
    given = experts("dense") | {"ends": ENDS, "indices": INDICES}
    assert [gemm.problem for gemm in lookahead.trace(lambda: gated(given))] == [Problem(12, 16, 64, 4)]


def test_a_block_scaled_mlp_is_one_gated_kernel(cpu):
    def function(a, a_scales, w, w_scales, v, v_scales):
        gate, up = (ops.block_scaled_mm(a, b.T, x.T, a_scales, None, BF16) for b, x in [(w, w_scales), (v, v_scales)])
        return functional.silu(gate) * up

    inputs = [x for rows in (8, 128, 128) for x in (randn(rows, 256, dtype=E4M3), torch.rand(rows % 128 or 1, 2))]
    (spec,) = run(cpu, function, inputs)
    assert spec.block_scaled and spec.gated


def test_grouped_mm_and_both_its_gradients(cpu):
    def function(a, w):
        return torch._grouped_mm(a, w.mT, ENDS)

    def step(forward):
        out = forward(*inputs)
        return out, *torch.autograd.grad(out, inputs, grad)

    inputs, grad = [randn(12, 64).requires_grad_(), randn(4, 32, 64).requires_grad_()], randn(12, 32)
    compiled = torch.compile(function, options=ALONE)
    step(compiled)
    found, specs = cpu.specs_in(lambda: step(compiled))
    assert set(specs) == {SPECS["dense"], SPECS["dense"].replace(b_layout="row"), SPECS["along_k"]}
    for x, expected in zip(found, step(function), strict=True):
        assert_like_eager(x, expected)
    assert {(x.op, x.shape) for x in report(step, compiled).gemms} == {
        ("_grouped_mm", shape) for shape in ("12x32x64x4", "12x64x32x4", "32x64x12x4")
    }


def test_aten_competes_for_grouped_mm(lowering):
    inputs = lowering.tensor(256, 64), lowering.tensor(4, 64, 128), lowering.tensor(4, dtype=INT32)
    lowering.winner = "_grouped_mm"
    assert "_grouped_mm(" in lowering.compile(lambda *x: torch._grouped_mm(*x), *inputs, options=ALL_THREE)
    assert any("_grouped_" in name and name.startswith("cutlass_plugin") for name in lowering.autotuned[0])


@pytest.mark.parametrize("is_masked", [True, False])
def test_rows_past_the_last_offset_get_the_values_that_later_ops_give_them(cpu, is_masked):
    def function(a, w, ends):
        out = torch._grouped_mm(a, w.mT, ends)
        is_routed = (torch.arange(16) < ends[-1])[:, None]
        return torch.where(is_routed, out, 1) if is_masked else torch.where(out == out, out, 0).clamp(1, 1)

    assert run(cpu, function, [randn(16, 64), randn(4, 32, 64), ENDS]) == [SPECS["dense"]]


@pytest.mark.parametrize("winner", ["cutlass_plugin_", "aten_unfused"])
def test_a_gather_and_a_gate_are_fused(cpu, winner):
    def function(x, indices, gate, up, down):
        rows = x[indices]
        hidden = functional.silu(torch._grouped_mm(rows, gate.mT, ENDS)) * torch._grouped_mm(rows, up.mT, ENDS)
        return torch._grouped_mm(hidden, down.mT, ENDS)

    cpu.winner = winner + "|_grouped_mm" * (winner == "aten_unfused")
    inputs = [randn(5, 64), INDICES.long() - 3, randn(4, 32, 64), randn(4, 32, 64), randn(4, 64, 32)]
    specs = run(cpu, function, inputs, ALONE | {"max_autotune_gemm_backends": "ATEN,CUTLASS_PLUGIN"})
    assert [(x.gathered, x.gated) for x in specs] == [(True, True), (False, False)] * (winner == "cutlass_plugin_")


def test_groups_along_n_are_declined_and_reported(cpu):
    inputs = randn(2, 16, 64), randn(32, 64).T, torch.tensor([16, 32], dtype=INT32)
    (gemm,) = report(torch.compile(lambda *x: torch._grouped_mm(*x), options=ALONE), *inputs).gemms
    assert (gemm.op, gemm.declined) == ("_grouped_mm", "its offsets divide N; ours divide M or K")


def scaled_mm(a, w, a_scales, w_scales):
    return torch._scaled_mm(a, w.T, a_scales.T, w_scales.T[:3], out_dtype=BF16)


def functional_scaled_mm(a, w, a_scales, w_scales):
    kind = functional.ScalingType
    if not hasattr(mm, "tuned_scaled_mm_v2"):  # this torch traces only the op itself
        scales = [a_scales.T], [kind.BlockWise1x128.value], [0], [w_scales.T], [kind.BlockWise128x128.value], [0]
        return torch.ops.aten._scaled_mm_v2(a, w.T, *scales, None, BF16)
    return functional.scaled_mm(a, w.T, a_scales.T, kind.BlockWise1x128, w_scales.T, kind.BlockWise128x128)


@pytest.mark.parametrize("function", [scaled_mm, functional_scaled_mm])
@pytest.mark.parametrize("epilogue", [torch.clone, torch.relu])
def test_block_scales_from_torch(lowering, function, epilogue):
    inputs = [lowering.tensor(*size, dtype=E4M3) for size in [(64, 384), (256, 384)]]
    inputs += [lowering.tensor(*size, dtype=FP32) for size in [(3, 64), (2, 4)]]
    code = lowering.compile(lambda *x: epilogue(function(*x)), *inputs, options=ALL_THREE)
    (plan,) = lowering.plans
    assert plan.spec.block_scaled and "triton_poi" not in code
    assert code.index("(3, 2), (1, 4), 0)") < code.index("(64, 3), (1, 64), 0)")


def test_aten_gets_block_scales_with_the_strides_that_it_needs(lowering):
    def function(a, w, a_scales, w_scales):
        return functional_scaled_mm(a, w, a_scales * 2, w_scales * 2).relu()

    inputs = [lowering.tensor(*size, dtype=E4M3) for size in [(64, 384), (256, 384)]]
    inputs += [lowering.tensor(*size, dtype=FP32) for size in [(3, 64), (2, 4)]]
    lowering.winner = "aten_unfused|_scaled_mm"
    code = lowering.compile(function, *inputs, options=ALL_THREE)
    call = next(line for line in code.splitlines() if "extern_kernels._scaled_mm(" in line)
    assert "(64, 3), (1, 64)" in code and "(3, 2), (1, 4), 0)" in call
