"""CUTLASS_BACKEND_REPRO_DIR, on graphs that run on the CPU."""

import pytest
import torch
from torch import nn

import cutlass_backend
from cutlass_backend.errors import CutlassBackendWarning
from cutlass_backend.kernels import Plan, Range, registry
from cutlass_backend.runtime import dispatch
from cutlass_backend.standalone import folder
from tests.kernels import KERNELS
from tests.lowering.test_selection import ALONE
from tests.standalone.programs import manifest_of, raw

START_BUILDS = registry.start_builds


@pytest.fixture
def root(cpu, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTLASS_BACKEND_REPRO_DIR", str(tmp_path / "repros"))
    return tmp_path / "repros"


def operands(m):
    return torch.randn(m, 64).bfloat16(), torch.randn(32, 64).bfloat16().t()


def test_a_winner_gets_one_folder_with_its_tensors_and_the_tuners_time(root, monkeypatch, tmp_path):
    monkeypatch.setenv("CUTLASS_BACKEND_REPRO_TENSORS", "1")
    monkeypatch.setattr(registry, "start_builds", START_BUILDS)
    layer, x = nn.Linear(128, 64, dtype=torch.bfloat16), torch.randn(24, 128).bfloat16()
    cutlass_backend.quantize_(layer, "int8")
    with torch.no_grad():
        compiled = torch.compile(layer, options=ALONE, fullgraph=True)
        out, _ = compiled(x), compiled(-x)

    (written,) = root.iterdir()
    manifest = manifest_of(written)
    assert written.name == f"{manifest['name']}-24x64x128"
    assert (manifest["tuner"]["us"], manifest["gpu"], manifest["versions"]["torch"]) == (1, "CPU", torch.__version__)
    assert [(written / f"tensors/{name}.bin").read_bytes() for name in ("a", "out")] == [raw(x), raw(out)]

    cutlass_backend.repro(manifest["name"], tmp_path / "by name")
    assert manifest_of(tmp_path / "by name")["problem"] == manifest["problem"]


def test_every_range_gets_a_folder_and_earlier_ones_stay(root, monkeypatch):
    monkeypatch.setattr(folder, "write", lambda case, directory, **_: written.append(case) or directory / "repro")
    small, large = (cutlass_backend.candidates(KERNELS[0].spec, m, 4096, 4096)[0] for m in (8, 4096))
    (root / f"{small.name}-5x32x64").mkdir(parents=True)
    written, run = [], dispatch.bind(Plan(small.spec, (Range(8, small), Range(64, large))).dumps())
    for m in (5, 6, 100, 7):
        run(*operands(m), out=torch.empty(m, 32, dtype=torch.bfloat16))
    assert [(case.kernel, case.problem.m) for case in written] == [(small, 5), (large, 64), (large, 100)]
    assert not any(tensor.write for case in written for tensor in case.tensors)
    assert (root / f"{small.name}-5x32x64-2").is_dir()


def test_the_folder_is_written_before_a_launch_that_fails(root, monkeypatch):
    monkeypatch.setattr(folder, "write", lambda case, directory, **_: written.append(case) or directory / "repro")
    monkeypatch.setattr(dispatch, "Launcher", lambda *_: lambda *_, out: 1 / 0)
    written = []
    with pytest.raises(ZeroDivisionError):
        dispatch.bind(Plan.single(KERNELS[0]).dumps())(*operands(4), out=torch.empty(4, 32, dtype=torch.bfloat16))
    assert len(written) == 1


def test_a_folder_that_cannot_be_written_does_not_stop_the_model(root):
    root.touch()
    (a, b), out = operands(4), torch.empty(4, 32, dtype=torch.bfloat16)
    with pytest.warns(CutlassBackendWarning, match="a repro was not written"):
        dispatch.bind(Plan.single(KERNELS[0]).dumps())(a, b, out=out)
    torch.testing.assert_close(out, a @ b)


def test_a_call_that_aten_takes_is_not_recorded(root, monkeypatch):
    monkeypatch.setattr(folder, "write", lambda case, directory, **_: directory / "repro")
    run, (a, b) = dispatch.bind(Plan.single(KERNELS[0]).dumps()), operands(4)
    with pytest.warns(CutlassBackendWarning, match="ATen runs"):
        run(torch.randn(257).bfloat16()[1:].view(4, 64), b, out=a.new_empty(4, 32))
    assert not any(root.iterdir())
    run(a, b, out=a.new_empty(4, 32))
    assert len(list(root.iterdir())) == 1
