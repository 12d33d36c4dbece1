"""Seeded random sizes, strides and offsets give right results, whichever way they come in."""

import os

import pytest

from cutlass_backend.runtime.device import our_launches
from tests.gpu.random_layers import COMPRESSED_OPS, check_compiled_linear, check_compressed_layer, check_eager_linear
from tests.gpu.random_problems import LAUNCHES_PER_PROBLEM, PROBLEMS_PER_KERNEL, check_random_problem
from tests.gpu.suite import LISTED, Matrix, each, one_kernel_for_each_spec


def seeds(count):
    first = int(os.environ.get("FIRST_SEED", "0"))
    return range(first, first + count)


class Properties(Matrix):
    @pytest.fixture
    def few_builds(self, monkeypatch):
        one_kernel_for_each_spec(monkeypatch)

    @each("kernel", LISTED)
    def test_random_problems(self, kernel, record_property):
        _, ours = our_launches(lambda: [check_random_problem(kernel, seed) for seed in seeds(PROBLEMS_PER_KERNEL)])
        assert ours == [kernel.name] * PROBLEMS_PER_KERNEL * LAUNCHES_PER_PROBLEM
        record_property("random problems", PROBLEMS_PER_KERNEL)

    def test_random_views_through_linear(self, few_builds):
        for seed in seeds(40):
            check_eager_linear(seed)

    def test_random_views_through_compile(self, few_builds, fresh_inductor):
        for seed in seeds(12):
            check_compiled_linear(seed)

    @pytest.mark.parametrize("op", COMPRESSED_OPS)
    def test_random_views_through_a_compressed_layer(self, op, few_builds, fresh_inductor):
        for seed in seeds(24):
            check_compressed_layer(op, seed, is_compiled=seed % 6 == 0)
