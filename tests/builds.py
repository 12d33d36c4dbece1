"""Which kernels the build tests compile: a few by default, and every listed one with `--all-kernels`.

The tests share one cache, so a kernel that several of them use is built once.
"""

from dataclasses import replace

import pytest

from cutlass_backend.spec import Arch
from tests.ampere_kernels import AMPERE_KERNELS
from tests.grouped import GROUPED_KERNELS
from tests.kernels import FEATURE_KERNELS, KERNELS, MIXED_KERNELS, SPARSE_KERNELS


def each_of(kernels, *, by_default):
    """Parametrises a test over `kernels`. Those that are not in `by_default` need `--all-kernels`."""
    cases = [pytest.param(x, id=x.name, marks=() if x in by_default else pytest.mark.all_kernels) for x in kernels]
    return pytest.mark.parametrize("kernel", cases)


def first_of_each(key, kernels):
    firsts = {}
    for kernel in kernels:
        firsts.setdefault(key(kernel), kernel)
    return list(firsts.values())


def _mainloop(kernel):
    return kernel.arch, type(kernel.config)


def _kind(kernel):
    """Everything that changes the code around a kernel's MMAs."""
    spec, config = kernel.spec, kernel.config
    operands = spec.sparse, bool(spec.weights), spec.operands, spec.fast_accumulation, spec.tf32
    schedule = getattr(config, "split_k", 1) > 1, getattr(config, "pingpong", False)
    if getattr(config, "stream_k", False):
        return _mainloop(kernel), "stream-K"
    if spec.row_operands:
        return _mainloop(kernel), spec.kind, spec.block_scaled
    return _mainloop(kernel), operands, spec.gated, spec.batched, schedule


LEAN_KERNELS = KERNELS + MIXED_KERNELS + SPARSE_KERNELS + FEATURE_KERNELS + AMPERE_KERNELS + GROUPED_KERNELS
ONE_OF_EACH_KIND = first_of_each(_kind, LEAN_KERNELS)
ONE_OF_EACH_MAINLOOP = first_of_each(_mainloop, LEAN_KERNELS)

BLACKWELL = (Arch.SM100, Arch.SM120)
BLACKWELL_KERNELS = [replace(x, arch=arch) for arch in BLACKWELL for x in LEAN_KERNELS if x.arch is Arch.SM80]
BLACKWELL_MAINLOOPS = first_of_each(_mainloop, BLACKWELL_KERNELS)
