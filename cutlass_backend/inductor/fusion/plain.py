"""The row in which our own kernel computes each head, and Inductor the tail."""

import json
from functools import cached_property
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import register_lowering

from cutlass_backend.autotune import jobs
from cutlass_backend.autotune.tuner import Tuner
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor.choices import KernelChoice
from cutlass_backend.inductor.fusion import heads
from cutlass_backend.inductor.fusion.placement import in_memory
from cutlass_backend.inductor.fusion.recipe import Recipe
from cutlass_backend.inductor.fusion.rivals import Rival
from cutlass_backend.inductor.site import Site
from cutlass_backend.kernels import Kernel
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.operands import torch_dtype
from cutlass_backend.spec import Arch, Gpu, Problem

torch.library.define("cutlass_backend::kernel_mm", "(Tensor[] operands, str kernel) -> Tensor")
kernel_mm = torch.ops.cutlass_backend.kernel_mm.default


def _fake(operands: list[torch.Tensor], kernel: str) -> torch.Tensor:
    (a, b, *_), spec = operands, Kernel.from_json(json.loads(kernel)).spec
    return a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=torch_dtype(spec.out_dtype))


def _lower(operands: list[Any], text: str) -> Any:
    (a, b, *_), kernel = operands, Kernel.from_json(json.loads(text))
    layout = ir.FixedLayout(a.get_device(), torch_dtype(kernel.spec.out_dtype), [*a.get_size()[:-1], b.get_size()[-1]])
    return KernelChoice(Site.of([*map(in_memory, operands)], layout, kernel.spec), kernel).output_node()


torch.library.register_fake(kernel_mm, _fake)
register_lowering(kernel_mm, type_promotion_kind=None)(_lower)


def candidates(recipe: Recipe, problem: Problem, gpu: Gpu) -> dict[Problem, Tuner]:
    """For the size of each head. There are none where the row could not win, or builds are slow."""
    has_tail = recipe.tail_dtype is not None and not recipe.is_bias
    if gpu.arch is not Arch.SM90 or not (has_tail or recipe.parts):
        return {}
    problems = [problem._replace(n=n) for n in recipe.spec.widths(problem.n)]
    try:
        tuners = {each: Tuner(jobs.Job(jobs.Way.UNFUSED, recipe.head, (each,)), gpu) for each in problems}
        return tuners if all(tuner.to_build for tuner in tuners.values()) else {}
    except UnsupportedError:
        return {}


def choices(site: Site, recipe: Recipe) -> list[Rival]:
    kernels = candidates(recipe, site.problem, gpu_of(site.device))
    for tuner in kernels.values():
        jobs.record(tuner.job)
    return [_Plain(site, recipe, kernels)] if kernels else []


class _Plain(Rival):
    runs_our_kernels = True

    def __init__(self, site: Site, recipe: Recipe, kernels: dict[Problem, Tuner]) -> None:
        super().__init__("plugin_unfused", site, recipe, self._run_head)
        self._candidates = kernels
        (self._spare,) = heads.ways(site, recipe.origin, recipe.head, compete=False).values()

    @cached_property
    def _winners(self) -> dict[int, Kernel | None]:
        """By N. They are checked and timed in a race of their own, which is remembered."""
        return {x.n: tuner.tune(self.site.device).outcomes[x.m].kernel for x, tuner in self._candidates.items()}

    def prepare(self) -> None:
        if None in self._winners.values():
            self._multiply = self._spare

    def trace(self) -> torch.fx.GraphModule:
        self.prepare()  # before tensors turn fake
        return super().trace()

    def to_callable(self) -> Any:
        run = super().to_callable()

        def checked(*inputs: Any, out: torch.Tensor) -> None:
            if None in self._winners.values():
                raise UnsupportedError("none of its kernels finished its race")
            run(*inputs, out=out)

        return checked

    def _run_head(self, *operands: torch.Tensor) -> torch.Tensor:
        is_alone = len(self._winners) == 1  # and only then can N be symbolic
        kernel = next(iter(self._winners.values())) if is_alone else self._winners[operands[1].shape[-1]]
        assert kernel
        result: torch.Tensor = kernel_mm(list(operands), json.dumps(kernel.to_json()))
        return result
