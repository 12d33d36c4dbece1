"""Quantised weights: which graphs are recognised, which choices they get, and what the winner leaves in the wrapper."""

import logging
import re
from math import inf

import pytest
import torch
from torch._inductor.fx_passes import pad_mm
from torch.nn.functional import linear

from cutlass_backend import WeightFormat
from cutlass_backend.inductor import timing
from cutlass_backend.ops import mixed_mm
from tests.lowering.quantised import (
    BF16,
    FORMS,
    FP8,
    FP32,
    GROUP,
    INT8,
    VECTOR,
    W_KN,
    K,
    M,
    N,
    W,
    X,
    gpt_fast,
    spec,
)
from tests.lowering.test_gemms import UNTIMED_FUSION
from tests.lowering.test_selection import ALL_THREE, ALONE

WITH_ATEN = {"max_autotune_gemm_backends": "ATEN,CUTLASS_PLUGIN"}
WITHOUT_US = {"max_autotune_gemm_backends": "ATEN"}
SINGLE_ROWS_REDUCE = {"coordinate_descent_tuning": True}  # as under mode="max-autotune"


@pytest.fixture(autouse=True)
def _log(caplog):
    caplog.set_level(logging.INFO, "cutlass_backend")


def lower(lowering, function, operands, options, **how):
    tensors = [lowering.tensor(*size, dtype=dtype) for dtype, *size in operands]
    return lowering.compile(lambda *inputs: function(*inputs), *tensors, options=options, **how)


def launches(lowering):
    """The name of each kernel that the wrapper calls."""
    body = lowering.code.partition("def call(")[2]
    return re.findall(r"(cutlass_plugin_|triton_[a-z]{3}|extern_kernels\.\w+|torch\.ops\.[\w.]+mm)[\w.]*\(", body)


def choice_kinds(names):
    return {re.sub(r"_sm[89]0_.*|_\d+$", "", name) for name in names}


def packed_int4(lowering, k=256, n=64):
    weights = WeightFormat("int4", scale_dtype="bf16", group_size=64, zeros="point")
    width = weights.code_bytes(k)
    b = lowering.tensor(width, n, dtype=torch.uint8, stride=(1, width))
    return b, lowering.tensor(weights.groups(k), n), lowering.tensor(weights.groups(k), n), lowering.tensor(n)


def packed_linear(x, b, scales, points, bias):
    return mixed_mm(x, b, scales, points, None, bias, 64)


@pytest.mark.parametrize("name", FORMS)
def test_recognised_forms(lowering, name):
    form = FORMS[name]
    lower(lowering, form.function, form.operands, UNTIMED_FUSION | SINGLE_ROWS_REDUCE)
    assert [plan.spec for plan in lowering.plans] == [form.spec]
    assert (launches(lowering) == ["cutlass_plugin_"]) == form.is_whole


@pytest.mark.parametrize("name", ["torchao", "before", "gpt-fast, last tokens", "int8pack"])
def test_recognised_when_every_size_is_symbolic(lowering, empty_cache, name):
    form = FORMS[name]
    lower(lowering, form.function, form.operands, ALONE | WITH_ATEN, dynamic=True)
    assert [plan.spec for plan in lowering.plans] == [form.spec]
    assert launches(lowering) == ["cutlass_plugin_"]


def shared_cast(x, w):
    dense = w.to(x.dtype)
    return x @ dense, dense


