"""A CUDA graph of a converted layer sees every load that does not assign."""

import pytest
import torch
from torch import nn
from torch.distributed import checkpoint

from cutlass_backend import CutlassBackendWarning
from cutlass_backend.runtime.device import our_launches
from tests.weights import convert_

M, N, K = 4, 256, 512


def converted(kind, dtype):
    return convert_(nn.Linear(K, N, device="cuda", dtype=dtype).requires_grad_(False), kind)


def assert_close(out, expected):
    """Loose enough for rounded scales and for the order of sums. Stale or misread weights are off by 1 or more."""
    assert (out.float() - expected.float()).norm() < 0.02 * expected.float().norm()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("kind", ["int4", "W8A8", "2:4", "fp8 2:4"])
def test_a_cuda_graph_sees_loads(kind, tmp_path):
    layer, x = converted(kind, torch.bfloat16), torch.randn(M, K, device="cuda", dtype=torch.bfloat16)
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(x)

    other = converted(kind, torch.float16)
    if kind == "2:4":
        layer.load_state_dict(other.state_dict())
    else:
        with pytest.warns(CutlassBackendWarning, match="rounds the saved scales"):
            layer.load_state_dict(other.state_dict())
    assert our_launches(graph.replay)[1]
    assert_close(out, other.cpu().float()(x.cpu().float()).cuda())

    other = converted(kind, torch.bfloat16)
    checkpoint.save(other.state_dict(), checkpoint_id=tmp_path)
    checkpoint.load(layer.state_dict(), checkpoint_id=tmp_path)
    graph.replay()
    assert_close(out, other.cpu().float()(x.cpu().float()).cuda())
