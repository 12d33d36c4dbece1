"""What the README promises at the edges of what we support."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from cutlass_backend import quantize_, report
from tests.lowering.on_cpu import assert_like_eager
from tests.lowering.test_selection import ALONE


@torch.no_grad()
@pytest.mark.parametrize("weights", [None, "int8"])
def test_tensor_parallel_shards_run_on_our_kernels(cpu, one_rank, weights):
    model = nn.Sequential(nn.Linear(64, 128, bias=False), nn.Linear(128, 64, bias=False)).bfloat16()
    parallelize_module(model, init_device_mesh("cpu", (1,)), {"0": ColwiseParallel(), "1": RowwiseParallel()})
    if weights:
        quantize_(model, weights)
    compiled, x = torch.compile(model, options=ALONE, fullgraph=True), torch.randn(16, 64).bfloat16()
    assert_like_eager(compiled(x) + 0, model(x) + 0)
    assert [gemm.winner.startswith("cutlass_plugin_") for gemm in report(compiled, x).gemms] == [True, True]
