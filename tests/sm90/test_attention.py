"""The attention of one new token under our backend, with each of torch's kernels."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.attention import HEADS, inputs, sdpa, two_layers
from tests.gpu.checks import randn

CUDNN, EFFICIENT, FLASH = SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION


@pytest.mark.usefixtures("fresh_inductor")
@pytest.mark.parametrize(
    ("kernel", "mask_heads", "length"),
    [(FLASH, 0, 77), *((x, *mask) for x in (CUDNN, EFFICIENT) for mask in [(1, 256), (1, 77), (HEADS, 77)])],
)
@torch.no_grad()
def test_it_is_right_without_the_repeat_at_any_batch_size(kernel, mask_heads, length):
    function = two_layers(sdpa)
    compiled = torch.compile(function, backend="cutlass", fullgraph=True)
    for batch in (1, 3, 5):
        *operands, _ = inputs(randn, batch, length=length)
        mask = randn(batch, mask_heads, 1, length) > 0 if mask_heads else None
        with sdpa_kernel(kernel):
            out, codes = run_and_get_code(compiled, *operands, mask)
        assert all("_attention.default(" in code and "clone" not in code for code in codes)
        assert codes or batch == 5
        exact = function(*(x.double() for x in operands), mask)
        assert (out - exact).norm(dim=-1).max() < 0.02 * exact.norm(dim=-1).min()
