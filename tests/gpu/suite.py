"""Points a test at one arch, and at the kernels that it should see."""

import threading

import pytest
import torch

from cutlass_backend import settings
from cutlass_backend.autotune.tuner import Tuner
from cutlass_backend.cli.common import require_gpu
from cutlass_backend.eager import forget_choices
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.jit import background
from cutlass_backend.kernels import registry
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.spec import Arch, Family, Gpu, Problem
from tests.ampere_kernels import AMPERE_KERNELS, DENSE_KERNELS
from tests.grouped import GROUPED_KERNELS
from tests.kernels import FEATURE_KERNELS, KERNELS, MIXED_KERNELS, SPARSE_KERNELS
from tests.stock import HAS_NVCC
from tests.stock_sm80_kernels import STOCK_SM80_KERNELS
from tests.stock_sm90_kernels import STOCK_SM90_KERNELS

STOCK = STOCK_SM80_KERNELS + STOCK_SM90_KERNELS
LISTED = STOCK + KERNELS + MIXED_KERNELS + SPARSE_KERNELS + AMPERE_KERNELS  # the slowest to build come first
LISTED += FEATURE_KERNELS + GROUPED_KERNELS
# One of each design for each arch: stock dense and int8, stock 2:4 on sm80, and lean dense, mixed, decode and 2:4.
DESIGNS = [*STOCK_SM80_KERNELS[:3], *STOCK_SM90_KERNELS[:2], AMPERE_KERNELS[0], MIXED_KERNELS[18], AMPERE_KERNELS[8]]
DESIGNS += [KERNELS[0], MIXED_KERNELS[0], MIXED_KERNELS[11], SPARSE_KERNELS[0], DENSE_KERNELS[0]]
ROUND = Problem(304, 544, 4224)  # every kernel takes it, and no tile divides its M or N


def each(name, values):
    """Runs a test of a `Matrix` on those of the values whose `arch` is the suite's."""

    def decorate(test):
        test.each = name, list(dict.fromkeys(values))
        return test

    return decorate


class Matrix:
    arch: Arch

    def pytest_generate_tests(self, metafunc):
        if hasattr(metafunc.function, "each"):
            name, values = metafunc.function.each
            metafunc.parametrize(name, [x for x in values if x.arch is self.arch], ids=lambda x: x.name)


def enter(arch, request, monkeypatch):
    """Skips the test unless this GPU runs the arch's kernels. On sm80, only tests that ask for nvcc can find it."""
    monkeypatch.setenv(settings.arch.variable, "sm80" if arch is Arch.SM80 else "")
    monkeypatch.setenv(settings.stock.variable, "")
    monkeypatch.setenv(settings.candidates.variable, "2")  # enough to choose from
    monkeypatch.setattr(registry, "indexed_stock_kernels", lambda *_: [])  # other tests may have built some
    if not request.node.get_closest_marker("whole_pool"):
        monkeypatch.setattr(Tuner, "eager_kernels", {})  # which would be built for ranges that the test never reaches
    try:
        require_gpu()
    except UnsupportedError as reason:
        pytest.skip(f"needs a GPU that runs {arch} kernels: {reason}")
    gpu = gpu_of(torch.device("cuda"))
    if gpu.arch is not arch:
        pytest.skip(f"needs an {arch} GPU")
    params = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    if request.node.get_closest_marker("nvcc") or any(getattr(x, "family", x) is Family.STOCK for x in params.values()):
        if not HAS_NVCC:
            pytest.skip("needs nvcc")
    elif arch is Arch.SM80:
        monkeypatch.setenv(settings.nvcc.variable, "no-such-nvcc")
    kernel = params.get("kernel")
    if kernel in STOCK and gpu.shared_bytes < Gpu.typical(arch).shared_bytes and not kernel.can_run(ROUND, gpu):
        pytest.skip("needs more shared memory")
    torch.manual_seed(0)
    forget_choices()  # they were made under another test's arch and settings
    request.addfinalizer(_finish_validating)


def _finish_validating():
    """Or it would go on under the next test's cache and patches."""
    background.in_turn((done := threading.Event()).set)
    done.wait(30)


def require_memory(gigabytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes * 2**30:
        pytest.skip(f"needs {gigabytes} GB of free GPU memory")


def use_only(family, monkeypatch):
    """A stock kernel is slow to build, so it is the only choice, and is a listed one if that will do."""
    candidates = registry.candidates

    def of_one_family(spec, problem, gpu, *_, **__):
        if family is Family.LEAN:
            return candidates(spec, problem, gpu, family=family)
        listed = [x for x in STOCK if (x.spec, x.arch) == (spec, gpu.arch) and x.can_run(problem, gpu)]
        return listed[:1] or candidates(spec, problem, gpu, 1, family=family)

    monkeypatch.setattr(registry, "candidates", of_one_family)


def one_kernel_for_each_spec(monkeypatch):
    """Whatever the size, so that a hundred shapes cost a few builds. It is lean unless only stock kernels serve."""
    candidates = registry.candidates

    def the_same_one(spec, problem, gpu, *_, **__):
        return candidates(spec, ROUND, gpu, 1, family=registry.serving(spec, problem, gpu.arch)[0])

    monkeypatch.setattr(registry, "candidates", the_same_one)
