"""The real worker, over the fake driver, with kernels that compute on the host."""

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch

import cutlass_backend as cb
from cutlass_backend import settings
from cutlass_backend.jit import command, locate
from cutlass_backend.jit.build import NvrtcSources
from cutlass_backend.kernels import registry
from cutlass_backend.runtime import validation
from cutlass_backend.spec import Problem
from cutlass_backend.spec.ops import usual_spec
from cutlass_backend.standalone import runner, worker
from tests.standalone.conftest import fake_gpu, fakes  # noqa: F401

SPEC, PROBLEM, CPU = usual_spec("dense", "bf16", bias=True), Problem(70, 40, 24), torch.device("cpu")


class HostSources(NvrtcSources):
    def compile(self, directory):
        for name in self.products[:-1]:
            (directory / name).touch()
        line = [*locate.c_compiler(), "launcher.c", "-o", command.LIBRARY, "-shared", "-fPIC", *locate.include_flags()]
        command.run(line, directory)


@dataclass
class Machine:
    log: Path
    gpu: str = "Fake GPU"
    faults: dict = field(default_factory=dict)

    def kernels(self, *faults):
        """The best for the problem, each with a fault or None."""
        kernels = cb.candidates(SPEC, *PROBLEM[:3])[: len(faults)]
        self.faults.update(zip(kernels, faults, strict=True))
        return kernels

    def render(self, kernel):
        fault = self.faults.get(kernel) or ""
        head = (
            "#error it is broken\n" if fault == "build" else f'#define FAULT "{fault}"\n#define NAME "{kernel.name}"\n'
        )
        return HostSources("", head + Path(__file__).with_name("host_kernel.c").read_text(), "sm_90a")

    def launches(self):
        """Those since the last call, as (pid, name)."""
        lines = self.log.read_text().splitlines()
        self.log.write_text("")
        return [(int(pid), name) for pid, name in map(str.split, lines)]

    def ran_here(self):
        return {name for pid, name in self.launches() if pid == os.getpid()}


def validated(kernels, problem=PROBLEM):
    return validation.validated(kernels, problem, CPU)


@pytest.fixture
def machine(fakes, tmp_path, monkeypatch):  # noqa: F811
    state = Machine(tmp_path / "launches")
    state.log.touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(fakes))
    for program in (runner.build_worker(), runner.build()):  # the cache is empty but for these, which take seconds
        shutil.copytree(program.parent, tmp_path / "cache" / program.parent.relative_to(settings.cache_dir()))
    monkeypatch.setenv("CUTLASS_BACKEND_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CUTLASS_BACKEND_STALL_SECONDS", "1")
    monkeypatch.setenv("LAUNCH_LOG", str(state.log))
    monkeypatch.setattr(registry, "render", state.render)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: state.gpu)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    yield state
    worker.of(0).stop()
    worker._workers.clear()
