"""The tensor class of older torchao releases. Newer ones cannot make it, so this needs one such as 0.15."""

import pytest
import torch
from torch import nn

from cutlass_backend import repack_

pytest.importorskip("torchao.dtypes.affine_quantized_tensor")
ao = pytest.importorskip("torchao.quantization")


@pytest.mark.parametrize("group_size", [None, 64])
def test_int8(group_size):
    model = nn.Sequential(nn.Linear(256, 40, dtype=torch.bfloat16))
    ao.quantize_(model, ao.Int8WeightOnlyConfig(group_size, set_inductor_config=False, version=1))
    reference = model[0].weight.dequantize()
    assert repack_(model).converted == ("0",)
    assert torch.equal(model[0].weight.dequantize(), reference)
