"""Epilogue inputs that broadcast over a part of M, as a gate for each sample or an embedding for each position does."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from cutlass_backend import quantize_
from tests.lowering.on_cpu import assert_like_eager, run
from tests.lowering.test_selection import ALONE

B, T, N, K = 3, 20, 64, 128


def randn(*size):
    return torch.randn(size, dtype=torch.bfloat16)


def broadcasts(spec):
    return sorted(x.broadcast for x in spec.epilogue.inputs)


def _modulated(x, w, residual, modulation, positions):
    _, scale, gate = modulation[:, None].chunk(3, -1)
    return residual + gate * (functional.linear(x, w) * (1 + scale) + positions)


def _inputs(batch=B, tokens=T):
    return randn(batch, tokens, K), randn(N, K), randn(batch, tokens, N), randn(batch, 3 * N), randn(tokens, N)


@pytest.mark.parametrize("winner", ["cutlass_plugin_", "plugin_unfused|.*s[0-9]+(_[a-z0-9]{1,8})?$", "aten_unfused"])
def test_every_choice_reads_a_gate_and_an_embedding(cpu, winner):
    cpu.winner = winner
    specs = run(cpu, _modulated, _inputs(), ALONE | {"max_autotune_gemm_backends": "ATEN,CUTLASS_PLUGIN"})
    expected = {"c": [["full", "periodic", "runs", "runs"]], "p": [[]], "a": []}[winner[0]]
    assert list(map(broadcasts, specs)) == expected


@pytest.mark.parametrize("winner", ["cutlass_plugin_", "aten"])
def test_one_graph_serves_any_batch_and_length(cpu, winner):
    cpu.winner = winner
    compiled = torch.compile(_modulated, options=ALONE | {"max_autotune_gemm_backends": "ATEN,CUTLASS_PLUGIN"})
    x, _, residual, modulation, positions = first = _inputs()
    for tensor, dims in [(x, [0, 1]), (residual, [0, 1]), (modulation, 0), (positions, 0)]:
        torch._dynamo.mark_dynamic(tensor, dims)
    compiled(*first)
    with torch.compiler.set_stance("fail_on_recompile"):
        for inputs in (first, _inputs(5, 7), _inputs(2, 33)):
            out, specs = cpu.specs_in(lambda inputs=inputs: compiled(*inputs))
            assert_like_eager(out, _modulated(*inputs))
            assert [spec.has_partial_inputs for spec in specs] == [True] * (winner != "aten")


def test_a_quantised_weight_takes_them_too(cpu):
    layer = nn.Sequential(nn.Linear(K, N, bias=False, dtype=torch.bfloat16))
    quantize_(layer, "int4")
    (spec,) = run(cpu, lambda x, gate: layer(x) * gate, (randn(B, T, K), randn(B, 1, N)))
    assert spec.weights and broadcasts(spec) == ["runs"]


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((2, 1, 1, N), ["runs"]),
        ((2, B, 1, N), ["runs"]),
        ((B, T, N), ["periodic"]),
        ((T, N), ["periodic"]),
        ((B, 1, N), []),
        ((2, 1, T, N), []),
        ((2, 1, 1, 1), []),
    ],
)
def test_it_varies_along_the_outer_or_the_inner_dimensions_of_m(cpu, size, expected):
    (spec,) = run(cpu, lambda x, w, y: functional.linear(x, w) * y, (randn(2, B, T, K), randn(N, K), randn(*size)))
    assert broadcasts(spec) == expected


def test_tokens_that_come_first_make_a_gate_periodic(cpu):
    inputs = randn(T, B, K), randn(N, K), randn(B, 1, N)
    (spec,) = run(cpu, lambda x, w, gate: functional.linear(x, w).transpose(0, 1) * gate, inputs)
    assert broadcasts(spec) == ["periodic"]
