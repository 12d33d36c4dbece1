"""Single kernels for 2:4 weights against float64."""

import pytest
import torch

import cutlass_backend
from cutlass_backend.runtime import sparse
from cutlass_backend.runtime.profiling import our_launches
from cutlass_backend.runtime.reference import evaluate
from cutlass_backend.spec import Accumulator, Problem
from tests.kernels import SPARSE_KERNELS
from tests.sm90.checks import assert_pdl_changes_nothing, assert_rounded_once, operands_of, randn
from tests.sm90.ragged import check_ragged_problems

SPLIT, WIDE, PROMOTING = (SPARSE_KERNELS[index] for index in (0, 1, 6))
PLAIN = [kernel for kernel in SPARSE_KERNELS if isinstance(kernel.spec.epilogue, Accumulator)]


def exact(kernel, a, b, metadata, *inputs):
    return evaluate(kernel.spec.epilogue, a.double() @ sparse.to_dense(a.shape[1], b, metadata).double(), inputs)


def exactly_summed_operands(kernel, problem):
    """FP8 operands are small whole numbers, whose sums fit the tensor cores' short accumulators."""
    operands = operands_of(kernel, problem)
    for x in operands[:2] if kernel.spec.operands else []:
        x.copy_(x.float().round())
    return operands


@pytest.mark.parametrize("kernel", SPARSE_KERNELS, ids=lambda kernel: kernel.name)
def test_ragged_problems_inside_guard_bands(kernel):
    check_ragged_problems(kernel, exactly_summed_operands, exact)


@pytest.mark.parametrize("kernel", PLAIN, ids=lambda kernel: kernel.name)
def test_every_value_of_a_compressed_weight_is_in_its_place(kernel):
    n, k = 200, 448
    identity = operands_of(kernel, Problem(k, n, k))[0].copy_(torch.eye(k))
    keep = torch.rand(n, k // 4, 4, device="cuda").argsort() < torch.randint(3, (n, k // 4, 1), device="cuda")
    weight = (randn(n, k) * keep.flatten(1)).to(identity.dtype)
    values, positions = sparse.compress(weight, keep.flatten(1))
    metadata = sparse.to_metadata(positions, weight.element_size())
    out, ours = our_launches(lambda: cutlass_backend.run(kernel, identity, values.T, metadata))
    assert ours == [kernel.name]
    assert torch.equal(out, weight.T.to(out.dtype))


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
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GB of free GPU memory")
    a, b, metadata, bias = operands_of(SPLIT, Problem(2, 73728, 65536))
    out, ours = our_launches(lambda: cutlass_backend.run(SPLIT, a, b, metadata, bias))
    assert ours == [SPLIT.name]
    assert_rounded_once(out[:, -64:], exact(SPLIT, a, b[:, -64:], metadata[:, -1024:], bias[:, -64:]))
