import shutil
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from cutlass_backend.jit import locate
from cutlass_backend.kernels import registry
from cutlass_backend.standalone import folder, manifest, runner
from tests.standalone import programs


@pytest.fixture(scope="session")
def fakes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fakes")
    for source, library in [("fake_driver.c", "libcuda.so.580.1"), ("fake_kernel.c", "kernel.so")]:
        flags = ["-shared", "-fPIC", "-w", *locate.include_flags()]
        subprocess.run(
            [*locate.c_compiler(), Path(__file__).with_name(source), "-o", directory / library, *flags], check=True
        )
    (directory / "libcuda.so.1").symlink_to("libcuda.so.580.1")
    return directory


@dataclass
class FakeGpu:
    """The real program, over a driver that uses host memory and a kernel that gives the answer it is told to."""

    fakes: Path
    folder: Path

    def install(self, case):
        shutil.copy(runner.build(), self.folder)
        shutil.copy(self.fakes / "kernel.so", self.folder)
        (self.folder / manifest.FILE).write_text(manifest.dumps(manifest.describe(case, registry.render(case.kernel))))
        folder.add_operands(case, self.folder)

    def answer(self, out, operands=(), stores=0):
        """The last few operands are stored too."""
        written = [(-1, out), *list(enumerate(operands))[len(operands) - stores :]]
        records = (struct.pack("qqq", index, x.element_size(), x.shape[-1]) + programs.raw(x) for index, x in written)
        (self.folder / "answer").write_bytes(b"".join(records))

    def run(self, *options, **variables):
        variables |= {"LD_LIBRARY_PATH": self.fakes, "FAKE_ANSWER": self.folder / "answer"}
        return programs.run(self.folder / "repro", *options, **variables)


@pytest.fixture
def fake_gpu(fakes, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "CPU")
    return FakeGpu(fakes, tmp_path)
