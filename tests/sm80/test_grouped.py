"""Grouped sm80 kernels on awkward routings."""

import pytest

from cutlass_backend.spec import Arch
from tests.gpu import groups
from tests.grouped import GROUPED_KERNELS

KERNELS = [kernel for kernel in GROUPED_KERNELS if kernel.arch is Arch.SM80]
pytestmark = pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)


def test_routings(kernel):
    groups.check_routings(kernel)


def test_routing_that_is_out_of_range(kernel):
    groups.check_routing_out_of_range(kernel)


def test_a_graph_replays_with_new_routing(kernel):
    groups.check_replay_with_new_routing(kernel)


def test_nan_stays_in_its_group(kernel):
    groups.check_nan_stays_in_its_group(kernel)
