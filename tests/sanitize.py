"""Runs the listed kernels on ragged problems under compute-sanitizer. `scripts/sanitize` calls this."""

import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import click
import torch

from cutlass_backend.cli.common import require_gpu
from cutlass_backend.errors import CutlassBackendError
from cutlass_backend.kernels import Kernel, registry
from cutlass_backend.kernels.kernel import NAME_PREFIX
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.launcher import Launcher
from cutlass_backend.runtime.operands import empty_output
from cutlass_backend.spec import Arch, Family, GemmSpec, Gpu, Problem, WeightType
from tests.gpu.checks import assert_right, unrounded_operands
from tests.gpu.ragged import IN_WHOLE_VECTORS, RAGGED, would_be_offered
from tests.gpu.suite import LISTED, ROUND
from tests.kernels import MIXED_KERNELS, SCALED
from tests.supported import fitted

FP8_PARTIAL_TILES = Problem(8352, 1536, 4096)
_TOP_FP8 = registry.candidates(
    GemmSpec("bf16", operands="fp8", epilogue=SCALED), FP8_PARTIAL_TILES, Gpu(), 2, family=Family.LEAN
)
KERNELS = {kernel.name: kernel for kernel in LISTED + _TOP_FP8}
CONTROL = MIXED_KERNELS[-1]  # for the deliberate overrun; any GPU runs it
_FINDING = 86
_MOST_RACECHECKED_OUTPUTS = 2**17  # the tool follows every access to shared memory on the host
_COMMON_FLAGS = [
    f"--kernel-name=kns={NAME_PREFIX}",
    "--kernel-name=kns=cutlass_backend_rmsnorm",
    f"--error-exitcode={_FINDING}",
    "--target-processes=application-only",
    "--launch-timeout=0",  # importing torch can take longer than the tool's default
    "--max-connections=128",
]
_TOOL_FLAGS = {
    # On Hopper, an sm80 kernel's cubin is refused before its PTX is loaded, which counts as an API error.
    "memcheck": ["--report-api-errors=no", "--padding=4096"],
    "racecheck": [],
}


def problems_for(kernel: Kernel, tool: str) -> list[Problem]:
    spec, problems = kernel.spec, RAGGED + (IN_WHOLE_VECTORS if kernel.family is Family.STOCK else [])
    if tool == "racecheck":
        # These kernels copy metadata by `cp.async.bulk` without a tensor map, on which racecheck gives false reports.
        if spec.sparse and (kernel.family, kernel.arch) == (Family.LEAN, Arch.SM90):
            return []
        problems = [x for x in problems if x.m * x.n <= _MOST_RACECHECKED_OUTPUTS]
    elif spec.operands is WeightType.FP8 and spec.epilogue.inputs:
        problems = [*problems, FP8_PARTIAL_TILES]
    return [x for x in (fitted(spec, problem) for problem in problems) if would_be_offered(kernel, x)]


def launch(tool: str, names: list[str], device: str = "cuda") -> None:
    """Runs under the tool, which does not share a process with the profiler. Right values show that a kernel ran."""
    for kernel in (KERNELS[name] for name in names):
        for problem in problems_for(kernel, tool):
            print(f"running {kernel.name} at {problem}", flush=True)
            operands = unrounded_operands(kernel, problem, device)
            out = empty_output(kernel.spec, problem, device).fill_(-1)
            Launcher(kernel, out.get_device())(*operands, out=out)
            assert_right(kernel, operands, out)
            print("right", flush=True)


def overrun() -> None:
    """Writes one row past an allocation."""
    problem = Problem(3, 256, 128)
    operands = unrounded_operands(CONTROL, problem)
    out = empty_output(CONTROL.spec, problem, torch.device("cuda"))
    out.untyped_storage().resize_(out[:-1].nbytes)
    Launcher(CONTROL, out.get_device())(*operands, out=out)
    torch.cuda.synchronize()


