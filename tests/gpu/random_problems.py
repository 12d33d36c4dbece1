"""Runs one kernel on seeded random sizes, strides and offsets."""

import random
from itertools import product

import pytest
import torch

import cutlass_backend
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.runtime.launcher import Launcher
from cutlass_backend.runtime.operands import empty_output
from cutlass_backend.spec import Arch, Family, Layout, Problem
from cutlass_backend.spec.tensors import ALIGNMENT_BYTES, output_of, stores_in, tensors_of
from tests.gpu.checks import assert_within_bounds, bits, unrounded_operands
from tests.gpu.placing import assert_nothing_written_around, blank, is_blank, placed, random_place
from tests.gpu.ragged import would_be_offered
from tests.supported import fitted

PROBLEMS_PER_KERNEL = 21
LAUNCHES_PER_PROBLEM = 2
_UNITS = [2**power for power in range(8)]


def random_extent(chance, most):
    """Of any magnitude, but mostly large. One in three is beside a multiple of some tile's extent."""
    if chance.random() < 0.1:
        return chance.randint(1, 3)
    extent = round(most ** (chance.random() ** 0.6))
    if chance.random() < 1 / 3:
        extent += -extent % chance.choice([8, 16, 64, 128, 256]) + chance.choice([-1, 0, 1])
    return extent


def random_problem(kernel, chance, most):
    """Rounded up as little as a stock kernel needs."""
    sizes = [random_extent(chance, most) for _ in "mnk"]
    batches = chance.randint(1, 4) if kernel.spec.batched or kernel.spec.grouped_k else 1
    if kernel.spec.grouped:
        batches = chance.randint(1, 40)
    for units in product(_UNITS, repeat=3):
        rounded = Problem(*(size + -size % unit for size, unit in zip(sizes, units, strict=True)))
        if would_be_offered(kernel, problem := fitted(kernel.spec, rounded)._replace(batches=batches)):
            return problem
    raise AssertionError(f"{kernel.name} takes no size near {sizes}")


def check_random_problem(kernel, seed, device="cuda", most=4096):
    """Checks the values, the memory around them, and that `run` gives the same bits."""
    spec, chance = kernel.spec, random.Random(f"{kernel.name} {seed}")
    problem = random_problem(kernel, chance, most)
    torch.manual_seed(seed)
    values = [*unrounded_operands(kernel, problem, device), empty_output(spec, problem, device)]
    roles = [*tensors_of(spec, problem), output_of(spec, problem)]
    *operands, out = (_scattered(kernel, role, x, chance) for role, x in zip(roles, values, strict=True))
    launcher = Launcher(kernel, out.get_device())
    try:
        _check_refusal(launcher, operands, out, chance.randrange(2))
        launcher(*operands, out=out)
        assert_within_bounds(spec, operands, out)
        assert torch.equal(bits(cutlass_backend.run(kernel, *operands)), bits(out)), "a second run differs"
        for x in (out, *stores_in(spec, operands)):
            assert_nothing_written_around(x)
    except Exception as error:
        raise AssertionError(f"seed {seed}, which is {problem}: {error}") from error


def _scattered(kernel, role, x, chance):
    """Anywhere that the kernel's family says it can read or write."""
    kind, vector = role.name.partition("_")[0], ALIGNMENT_BYTES // x.element_size()
    if kind in ("metadata", "offsets", "indices"):
        return placed(x, x.stride(), vector * chance.randrange(4))
    if kind in ("a", "b"):
        how = {"unit": kernel.spec.alignment // x.element_size(), "is_row_major": role.layout is Layout.ROW}
    elif kind in ("norm", "residual", "sum"):
        how = {"unit": vector}
    elif kernel.family is Family.STOCK and kernel.arch is Arch.SM90:
        if not all(role.varies):
            return placed(x, x.contiguous().stride(), chance.randrange(vector))
        how = {"unit": vector}
    elif role.is_written:
        how = {"unit": chance.choice([1, vector])}
    elif kind in ("scales", "zeros"):
        how = {"unit": vector if all(role.varies) else 1}
    else:
        how = {"unit": chance.choice([1, vector]), "is_row_major": chance.random() < 0.7, "steps": (1, 1, 1, 2, 3)}
    return (blank if role.is_written else placed)(x, *random_place(x, chance, **how))


def _check_refusal(launcher, operands, out, index):
    """Moves `a` or `b` by one element."""
    x, name = operands[index], "ab"[index]
    if launcher.kernel.spec.alignment > x.element_size():
        moved = x.as_strided(x.shape, x.stride(), x.storage_offset() + 1)
        with pytest.raises(UnsupportedError, match=f": {name} .*-byte boundary"):
            launcher(*operands[:index], moved, *operands[index + 1 :], out=out)
        assert is_blank(out), "a launch that was refused wrote something"
