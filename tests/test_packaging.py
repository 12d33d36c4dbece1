import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parent.parent


def python(*arguments, **how):
    return subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True, **how).stdout


@pytest.fixture(scope="module")
def unpacked_wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    ignore = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist")
    source = shutil.copytree(CHECKOUT, directory / "source", symlinks=True, ignore=ignore)
    python("-c", f"from setuptools import build_meta; build_meta.build_wheel({str(directory)!r})", cwd=source)
    with zipfile.ZipFile(next(directory.glob("*.whl"))) as wheel:
        wheel.extractall(directory / "site")
    return directory / "site"


def files_under(root):
    walk = os.walk(root / "cutlass_backend", followlinks=True)
    return {Path(parent, name).relative_to(root) for parent, _, names in walk for name in names if ".pyc" not in name}


def test_the_wheel_holds_every_file_and_works_outside_the_checkout(unpacked_wheel, tmp_path, empty_cache):
    assert files_under(unpacked_wheel) == files_under(CHECKOUT)

    how = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": f"{unpacked_wheel}:{os.getenv('PYTHONPATH', '')}"}}
    library = Path(python("-m", "cutlass_backend", "build", "--shape", "64x64x64", **how).strip())
    assert f"-I{unpacked_wheel}/cutlass_backend/templates " in (library.parent / "build.log").read_text()

    lookup = "import torch._dynamo as d; print(type(d.lookup_backend('cutlass')).__module__)"
    assert python("-c", lookup, **how) == "cutlass_backend.inductor.backend\n"


def test_importing_is_inert(empty_cache):
    script = """
import sys, cutlass_backend
assert "torch" not in sys.modules
import torch._inductor.compile_fx
assert not torch.cuda.is_initialized()
print(torch._inductor.compile_fx.compile_fx.__wrapped__.__name__, "cutlass_backend.kernels.registry" in sys.modules)
"""
    assert python("-c", script) == "compile_fx False\n"
    assert not empty_cache.exists()
