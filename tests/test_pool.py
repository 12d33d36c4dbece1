"""The pool of kernels that the ranges of M share."""

from statistics import geometric_mean

import pytest

from cutlass_backend.autotune.jobs import Job, Way
from cutlass_backend.autotune.pool import ranges
from cutlass_backend.autotune.tuner import Tuner
from cutlass_backend.kernels import registry
from cutlass_backend.spec import GemmSpec, Gpu, Problem
from cutlass_backend.spec.ops import usual_spec

GPU = Gpu()


@pytest.mark.parametrize(("op", "n", "k"), [("dense", 2560, 6912), ("int4", 5120, 5120), ("sparse", 13824, 2048)])
def test_a_small_pool_is_nearly_as_fast_as_each_ranges_own_best(op, n, k):
    spec = usual_spec(op, "bf16")
    problems = ranges(spec, Problem(1, n, k))
    pool = Tuner(Job(Way.SYMBOLIC, spec, tuple(problems)), GPU).pool
    losses = [
        registry.estimate_us(pool.best(x), x, GPU) / registry.estimate_us(registry.candidates(spec, x, GPU)[0], x, GPU)
        for x in problems
    ]
    assert geometric_mean(losses) < 1.02
    assert len(pool.untimed) <= 12 < len(pool.timed) <= 20 < len(problems)
    assert all(pool.choices(x)[0] == pool.best(x) for x in problems)


def test_eager_calls_and_a_symbolic_m_of_any_bound_have_the_same_choices():
    spec, problem = usual_spec("int4", "bf16"), Problem(48, 5120, 5120)
    jobs = [Job(Way.SYMBOLIC, spec, tuple(ranges(spec, problem, most))) for most in (48, 10**6)]
    tuners = [Tuner(job, GPU) for job in [*jobs, Job(Way.EAGER, spec, (problem._replace(m=40),))]]
    assert len({tuple(tuner.candidates(tuner.searches[48])) for tuner in tuners}) == 1
    assert set(tuners[0].to_build) < set(tuners[1].to_build)


def test_a_weights_gradient_builds_no_pool_since_its_m_never_changes():
    tuner = Tuner(Job(Way.EAGER, GemmSpec("bf16", a_layout="column"), (Problem(512, 512, 100),)), GPU)
    assert not tuner.eager_kernels
