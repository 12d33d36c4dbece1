"""One kernel serves every batch size, and gives each row the same bits."""

import pytest

from tests.gpu.checks import randn
from tests.gpu.invariance import ROWS, kernels_that_agree
from tests.sm90.test_batch_invariance import K, layer_of


@pytest.mark.parametrize("kind", ["int4", "2:4"])
def test_eager_calls(kind, monkeypatch):
    monkeypatch.setenv("CUTLASS_BACKEND_BATCH_INVARIANT", "1")
    _, kernels = kernels_that_agree(layer_of(kind), randn(ROWS, K))
    assert len(kernels) == 1
