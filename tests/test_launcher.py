"""What a Launcher hands to a library, read back through the layout of abi.h."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

from cutlass_backend import candidates
from cutlass_backend.errors import SpecError
from cutlass_backend.runtime import launcher, single
from cutlass_backend.runtime.launcher import Status
from cutlass_backend.runtime.operands import RandomOperands
from cutlass_backend.spec import Problem
from cutlass_backend.spec.gemm import MAX_OPERANDS
from tests.kernels import KERNELS
from tests.test_reference import FORMS

PROBLEM = Problem(8, 96, 128, 3)


class Args(ctypes.Structure):
    _fields_ = (
        ("sizes", ctypes.c_int64 * 3),
        ("setting", ctypes.c_int64 * 4),
        ("matrices", ctypes.c_int64 * 3 * (1 + MAX_OPERANDS)),
        ("batches", ctypes.c_int64),
        ("batch_strides", ctypes.c_int64 * (1 + MAX_OPERANDS)),
    )


@pytest.fixture
def launch(monkeypatch):
    """Gives the output and the arguments of `cutlass_backend.run` on a form's operands, after any edit to them."""
    seen = []
    library = SimpleNamespace(load=lambda _: None, launch=lambda args: seen.append(Args.from_buffer_copy(args)))
    monkeypatch.setattr(launcher, "_open", lambda *_: library)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    monkeypatch.setattr(single, "gpu_of", lambda _: None)

    def run(form, edit=lambda *operands: operands):
        operands = edit(*RandomOperands(FORMS[form], torch.device("cpu"))(PROBLEM))
        out = single.run(candidates(FORMS[form], *PROBLEM[:3])[0], *operands)
        assert [x[0] for x in seen[-1].matrices[: 1 + len(operands)]] == [x.data_ptr() for x in (out, *operands)]
        return out, seen[-1]

    return run


@pytest.mark.parametrize("form", FORMS)
def test_every_form_has_its_sizes_and_its_type_of_output(launch, form):
    out, args = launch(form)
    assert (*args.sizes, args.batches) == (8, 96, 128, 3 * FORMS[form].batched)
    assert out.shape == (3, 8, 96)[not FORMS[form].batched :]
    assert out.element_size() == FORMS[form].out_dtype.bytes


def test_what_batches_share_has_a_stride_of_zero(launch):
    _, args = launch("baddbmm", lambda a, b, bias: (a, b[:1], bias[0]))
    assert args.batch_strides[:5] == [8 * 96, 8 * 128, 0, 0, 0]
    assert [x[1:] for x in args.matrices[:4]] == [[96, 1], [128, 1], [1, 128], [96, 1]]


def _storing_in_place(a, *rest):
    return a, *rest[:-1], a.view(rest[-1].dtype).flatten()[: 8 * 96].view(8, 96)


@pytest.mark.parametrize(
    ("form", "edit", "cause"),
    [
        ("stores", lambda *x: x[:-1], r"takes 3 operands \(input0, store0, store1\), and 2 were given"),
        ("stores", lambda *x: (*x[:-1], x[-1][0]), r"store1 is written, so it must be \[8, 96\]"),
        ("stores", lambda *x: (*x[:-1], x[-1][0].expand(8, 96)), "not broadcast"),
        ("stores", _storing_in_place, "store1 is written, so it cannot share memory with a"),
        ("gated", lambda a, gate, up: (a, gate, up[:, :1]), r"b_1 must be \[128, 96\]"),
        ("parts", lambda a, b, *rest: (a, b[:, :63], *rest), "b must be|cannot be divided"),
        ("bmm", lambda a, b: (a[0], b), "two batches of matrices are needed"),
        ("bmm", lambda a, b: (a, b[:2]), r"does not broadcast to \[3, 128, 96\]"),
        ("fp8_fast", lambda a, b, bias: (a, b.to(a.dtype), bias), "the kernel takes torch.float8_e5m2"),
    ],
)
def test_operands_that_do_not_fit_are_named(launch, form, edit, cause):
    with pytest.raises(SpecError, match=cause):
        launch(form, edit)


def test_each_launch_has_a_workspace_of_the_size_that_it_asks_for(monkeypatch):
    """A smaller problem can need more, and launches on two streams must not share one."""
    needs, streams, given = {4096: 0, 17: 5000, 300: 700}, iter(range(1, 9)), []

    def launch(packed):
        args = Args.from_buffer_copy(packed)
        stream, address, size, _ = args.setting
        if size < needs[args.sizes[0]]:
            return Status.NEEDS_WORKSPACE
        return given.append((stream, bool(address), size))

    def workspace_size(packed):
        return needs[Args.from_buffer_copy(packed).sizes[0]]

    library = SimpleNamespace(load=lambda _: None, launch=launch, workspace_size=workspace_size)
    monkeypatch.setattr(launcher, "_open", lambda *_: library)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: next(streams), raising=False)
    run = launcher.Launcher(KERNELS[0], 0)
    for m in needs:
        run(torch.empty(m, 8), torch.empty(8, 8), out=torch.empty(m, 8))
    assert given == [(1, False, 0), (2, True, 5000), (3, True, 700)]
