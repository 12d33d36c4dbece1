"""`cutlass-backend warm` on a machine without a GPU."""

import re

import pytest

from cutlass_backend import candidates
from cutlass_backend.errors import BuildError
from cutlass_backend.kernels import registry
from cutlass_backend.spec.ops import usual_spec
from cutlass_backend.spec.tags import DType
from cutlass_backend.standalone import runner
from tests.test_cli import cli  # noqa: F401


@pytest.fixture
def warm(cli, monkeypatch, tmp_path):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUTLASS_BACKEND_CANDIDATES", "2")
    return lambda options: cli(f"warm {options}")


@pytest.mark.slow
def test_without_a_gpu_it_builds_and_says_so(warm, monkeypatch):
    monkeypatch.setenv("CUTLASS_BACKEND_CANDIDATES", "1")
    status, out, err = warm("--op int4 --shape 16x512x3584 --bias --arch SM_90")
    assert status == 0
    count = re.search("([0-9]+) sm90 kernels in", out)[1]
    assert "only built, not validated or tuned, because torch" in out
    assert f"built {count} of {count}" in err
    assert all(map(registry.find, candidates(usual_spec("int4", DType.BF16, bias=True), 16, 512, 3584)))


def test_a_failed_build_does_not_stop_the_others(warm, monkeypatch):
    tried = []

    def build(kernel):
        tried.append(kernel)
        if kernel == tried[0]:
            raise BuildError("the compiler said no")

    monkeypatch.setattr(registry, "build", build)
    monkeypatch.setattr(runner, "build_worker", str)
    status, _, err = warm("--shape 16x512x512")
    assert status == 1
    assert len(tried) > 2
    assert err.endswith(f"1 of {len(tried)} kernels were not built: the compiler said no\n")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "Give a --shape"),
        ("--shape 16x512", "not three positive sizes"),
        ("--shape 16x64x64x4", "from a recorded run"),
        ("--shape 16x64x64 --activations fp8", "needs --op fp8"),
        ("missing.jsonl", "does not exist"),
        ("empty.jsonl", "holds no GEMMs"),
        ("empty.jsonl --bias", "--bias describes a --shape"),
        ("--shape 16x64x64 --write-pins empty.jsonl", "needs a new file"),
        ("--shape 16x64x64 --write-pins pins.txt", "needs a GPU"),
    ],
)
def test_wrong_usage_gets_one_line(warm, tmp_path, options, cause):
    (tmp_path / "empty.jsonl").touch()
    status, out, err = warm(options)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err
