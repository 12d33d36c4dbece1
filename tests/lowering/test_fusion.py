"""Fused GEMMs: which choices they get, and what each winner leaves in the wrapper."""

import re
import shutil

import pytest
import torch
from torch._inductor.fx_passes import pad_mm
from torch.nn import functional
from torch.nn.functional import gelu, linear, silu

from cutlass_backend import Epilogue
from cutlass_backend.kernels import registry
from tests.lowering.test_gemms import UNTIMED_FUSION
from tests.lowering.test_mixed import WITH_ATEN, choice_kinds, launches, lower
from tests.lowering.test_selection import ALL_THREE

BF16, FP32, INT8, FP8 = torch.bfloat16, torch.float32, torch.int8, torch.float8_e4m3fn
M, N, K = 256, 384, 128
X, W, BIAS, RESIDUAL = (BF16, 2, M // 2, K), (BF16, N, K), (BF16, N), (BF16, 2, M // 2, N)
OURS, ALL = "cutlass_plugin_", UNTIMED_FUSION | ALL_THREE
UNFUSED = {"aten_unfused", "plugin_unfused"}


def bias_gelu(x, w, bias):
    return gelu(linear(x, w, bias))


def gated(x, gate, up):
    return silu(linear(x, gate)) * linear(x, up)


def everything(x, w, mask, residual):
    y = torch.where(mask, residual, linear(x, w)).clamp(-3, torch.inf)
    return (gelu(y, approximate="tanh").half() * (y > residual)).float() / silu(residual).exp()


def fp8(a, w, rows, columns):
    return torch._scaled_mm(a, w.T, rows, columns, out_dtype=BF16).relu()


CASES = {
    "bias and GELU": (bias_gelu, [X, W, BIAS], "triton_mm"),
    "everything": (everything, [X, W, (torch.bool, *RESIDUAL[1:]), RESIDUAL], "triton_mm"),
    "bmm": (lambda a, b, s: (a @ b * s).tanh(), [(BF16, 4, M, K), (BF16, 4, K, N), (BF16, 4, 1, N)], "triton_bmm"),
    "int8": (
        lambda a, w, s: (torch._int_mm(a, w.T) * s).to(BF16),
        [(INT8, M, K), (INT8, N, K), (FP32, N)],
        "triton_mm",
    ),
    "fp8": (fp8, [(FP8, M, K), (FP8, N, K), (FP32, M, 1), (FP32, 1, N)], "triton_mm"),
    "gated": (gated, [X, W, W], None),
    "stored": (lambda *operands: ((y := linear(*operands)), gelu(y)), [X, W, BIAS], None),
}


@pytest.mark.parametrize("name", CASES)
def test_the_choices_and_that_each_can_win(lowering, empty_cache, name):
    function, operands, template = CASES[name]
    gemms = 1 + (name == "gated")
    expected = {
        OURS: OURS,
        "plugin_unfused": f"{OURS} " * gemms + "triton_poi",
        "aten_unfused|_?[a-z_]*mm$": r"extern_kernels\.\w+ " * gemms + "triton_poi",
        **({template: "triton_tem"} if template else {}),
    }
    for lowering.winner, calls in expected.items():
        lowering.autotuned.clear()
        shutil.rmtree(empty_cache / "tuning", ignore_errors=True)
        lower(lowering, function, operands, ALL | {"autotune_local_cache": False})
        assert choice_kinds(lowering.autotuned[0]) == {"cutlass_plugin", *UNFUSED, *filter(None, [template])}
        assert re.fullmatch(calls, " ".join(launches(lowering)))


def test_with_our_backend_alone_our_kernel_runs(lowering):
    lowering.winner = "aten_unfused"
    lower(lowering, bias_gelu, [X, W, BIAS], UNTIMED_FUSION)
    assert launches(lowering) == [OURS]
    assert lowering.plans[0].kernels[0].name.endswith("_bias_to_bf16_gelu")


@pytest.mark.parametrize("winner", ["aten_unfused", "plugin_unfused"])
def test_an_unfused_epilogue_joins_inductors_next_kernel(lowering, empty_cache, winner):
    lowering.winner = winner
    code = lower(
        lowering,
        lambda *operands: bias_gelu(*operands).transpose(0, 1).contiguous().sin(),
        [X, W, BIAS],
        UNTIMED_FUSION | WITH_ATEN,
    )
    assert launches(lowering)[1:] == ["triton_poi"]
    assert code.partition("def call(")[2].count("empty_strided_cuda(") == 2


def test_a_residual_is_left_to_the_next_norm(lowering):
    def block(x, w, bias, residual):
        hidden = residual + linear(x, w, bias)
        return hidden, functional.layer_norm(hidden, [N])

    lower(lowering, block, [X, W, BIAS, RESIDUAL], UNTIMED_FUSION)
    assert [x.broadcast for x in lowering.plans[0].spec.epilogue.inputs] == ["row"]
    assert launches(lowering) in ([OURS, "triton_per"], [OURS, "triton_red"])


def test_equal_layers_are_autotuned_once_and_different_epilogues_apart(lowering):
    def layers(x, *weights):
        for w, slope in zip(weights, [0.1, 0.2, 0.1, 0.2], strict=True):
            x = functional.leaky_relu(linear(x, w), slope)
        return x

    lower(lowering, layers, [X, *[(BF16, K, K)] * 4], UNTIMED_FUSION | WITH_ATEN)
    assert (len(launches(lowering)), len(lowering.autotuned), len(lowering.plans)) == (4, 2, 2)


@pytest.mark.parametrize("major", [9, 8])
def test_builds_start_before_lowering_and_are_few(lowering, monkeypatch, major):
    started, at_first_timing = set(), []
    monkeypatch.setattr(registry, "start_builds", started.update)
    monkeypatch.setattr(
        lowering, "time", lambda choices, time=lowering.time: at_first_timing.append(len(started)) or time(choices)
    )
    lowering.card.major, lowering.winner = major, "aten_unfused"
    lower(
        lowering,
        lambda x, w, c, v: linear(bias_gelu(x, w, c), v).relu(),
        [X, W, BIAS, (BF16, K, N)],
        UNTIMED_FUSION | WITH_ATEN,
    )
    assert at_first_timing[0] == len(started) <= 2 * (8 + 3)


@pytest.mark.parametrize("name", ["bias and GELU", "everything", "bmm", "gated", "stored"])
def test_every_size_may_be_symbolic(lowering, empty_cache, name):
    function, operands, _ = CASES[name]
    lower(lowering, function, operands, ALL, dynamic=True)
    assert launches(lowering) == [OURS]
    assert len(lowering.plans[0].ranges) > 1


def test_m_may_depend_on_data(lowering, empty_cache):
    def expert(x, mask, gate, up, weights):
        tokens = mask.nonzero()[:, 0]
        return gated(x[tokens], gate, up) * weights[tokens]

    lower(lowering, expert, [(BF16, M, K), (torch.bool, M), W, W, (BF16, M, 1)], UNTIMED_FUSION | WITH_ATEN)
    (plan,) = lowering.plans
    gate, up = (Epilogue.acc(i).apply("to_bf16") for i in range(2))
    assert plan.spec.epilogue == gate.apply("silu") * up * Epilogue.input(0, "column", "bf16")


@pytest.mark.parametrize(
    ("winner", "gemms"), [(OURS, [OURS]), ("plugin_unfused", [OURS] * 3), ("aten", ["extern_kernels.mm"] * 3)]
)
def test_horizontal_fusion_is_timed_against_separate_launches(lowering, empty_cache, winner, gemms):
    lowering.winner = winner
    operands = [(BF16, 16, K), (BF16, 512, K), (BF16, 128, K), (BF16, 128, K)]
    lower(lowering, lambda x, *weights: [linear(x, w).sin() for w in weights], operands, UNTIMED_FUSION | WITH_ATEN)
    assert [name for name in launches(lowering) if name != "triton_poi"] == gemms


def test_the_last_tokens_of_a_batch_share_one_pass_over_the_weight(lowering):
    lower(lowering, lambda x, w: linear(x[:, -1:], w).float(), [X, W], UNTIMED_FUSION)
    assert launches(lowering) == [OURS]
    assert (lowering.plans[0].spec.batched, lowering.plans[0].spec.out_dtype) == (False, "fp32")


def test_deterministic_mode_fuses_without_timing(lowering):
    lower(lowering, *CASES["stored"][:2], UNTIMED_FUSION | {"deterministic": True})
    assert (launches(lowering), lowering.autotuned) == ([OURS], [])


@pytest.mark.parametrize(
    ("n", "is_forced", "is_padded"), [(N, False, False), (N, True, True), (N + 1, False, True)], ids=str
)
def test_inductor_pads_only_what_that_would_align(lowering, monkeypatch, n, is_forced, is_padded):
    for name in {"has_triton", "has_triton_for_device"} & vars(pad_mm).keys():  # the second is torch 2.16's
        monkeypatch.setattr(pad_mm, name, lambda *_: True)
    monkeypatch.setattr(pad_mm, "_should_pad", lambda *_, **__: True)
    options = UNTIMED_FUSION | {"shape_padding": True, "force_shape_pad": is_forced}
    lower(lowering, gated, [(BF16, 18, K), (BF16, n, K), (BF16, n, K)], options)
    assert (launches(lowering) != [OURS]) is is_padded
    assert any(plan.spec.gated for plan in lowering.plans) is not is_padded
