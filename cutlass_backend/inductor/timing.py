"""Times every choice of a race, whoever made it, with the replay timer."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf, isfinite
from typing import Any

import torch
from torch._inductor.ir import ChoiceCaller
from torch._inductor.select_algorithm import AlgorithmSelectorCache, AutotuneArgs, ExternKernelCaller

from cutlass_backend import families, log
from cutlass_backend.inductor.choices import Choice, KernelChoice, RangeChoice, Row
from cutlass_backend.inductor.site import Site
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.operands import RandomOperands, torch_dtype
from cutlass_backend.runtime.parts import weight_places
from cutlass_backend.runtime.trial import Trial
from cutlass_backend.spec import DType, WeightType
from cutlass_backend.spec.operands import operands_of
from cutlass_backend.tuning import timer, tuner
from cutlass_backend.tuning.records import Record

Timings = dict[ChoiceCaller, float]  # milliseconds, as in Inductor


def time_choices(make_inputs: Callable[[], AutotuneArgs], choices: Sequence[ChoiceCaller]) -> Timings:
    ours = next(choice for choice in choices if isinstance(choice, Choice))
    if isinstance(ours, RangeChoice):
        ours.description = str(ours.plan)
        theirs = ours.tuning.aten_mean_us if _aten_takes_any_m(ours.site) else inf
        us = {choice: ours.tuning.mean_us if choice is ours else theirs for choice in choices}
    else:
        try:
            with torch.no_grad(), torch.cuda.device(ours.site.device):
                us = _race(ours.site, make_inputs(), choices)
        except torch.OutOfMemoryError:
            tuner.warn_no_memory()
            us = {}
    if any(map(isfinite, us.values())):
        _record(ours.site, us)
    else:
        us = _untimed(ours.site, choices)
    return {choice: us.get(choice, inf) / 1000 for choice in choices}


def _aten_takes_any_m(site: Site) -> bool:
    """`_int_mm` refuses 16 rows or fewer. Our dispatcher does not, even in the ranges that it leaves to ATen."""
    return site.spec.operands is not WeightType.INT8


def _record(site: Site, us: dict[ChoiceCaller, float]) -> None:
    """So that `repro` can find a row by its name. It is Inductor's own cache that spares the next compile this race."""
    times = {choice.name: time for choice, time in us.items() if isfinite(time)}
    plans = {choice.name: choice.plan for choice in us if isinstance(choice, Choice)}
    Record(site.problem, list(times), site.device).save(list(times.values()), plans)


def _untimed(site: Site, choices: Sequence[ChoiceCaller]) -> dict[ChoiceCaller, float]:
    """Hands the GEMM to ATen. Inductor wants a time to weigh fusions against, so it gets the cost model's."""
    gpu = gpu_of(site.device)
    estimate = families.estimate_us(families.candidates(site.spec, site.problem, gpu)[0], site.problem, gpu)
    atens = (choice for choice in choices if isinstance(choice, ExternKernelCaller) and not isinstance(choice, Choice))
    return {next(atens, choices[0]): estimate}


def _race(site: Site, arguments: AutotuneArgs, choices: Sequence[ChoiceCaller]) -> dict[ChoiceCaller, float]:
    inputs, out = arguments.extern.unpack()
    inputs = [x.view(node.get_dtype()) for x, node in zip(inputs, site.inputs, strict=True)]  # 2.11 loses dtype views
    missing = operands_of(site.spec, site.problem)[len(site.operands(inputs)) :]  # only the matrices to store can be
    inputs += [torch.empty_like(out, dtype=torch_dtype(store.element)) for store in missing]
    operands = site.operands(inputs)
    _fill_with_valid_values(site, operands)
    trial = Trial(site.spec, operands, out)
    weights = [operands[place] for place in weight_places(site.spec)]
    # Triton's choices take whole buffers and the others take views, so it is the storage that rotates.
    storages = list({storage.data_ptr(): storage for storage in map(_whole_storage, weights)}.values())

    contenders = {}
    for choice in choices:
        if isinstance(choice, Row) and choice.is_spare:
            continue
        if isinstance(choice, KernelChoice) and not trial.admit(choice.kernel):
            continue
        own_inputs, own_out = (inputs, out) if AlgorithmSelectorCache._is_extern(choice) else arguments.triton.unpack()
        contender = partial(_run_on_copies, _runner(choice), own_inputs, own_out, storages)
        if _starts(choice, partial(contender, *storages)):
            contenders[choice] = contender
    return timer.rank(contenders, timer.weight_copies(storages, site.problem.m))


def _fill_with_valid_values(site: Site, operands: Sequence[torch.Tensor]) -> None:
    """Inductor's integers and bools are all zero: such codes let a wrong kernel pass, and such metadata is illegal.

    Nor are its zero points whole, or its scales in proportion to the codes.
    """
    if site.spec.operands or any(not isinstance(x.element, DType) for x in operands_of(site.spec, site.problem)):
        for x, values in zip(operands, RandomOperands(site.spec, site.device)(site.problem), strict=True):
            x = x[(None,) * (values.dim() - x.dim())]
            distinct = tuple(slice(extent if step else 1) for extent, step in zip(x.shape, x.stride(), strict=True))
            x[distinct] = values[distinct]


def _whole_storage(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((x.untyped_storage().nbytes() // x.element_size(),), (1,), 0)


def _runner(choice: Any) -> Callable[..., object]:
    """A function of `(*inputs, out)` that launches the choice once, on the current stream."""
    if isinstance(choice, Row):
        return choice.to_callable()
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
        return x if copy is None else copy.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())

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
