"""Runs one kernel on awkward sizes, with NaN in the operands' padding and all around the output."""

import torch

from cutlass_backend.runtime.launcher import Launcher
from cutlass_backend.runtime.operands import TORCH_DTYPES
from cutlass_backend.runtime.profiling import our_launches
from cutlass_backend.spec import Problem
from tests.sm90.checks import assert_rounded_once

PROBLEMS = [
    Problem(1, 1, 1),
    Problem(1, 4096, 8),
    Problem(3, 250, 10944),
    Problem(13, 24, 4104),
    Problem(77, 333, 1001),
    Problem(256, 512, 512),
    Problem(300, 264, 72),
    Problem(2501, 3000, 200),  # several tiles for each CTA
    Problem(9000, 40, 130),
]


def check_ragged_problems(kernel, make_operands, exact):
    launcher = Launcher(kernel, 0)

    def run_all():
        for problem in PROBLEMS:
            operands = make_operands(kernel, problem)
            for x in operands[: 2 + kernel.spec.side_operands]:
                poison_padding(x)
            frame = operands[0].new_full(
                (problem.m + 32, problem.n + 32), torch.nan, dtype=TORCH_DTYPES[kernel.spec.dtype]
            )
            out = frame[16:-16, 16:-16]
            launcher(*operands, out=out)
            assert_rounded_once(out, exact(kernel, *operands))
            assert frame.isnan().sum() == frame.numel() - out.numel()

    assert our_launches(run_all)[1] == [kernel.name] * len(PROBLEMS)


def poison_padding(x):
    """Sets every bit between the end of one line and the start of the next, which is NaN in each float type."""
    if x.stride(0) == 1 and x.stride(1) > 1:
        x = x.T
    padding = x.as_strided((len(x), x.stride(0)), x.stride())[:, x.shape[1] :]
    padding.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[x.element_size()]).fill_(-1)
