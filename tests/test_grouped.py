"""What grouped and block-scaled GEMMs mean: their ops, fallback and reference, on the CPU."""

import pytest
import torch
from torch.nn import functional

from cutlass_backend import ops
from cutlass_backend.errors import MismatchError, SpecError, UnsupportedError
from cutlass_backend.kernels import registry
from cutlass_backend.kernels.kernel import kernel_named, kernel_of
from cutlass_backend.runtime import compressed, fallback, grouped, single
from cutlass_backend.runtime.operands import RandomOperands, empty_output
from cutlass_backend.runtime.reference import Reference
from cutlass_backend.spec import Arch, GemmSpec, Gpu, Problem
from tests import host_side
from tests.gpu import groups
from tests.gpu.random_problems import check_random_problem
from tests.grouped import GROUPED_KERNELS, SPECS

CPU = torch.device("cpu")
ENDS = torch.tensor([3, 3, 10, 11], dtype=torch.int32)
GROUPS = torch.tensor([0] * 3 + [2] * 7 + [3])
INDICES = torch.tensor([4, 0, 2, 2, 1, 3, 0, 4, 1, 1, 3], dtype=torch.int32)


def by_rows(a, weights):
    return torch.einsum("sk,snk->sn", a[INDICES.long()].float(), weights[GROUPS].float())


@pytest.mark.parametrize("name", SPECS)
def test_the_fallback_agrees_with_the_reference(name):
    spec = SPECS[name]
    problem = Problem(37, 136, 160, 5 if spec.has_offsets else 1)
    operands, out = RandomOperands(spec, CPU)(problem), empty_output(spec, problem, CPU)
    reference = Reference(spec, *operands, strict=True)
    fallback.run(spec, *operands, out=out)
    reference.check(name, out)
    with pytest.raises(MismatchError):
        reference.check(name, out.roll(1, -2))
    assert GemmSpec.from_json(spec.to_json()) == spec


@pytest.mark.parametrize("name", ["dense", "along_k"])
def test_a_bare_gemm_is_one_call_of_torchs_op(monkeypatch, name):
    spec, problem = SPECS[name], Problem(40, 136, 160, 5)
    operands, out = RandomOperands(spec, CPU)(problem), empty_output(spec, problem, CPU)
    operands[2][0] = torch.tensor([8, 8, 16, 32, 40 if spec.grouped else 160])
    reference = Reference(spec, *operands)
    monkeypatch.setattr(grouped, "_has_torch_kernel", lambda *_: True)
    monkeypatch.setattr(grouped, "compute", None)
    fallback.run(spec, *operands, out=out)
    reference.check(name, out)


def test_gpt_oss_gate_with_a_bias_for_each_expert():
    a, w, bias = torch.randn(5, 16), torch.randn(4, 24, 16), torch.randn(4, 24)
    out = ops.grouped_mm(a, w.mT, ENDS, INDICES, bias=bias, activation="silu", gated=True, limit=2.0, alpha=1.702)
    gate, up = (by_rows(a, w) + bias[GROUPS]).chunk(2, 1)
    gate, up = gate.clamp(max=2), up.clamp(-2, 2)
    torch.testing.assert_close(out, (up + 1) * gate * torch.sigmoid(1.702 * gate), atol=1e-4, rtol=1e-4)


def test_int4_experts():
    a, codes = torch.randn(5, 64), torch.randint(-8, 8, (4, 16, 64))
    scales, points = torch.rand(4, 2, 16), torch.randint(-3, 3, (4, 2, 16)).float()
    packed = compressed.pack_int4(codes.flatten(0, 1)).unflatten(0, (4, 16))
    out = ops.grouped_mm(a, packed.mT, ENDS, INDICES, scales, points, group_size=32, activation="silu", gated=True)
    gate, up = by_rows(a, (codes - points.mT.repeat_interleave(32, 2)) * scales.mT.repeat_interleave(32, 2)).chunk(2, 1)
    torch.testing.assert_close(out, functional.silu(gate) * up, atol=1e-2, rtol=1e-4)


@pytest.mark.parametrize("block", [None, 128])
def test_w8a8_gathers_the_scales_of_its_tokens(block):
    a, w = (torch.randn(size).to(torch.float8_e4m3fn) for size in [(5, 256), (4, 256, 256)])
    a_scales, scales = torch.rand(5, 2 if block else 1), torch.rand((4, 2, 2) if block else (4, 1, 256))
    options = {"group_size": block, "activation": "relu", "gated": True, "out_dtype": torch.float32}
    out = ops.grouped_mm(a, w.mT, ENDS, INDICES, scales, a_scales=a_scales, **options)
    if block:
        a_scales, scales = a_scales.repeat_interleave(128, 1), torch.kron(scales, torch.ones(1, 128, 128))
    gate, up = by_rows(a.float() * a_scales, w.float() * scales.mT).chunk(2, 1)
    torch.testing.assert_close(out, gate.relu() * up, atol=1e-2, rtol=1e-4)


