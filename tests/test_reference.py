"""The check of a kernel before it is timed, and ATen's way to compute a spec, on every form of GEMM."""

import itertools
from math import inf

import pytest
import torch

from cutlass_backend import Epilogue, GemmSpec, WeightFormat
from cutlass_backend.errors import MismatchError
from cutlass_backend.runtime import evaluation, fallback, reference
from cutlass_backend.runtime.operands import RandomOperands, empty_output
from cutlass_backend.runtime.reference import Reference
from cutlass_backend.spec import Problem
from cutlass_backend.spec.functions import FUNCTIONS
from cutlass_backend.spec.tensors import parts_of, tensors_of, weight_places
from tests.gpu.expressions import random_epilogue

CPU, SMALL = torch.device("cpu"), Problem(40, 96, 128, 3)
ACC, UP = Epilogue.acc(), Epilogue.acc(1)
BIAS = ACC + Epilogue.input(0, "row", "bf16")
INT4 = WeightFormat("int4", scale_dtype="bf16", group_size=32, zeros="point")
MASK = Epilogue.input(0, "full", "bool")


def scaled(first, second):
    return ACC * Epilogue.input(0, first, "fp32") * Epilogue.input(1, second, "fp32")


FORMS = {
    "stores": GemmSpec("bf16", epilogue=BIAS.store(0, "fp32").apply("gelu").store(1, "fp16") * 2),
    "to_fp32": GemmSpec("fp16", out_dtype="fp32"),
    "gated": GemmSpec("bf16", epilogue=ACC.apply("silu") * UP),
    "gated_int4": GemmSpec("bf16", weights=INT4, epilogue=BIAS.apply("silu") * UP),
    "parts": GemmSpec("bf16", epilogue=BIAS, parts=(4, 1, 1)),
    "parts_int4": GemmSpec("bf16", weights=INT4, parts=(1, 2)),
    "parts_sparse": GemmSpec("bf16", sparse=True, epilogue=BIAS, parts=(2, 1)),
    "bmm": GemmSpec("bf16", b_layout="row", batched=True),
    "baddbmm": GemmSpec("bf16", epilogue=ACC * 0.5 + Epilogue.input(0, "full", "bf16"), batched=True),
    "masked_bmm": GemmSpec("fp16", epilogue=MASK.apply("where", ACC.store(0, "bf16"), -inf), batched=True),
    "tf32": GemmSpec("fp32", tf32=True, epilogue=ACC.apply("relu")),
    "fp8_tensor_wise": GemmSpec("fp16", operands="fp8", e5m2="a", epilogue=scaled("scalar", "scalar")),
    "fp8_row_wise": GemmSpec(
        "bf16", operands="fp8", epilogue=scaled("row", "column") + Epilogue.input(2, "row", "bf16")
    ),
    "fp8_fast": GemmSpec("bf16", operands="fp8", e5m2="b", fast_accumulation=True, epilogue=BIAS.apply("tanh")),
    "fp8_sparse": GemmSpec("bf16", operands="fp8", sparse=True, epilogue=scaled("column", "row")),
    "int8": GemmSpec("bf16", operands="int8", epilogue=scaled("column", "row")),
    "int32": GemmSpec("fp32", operands="int8", out_dtype="int32"),
    "int32_bmm": GemmSpec("fp32", operands="int8", out_dtype="int32", batched=True),
}
AWKWARD = {
    "step": ACC.apply("lt", 0),
    "quotient": 1 / ACC,
    "overflow": (ACC * 20).apply("exp"),
    "cancellation": (ACC + 1e4) - 1e4,
    "half_nan": ACC.apply("sqrt").apply("log"),
    "masked": MASK.apply("where", ACC, -inf),
    "saturated": (ACC * 1000).apply("tanh"),
    "mostly_zero": (ACC - 20).apply("relu"),
    "rounding_error": (ACC - ACC.apply("to_bf16")) + ACC.apply("to_fp16"),
}
each_form = pytest.mark.parametrize("spec", FORMS.values(), ids=FORMS)


