"""Times all the choices for a GEMM, whichever backend made them, by CUDA graph replay."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf, isfinite
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch._inductor.ir import ChoiceCaller
from torch._inductor.select_algorithm import AlgorithmSelectorCache, AutotuneArgs, ExternKernelCaller
from torch._inductor.virtualized import V

from cutlass_backend import log
from cutlass_backend.autotune import timer
from cutlass_backend.autotune.jobs import Way
from cutlass_backend.autotune.measurement import KernelMeasurement, Measurement
from cutlass_backend.autotune.records import Record
from cutlass_backend.autotune.tuner import Tuner
from cutlass_backend.inductor.choices import (
    BaseChoice,
    KernelChoice,
    LoweredGemm,
    PlanChoice,
    RangeChoice,
    in_tie_order,
    ir_hints,
    is_fallback,
)
from cutlass_backend.inductor.specs import job_for
from cutlass_backend.kernels import Kernel, Plan, registry
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.operands import RandomOperands, fill, size_of, torch_dtype
from cutlass_backend.runtime.validation import Checker
from cutlass_backend.spec import DType, SpecialType
from cutlass_backend.spec.tensors import stores_in, tensors_of, weight_places

Times = dict[ChoiceCaller, float]  # microseconds
Timings = dict[ChoiceCaller, float]  # milliseconds, as in Inductor
_recalled: WeakKeyDictionary[object, dict[Hashable, list[float]]] = WeakKeyDictionary()  # for a graph's equal layers


def time_choices(make_inputs: Callable[[], AutotuneArgs], choices: Sequence[ChoiceCaller]) -> Timings:
    ours = _first_of_ours(choices)
    if isinstance(ours, RangeChoice):
        us = _compare_means(ours, choices)
    elif not (us := _ChoiceMeasurement(ours.lowered, make_inputs).run_or_warn(choices)):
        lowered = ours.lowered
        tuner = Tuner(job_for(Way.STATIC, lowered.spec, [lowered.problem]), gpu_of(lowered.device))
        kernel = tuner.when_untimed(tuner.searches[lowered.problem.m], lowered.device)
        us = {x: _estimate_us(lowered) for x in choices if isinstance(x, KernelChoice) and x.kernel == kernel}
    return _in_ms(
        us if any(map(isfinite, us.values())) else {_aten_among(choices): _estimate_us(ours.lowered)}, choices
    )


def recall(choices: Sequence[ChoiceCaller]) -> Timings | None:
    """The timings of these choices from our tuning records, if the shape is static and they are there."""
    ours = _first_of_ours(choices)
    if not isinstance(ours, KernelChoice):
        return None
    measurement, recalled = _ChoiceMeasurement(ours.lowered), _recalled.setdefault(V.graph, {})
    key = measurement.problem, measurement.device, measurement.operands, *map(_label, choices)
    if key not in recalled and (us := measurement.recall(choices)):
        recalled[key] = list(_in_ms(us, choices).values())
    return dict(zip(choices, recalled[key], strict=True)) if key in recalled else None


def adopt(timings: Timings) -> None:
    """Records timings that came from Inductor's own cache, so that an export of our cache has them too."""
    choices = list(timings)
    ours = _first_of_ours(choices)
    if isinstance(ours, KernelChoice) and not _ChoiceMeasurement(ours.lowered).recall(choices):
        _ChoiceMeasurement(ours.lowered).remember({choice: 1000 * ms for choice, ms in timings.items()})


def _first_of_ours(choices: Sequence[ChoiceCaller]) -> PlanChoice:
    return next(choice for choice in choices if isinstance(choice, PlanChoice))


def _in_ms(us: Times, choices: Sequence[ChoiceCaller]) -> Timings:
    return {choice: us.get(choice, inf) / 1000 for choice in choices}


def _compare_means(ours: RangeChoice, choices: Sequence[ChoiceCaller]) -> Times:
    ours.description = str(ours.plan)
    theirs = ours.tuning.aten_mean_us if ours.lowered.aten_takes_any_m else inf
    us = {choice: ours.tuning.mean_us if choice is ours else theirs for choice in choices}
    if isfinite(us[ours]):
        _ChoiceMeasurement(ours.lowered).remember(us)  # only so that `repro` can find the choice by its name
    return {ours: _estimate_us(ours.lowered)} if ours.plan.kernels and not isfinite(us[ours]) else us


