"""Runs one kernel on awkward sizes, with NaN in the operands' padding and all around what it writes."""

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.kernels import registry
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.runtime.launcher import Launcher
from cutlass_backend.runtime.operands import empty_output
from cutlass_backend.spec import Family, Gpu, Problem
from cutlass_backend.spec.tensors import stores_in, weight_places
from tests.gpu.checks import assert_right, bits, unrounded_operands
from tests.gpu.placing import assert_nothing_written_around, is_blank, placed
from tests.supported import fitted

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
_MARGIN = 16


def check_ragged_problems(kernel, problems=None):
    """A kernel may refuse only what it would not be offered. Sizes are `fitted` to any parts and batches."""
    launcher = Launcher(kernel, 0)
    problems = problems or RAGGED + (IN_WHOLE_VECTORS if kernel.family is Family.STOCK else [])
    accepted, ours = our_launches(lambda: [x for x in problems if runs_rightly(launcher, fitted(kernel.spec, x))])
    assert ours == [kernel.name] * len(accepted)
    assert len(accepted) >= min(_FEWEST_ACCEPTED, len(problems))


def runs_rightly(launcher, problem, device="cuda"):
    """Checks the result, or that a refusal was foreseen and wrote nothing."""
    kernel, spec = launcher.kernel, launcher.kernel.spec
    operands = unrounded_operands(kernel, problem, device)
    for place in [0, *weight_places(spec)]:
        x = operands[place]
        operands[place] = placed(x, x.stride(), x.storage_offset())
    out, *stores = written = [_framed(x) for x in (empty_output(spec, problem, device), *stores_in(spec, operands))]
    operands[len(operands) - len(stores) :] = stores
    try:
        launcher(*operands, out=out)
    except UnsupportedError as reason:
        assert not would_be_offered(kernel, problem), f"at {problem}, {reason}"
        assert all(map(is_blank, written))
        return False
    assert_right(kernel, operands, out, f"at {problem}, ")
    for x in written:
        assert_nothing_written_around(x, f"at {problem}, ")
    return True


def _framed(x):
    frame = x.new_empty(*x.shape[:-2], *(extent + 2 * _MARGIN for extent in x.shape[-2:]))
    bits(frame).fill_(-1)
    return frame[..., _MARGIN:-_MARGIN, _MARGIN:-_MARGIN]


def would_be_offered(kernel, problem):
    try:
        registry.serving(kernel.spec, problem, kernel.arch, kernel.family)
    except UnsupportedError:
        return False
    return kernel.can_run(problem, Gpu.typical(kernel.arch))
