"""The method of every section: check each result first, then time CUDA graphs over weights that overflow L2."""

import os
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime, timezone
from functools import partial
from importlib import metadata
from statistics import geometric_mean
from types import FunctionType
from typing import Any, TypeVar

import torch

from cutlass_backend import settings
from cutlass_backend.autotune import measurement, timer
from cutlass_backend.autotune.records import toolchain
from cutlass_backend.bench.recipes import DEVICE
from cutlass_backend.bench.report import Options
from cutlass_backend.bench.results import Figure, Time
from cutlass_backend.errors import MismatchError, UnsupportedError
from cutlass_backend.inductor.backend import backend
from cutlass_backend.jit import locate
from cutlass_backend.kernels import Kernel, registry
from cutlass_backend.kernels.kernel import NAME_PREFIX
from cutlass_backend.runtime.device import gpu_of, index_of
from cutlass_backend.runtime.launcher import Launcher
from cutlass_backend.runtime.operands import RandomOperands, torch_dtype
from cutlass_backend.runtime.reference import Reference
from cutlass_backend.spec import GemmSpec, Problem

T = TypeVar("T")
Matmul = Callable[..., torch.Tensor]  # takes the activations, then the weight's tensors
Timed = dict[str, timer.Timed]  # by name, a function and the copies of the weight that it is called on in turn
Candidates = dict[tuple[Problem, T], list[Kernel]]  # the kernels to autotune among, by size and a section's own label

QUIET: dict[str, Any] = {"autotune_num_choices_displayed": 0, "max_autotune_report_choices_stats": False}
_REPORTED_PACKAGES = ("triton", "transformers", "timm")


# Checking and timing


class Case:
    """Random operands for one GEMM, and their float64 reference."""

    def __init__(self, problem: Problem, spec: GemmSpec) -> None:
        self.a, *self.weight = RandomOperands(spec, DEVICE)(problem)
        self._reference = Reference(spec, self.a, *self.weight)
        self.problem, self.dtype = problem, torch_dtype(spec.out_dtype)

    def checked(self, matmuls: dict[str, Matmul], repacked: timer.Weight | None = None) -> Timed:
        """Checks each matmul's result, and readies it for timing. `repacked` is the weight in a layout of theirs."""
        weight = repacked or self.weight
        for name, matmul in matmuls.items():
            poison_next((self.problem.batches, *self.problem[:2]), self.dtype)
            self._reference.check(name, matmul(self.a, *weight))
        copies = timer.weight_copies(weight, self.problem.m)
        return {name: (partial(matmul, self.a), copies) for name, matmul in matmuls.items()}


def poison_next(size: Sequence[int], dtype: torch.dtype) -> None:
    """Fills and frees the memory that the next output of that size will get. All bits set is NaN in any float."""
    torch.empty(size, dtype=dtype, device=DEVICE).view(torch.uint8).fill_(255)


def refusal_of(call: Callable[[], object]) -> str | None:
    """The error with which one of torch's ops rejects its arguments, or None if it runs."""
    try:
        call()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        return str(error).partition("\n")[0]
    return None


def check_model(ours: torch.Tensor, eager: torch.Tensor, exact: torch.Tensor) -> tuple[float, float]:
    """The relative errors of a compiled model and of eager. Raises MismatchError if ours is clearly the larger."""
    our_error, eager_error = (float((x.double() - exact).norm() / exact.norm()) for x in (ours, eager))
    if not our_error <= 1.5 * eager_error:
        raise MismatchError(f"the compiled model's error is {our_error:.1e}, where eager's is {eager_error:.1e}")
    return our_error, eager_error


def median_us(timed: Timed, options: Options) -> dict[str, Time]:
    return dict(zip(timed, map(Time.of, timer.time_rounds(list(timed.values()), options.rounds)), strict=True))


# Our kernels, without torch.compile


def candidates(specs: Mapping[tuple[Problem, T], GemmSpec]) -> Candidates[T]:
    return {key: registry.candidates(spec, key[0], gpu_of(DEVICE)) for key, spec in specs.items()}


def build_all(kernels: Sequence[Kernel], options: Options) -> None:
    """Waits for every build, so that no compiler runs while anything is timed."""
    builds = registry.start_builds(kernels)
    for done, build in enumerate(builds.values()):
        options.announce(f"building kernel {done + 1} of {len(builds)}")
        build.result()


def autotune(choices: Candidates[T], options: Options) -> Iterator[tuple[Problem, T, Kernel]]:
    """Builds every candidate, then tunes each problem as it is asked for, and yields its label and its winner."""
    build_all([kernel for kernels in choices.values() for kernel in kernels], options)
    for (problem, label), kernels in choices.items():
        yield problem, label, winner(problem, kernels, options)


def winners(spec: GemmSpec, options: Options) -> Iterator[tuple[Problem, Kernel]]:
    """The autotuner's pick for each of the user's problems."""
    choices = candidates({(problem, None): spec for problem in options.problems})
    return ((problem, kernel) for problem, _, kernel in autotune(choices, options))


def winner(problem: Problem, kernels: Sequence[Kernel], options: Options) -> Kernel:
    options.announce(f"timing {problem}")
    if best := measurement.winner(measurement.measure(kernels[0].spec, problem, kernels, DEVICE)):
        return best
    raise UnsupportedError(f"none of our kernels ran at {problem}")


def launching(kernel: Kernel, pdl: bool | None = None) -> Matmul:
    """A function that allocates an output and launches the kernel, as an op of torch's would."""
    launcher = Launcher(kernel, index_of(DEVICE), pdl=pdl)

    def matmul(a: torch.Tensor, b: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        out = a.new_empty(*a.shape[:-1], b.shape[-1], dtype=torch_dtype(kernel.spec.out_dtype))
        launcher(a, b, *others, out=out)
        return out

    return matmul


# Compiling


def max_autotune(function: Callable[..., T], backends: str = "ATEN,TRITON") -> Callable[..., T]:
    """Compiles without Inductor's CUDA graphs, since the timer captures its own."""
    mode = torch._inductor.list_mode_options("max-autotune-no-cudagraphs")
    return with_defaults(function, options={**mode, **QUIET, "max_autotune_gemm_backends": backends})


def with_our_backend(function: Callable[..., T]) -> Callable[..., T]:
    return with_defaults(function, backend=backend, options=QUIET)


def with_defaults(function: Callable[..., T], **overrides: Any) -> Callable[..., T]:
    """Compiles a copy of the function, since Dynamo shares graphs, and counts recompiles, by code object."""
    fresh = FunctionType(function.__code__.replace(), function.__globals__)
    return torch.compile(fresh, dynamic=False, **overrides)


# Reporting


def kernel_figure(op: str, problem: Problem, kernel: Kernel, ours: Time, **baselines: Time) -> Figure:
    name = kernel.name.removeprefix(NAME_PREFIX)
    return Figure.against(baselines, ours, op=op, work=problem, dtype=kernel.spec.dtype, kernel=name)


def describe_speedups(label: str, speedups: Sequence[float]) -> str:
    return f"{label}: geometric mean {geometric_mean(speedups):.3f}x, worst {min(speedups):.3f}x"


def environment(gpu: str, rounds: int) -> dict[str, Any]:
    """The machine, versions and settings that are stored with each figure."""
    installed = {name: found.version for name in _REPORTED_PACKAGES for found in metadata.distributions(name=name)}
    return {
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "gpu": gpu,
        "driver": locate.machine().driver,
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        "torch_cuda": torch.version.cuda,
        **toolchain(),
        **installed,
        "rounds": rounds,
        "pdl": settings.pdl(),
        "candidates": settings.candidates(),
    }
