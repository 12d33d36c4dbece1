"""What `match_gemm` makes of each traced op."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from cutlass_backend import Epilogue, GemmSpec
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.matcher import GEMM_OPS, match_gemm
from cutlass_backend.ops import scaled_mm
from tests.lowering.test_other_gemms import FP32, INT8, fp8_operands, scaled


def read(function, *tensors):
    """The spec, the problem, and where each operand stands among the tensors."""
    graph = make_fx(lambda *inputs: function(*inputs))(*tensors).graph
    (node,) = (node for node in graph.nodes if node.target in GEMM_OPS)
    matched = match_gemm(node)
    return (
        matched.fused.spec,
        matched.problem,
        [graph.find_nodes(op="placeholder").index(view.source) for view in matched.operands],
    )


@pytest.mark.parametrize("beta", [0, 2])
def test_baddbmm(lowering, beta):
    tensors = lowering.tensor(24, 1), lowering.tensor(3, 24, 32), lowering.tensor(3, 32, 40)
    epilogue = Epilogue.acc() + Epilogue.input(0, "column", "bf16") * beta if beta else Epilogue.acc()
    expected = GemmSpec("bf16", b_layout="row", epilogue=epilogue, batched=True), (24, 40, 32, 3)
    assert read(lambda *x: torch.baddbmm(*x, beta=beta), *tensors) == (*expected, [1, 2, 0] if beta else [1, 2])


def test_int_mm(lowering):
    a, b = lowering.tensor(32, 64, dtype=torch.int8), lowering.tensor(64, 48, dtype=torch.int8, stride=(1, 64))
    assert read(torch._int_mm, a, b) == (INT8, (32, 48, 64, 1), [0, 1])


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, x, y, bias: torch._scaled_mm(a, b, x, y, bias, out_dtype=torch.bfloat16),
        lambda a, b, x, y, bias: scaled_mm(a, b, None, x, y, bias, torch.bfloat16),
        lambda a, b, x, y, bias: functional.scaled_mm(
            a, b, x, functional.ScalingType.RowWise, y, functional.ScalingType.RowWise, bias=bias
        ),
    ],
)
def test_every_scaled_mm_reads_alike(lowering, function):
    spec = GemmSpec("bf16", operands="fp8", epilogue=scaled("column", "row", "bf16"))
    tensors = *fp8_operands(lowering, (256, 1), (1, 384)), lowering.tensor(384)
    assert read(function, *tensors) == (spec, (256, 384, 512, 1), [0, 1, 2, 3, 4])


def test_scale_result_is_refused(lowering):
    with pytest.raises(UnsupportedError, match="scale_result"):
        read(lambda *x: torch._scaled_mm(*x, scale_result=x[2], out_dtype=FP32), *fp8_operands(lowering))
