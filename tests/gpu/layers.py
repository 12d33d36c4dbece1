"""Linear layers of every op, dtype and family, eager and compiled. They share one shape, and so their builds."""

from itertools import product
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional

import cutlass_backend
from cutlass_backend.spec import Arch, Family
from cutlass_backend.spec.ops import OPS
from tests.gpu.checks import ALONE, assert_close_in_norm, assert_rounded_once, ours_alone, poisoned, randn
from tests.gpu.random_layers import compressed, exact_weight
from tests.gpu.suite import Matrix, each, use_only

M, N, K = 48, 256, 512  # M ends a range, so eager tunes at the same size
DTYPES = {torch.bfloat16: "bf16", torch.float16: "fp16"}


class Case(NamedTuple):
    arch: Arch
    family: Family
    op: str
    dtype: torch.dtype

    @property
    def name(self):
        return f"{self.family}-{self.op}-{DTYPES[self.dtype]}"


CASES = [
    Case(*fields)
    for arch, family, ops, dtypes in [
        (Arch.SM80, Family.STOCK, ["dense", "int8"], DTYPES),
        (Arch.SM80, Family.LEAN, OPS, DTYPES),
        (Arch.SM90, Family.STOCK, ["dense", "int8", "sparse"], [torch.bfloat16]),  # each takes minutes to build
        (Arch.SM90, Family.LEAN, OPS, DTYPES),
    ]
    for fields in product([arch], [family], ops, dtypes)
]


def layer_for(op, dtype=torch.bfloat16):
    return compressed(nn.Linear(K, N, dtype=dtype, device="cuda"), op)


def check_layer(case, layer, run, m):
    """Runs it twice, and checks the second result and the one kernel of ours that gave it."""
    x = randn(m, K, dtype=case.dtype)
    run(x)
    out, (name,) = poisoned(lambda: run(x))
    assert name.startswith(f"cutlass_plugin_{case.arch}_{case.op}_")
    assert ("_stock_" in name) == (case.family is Family.STOCK)
    expected = functional.linear(x.double(), exact_weight(layer), layer.bias.double())
    (assert_close_in_norm if case.op == "int4" else assert_rounded_once)(out, expected)


def eagerly(layer):
    return lambda x: cutlass_backend.linear(x, layer.weight, layer.bias)


class Layers(Matrix):
    @each("case", CASES)
    @torch.no_grad()
    def test_a_layer_runs_eagerly_and_compiled(self, case, monkeypatch, fresh_inductor):
        use_only(case.family, monkeypatch)
        layer = layer_for(case.op, case.dtype)
        check_layer(case, layer, eagerly(layer), M)
        check_layer(case, layer, ours_alone(layer), M)

    @each("case", [x for x in CASES if x.name in ("lean-int4-bf16", "lean-sparse-bf16")])
    @torch.no_grad()
    def test_a_compressed_layer_runs_on_our_kernels_at_every_m(self, case, fresh_inductor):
        layer, x = layer_for(case.op), randn(M, K)
        torch._dynamo.mark_dynamic(x, 0, min=2, max=1024)
        compiled = torch.compile(layer, options=ALONE | {"max_autotune_gemm_backends": "ATEN,CUTLASS_PLUGIN"})
        compiled(x)
        with torch.compiler.set_stance("fail_on_recompile"):
            for m in (2, 17, 300, 1001):
                check_layer(case, layer, compiled, m)
        for m in (1, 5000):
            check_layer(case, layer, eagerly(layer), m)

    @pytest.mark.nvcc
    @torch.no_grad()
    def test_a_stock_kernel_under_inductors_cuda_graphs(self, monkeypatch, fresh_inductor):
        use_only(Family.STOCK, monkeypatch)
        case, layer = Case(self.arch, Family.STOCK, "dense", torch.bfloat16), layer_for("dense")
        compiled = torch.compile(layer, options=ALONE | {"triton.cudagraphs": True}, fullgraph=True)
        compiled(randn(M, K))
        for _ in range(3):
            check_layer(case, layer, compiled, M)
        assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots
