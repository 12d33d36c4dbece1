"""How kernels are checked and timed. The autotuner and the standalone programs share these numbers."""

from cutlass_backend.spec.gemm import GemmSpec
from cutlass_backend.spec.tags import DType, WeightType

MAX_CALLS = 256
REPLAY_US = 1000  # long enough that the gap between replays does not count
MAX_REPLAY_US = 10_000  # a choice this slow gains nothing from L2, so it need not finish a lap


def accumulator_tolerance(spec: GemmSpec, k: int) -> float:
    """The error that a right kernel's accumulator may have, over its magnitude plus the norm of its terms."""
    if spec.operands is WeightType.INT8:
        return 2**-22
    if spec.operands:  # the tensor cores cut each term to 14 bits of the running sum
        return max(2**-6, 2**-11 * float(k**0.5) * spec.fast_accumulation)
    in_fp32 = 2**-14 + 2**-25 * k  # they cut there too, so that errors do not cancel
    if prologue := spec.prologue:  # near a tie an activation may round either way, and with it a row's scale
        in_fp32 += 2**-4 if prologue.quantizes else 2**-7 if spec.dtype is DType.BF16 else 2**-10
    if spec.weights:  # a weight may be rounded to the type of `a`
        return in_fp32 + (2**-6 if spec.dtype is DType.BF16 else 2**-9)
    return in_fp32 + 2**-8 * spec.tf32


def l2_multiple(m: int) -> int:
    """How many times the copies of a weight should overflow L2.

    L2 keeps up to its own size of them from one lap to the next, whatever their total. That hardly
    matters when MMAs are the limit, but it would flatter a kernel that is limited by memory.
    """
    return 32 if m <= 512 else 4
