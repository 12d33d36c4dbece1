"""Runs one kernel on awkward sizes, with NaN in the operands' padding and all around the output."""

import torch

from cutlass_backend import families
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.families import stock
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.launcher import Launcher
from cutlass_backend.runtime.operands import TORCH_DTYPES
from cutlass_backend.runtime.profiling import our_launches
from cutlass_backend.spec import Family, Problem
from tests.gpu.checks import assert_rounded_once, exact, unrounded_operands

RAGGED = [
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
# Stock kernels need whole vectors along their lines, so for them it is the tiles that are ragged.
IN_WHOLE_VECTORS = [
    Problem(1, 32, 128),
    Problem(8, 160, 8320),
    Problem(77, 352, 1152),
    Problem(136, 272, 80),
    Problem(1000, 2080, 384),
    Problem(2504, 3040, 256),
]
_FEWEST_ACCEPTED = 4


def check_ragged_problems(kernel):
    launcher = Launcher(kernel, 0)
    problems = RAGGED + (IN_WHOLE_VECTORS if kernel.family is Family.STOCK else [])
    accepted, ours = our_launches(lambda: [problem for problem in problems if _runs(launcher, problem)])
    assert ours == [kernel.name] * len(accepted)
    assert len(accepted) >= _FEWEST_ACCEPTED


def _runs(launcher, problem):
    """Checks the result, or that a refusal was foreseen and wrote nothing."""
    kernel = launcher.kernel
    operands = unrounded_operands(kernel, problem)
    for x in operands[: 2 + kernel.spec.side_operands]:
        _poison_padding(x)
    frame = operands[0].new_full((problem.m + 32, problem.n + 32), torch.nan, dtype=TORCH_DTYPES[kernel.spec.dtype])
    out = frame[16:-16, 16:-16]
    try:
        launcher(*operands, out=out)
    except UnsupportedError as reason:
        assert not _would_be_offered(kernel, problem), f"at {problem}, {reason}"
        assert frame.isnan().all()
        return False
    assert_rounded_once(out, exact(kernel, *operands), f"at {problem}, ")
    assert frame.isnan().sum() == frame.numel() - out.numel(), f"at {problem}, it wrote outside the output"
    return True


def _would_be_offered(kernel, problem):
    try:
        families.serving(kernel.spec, problem, kernel.arch, kernel.family)
    except UnsupportedError:
        return False
    return kernel.family is Family.LEAN or stock.suits(kernel, problem, gpu_of(torch.device("cuda")))


def _poison_padding(x):
    """Sets every bit of its storage that is not its own, which is NaN in each float type."""
    values = x.clone()
    x.untyped_storage().fill_(255)
    x.copy_(values)
