"""What Python decides about strides and offsets, against what the C launcher accepts."""

import random
from itertools import product

import pytest
import torch
from hypothesis import given, settings, strategies

import cutlass_backend
from cutlass_backend import GemmSpec, Kernel, LeanConfig
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.ops import aligned as readable
from cutlass_backend.runtime import reference, single
from cutlass_backend.runtime.operands import Strided, dense_spec
from cutlass_backend.spec import Arch, DType, Layout
from tests import host_side
from tests.ampere_kernels import AMPERE_KERNELS, DENSE_KERNELS
from tests.gpu.random_problems import PROBLEMS_PER_KERNEL, check_random_problem, random_problem
from tests.gpu.suite import LISTED, STOCK
from tests.kernels import ACC, FEATURE_KERNELS, KERNELS, MIXED_KERNELS, SPARSE_KERNELS

DENSE = [GemmSpec("bf16", a_layout=a, b_layout=b) for a, b in product(Layout, repeat=2)]
MEMORY = torch.zeros(2**12, dtype=torch.bfloat16)
EXTENTS = strategies.sampled_from([1, 2, 7, 8, 9, 16])
PITCHES = strategies.sampled_from([0, 1, 2, 7, 8, 8, 12, 16, 16, 24])
ONES = strategies.just(1)
STRIDES = strategies.tuples(PITCHES, ONES) | strategies.tuples(ONES, PITCHES) | strategies.tuples(PITCHES, PITCHES)
OFFSETS = strategies.sampled_from([0, 0, 0, 8, 24, 1, 4])


@pytest.fixture(autouse=True, scope="module")
def _real_checks():
    with pytest.MonkeyPatch.context() as monkeypatch:
        host_side.install(monkeypatch)
        monkeypatch.setattr(single, "gpu_of", lambda _: None)
        yield


def is_accepted(spec, a, b):
    try:
        cutlass_backend.run(Kernel(spec, LeanConfig(64, 64, 64, 4)), a, b)
    except UnsupportedError:
        return False
    return True


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(EXTENTS, EXTENTS, STRIDES, OFFSETS, strategies.booleans())
def test_a_matrix_is_declined_only_if_no_library_takes_it(rows, k, strides, offset, is_left):
    x, other = MEMORY.as_strided((rows, k), strides, offset), MEMORY.as_strided((8, k), (16, 1))
    a, b = (x, other.T) if is_left else (other, x.T)
    accepted = [spec for spec in DENSE if is_accepted(spec, a, b)]
    places = [Strided(each.shape, each.stride(), each.storage_offset()) for each in (a, b)]
    try:
        assert dense_spec(DType.BF16, *places, Arch.SM90, ACC) in accepted
    except UnsupportedError:
        assert not accepted


@settings(derandomize=True, deadline=None, database=None)
@given(EXTENTS, EXTENTS, STRIDES, OFFSETS)
def test_activations_for_a_compressed_weight_are_always_made_readable(m, k, strides, offset):
    a = readable(MEMORY.as_strided((m, k), strides, offset))
    assert is_accepted(GemmSpec("bf16"), a, MEMORY.as_strided((k, 8), (1, 16)))


@pytest.mark.parametrize(
    "kernel",
    [KERNELS[8], MIXED_KERNELS[2], SPARSE_KERNELS[6], AMPERE_KERNELS[1], *DENSE_KERNELS[4:7]]
    + [FEATURE_KERNELS[i] for i in (5, 14, 16)]
    + [x for x in FEATURE_KERNELS if x.spec.has_partial_inputs and not x.spec.prologue][:1]
    + [x for x in FEATURE_KERNELS if x.spec.prologue and x.spec.prologue.adds_residual and x.spec.weights],
    ids=lambda kernel: kernel.name,
)
def test_the_library_takes_the_gpu_suites_random_problems(kernel):
    for seed in range(6):
        check_random_problem(kernel, seed, "cpu", most=100)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda out: out[-1, -1].add_(100), "1 of .* wrong"),
        (lambda out: out.storage_offset() and out.as_strided((), (), out.storage_offset() - 1).zero_(), "outside"),
    ],
)
def test_a_random_problem_catches_one_bad_value_and_names_its_seed(monkeypatch, spoil, cause):
    run = reference.run
    monkeypatch.setattr(reference, "run", lambda *operands, out: (run(*operands, out=out), spoil(out)))
    with pytest.raises(AssertionError, match=f"seed 5, .*{cause}"):
        check_random_problem(KERNELS[8], 5, "cpu", most=100)


def test_the_gpu_suite_has_2000_random_problems_and_even_stock_kernels_get_ragged_ones():
    assert len(set(LISTED)) * PROBLEMS_PER_KERNEL >= 2000
    for kernel in STOCK:
        problems = [random_problem(kernel, random.Random(seed), 4096) for seed in range(8)]
        assert any(problem.m % 64 and problem.n % 64 for problem in problems)