@dataclass
class _ChoiceMeasurement(Measurement[ChoiceCaller]):
    """Times the choices for a static shape, and keeps the times in our tuning records, which all ranks share.

    One record has every choice. A second has only our kernels and ATen, and is the one that `warm` can make.
    """

    lowered: LoweredGemm
    make_inputs: Callable[[], AutotuneArgs] | None = None

    def __post_init__(self) -> None:
        self.problem, self.device = self.lowered.problem, self.lowered.device
        self._of_kernels = KernelMeasurement(self.lowered.spec, self.problem, self.device, self.lowered.strides)

    @property
    def operands(self) -> str:
        inputs = self.lowered.inputs
        return ", ".join(f"{x.get_dtype()} {ir_hints(x.get_size())} by {ir_hints(x.get_stride())}" for x in inputs)

    def record(self, choices: Sequence[ChoiceCaller]) -> Record:
        return Record(self.problem, list(map(_label, choices)), self.device, self.operands)

    def kernel_of(self, choice: ChoiceCaller) -> Kernel | None:
        return choice.kernel if isinstance(choice, KernelChoice) else None

    def plans(self, choices: Iterable[ChoiceCaller]) -> dict[str, Plan]:
        return {choice.name: choice.plan for choice in choices if isinstance(choice, PlanChoice)}

    def prepare(self, choices: Sequence[ChoiceCaller]) -> None:
        for choice in choices:
            if isinstance(choice, BaseChoice):
                choice.prepare()

    def time(self, choices: Sequence[ChoiceCaller]) -> Times:
        assert self.make_inputs
        with torch.no_grad(), torch.cuda.device(self.device):
            return time_all(self.lowered, self.make_inputs(), choices)

    def recall(self, choices: Sequence[ChoiceCaller]) -> Times | None:
        if times := super().recall(choices := _competing(choices)):
            return times
        if not all(isinstance(x, KernelChoice) or type(x) is ExternKernelCaller for x in choices):
            return None
        known = self._of_kernels.recall(list(dict.fromkeys(map(self.kernel_of, choices)))) or {}
        return {x: known[self.kernel_of(x)] for x in choices if self.kernel_of(x) in known} or None

    def remember(self, times: Times) -> None:
        super().remember(times := {choice: times[choice] for choice in _competing(times)})
        simple = {self.kernel_of(x): time for x, time in times.items() if self.kernel_of(x) and time < inf}
        if simple and (atens := [time for choice, time in times.items() if _is_atens(choice) and time < inf]):
            simple[None] = min(atens)
        if simple and not self._of_kernels.recall(list(simple)):
            self._of_kernels.remember(simple)


def _competing(choices: Iterable[ChoiceCaller]) -> list[ChoiceCaller]:
    return in_tie_order(choice for choice in choices if not is_fallback(choice))


def _is_atens(choice: ChoiceCaller) -> bool:
    return not choice.runs_our_kernels if isinstance(choice, BaseChoice) else isinstance(choice, ExternKernelCaller)


def _label(choice: ChoiceCaller) -> str:
    """A name that is the same in every process. A template's own ends in a counter, and its hash has the device."""
    if isinstance(choice, ExternKernelCaller):
        return choice.name
    return f"{re.sub('_[0-9]+$', '', choice.name)} {choice.description}"


def _estimate_us(lowered: LoweredGemm) -> float:
    """The cost model's time, for a winner that was not timed. Inductor needs one to weigh fusions against."""
    gpu = gpu_of(lowered.device)
    return registry.estimate_us(registry.candidates(lowered.spec, lowered.problem, gpu)[0], lowered.problem, gpu)


def _aten_among(choices: Sequence[ChoiceCaller]) -> ChoiceCaller:
    atens = (
        choice for choice in choices if isinstance(choice, ExternKernelCaller) and not isinstance(choice, PlanChoice)
    )
    return next(atens, choices[0])


