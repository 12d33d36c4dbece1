"""Checks that a row's bits depend neither on the size of its batch nor on its place there."""

import torch

from cutlass_backend.runtime.device import our_launches
from tests.gpu.checks import bits

ROWS = 1024
BATCHES = [slice(5, 6), slice(3, 19), slice(41, 140)]


def kernels_that_agree(function, *inputs):
    """Returns the result for all rows, and the names of the kernels that ran."""
    names, results = set(), []
    for rows in [slice(None), *BATCHES]:
        batch = [x[rows].clone() for x in inputs]
        function(*batch)
        out, ours = our_launches(lambda batch=batch: function(*batch))
        assert ours
        names.update(ours)
        results.append(out)
        assert torch.equal(bits(out), bits(results[0][rows])), (rows, names)
    return results[0], names
