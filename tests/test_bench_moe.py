"""`bench moe` at tiny sizes on the CPU, where only the timer and Inductor are replaced."""

from functools import partial

import pytest
import torch

from cutlass_backend.bench import harness, moe
from cutlass_backend.bench.report import SUITE, Options
from cutlass_backend.bench.results import Time
from cutlass_backend.errors import MismatchError, UnsupportedError
from cutlass_backend.spec import DType, Problem
from cutlass_backend.weights import routing

SIZES = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}


@pytest.fixture
def timed(monkeypatch):
    calls = []

    def median_us(contenders, _options):
        calls.append(contenders)
        for call, turns in contenders.values():
            for turn in turns[:3]:  # which must not recompile
                call(*turn)
        return {name: Time.once(2e-6 if name == moe.BASELINE else 1e-6) for name in contenders}

    qwen, mixtral = moe.MODELS.values()
    qwen = qwen._replace(config=qwen.config | SIZES | {"num_experts": 16}, skewed_tokens=(64,))
    monkeypatch.setattr(moe, "MODELS", {"Qwen": qwen, "Mixtral": mixtral._replace(config=mixtral.config | SIZES)})
    for name in ("with_defaults", "with_our_backend"):
        monkeypatch.setattr(moe, name, partial(harness.with_defaults, backend="eager", fullgraph=True))
    monkeypatch.setattr(moe, "DEVICE", torch.device("cpu"))
    monkeypatch.setattr(moe, "_l2_bytes", lambda: 2**16)
    monkeypatch.setattr(moe, "our_launches", lambda work: (work(), []))
    monkeypatch.setattr(harness, "median_us", median_us)
    return calls


def options(tokens):
    return Options([Problem(tokens, 1, 1)], DType.BF16, 7, announce=lambda _: None)


def test_each_contender_is_checked_and_timed_on_rotating_inputs_and_weights(timed):
    report = moe.layers(options(64))
    assert [(figure.work, figure.op) for figure in report.figures] == [
        *((work, name) for work in ("Qwen, 64 tokens", "Qwen, 64 tokens, skewed") for name in moe.CONTENDERS),
        ("Mixtral, 64 tokens", "bf16, unchanged"),
        ("Mixtral, 64 tokens", "bf16"),
    ]
    assert report.speedups == [2] * 10
    assert 1.5 < float(report.rows[4][2].split()[1].removesuffix("x")) <= 2
    (first, dense), _ = timed[0][moe.BASELINE][1]
    turns = timed[0]["int4"][1]
    assert torch.equal(turns[0][0], first) and not torch.equal(turns[1][0], first)
    assert len({block.experts.down_proj.weight_codes.data_ptr() for _, block in turns}) == len(turns) == 6
    assert dense.experts.config._experts_implementation == "grouped_mm"


def test_a_wrong_result_is_not_timed(timed, monkeypatch):
    monkeypatch.setattr(routing, "_combine_in_torch", lambda results, rows, _: results[rows].sum(1))
    with pytest.raises(MismatchError, match="bf16 for Qwen at 1 tokens has a relative error"):
        moe.layers(options(1))
    assert not timed


def test_only_bf16_has_a_baseline():
    with pytest.raises(UnsupportedError, match="only in bf16"):
        moe.layers(Options(SUITE, DType.FP16, 7, announce=lambda _: None))
