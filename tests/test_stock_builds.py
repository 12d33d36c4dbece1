"""Real builds by nvcc: one stock kernel for each arch, and with `--all-kernels` one of each kind."""

import re
import subprocess

import pytest

import cutlass_backend
from cutlass_backend.runtime.launcher import Library, Status, args_format
from cutlass_backend.spec import Family
from tests.builds import each_of
from tests.standalone.programs import dynamic_section, run
from tests.stock import needs_nvcc
from tests.stock_sm80_kernels import STOCK_SM80_KERNELS
from tests.stock_sm90_kernels import ONE_OF_EACH_KIND, STOCK_SM90_KERNELS
from tests.supported import ALIGNED, op_kernels

pytestmark = [needs_nvcc, pytest.mark.slow]
REBUILT = STOCK_SM80_KERNELS[2]


def test_the_listed_kernels_cover_every_op_that_the_family_has():
    def kinds(kernels):
        return {(x.arch, x.spec.sparse, bool(x.spec.weights), x.spec.operands) for x in kernels}

    assert kinds(op_kernels(Family.STOCK, ALIGNED)) <= kinds(STOCK_SM80_KERNELS + STOCK_SM90_KERNELS)


@each_of(ONE_OF_EACH_KIND + STOCK_SM80_KERNELS[:3], by_default=[ONE_OF_EACH_KIND[0], REBUILT])
def test_it_builds_cleanly_and_has_only_the_c_interface(kernel):
    path = cutlass_backend.build(kernel)
    log = (path.parent / "build.log").read_text()
    assert f"Compiling entry function '{kernel.name}'" in log
    assert int(re.search(r"(\d+) bytes spill stores", log)[1]) <= 64
    assert "(C75" not in log

    listing = subprocess.check_output(["nm", "--dynamic", "--defined-only", "--format=just-symbols", path], text=True)
    assert set(listing.split()) == {f"cutlass_plugin_{x}" for x in ("load", "launch", "workspace_size", "last_error")}
    assert not any("cuda" in library for library in dynamic_section(path)[0])

    library, misaligned = Library(path), (4098, 256, 1)
    arguments = args_format(2).pack(64, 64, 256, 0, 0, 0, 0, 0, 16384, 64, 1, *misaligned, 8192, 1, 256)
    assert library.launch(arguments) == Status.UNSUPPORTED
    assert "16-byte boundary" in library.last_error()


def test_a_moved_folder_rebuilds_from_its_own_headers(tmp_path):
    kernel = REBUILT
    folder = cutlass_backend.repro(kernel.name, tmp_path / "first", shape=ALIGNED).parent.rename(tmp_path / "a b,c'd")
    assert "Nothing to be done" in subprocess.check_output(["make"], cwd=folder, text=True)
    (folder / "kernel.so").unlink()
    subprocess.run(["make"], cwd=folder, check=True)
    status, report = run(folder / "repro", CUDA_VISIBLE_DEVICES="")
    assert (status, report["kernel"]) == (4, kernel.name)