def test_block_scales_of_a_plain_gemm():
    a, w = (torch.randn(size).to(torch.float8_e4m3fn) for size in [(5, 144), (130, 144)])
    a_scales, scales = torch.rand(5, 2), torch.rand(2, 2)
    dense = w.float() * torch.kron(scales, torch.ones(128, 128))[:130, :144]
    expected = (a.float() * a_scales.repeat_interleave(128, 1)[:, :144]) @ dense.t()
    torch.testing.assert_close(ops.block_scaled_mm(a, w.t(), scales.t(), a_scales, None, torch.float32), expected)


def test_routing_that_is_out_of_range_is_clamped():
    a, w = torch.randn(3, 8), torch.randn(2, 8, 8)
    ends, indices = (torch.tensor(x, dtype=torch.int32) for x in ([-5, 99], [-1, 7]))
    torch.testing.assert_close(ops.grouped_mm(a, w, ends, indices), a[[0, 2]] @ w[1])


def test_gradients():
    a, w, bias = (torch.randn(size, requires_grad=True) for size in [(5, 16), (4, 24, 16), (4, 24)])
    out = ops.grouped_mm(a, w.mT, ENDS, INDICES, bias=bias, activation="silu", gated=True)
    gate, up = (by_rows(a, w) + bias[GROUPS]).chunk(2, 1)
    found, expected = (torch.autograd.grad(x.sum(), (a, w, bias)) for x in (out, functional.silu(gate) * up))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ends": ENDS.long()}, "ends must be torch.int32"),
        ({"bias": torch.zeros(8)}, "bias must be"),
        ({"gated": True}, "needs an activation"),
        ({"b": torch.zeros(4, 9, 8)}, "cannot multiply"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(SpecError, match=message):
        ops.grouped_mm(**{"a": torch.zeros(11, 8), "b": torch.zeros(4, 8, 8), "ends": ENDS} | changes)


def test_two_of_four_experts_are_refused():
    with pytest.raises(SpecError, match="cannot be 2:4"):
        GemmSpec("bf16", grouped=True, sparse=True)


@pytest.mark.parametrize("name", SPECS)
def test_every_form_has_candidates_whose_names_identify_them(name):
    spec = SPECS[name]
    for m, arch in [(8, Arch.SM90), (32768, Arch.SM90), *[(512, Arch.SM80)] * bool(spec.weights)]:
        for kernel in registry.candidates(
            spec, Problem(m, 768, 2048, 128 if spec.has_offsets else 1), Gpu.typical(arch)
        ):
            assert kernel_of(spec, arch, kernel.name) == kernel
            assert kernel_named(kernel.name) in (kernel, None)


def test_tiles_follow_the_rows_of_one_group():
    def tokens(m):
        return registry.candidates(SPECS["dense"], Problem(m, 2048, 768, 128), Gpu())[0].output_tile[0]

    assert tokens(128) <= 16 < tokens(2048) <= 64 < tokens(32768)


def test_the_rows_of_groups_are_counted_once():
    assert registry.candidates(SPECS["dense"], Problem(512 * 384, 4096, 7168, 384), Gpu())
    with pytest.raises(UnsupportedError, match="operand of more than"):
        registry.candidates(GemmSpec("bf16", batched=True), Problem(512 * 384, 4096, 7168, 384), Gpu())


def test_too_many_groups_are_refused():
    with pytest.raises(UnsupportedError, match="at most 1024"):
        registry.candidates(SPECS["dense"], Problem(8, 64, 64, 1025), Gpu())


@pytest.mark.parametrize("name", ["int4_swiglu", "block_swiglu", "w8a8_int8", "along_k"])
def test_the_library_takes_the_gpu_suites_operands(monkeypatch, name):
    host_side.install(monkeypatch)
    monkeypatch.setattr(single, "gpu_of", lambda _: None)
    kernel = next(kernel for kernel in GROUPED_KERNELS if kernel.spec == SPECS[name])
    for routing in ("ragged", "rows_left_over", "all_empty"):
        groups.check_routing(kernel, routing, "cpu", n=24, k=40)
    for seed in range(3):
        check_random_problem(kernel, seed, "cpu", most=100)
