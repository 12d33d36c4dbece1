"""CUTLASS's own GEMMs, built by nvcc: 2.x kernels on sm80, and `CollectiveBuilder` kernels on sm90."""

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.jit.build import NvccSources
from cutlass_backend.kernels.kernel import Config, Kernel
from cutlass_backend.kernels.stock import sm80, sm90
from cutlass_backend.spec import Arch, GemmSpec, Gpu, Problem

_ARCHS = {Arch.SM80: sm80, Arch.SM90: sm90}


def check(spec: GemmSpec, problem: Problem, arch: Arch) -> None:
    _check_spec(spec, arch)
    _ARCHS[arch].check_problem(spec, problem)


def candidates(spec: GemmSpec, problem: Problem, gpu: Gpu, count: int) -> list[Config]:
    return list(_ARCHS[gpu.arch].candidates(spec, problem, gpu, count))


def suits(kernel: Kernel, problem: Problem, gpu: Gpu) -> bool:
    """Whether a kernel that was picked for another problem can run this one."""
    return bool(_ARCHS[kernel.arch].suits(kernel.spec, kernel.config, problem, gpu))


def estimate_us(spec: GemmSpec, config: Config, problem: Problem, gpu: Gpu) -> float:
    return float(_ARCHS[config.ARCH or gpu.arch].estimate_us(spec, config, problem, gpu))


def render(kernel: Kernel) -> NvccSources:
    arch = _ARCHS[kernel.arch]
    _check_spec(kernel.spec, kernel.arch)
    if obstacle := arch.config_obstacle(kernel.spec, kernel.config):
        raise UnsupportedError(f"{kernel.name}: {obstacle}")
    return NvccSources(arch.render(kernel), arch.TARGET)


def _check_spec(spec: GemmSpec, arch: Arch) -> None:
    if feature := spec.hopper_feature:
        raise UnsupportedError(f"only lean kernels for sm90 take {feature}")
    _ARCHS[arch].check_spec(spec)
