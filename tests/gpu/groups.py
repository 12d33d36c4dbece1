"""Runs one grouped kernel on chosen routings, with NaN all around what it may write."""

from itertools import accumulate

import torch

from cutlass_backend.runtime import grouped
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.runtime.launcher import Launcher
from cutlass_backend.runtime.operands import empty_output
from cutlass_backend.spec import Problem
from cutlass_backend.spec.tensors import parts_of, tensors_of
from tests.gpu.checks import assert_within_bounds, bits, unrounded_operands
from tests.gpu.placing import assert_nothing_written_around, blank, placed

# The sizes of the groups, and how many rows follow the last.
ROUTINGS = {
    "ragged": ([1, 0, 17, 130, 0, 0, 63, 300, 8], 0),
    "one_takes_all": ([0, 0, 2300, 0], 0),
    "one_token": ([int(group % 16 == 5) for group in range(128)], 0),
    "many_groups": ([group * 7 % 5 for group in range(161)], 0),
    "rows_left_over": ([5, 40, 0], 21),
    "all_empty": ([0, 0, 0], 9),
}
N, K = 200, 328
_TOKENS = 23  # that a gather picks from


def routed(kernel, rows, groups, device="cuda", n=N, k=K):
    """Operands, the offsets among them, and a blank output. For groups along K, `rows` and `k` change places."""
    spec = kernel.spec
    problem = Problem(k, n, rows, groups) if spec.grouped_k else Problem(rows, n, k, groups)
    operands = unrounded_operands(kernel, problem, device)
    roles = tensors_of(spec, problem, min(rows, _TOKENS))
    operands = [placed(x[..., : role.shape[0], :], x.stride()) for x, role in zip(operands, roles, strict=True)]
    (part,) = parts_of(spec, operands[1:], n)
    if spec.gathered:
        part.indices.remainder_(len(operands[0]))
    out = empty_output(spec, problem, device)
    return operands, part.offsets, blank(out, out.stride())


def _set(offsets, ends):
    offsets.copy_(torch.tensor(list(ends)))


def check_routing(kernel, name, device="cuda", **sizes):
    counts, spare = ROUTINGS[name]
    operands, offsets, out = routed(kernel, sum(counts) + spare, len(counts), device, **sizes)
    _set(offsets, accumulate(counts))
    Launcher(kernel, out.get_device())(*operands, out=out)
    assert_within_bounds(kernel.spec, operands, out, f"with the routing {name}, ")
    assert_nothing_written_around(out if kernel.spec.grouped_k else out[: sum(counts)], f"with the routing {name}, ")


def check_routings(kernel):
    _, ours = our_launches(lambda: [check_routing(kernel, name) for name in ROUTINGS])
    assert ours == [kernel.name] * len(ROUTINGS)


def check_routing_out_of_range(kernel):
    """Offsets that rise are clamped. Those that fall leave the result open, but nothing around it."""
    operands, offsets, out = routed(kernel, 300, 5)
    if kernel.spec.gathered:
        (part,) = parts_of(kernel.spec, operands[1:], N)
        part.indices[0, ::3], part.indices[0, 1::7] = 2**31 - 1, -(2**31)
    launcher = Launcher(kernel, 0)
    _set(offsets, [-(2**31), -1, 77, 301, 2**31 - 1])
    launcher(*operands, out=out)
    assert_within_bounds(kernel.spec, operands, out)
    _set(offsets, [2**31 - 1, -(2**31), 299, 3, 2**30])
    launcher(*operands, out=out)
    assert_nothing_written_around(out)


def check_replay_with_new_routing(kernel):
    """The offsets are written by the kernel just before, which under PDL may still be running."""
    operands, offsets, out = routed(kernel, 700, 40)
    launcher, counts = Launcher(kernel, 0), torch.zeros_like(offsets)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launcher(*operands, out=out)
        torch.cumsum(counts, 1, dtype=torch.int32, out=offsets)
        launcher(*operands, out=out)
    for used in (40, 1, 7):
        counts.copy_(torch.randint(used, (700,)).bincount(minlength=40))
        bits(out).fill_(-1)
        _, ours = our_launches(graph.replay)
        assert ours == [kernel.name] * 2
        assert_within_bounds(kernel.spec, operands, out)


def check_nan_stays_in_its_group(kernel):
    """A tile reaches into the next group, and with groups along K into the one before."""
    operands, offsets, out = routed(kernel, 90, 3)
    _set(offsets, [21, 50, 90])
    (part,) = parts_of(kernel.spec, operands[1:], N)
    if kernel.spec.grouped_k:
        operands[0][:, 21:50] = operands[1][21:50] = torch.nan
    elif kernel.spec.gathered:
        part.indices.clamp_(min=1)[0, 21:50] = 0
        operands[0][0] = torch.nan
    else:
        operands[0][21:50] = torch.nan
    Launcher(kernel, 0)(*operands, out=out)
    groups = torch.arange(3, device="cuda") if kernel.spec.grouped_k else grouped.groups_of(offsets[0], 90)
    assert out[groups == 1].isnan().all()
    assert not out[groups != 1].isnan().any()
