"""scripts/sanitize, over a stand-in for compute-sanitizer."""

import os

import pytest
from click.testing import CliRunner

from cutlass_backend.kernels import registry
from tests import host_side, sanitize
from tests.kernels import KERNELS

KERNEL = KERNELS[0]
RIGHT = f"yes right | head -{len(sanitize.problems_for(KERNEL, 'memcheck'))}"
CAUGHT, CLEAN = "echo Invalid __global__ write of size 2", "echo ERROR SUMMARY: 0 errors"


@pytest.fixture
def run_with(tmp_path, monkeypatch):
    """Takes what the tool does for the control, and what it does otherwise."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(sanitize, "runnable_kernels", lambda: [KERNEL])
    monkeypatch.setattr(registry, "start_builds", lambda _: {})

    def run(control, otherwise, *options):
        tool = tmp_path / "compute-sanitizer"
        cases = f'case "$*" in *overrun*) {control};; *) {otherwise};; esac'
        tool.write_text(f'#!/bin/sh\n[ "$PYTORCH_NO_CUDA_MEMORY_CACHING" = 1 ] || exit 1\n{cases}\n')
        tool.chmod(0o755)
        result = CliRunner().invoke(sanitize.main, ["--tool=memcheck", f"--logs={tmp_path}", *options])
        return result.exit_code, result.output

    return run


def test_a_clean_run_counts_its_launches(run_with):
    status, output = run_with(CAUGHT, f"{RIGHT}; {CLEAN}")
    assert (status, output.splitlines()[-1]) == (0, "no findings in 9 launches of 1 kernels")


@pytest.mark.parametrize(
    ("control", "otherwise", "options", "cause"),
    [
        (CAUGHT, f"{RIGHT}; echo ERROR SUMMARY: 2 errors", [], "2 errors"),
        (CAUGHT, f"{RIGHT}; echo 'RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)'", [], "1 hazard"),
        (CAUGHT, f"{RIGHT}; {CLEAN}; exit 1", [], "status 1"),
        (CAUGHT, RIGHT, [], "no summary"),
        (CAUGHT, CLEAN, [], "only 0 of 9 launches ran"),
        (CAUGHT, "sleep 60", ["--timeout=1"], "did not end within 1 s"),
        (CAUGHT, CLEAN, ["-k", "nothing"], "no kernel with 'nothing' in its name"),
        (CLEAN, f"{RIGHT}; {CLEAN}", [], "missed a write out of bounds"),
    ],
)
def test_anything_else_fails(run_with, control, otherwise, options, cause):
    status, output = run_with(control, otherwise, *options)
    assert status == 1
    assert cause in output


def test_both_tools_see_each_family_on_each_arch_and_memcheck_sees_partial_fp8_tiles():
    def checked(tool):
        return {
            (x.family, x.arch, problem) for x in sanitize.KERNELS.values() for problem in sanitize.problems_for(x, tool)
        }

    assert all(len(sanitize.problems_for(kernel, "memcheck")) >= 4 for kernel in sanitize.KERNELS.values())
    assert [len({x[:2] for x in checked(tool)}) for tool in ("memcheck", "racecheck")] == [4, 4]
    assert {x[0] for x in checked("memcheck") if x[2] == sanitize.FP8_PARTIAL_TILES} == {"lean", "stock"}


def test_a_job_says_right_once_for_each_launch(monkeypatch, capsys):
    host_side.install(monkeypatch)
    monkeypatch.setattr(sanitize, "RAGGED", sanitize.RAGGED[:3])
    (job,) = sanitize.jobs_for([KERNEL], "racecheck", 8)
    sanitize.launch(job.tool, [KERNEL.name], "cpu")
    assert capsys.readouterr().out.splitlines().count("right") == job.launches == 3
