"""Compiled graphs with 2:4 weights, autotuned and run on the CPU."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config

from cutlass_backend import CutlassBackendWarning, sparsify_
from cutlass_backend.runtime.operands import RandomOperands
from cutlass_backend.spec import Problem
from tests.lowering.on_cpu import assert_like_eager, pretend, run
from tests.lowering.test_selection import ALONE
from tests.lowering.test_sparse import WITH_BIAS, sparse_mm

M, N, K = 5, 72, 200


def operands(m=M, k=K):
    x, b, metadata, bias = RandomOperands(WITH_BIAS, torch.device("cpu"))(Problem(m, N, k))
    return x.contiguous(), b.detach(), metadata, bias[0].clone()


@pytest.mark.parametrize("k", [K, 50])
def test_values(cpu, k):
    assert run(cpu, sparse_mm, operands(k=k)) == [WITH_BIAS]


def test_tuning_rotates_valid_metadata_with_the_values(cpu):
    torch.compile(sparse_mm, options=ALONE)(*operands())
    *tuning, _ = (operands for _, operands in cpu.launches)
    for _, b, metadata, _ in tuning:
        assert b.unique().numel() > 200
        assert metadata.unique().numel() == 6 * 6
    assert [len({x.data_ptr() for x in operand}) for operand in zip(*tuning, strict=True)] == [1, 2, 2, 1]
    assert all(name.startswith("cutlass_plugin_sm90_sparse_") for name in cpu.timed)


@pytest.mark.parametrize(("k", "is_symbolic"), [(K, False), (50, False), (K, True)])
def test_wrong_kernels_are_dropped_and_the_result_is_still_right(cpu, k, is_symbolic):
    cpu.spoil = True
    inputs = operands(k=k)
    if is_symbolic:
        torch._dynamo.mark_dynamic(inputs[0], 0, min=2, max=16)
    with pytest.warns(CutlassBackendWarning, match="was dropped|decompressed") as warned:
        assert_like_eager(torch.compile(sparse_mm, options=ALONE)(*inputs), sparse_mm(*inputs))
    assert any("decompressed at every call" in str(warning.message) for warning in warned)


def small_model(dtype):
    model = nn.Sequential(nn.Linear(K, N, dtype=dtype))
    sparsify_(model, prune=True)
    return model.requires_grad_(False)


def test_a_sparsified_model_serves_every_m_without_recompiling(cpu):
    model, x = small_model(torch.bfloat16), torch.randn(1, 60, K, dtype=torch.bfloat16)
    torch._dynamo.decorators.mark_unbacked(x, 1)  # or Dynamo itself would recompile for a size of 1
    compiled = torch.compile(model, options=ALONE, fullgraph=True)
    compiled(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in (torch.randn(1, m, K, dtype=torch.bfloat16) for m in (1, 17)):
            out, specs = cpu.specs_in(lambda x=x: compiled(x))
            assert specs == [WITH_BIAS]
            assert_like_eager(out, model(x))


def test_values_that_autocast_has_just_written(cpu):
    with torch.autocast("cpu", torch.bfloat16):
        assert run(cpu, small_model(torch.float32), [torch.randn(M, K)]) == [WITH_BIAS]


def test_frozen_weights(cpu):
    with torch.no_grad(), config.patch(freezing=True):
        assert run(cpu, small_model(torch.bfloat16).eval(), [torch.randn(M, K, dtype=torch.bfloat16)]) == [WITH_BIAS]


def test_training_reaches_the_activations_and_the_bias(cpu):
    x, *weight, bias = operands()
    leaves = x.requires_grad_(), bias.requires_grad_()
    grad = torch.randn(M, N, dtype=x.dtype)
    results = [function(x, *weight, bias) for function in (torch.compile(sparse_mm, options=ALONE), sparse_mm)]
    for pair in zip(*([y, *torch.autograd.grad(y, leaves, grad)] for y in results), strict=True):
        assert_like_eager(*pair)
    assert WITH_BIAS in [spec for spec, _ in cpu.launches]


def report_on_the_cache():
    with pytest.MonkeyPatch.context() as monkeypatch:
        cpu = pretend(monkeypatch)
        specs = run(cpu, sparse_mm, operands())
    print(specs == [WITH_BIAS], counters["inductor"]["fxgraph_cache_hit"], len(cpu.timed))


def test_a_cached_wrapper_runs_in_a_new_process(fresh_inductor, empty_cache):
    script = f"from {__name__} import report_on_the_cache; report_on_the_cache()"
    lines = [subprocess.check_output([sys.executable, "-c", script], text=True).split() for _ in range(2)]
    assert lines == [["True", "0", "2"], ["True", "1", "0"]]
