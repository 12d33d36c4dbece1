"""Single kernels for 2:4 weights against float64."""

import torch

import cutlass_backend
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.spec import Problem
from tests.gpu.checks import assert_pdl_changes_nothing, assert_rounded_once, exact, operands_of
from tests.gpu.suite import require_memory
from tests.kernels import SPARSE_KERNELS

SPLIT, WIDE, PROMOTING = (SPARSE_KERNELS[index] for index in (0, 1, 6))


def test_long_fp8_sums_keep_their_precision_unless_asked():
    a, b, *_ = operands = operands_of(PROMOTING, Problem(16, 128, 32768))
    for x in (a, b):
        x.view(torch.uint8).bitwise_and_(0x7F)  # the sums grow steadily, and a short accumulator would drop small terms
    operands[-1].zero_()
    out, ours = our_launches(lambda: cutlass_backend.run(PROMOTING, *operands))
    assert ours == [PROMOTING.name]
    torch.testing.assert_close(out.double(), exact(PROMOTING, *operands), rtol=0.005, atol=0)


def test_results_repeat_and_do_not_depend_on_other_rows():
    a, *rest = operands_of(SPLIT, Problem(16, 512, 3584))
    results, ours = our_launches(lambda: [cutlass_backend.run(SPLIT, a, *rest) for _ in range(200)])
    assert len(ours) == 200
    assert all(torch.equal(result, results[0]) for result in results)
    assert torch.equal(cutlass_backend.run(SPLIT, a[5:], *rest), results[0][5:])


def test_operands_that_the_previous_kernel_has_just_written():
    first, b, metadata = operands_of(WIDE, Problem(1024, 1024, 1024))
    first.mul_(2**-5), b.mul_(2**-4)

    def chain(settle):
        x = first
        for _ in range(6):
            fresh = cutlass_backend.run(WIDE, x, b, metadata)
            settle()
            x = cutlass_backend.run(WIDE, fresh, fresh[:, :512].T, metadata).clamp_(-0.06, 0.06)
        return x

    assert_pdl_changes_nothing(chain, launches=12)


def test_a_weight_above_4_gb():
    require_memory(16)
    a, b, metadata, bias = operands_of(SPLIT, Problem(2, 73728, 65536))
    out, ours = our_launches(lambda: cutlass_backend.run(SPLIT, a, b, metadata, bias))
    assert ours == [SPLIT.name]
    assert_rounded_once(out[:, -64:], exact(SPLIT, a, b[:, -64:], metadata[:, -1024:], bias[:, -64:]))
