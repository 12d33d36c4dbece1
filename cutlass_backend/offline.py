"""The public functions that need neither torch nor a GPU."""

from pathlib import Path

from cutlass_backend.errors import require_type
from cutlass_backend.kernels import Kernel, registry
from cutlass_backend.spec import Arch, Family, GemmSpec, Gpu
from cutlass_backend.spec.shapes import as_problem


def candidates(
    spec: GemmSpec, m: int, n: int, k: int, *, groups: int = 1, arch: str = "sm90", family: str | None = None
) -> list[Kernel]:
    """The kernels that the autotuner would time at this size on an H100, or one family's, best first.

    Those for "sm80" are ranked for an A100, among the kernels that also fit sm86 and sm89. Those for "sm100"
    are ranked for a B200, and those for "sm120" for an RTX 5090.
    For a grouped spec, `m` counts the rows of all `groups`.
    """
    require_type("spec", spec, GemmSpec)
    return registry.candidates(
        spec, as_problem((m, n, k, groups)), Gpu.portable(Arch(arch)), family=None if family is None else Family(family)
    )


def render(kernel: Kernel) -> dict[str, str]:
    """The kernel's source files, by name."""
    require_type("kernel", kernel, Kernel)
    return registry.render(kernel).files


def build(kernel: Kernel) -> Path:
    """The kernel's shared library, compiled now unless it is cached."""
    require_type("kernel", kernel, Kernel)
    return registry.build(kernel)
