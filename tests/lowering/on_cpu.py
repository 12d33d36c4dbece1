"""Autotunes and runs compiled graphs on the CPU. The float64 reference stands in for our kernels."""

import re
import sys
from dataclasses import dataclass, field

import torch
from torch._inductor import graph, utils

from cutlass_backend.autotune import timer
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import selection, unfused  # noqa: F401  # loads every module that `pretend` patches
from cutlass_backend.kernels import registry
from cutlass_backend.runtime import dispatch, reference, validation
from cutlass_backend.runtime.launcher import batch_stride
from cutlass_backend.runtime.operands import ALIGNMENT_BYTES, layout_of, problem_between, torch_dtype
from cutlass_backend.spec import Gpu
from cutlass_backend.spec.tensors import output_of, tensors_of
from tests.lowering.test_selection import ALONE


@dataclass
class Cpu:
    """Names that match `winner` win."""

    winner: str = "cutlass_plugin_"
    spoil: bool = False
    gpu: Gpu = field(default_factory=Gpu)
    launches: list = field(default_factory=list)  # of (spec, operands)
    timed: list = field(default_factory=list)
    validator: "Validator | None" = None

    def launcher(self, kernel, _device):
        def launch(*operands, out):
            self.launches.append((kernel.spec, list(operands)))
            check_operands(kernel.spec, operands, out)
            if kernel.spec.grouped:
                out.fill_(torch.nan)  # which stays in the rows past the last offset
            reference.run(kernel.spec, *operands, out=out)
            if self.spoil:
                out.neg_()

        return launch

    def rank(self, calls, weights, is_quick=True):
        names = {key: key.name if key else "aten" for key in calls}
        self.timed += names.values()
        for call in calls.values():
            for weight in weights:
                call(*weight)
        return {key: 1.0 if re.match(self.winner, name) else 2.0 for key, name in names.items()}

    def specs_in(self, work):
        """The result of `work`, and the spec of each kernel that it launches."""
        self.launches.clear()
        return work(), [spec for spec, _ in self.launches]


def check_operands(spec, operands, out):
    """Asserts what a Launcher's caller vouches for, and refuses what a kernel's library would."""
    problem = problem_between(operands[0], out, operands[1])
    roles = [*tensors_of(spec, problem, operands[0].shape[-2]), output_of(spec, problem)]
    for x, role in zip([*operands, out], roles, strict=True):
        kind = role.name.partition("_")[0]
        assert x.dtype == torch_dtype(role.element), role.name
        if kind in ("offsets", "indices"):
            assert x.numel() == role.shape[1] and x.is_contiguous(), role.name
            continue
        if role.has_any_rows:
            assert (x.dim(), x.shape[1]) == (2, role.shape[1]), role.name
            continue
        if kind.startswith("input") and not spec.grouped:
            whole = x.expand(*out.shape[:-1], x.shape[-1] if x.dim() and not role.varies[1] else role.shape[1])
            for dim, varies in zip((-2, -1), role.varies, strict=True):
                assert x.dim() >= -dim if varies else whole.shape[dim] == 1 or not whole.stride(dim), role.name
            continue
        assert (x.dim(), x.shape[-2:]) == (2 + bool(role.batches), role.shape), role.name
        if kind in ("a", "b", "norm", "residual", "sum"):
            check_lines(spec, x, role.layout)
        elif kind == "metadata":
            assert x.is_contiguous()
            for nibbles in (x & 15, x >> 4):
                assert (nibbles & 3 < nibbles >> 2).all(), "the tensor cores need each pair of places in order"
        elif role.is_written and x.shape[-1] > 1 and x.stride(-1) != 1:
            raise UnsupportedError(f"{role.name} is not row-major")


def check_lines(spec, x, layout):
    as_if_bytes = x.element_size() * ALIGNMENT_BYTES // spec.alignment
    if layout_of("it", x.shape[-2:], x.stride()[-2:], x.storage_offset(), layout, as_if_bytes) is not layout:
        raise UnsupportedError("it has another layout")
    if batch_stride(x) * x.element_size() % ALIGNMENT_BYTES:
        raise UnsupportedError("its batches are not on 16-byte boundaries")


def strided_copy(x):
    """`clone` would drop the padding."""
    return x.new_empty_strided(x.shape, x.stride()).copy_(x)


@dataclass
class Validator:
    """Stands in for the worker and its results. Names that match `faulty` fail validation."""

    faulty: str = "$"
    checked: list = field(default_factory=list)  # of (kernel, problem)
    failed: set = field(default_factory=set)

    def not_rejected(self, kernels, _device):
        return [kernel for kernel in kernels if kernel not in self.failed] or list(kernels)

    def validated(self, kernels, problem, _device):
        self.checked += [(kernel, problem) for kernel in kernels]
        self.failed |= {kernel for kernel in kernels if re.match(self.faulty, kernel.name)}
        return [kernel for kernel in kernels if self.may_run(kernel)]

    def may_run(self, kernel, *_):
        return kernel not in self.failed and not registry.is_denied(kernel)

    def install(self, monkeypatch):
        for name in ("not_rejected", "validated", "may_run"):
            monkeypatch.setattr(validation, name, getattr(self, name))
        return self


def pretend(monkeypatch):
    state = Cpu(validator=Validator().install(monkeypatch))
    for name, module in list(sys.modules.items()):
        if name.startswith(("cutlass_backend.inductor", "cutlass_backend.autotune")) and hasattr(module, "gpu_of"):
            monkeypatch.setattr(module, "gpu_of", lambda _: state.gpu)
    for module in (dispatch, validation):
        monkeypatch.setattr(module, "Launcher", state.launcher)
    monkeypatch.setattr(dispatch.Dispatcher, "launcher", lambda *_: None)  # a cached launch would need a real one
    monkeypatch.setattr(graph, "should_assume_input_aligned", utils.tensor_is_aligned)  # as on a GPU
    monkeypatch.setattr(timer, "rank", state.rank)
    monkeypatch.setattr(unfused, "_may_win", lambda *_: True)  # at any size
    monkeypatch.setattr(timer, "weight_copies", lambda weight, _m: [weight, [strided_copy(x) for x in weight]])
    monkeypatch.setattr(registry, "start_builds", lambda _: {})
    monkeypatch.setattr(torch.cuda, "device", lambda _: torch.no_grad())
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "CPU")
    monkeypatch.setenv("CUTLASS_BACKEND_CANDIDATES", "2")
    torch.manual_seed(0)
    return state


def assert_like_eager(out, eager):
    assert (out.dtype, out.shape) == (eager.dtype, eager.shape)
    assert (out.double() - eager.double()).norm() < 0.01 * eager.double().norm()


def run(cpu, function, inputs, options=ALONE):
    """Checks the result, and returns the specs that it took."""
    compiled = torch.compile(function, options=options, fullgraph=True)
    compiled(*inputs)
    out, specs = cpu.specs_in(lambda: compiled(*inputs))
    assert_like_eager(out, function(*inputs))
    return specs
