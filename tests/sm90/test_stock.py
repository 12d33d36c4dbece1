"""When stock kernels join autotuning on Hopper."""

import torch

from cutlass_backend.kernels import registry
from cutlass_backend.kernels.registry import indexed_stock_kernels
from tests.gpu.checks import check, ours_alone, randn, timed_rows, with_recorded_tables
from tests.gpu.layers import K, M, N


def linear(x, w, bias):
    return torch.nn.functional.linear(x, w, bias)


@with_recorded_tables()
def test_they_compete_when_asked_for_and_then_because_they_are_cached(monkeypatch, capfd, fresh_inductor):
    monkeypatch.setenv("CUTLASS_BACKEND_CANDIDATES", "1")
    monkeypatch.setattr(registry, "indexed_stock_kernels", indexed_stock_kernels)
    for setting in ("1", ""):
        monkeypatch.setenv("CUTLASS_BACKEND_STOCK", setting)
        torch.compiler.reset()
        check(ours_alone(linear), linear, randn(M, K), randn(N, K), randn(N))
        ours = [name for name in timed_rows(capfd, "addmm") if name.startswith("cutlass_plugin_sm90_dense_")]
        assert {"_stock_" in name for name in ours} == {False, True}