class Job(NamedTuple):
    title: str
    tool: str
    call: str
    launches: int  # zero for the control, a deliberate overrun that the tool must catch

    def run(self, logs: Path, seconds: int) -> str | None:
        """What went wrong, if anything did."""
        log = logs / f"{self.title}.log"
        command = ["compute-sanitizer", f"--tool={self.tool}", *_COMMON_FLAGS, *_TOOL_FLAGS[self.tool]]
        command += [sys.executable, "-c", f"from tests import sanitize; sanitize.{self.call}"]
        environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        with log.open("w") as file:
            child = subprocess.Popen(command, stdout=file, stderr=file, env=environment, start_new_session=True)
        try:
            status = child.wait(seconds)
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            child.wait()
            return f"it did not end within {seconds} s"
        return self._judge(status, log.read_text(errors="replace"))

    def _judge(self, status: int, text: str) -> str | None:
        if not self.launches:
            return None if "Invalid __global__ write" in text else "the tool missed a write out of bounds"
        summary = re.search(r"(?:ERROR|RACECHECK) SUMMARY: ((\d+) .*)", text)
        if summary and int(summary[2]):
            return summary[1]
        if status or not summary:
            return f"it ended with status {status}" + " and no summary" * (not summary)
        right = text.splitlines().count("right")
        return None if right == self.launches else f"only {right} of {self.launches} launches ran"


def jobs_for(kernels: list[Kernel], tool: str, count: int) -> list[Job]:
    able = [kernel for kernel in kernels if problems_for(kernel, tool)]
    jobs = []
    for index in range(min(count, len(able))):
        share = able[index::count]
        call, launches = f"launch({tool!r}, {[x.name for x in share]})", sum(len(problems_for(x, tool)) for x in share)
        jobs.append(Job(f"{tool}-{index}", tool, call, launches))
    return jobs


def runnable_kernels() -> list[Kernel]:
    require_gpu()
    gpu = gpu_of(torch.device("cuda"))
    kernels = [x for x in KERNELS.values() if x.arch in (Arch.SM80, gpu.arch)]
    return [x for x in kernels if x.can_run(ROUND, gpu)]


@click.command()
@click.option("--tool", "tools", type=click.Choice(list(_TOOL_FLAGS)), multiple=True, help="Both by default.")
@click.option("-k", "pattern", default="", help="Only kernels that have this in their name.")
@click.option("--jobs", type=click.IntRange(1, 64), default=8, show_default=True, help="Processes at once.")
@click.option("--timeout", type=click.IntRange(1), default=240, show_default=True, help="Seconds for each.")
@click.option("--logs", type=click.Path(file_okay=False, path_type=Path), default="build/sanitize", show_default=True)
def main(tools: tuple[str, ...], pattern: str, jobs: int, timeout: int, logs: Path) -> None:
    """Exits with 1 on any finding, wrong value or timeout, and if no kernel ran."""
    if not shutil.which("compute-sanitizer"):
        raise click.ClickException("compute-sanitizer is not on PATH. It comes with the CUDA toolkit.")
    try:
        kernels = [kernel for kernel in runnable_kernels() if pattern in kernel.name]
        planned = [job for tool in tools or _TOOL_FLAGS for job in jobs_for(kernels, tool, jobs)]
        if not planned:
            raise click.ClickException(f"no kernel with {pattern!r} in its name suits this GPU and tool")
        click.echo(f"building {len(kernels)} kernels")
        for build in registry.start_builds([*kernels, CONTROL]).values():
            build.result()
    except CutlassBackendError as error:
        registry.cancel_builds()
        raise click.ClickException(str(error)) from error

    logs.mkdir(parents=True, exist_ok=True)
    planned.insert(0, Job("control", "memcheck", "overrun()", 0))
    failures = 0
    with ThreadPoolExecutor(jobs) as pool:
        for job, flaw in zip(planned, pool.map(lambda job: job.run(logs, timeout), planned), strict=True):
            success = f"{job.launches} launches are clean" if job.launches else "the planted overrun was caught"
            click.echo(f"{job.title}: " + (f"FAILED, {flaw}; see {logs / job.title}.log" if flaw else success))
            failures += bool(flaw)
    if failures:
        raise click.ClickException(f"{failures} of {len(planned)} jobs failed")
    click.echo(f"no findings in {sum(job.launches for job in planned)} launches of {len(kernels)} kernels")


if __name__ == "__main__":
    main()
