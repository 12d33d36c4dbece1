"""Grouped kernels on awkward routings, and the op that chooses among them."""

import pytest
import torch

from cutlass_backend import ops
from cutlass_backend.runtime import compressed
from cutlass_backend.spec import Arch
from tests.gpu import groups
from tests.gpu.checks import assert_close_in_norm, poisoned, randn
from tests.grouped import GROUPED_KERNELS

KERNELS = [kernel for kernel in GROUPED_KERNELS if kernel.arch is Arch.SM90 and kernel.spec.has_offsets]
each_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)


@each_kernel
def test_routings(kernel):
    groups.check_routings(kernel)


@each_kernel
def test_routing_that_is_out_of_range(kernel):
    groups.check_routing_out_of_range(kernel)


@each_kernel
def test_a_graph_replays_with_new_routing(kernel):
    groups.check_replay_with_new_routing(kernel)


@each_kernel
def test_nan_stays_in_its_group(kernel):
    if kernel.spec.operands != "int8":
        groups.check_nan_stays_in_its_group(kernel)
    else:
        pytest.skip("int8 has no NaN")


@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("weights", ["dense", "int4"])
def test_the_op_takes_the_halves_of_a_fused_weight(weights, tokens):
    """The experts' scales are views of one matrix, so they are nearer to each other than their groups are."""
    a, b, extras = randn(tokens, 256), randn(16, 384, 256).mT / 16, {}
    if weights == "int4":
        b = compressed.pack_int4(torch.randint(-8, 8, (16 * 384, 256), device="cuda")).unflatten(0, (16, 384)).mT
        extras = {"scales": randn(2, 16, 384).transpose(0, 1) / 64}
    experts, order = torch.randint(16, (tokens * 4,), device="cuda").sort()
    given = {"a": a, "b": b, "ends": experts.bincount(minlength=16).cumsum(0).int(), "indices": (order // 4).int()}
    options = {"group_size": 128 if extras else None, "activation": "silu", "gated": True}
    ops.grouped_mm(**given, **extras, **options)
    out, ours = poisoned(lambda: ops.grouped_mm(**given, **extras, **options))
    assert ["grouped_gathered" in name for name in ours] == [True]
    assert_close_in_norm(
        out.cpu(), ops.grouped_mm(**{name: x.cpu() for name, x in (given | extras).items()}, **options)
    )