def case(spec, problem=SMALL):
    """Operands, a poisoned output, and their reference."""
    operands, out = RandomOperands(spec, CPU)(problem), empty_output(spec, problem, CPU)
    right = Reference(spec, *operands, strict=True)
    right.poison(out)
    return operands, out, right


def emulate(spec, a, *after_a, out, multiply=torch.matmul):
    for part in parts_of(spec, after_a, out.shape[-1]):
        weights = [evaluation.dense_weight(spec, a.shape[-1], *weight, dtype=a.dtype) for weight in part.weights]
        sums = [multiply(a.float(), b.float()) for b in weights]
        out[..., part.columns] = evaluation.evaluate(spec.epilogue, sums, [*part.inputs, *part.stores])


def assert_rejected(right, out, match="wrong"):
    with pytest.raises(MismatchError, match=match):
        right.check("it", out)


@each_form
@pytest.mark.parametrize("problem", [SMALL, Problem(1, 96, 32, 1), Problem(5, 42, 72, 2)], ids=str)
def test_aten_and_float64_agree_with_the_reference(spec, problem):
    operands, out, right = case(spec, problem)
    reference.run(spec, *operands, out=out)
    right.check("float64", out)
    right.poison(out)
    fallback.run(spec, *operands, out=out)
    Reference(spec, *operands).check("ATen", out)


@pytest.mark.parametrize(
    ("form", "ops"),
    [
        ("bmm", ["bmm"]),
        ("baddbmm", ["baddbmm"]),
        ("parts", ["addmm"] * 3),
        ("fp8_tensor_wise", ["_scaled_mm"]),
        ("int32", ["_int_mm"]),
    ],
)
def test_aten_uses_its_own_op_and_no_arithmetic_besides(form, ops):
    operands, out, _ = case(FORMS[form])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as trace:
        fallback.run(FORMS[form], *operands, out=out)
    called = [event.name.removeprefix("aten::") for event in trace.events() if not event.cpu_parent]
    assert [name for name in called if name.endswith("mm") or name in ("mul", "add")] == ops


def test_the_reference_means_what_torch_does():
    (a, gate, up), out, _ = case(FORMS["gated"])
    reference.run(FORMS["gated"], a, gate, up, out=out)
    a = a.double()
    assert torch.equal(out, (torch.nn.functional.silu(a @ gate.double()) * (a @ up.double())).bfloat16())
    (a, *rest), out, _ = case(FORMS["parts"])
    reference.run(FORMS["parts"], a, *rest, out=out)
    weight, bias = (torch.cat(rest[start::2], 1).double() for start in (0, 1))
    assert torch.equal(out, (a.double() @ weight + bias).bfloat16())


def test_a_shared_subtree_is_evaluated_once(monkeypatch):
    calls = []
    monkeypatch.setitem(evaluation.TORCH_FUNCTIONS, "exp", lambda x: calls.append(x) or x.exp())
    out = evaluation.evaluate(ACC.apply("exp") / (ACC.apply("exp") + 1), torch.zeros(1), [])
    assert (out.item(), len(calls)) == (0.5, 1)


@each_form
def test_every_weight_rotates_during_timing(spec):
    names = [operand.name for operand in tensors_of(spec, Problem(8, 96, 128))]
    weights = [name for name in names if name.startswith(("b", "scales", "zeros", "metadata"))]
    assert [names[place] for place in weight_places(spec)] == weights


@pytest.mark.parametrize(
    "spec",
    [*FORMS.values(), *(GemmSpec("bf16", epilogue=x) for x in AWKWARD.values())],
    ids=[*FORMS, *AWKWARD],
)
def test_an_unwritten_tile_and_a_wrong_row_are_rejected(spec):
    operands, out, right = case(spec)
    poison = out.clone()
    (reference.run if spec.operands else emulate)(spec, *operands, out=out)
    right.check("it", out)
    unwritten, shifted = out.clone(), out.clone()
    unwritten[..., -8:, -8:] = poison[..., -8:, -8:]
    shifted[..., 7, :] = out[..., 8, :]
    assert_rejected(right, unwritten)
    assert_rejected(right, shifted)