DECLINED = [
    (shared_cast, [X, W_KN], "has another user"),
    (gpt_fast, [X, (torch.uint8, N, K), VECTOR], "no kernels for weights of torch.uint8"),
    (gpt_fast, [X, (torch.float8_e5m2, N, K), VECTOR], "no kernels for weights of torch.float8_e5m2"),
    (gpt_fast, [(FP32, M, K), W, (FP32, N)], "take bf16 or fp16"),
    (gpt_fast, [(BF16, M, 72), (INT8, N, 72), VECTOR], "b has strides (1, 72)"),
    (lambda x, w, z: x @ (w.to(x.dtype) - z), [X, W_KN, VECTOR], "goes through aten.sub"),
    (lambda x, w: x @ (w.to(x.dtype) * 0.5), [X, W_KN], "scaled by a number"),
    (lambda x, w, s: x @ (w * s), [X, W_KN, (BF16, K, 1)], "neither per channel nor per group"),
    (lambda x, w, s: x @ (w * s), [X, (INT8, K, 1), VECTOR], "codes are broadcast"),
    (lambda x, w, s: x @ (w.view(-1, 16, N) * s).view(K, N), [X, W_KN, (BF16, K // 16, 1, N)], "group_size must be"),
    (lambda x, w, s: x @ (w.view(-1, GROUP, N) * s).view(K, N), [X, W_KN, (BF16, K // GROUP, 1, 1)], "channels share"),
    (lambda x, w, c: torch.addmm(c, x, w.to(x.dtype), alpha=2), [X, W_KN, VECTOR], "alpha and beta"),
    (lambda x, w: x @ w.to(x.dtype), [(BF16, 3, M, K), (INT8, 3, K, N)], "its own weight"),
]


@pytest.mark.parametrize(("function", "operands", "reason"), DECLINED, ids=[case[2] for case in DECLINED])
def test_what_is_declined_says_why_and_is_left_to_inductor(lowering, caplog, function, operands, reason):
    lowering.winner = "b?mm|addmm"
    lower(lowering, function, operands, UNTIMED_FUSION | WITH_ATEN)
    assert re.search(f"declined quantised .*{re.escape(reason)}", caplog.text)
    assert not lowering.plans
    assert any(name.startswith("extern_kernels.") for name in launches(lowering))


def test_emulated_precision_leaves_the_gemm_to_inductor(lowering, caplog):
    mode = "emulate_precision_casts"
    lower(lowering, gpt_fast, [X, W, VECTOR], UNTIMED_FUSION | WITH_ATEN | {mode: True})
    assert re.search(f"declined quantised mm.*{mode}", caplog.text)
    assert not any(plan.spec.weights for plan in lowering.plans)


@pytest.mark.parametrize("rows", [(1, K), (4, 3, K)])
def test_a_declined_single_row_becomes_the_reduction_that_inductor_would_write(lowering, rows):
    def with_zero_points(x, w, z):
        return linear(x if x.dim() == 2 else x[:, -1:], w.to(x.dtype) - z)

    found = []
    for backends in (WITH_ATEN, WITHOUT_US):
        lower(lowering, with_zero_points, [(BF16, *rows), W, (BF16, N, 1)], ALONE | SINGLE_ROWS_REDUCE | backends)
        found.append(launches(lowering))
    assert found[0] == found[1]
    assert found[0] in (["triton_red"], ["triton_per"])


@pytest.mark.parametrize(
    ("name", "others"),
    [
        ("gpt-fast, one row", {"cast_mm", "cast_reduction", "weight_int8pack_mm", "triton_mm_cast"}),
        ("before", {"dequantize_mm", "triton_mm_cast"}),
        ("int8pack", {"weight_int8pack_mm", "triton_mm_cast"}),
        ("grouped", {"dequantize_mm"}),
        ("cast, fp8 stored as bytes", {"cast_mm"}),
    ],
)
def test_the_choices(lowering, capsys, name, others):
    form = FORMS[name]
    lower(lowering, form.function, form.operands, ALL_THREE | SINGLE_ROWS_REDUCE)
    assert [choice_kinds(names) for names in lowering.autotuned] == [others | {"cutlass_plugin"}]
    assert lowering.plans[0].kernels[0].name in capsys.readouterr().err.partition("AUTOTUNE mixed_mm(")[2]


@pytest.mark.parametrize("options", [ALL_THREE, UNTIMED_FUSION | ALL_THREE], ids=["deferred", "at once"])
@pytest.mark.parametrize(
    ("winner", "expected"),
    [
        ("cutlass", "cutlass_plugin_"),
        ("triton_mm_cast", "triton_tem"),
        ("cast_reduction", "triton_(red|per)"),
        ("weight_int8pack_mm", "extern_kernels._weight_int8pack_mm"),
    ],
)
def test_each_choice_can_win(lowering, options, winner, expected):
    lowering.winner = winner
    form = FORMS["gpt-fast, one row"]
    lower(lowering, form.function, form.operands, options | SINGLE_ROWS_REDUCE)
    assert re.fullmatch(expected, " ".join(launches(lowering)))


@pytest.mark.parametrize("name", ["cast, bias", "after, one scale", "before", "grouped", "grouped, repeated"])
def test_when_atens_choice_wins_the_graph_goes_on_as_it_was_written(lowering, name):
    lowering.winner = "(cast_|dequantize_|add)?mm"
    form = FORMS[name]
    found = []
    for backends in (WITH_ATEN, WITHOUT_US):
        code = lower(lowering, form.function, form.operands, UNTIMED_FUSION | backends)
        is_k_major = f"({K}, {N}), (1, {K})" in code.partition("def call(")[2].partition("return (")[0]
        found.append((launches(lowering), is_k_major))
    assert found[0] == found[1]


def test_our_backend_alone_gives_our_kernel_even_when_aten_is_faster(lowering):
    lowering.winner = "cast_mm"
    lower(lowering, gpt_fast, [X, W, VECTOR], ALONE)
    assert launches(lowering) == ["cutlass_plugin_"]


def test_padding_does_not_hide_an_odd_vocabulary(lowering, monkeypatch):
    monkeypatch.setattr(pad_mm, "_should_pad", lambda *_, **__: True)
    operands = [(BF16, 512, K), (INT8, 1001, K), (BF16, 1001)]
    lower(lowering, gpt_fast, operands, UNTIMED_FUSION | {"shape_padding": True})
    assert launches(lowering) == ["cutlass_plugin_"]


def test_users_passes_see_the_graph_before_and_after(lowering):
    seen = []

    def record(graph):
        graph.lint()
        seen.append({str(node.target) for node in graph.nodes})

    passes = {"post_grad_custom_pre_pass": record, "post_grad_custom_post_pass": record}
    lower(lowering, gpt_fast, [X, W, VECTOR], ALONE | passes)
    assert ["aten.mm.default" in targets for targets in seen] == [True, False]
    assert lowering.plans


def test_inside_a_subgraph(lowering):
    def branches(flag, *operands):
        return torch.cond(flag, gpt_fast, lambda *operands: gpt_fast(*operands).sin(), operands)

    lower(lowering, branches, [(torch.bool,), X, W, VECTOR], UNTIMED_FUSION)
    assert {plan.spec for plan in lowering.plans} == {spec(scales="bf16")}


def test_a_packed_weight_is_autotuned_among_only_our_kernels(lowering, capsys):
    lowering.winner = "dequantize_mm|triton"
    lowering.compile(packed_linear, lowering.tensor(16, 256), *packed_int4(lowering), options=ALL_THREE)
    assert launches(lowering) == ["cutlass_plugin_"]
    assert str(lowering.plans[0].spec.weights) == "int4_g64bf16_point"
    table = capsys.readouterr().err.partition("AUTOTUNE mixed_mm(")[2]
    assert choice_kinds(re.findall(r"^  (\w+) ", table, re.MULTILINE)) == {"cutlass_plugin"}


@pytest.mark.parametrize(
    ("size", "activations"),
    [
        ((16, 250), lambda x: x),
        ((16, 250), lambda x: x.relu()),
        ((16, 264), lambda x: x[:, 1:257]),
        ((256, 16), lambda x: x.T),
    ],
    ids=["odd K", "odd K, computed", "misaligned", "column-major"],
)
def test_activations_are_copied_for_a_packed_weight(lowering, size, activations):
    weight = packed_int4(lowering, k=250 if 250 in size else 256)
    code = lowering.compile(
        lambda x, *weight: packed_linear(activations(x), *weight),
        lowering.tensor(*size),
        *weight,
        options=UNTIMED_FUSION,
    )
    assert launches(lowering) == ["triton_poi", "cutlass_plugin_"]
    assert re.search(r"empty_strided_cuda\(\(16, 25\d\), \(256, 1\)", code)


def test_activations_whose_stride_may_lose_its_alignment_are_copied(lowering):
    x = lowering.tensor(16, 512)
    torch._dynamo.mark_dynamic(x, 1, min=256, max=1024)
    lowering.compile(lambda x, *w: packed_linear(x[:, :256], *w), x, *packed_int4(lowering), options=UNTIMED_FUSION)
    assert launches(lowering) == ["triton_poi", "cutlass_plugin_"]


@pytest.mark.parametrize("is_packed", [False, True])
def test_symbolic_m_gets_a_winner_for_each_range(lowering, empty_cache, is_packed):
    x = lowering.tensor(2048, 4096)
    torch._dynamo.mark_dynamic(x, 0)
    if is_packed:
        lowering.compile(packed_linear, x, *packed_int4(lowering, 4096, 4096), options=ALL_THREE)
    else:
        lowering.compile(gpt_fast, x, lowering.tensor(4096, 4096, dtype=FP8), lowering.tensor(4096), options=ALL_THREE)
    (plan,) = lowering.plans
    assert launches(lowering) == ["cutlass_plugin_"]
    assert plan.ranges[0].max_m <= 32
    assert plan.ranges[0].kernel != plan.ranges[-1].kernel


def test_m_that_depends_on_data(lowering, empty_cache):
    def routed(x, mask, *weight):
        return gpt_fast(x[mask.nonzero()[:, 0]], *weight)

    lower(lowering, routed, [X, (torch.bool, M), W, VECTOR], UNTIMED_FUSION | WITH_ATEN)
    assert [plan.spec for plan in lowering.plans] == [spec(scales="bf16")]


def test_deterministic_mode_takes_the_top_ranked_kernel_for_a_packed_weight(lowering):
    options = ALL_THREE | {"deterministic": True}
    lowering.compile(packed_linear, lowering.tensor(16, 256), *packed_int4(lowering), options=options)
    assert launches(lowering) == ["cutlass_plugin_"]
    assert not lowering.autotuned


def test_aten_takes_over_when_all_of_ours_fail_and_that_is_not_remembered(lowering, monkeypatch, caplog):
    inputs = lowering.tensor(16, 256), *packed_int4(lowering)
    with monkeypatch.context() as failing:
        failing.setattr(timing, "time_all", lambda _gemm, _inputs, choices: dict.fromkeys(choices, inf))
        lowering.compile(packed_linear, *inputs, options=UNTIMED_FUSION)
    assert re.fullmatch(r"extern_kernels\.\w*addmm", launches(lowering)[-1])
    assert "left to Inductor, as dequantize_mm" in caplog.text
    lowering.compile(packed_linear, *inputs, options=UNTIMED_FUSION)
    assert launches(lowering) == ["cutlass_plugin_"]


def test_a_packed_weight_that_is_declined_runs_as_an_op(lowering, caplog):
    lowering.compile(packed_linear, lowering.tensor(16, 256, dtype=FP32), *packed_int4(lowering), options=ALONE)
    assert launches(lowering) == ["torch.ops.cutlass_backend.gemm"]
    assert re.search("declined mixed_mm.*take bf16 or fp16", caplog.text)


def test_compiles_without_our_backend_are_untouched(lowering):
    def both(x, w, scales, *packed):
        return gpt_fast(x, w, scales), packed_linear(x, *packed)

    inputs = lowering.tensor(16, 256), lowering.tensor(N, 256, dtype=INT8), lowering.tensor(N), *packed_int4(lowering)
    found = []
    for backends in (WITHOUT_US, WITH_ATEN, WITHOUT_US):
        lowering.compile(both, *inputs, options=UNTIMED_FUSION | backends)
        found.append(launches(lowering))
    assert found[0] == found[2]
    assert "torch.ops.cutlass_backend.gemm" in found[0]
    assert found[1] == ["cutlass_plugin_"] * 2