def time_all(lowered: LoweredGemm, arguments: AutotuneArgs, choices: Sequence[ChoiceCaller]) -> Times:
    inputs, out = arguments.extern.unpack()
    inputs = [
        x.view(node.get_dtype()) for x, node in zip(inputs, lowered.inputs, strict=True)
    ]  # 2.11 loses dtype views
    stores = stores_in(lowered.spec, tensors_of(lowered.spec, lowered.problem))
    inputs += [out.new_empty(size_of(store), dtype=torch_dtype(store.element)) for store in stores]
    operands = lowered.operands(inputs)
    _fill_with_valid_values(lowered, operands)
    checker = Checker(lowered.spec, operands, out)
    weights = [operands[place] for place in weight_places(lowered.spec)]
    # Triton's choices take whole buffers and the others take views, so it is the storage that rotates.
    storages = list({storage.data_ptr(): storage for storage in map(_whole_storage, weights)}.values())

    def started(runners: dict[ChoiceCaller, Callable[..., object]]) -> dict[ChoiceCaller, timer.Call]:
        calls: dict[ChoiceCaller, timer.Call] = {}
        for choice, run in runners.items():
            is_extern = AlgorithmSelectorCache._is_extern(choice)
            own_inputs, own_out = (inputs, out) if is_extern else arguments.triton.unpack()
            calls[choice] = partial(_run_on_copies, run, own_inputs, own_out, storages)
        return {choice: call for choice, call in calls.items() if _starts(choice, partial(call, *storages))}

    timed = [x for x in choices if not (isinstance(x, BaseChoice) and x.is_fallback)]
    timed = [x for x in timed if not isinstance(x, KernelChoice) or checker.launcher_if_right(x.kernel)]
    bounds = {x: bound for x in timed if isinstance(x, BaseChoice) and (bound := x.lower_bound())}
    calls = started({x: bounds[x][0] if x in bounds else _runner(x) for x in timed})
    copies = timer.weight_copies(storages, lowered.problem.m)
    us = {x: time + (bounds[x][1] if x in bounds else 0) for x, time in timer.rank(calls, copies).items()}
    exact = {x: time for x, time in us.items() if x not in bounds}
    tied = (1 + timer.TIE_MARGIN) * min(exact.values(), default=inf)
    if not (hopeful := [x for x in bounds if us.get(x, 0) <= tied]):
        return us
    # These are compiled after all, and meet the winner so far. The others keep their distance from it.
    best = [timer.fastest(exact)] if exact else []
    final = timer.rank({x: calls[x] for x in best} | started({x: _runner(x) for x in hopeful}), copies)
    scale = next((final[x] / us[x] for x in best), 1.0)
    return {x: scale * time for x, time in us.items() if x not in hopeful} | final


def _fill_with_valid_values(lowered: LoweredGemm, operands: Sequence[torch.Tensor]) -> None:
    """Replaces Inductor's example inputs where they will not do.

    Its integers and bools are all zero, which lets a wrong kernel pass and is illegal as 2:4 metadata. Its zero
    points are not whole numbers, and its scales are out of proportion to the codes. Offsets of zero leave no work.
    """
    spec, problem, a_rows = lowered.spec, lowered.problem, operands[0].shape[-2]
    draw, roles = RandomOperands(spec, lowered.device), tensors_of(spec, problem)
    values = [place for place, x in enumerate(roles) if x.element is not SpecialType.INT32 and not x.has_any_rows]
    if spec.operands or not all(isinstance(roles[place].element, DType) for place in values):
        drawn = draw(problem._replace(m=a_rows))
        for place in values:
            fill(operands[place], drawn[place])
    if spec.has_offsets:
        drawn = draw(problem._replace(n=1, **{"m" if spec.grouped_k else "k": 1}))  # only the divided extent matters
        place = 1 + spec.weight_operands + spec.block_scaled
        fill(operands[place], drawn[place])
        if spec.gathered:
            fill(operands[place + 1], drawn[place + 1] % a_rows)


def _whole_storage(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((x.untyped_storage().nbytes() // x.element_size(),), (1,), 0)


def _runner(choice: Any) -> Callable[..., object]:
    """A function of `(*inputs, out)` that launches the choice once, on the current stream."""
    if isinstance(choice, BaseChoice):
        return choice.to_callable()
    if isinstance(choice, ExternKernelCaller) and not choice.has_out_variant:  # Inductor would time a copy too
        return lambda *inputs, out: choice.to_callable()(*inputs)
    if AlgorithmSelectorCache._is_extern(choice):
        return lambda *inputs, out: choice.benchmark_collective(*inputs, out=out)
    return lambda *inputs, out: choice.bmreq.make_run_fn(*inputs, out=out)()


def _run_on_copies(
    run: Callable[..., object],
    inputs: Sequence[torch.Tensor],
    out: torch.Tensor,
    storages: Sequence[torch.Tensor],
    *copies: torch.Tensor,
) -> None:
    copy_of = {storage.data_ptr(): copy for storage, copy in zip(storages, copies, strict=True)}

    def moved(x: torch.Tensor) -> torch.Tensor:
        copy = copy_of.get(x.untyped_storage().data_ptr())
        if copy is None:
            return x
        copy = copy.view(x.dtype)
        return copy.as_strided(x.shape, x.stride(), copy.storage_offset() + x.storage_offset())

    run(*map(moved, inputs), out=out)


def _starts(choice: ChoiceCaller, launch: Callable[[], object]) -> bool:
    try:
        launch()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's templates fail in many ways, such as by asking for too much shared memory
        log.info(f"{choice.name} cannot run: {error}")
        return False
    return True