def test_an_unwritten_output_is_rejected_where_nan_is_right():
    spec = GemmSpec("bf16", epilogue=(-1 - ACC.apply("abs")).apply("sqrt"))
    _, out, right = case(spec)
    assert_rejected(right, out)
    right.check("it", out.fill_(torch.nan))


def test_swapped_weights_a_skipped_store_and_an_int32_off_by_one_are_rejected():
    (a, gate, up), out, right = case(FORMS["gated"])
    emulate(FORMS["gated"], a, up, gate, out=out)
    assert_rejected(right, out)
    (*operands, first, second), out, right = case(FORMS["stores"])
    emulate(FORMS["stores"], *operands, first, second.clone(), out=out)
    assert_rejected(right, out, r"store1\[0, 0\] is nan")
    operands, out, right = case(FORMS["int32"], Problem(8, 16, 2**15))
    reference.run(FORMS["int32"], *operands, out=out)
    out[3, 5] += 1
    assert_rejected(right, out, r"got 1 of 128 .* out\[3, 5\]")


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_random_expressions_pass_in_fp32_and_fail_on_other_sums(dtype):
    telling = rejected = 0
    seeds = range(4 * len(FUNCTIONS))
    for seed in seeds:
        spec = GemmSpec("bf16", epilogue=random_epilogue(seed, gated=seed % 3 == 0, stores=seed % 2), out_dtype=dtype)
        operands, out, right = case(spec, Problem(24, 32, 256))
        emulate(spec, *operands, out=out)
        right.check(str(spec.epilogue.to_json()), out)
        wrong = torch.empty_like(out)
        emulate(spec, operands[0].roll(1, 0), *operands[1:], out=wrong)
        if not torch.allclose(out, wrong, rtol=0.1, atol=0.01, equal_nan=True):
            telling += 1
            try:
                right.check("it", wrong)
            except MismatchError:
                rejected += 1
    assert telling > 0.7 * len(seeds)
    assert rejected >= telling - 1  # one depends on the sums only through the sign of a zero, which is not held


def in_tf32(a, b):
    return torch.matmul(*((x.view(torch.int32) + 0x1000 & ~0x1FFF).view(torch.float32) for x in (a, b)))


def in_14_bits(a, b):
    """As Hopper adds FP8 products: 32 at a time, each cut to 13 places after the largest one's or the sum's first."""
    total = torch.zeros(len(a), 1, b.shape[1])
    for x, y in zip(a.split(32, 1), b.split(32), strict=True):
        terms = torch.cat([total, x[:, :, None] * y], 1)
        unit = 2.0 ** (terms.abs().amax(1, keepdim=True).frexp().exponent - 14)
        total = (terms / unit).trunc().sum(1, keepdim=True) * unit
    return total[:, 0]


@pytest.mark.parametrize("k", [32, 8192])
@pytest.mark.parametrize(
    ("types", "multiply"), [({"tf32": True}, in_tf32), ({"operands": "fp8", "fast_accumulation": True}, in_14_bits)]
)
def test_short_operands_and_short_sums_pass_only_where_they_were_asked_for(types, multiply, k):
    sums = multiply(*(x.float() for x in RandomOperands(GemmSpec("fp32", **types), CPU)(Problem(64, 96, k))))
    for epilogue in itertools.chain([ACC], AWKWARD.values()):
        spec = GemmSpec("fp32", epilogue=epilogue, **types)
        operands, out, right = case(spec, Problem(64, 96, k))
        emulate(spec, *operands, out=out, multiply=lambda *_: sums)
        right.check("it", out)
    assert_rejected(Reference(GemmSpec("fp32"), *operands[:2], strict=True), sums)
