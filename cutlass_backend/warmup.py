"""`cutlass_backend.warm`, which builds, validates and tunes the kernels of a whole model."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from torch import nn

from cutlass_backend import eager, log
from cutlass_backend.autotune import warming
from cutlass_backend.autotune.jobs import Job, Way
from cutlass_backend.autotune.pool import ranges
from cutlass_backend.autotune.tuner import Tuner
from cutlass_backend.errors import SpecError, UnsupportedError, require_type
from cutlass_backend.inductor import compat
from cutlass_backend.runtime.compressed import CODE_DTYPES
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.operands import torch_dtype
from cutlass_backend.spec.formats import SCALE_BLOCK
from cutlass_backend.spec.tags import quoted
from cutlass_backend.weights import activations
from cutlass_backend.weights.gemms import eager_gemms

Inputs = Sequence[Any] | Mapping[str, Any] | torch.Tensor
_DECODING_BATCHES = (2, 4, 8, 16, 32, 64)  # beside 1. Dynamo compiles the first batch size that it sees as static


@dataclass(frozen=True)
class WarmReport:
    """What is ready, whether this call made it or found it in the cache."""

    kernels: int
    sizes: int  # the sizes, or ranges of M, that have a winner
    seconds: float

    def __str__(self) -> str:
        return f"{self.kernels} kernels are ready for {self.sizes} sizes, after {self.seconds:.1f} s"


def warm(model: nn.Module, max_tokens: int = 8192, *, inputs: Inputs | None = None) -> WarmReport:
    """Builds, validates and tunes what the model runs in inference, eagerly and under `backend="cutlass"`.

    `max_tokens` is the most tokens in one call, over the whole batch.
    `inputs` is an example of the model's arguments, by position or by name. The model is traced and run on them, to
    find which ops a compile fuses. A transformers model that generates text needs none.
    """
    require_type("model", model, nn.Module)
    if type(max_tokens) is not int or max_tokens < 1:
        raise SpecError(f"max_tokens must be a positive integer, not {quoted(max_tokens)}")
    if inputs is not None and not isinstance(inputs, tuple | list | Mapping | torch.Tensor):
        raise SpecError(f"inputs must be a tensor, a tuple or a dict of the model's arguments, not {quoted(inputs)}")
    start, model = perf_counter(), getattr(model, "_orig_mod", model)  # inside any torch.compile
    devices = sorted({x.device for x in model.parameters()}, key=lambda device: device.type != "cuda")
    gpu_of(devices[0] if devices else torch.device("cpu"))  # which says why there is no GPU to tune on

    tuners = defaultdict[torch.device, dict[Job, Tuner]](dict)
    with _progress_bars() as progress, log.waiting(None):
        for device, tuner in _tuners(model, max_tokens, inputs, progress):
            tuners[device].setdefault(tuner.job, tuner).start_builds()
        if not tuners:
            raise UnsupportedError("there is nothing to warm, since none of our kernels can run a GEMM of this model")
        kernels = warming.build([tuner for each in tuners.values() for tuner in each.values()], progress)
        winners = [x for at, each in tuners.items() for x in warming.tune_all(list(each.values()), at, progress)]
        for spec, problem, device in eager_gemms(model):
            if spec.operands:  # W8A8, whose first call would compile the Triton kernel that quantises its input
                row = torch.zeros(1, problem.k, dtype=torch_dtype(spec.dtype), device=device)
                activations.quantize_padded(row, CODE_DTYPES[spec.operands], SCALE_BLOCK if spec.block_scaled else None)
    eager.forget_choices()  # so that layers that have run take the new winners
    return WarmReport(len(kernels), len({(x.spec, x.shapes) for x in winners}), perf_counter() - start)


def _tuners(
    model: nn.Module, max_tokens: int, inputs: Inputs | None, progress: warming.Progress
) -> Iterator[tuple[torch.device, Tuner]]:
    """Eager calls come first, so that their builds overlap tracing."""
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    for spec, one_token, device in eager_gemms(model):
        for problem in ranges(spec, one_token, max_tokens * one_token.m):
            yield device, Tuner(Job(Way.EAGER, spec, (problem,), is_deterministic=is_deterministic), gpu_of(device))

    examples = _decode_steps(model) if inputs is None else [inputs]
    if not examples:
        log.warn_once("warm prepares only eager calls of this model. For compiled ones, give it example `inputs`")
    elif fault := next(filter(None, map(compat.probe, [compat.LOWERING, compat.FUSION, compat.WARM])), None):
        log.warn_once(f"warm prepares only eager calls, since it cannot trace a model with this torch ({fault})")
        return
    for count, example in enumerate(examples, start=1):
        progress("tracing", count, len(examples), type(model).__name__)
        for gemm in _compiled_gemms(model, example, max_tokens, is_decode_step=inputs is None):
            with suppress(UnsupportedError):
                yield from ((gemm.device, tuner) for tuner in gemm.tuners())


def _decode_steps(model: Any) -> list[Inputs]:
    """With one token, a residual is a row like a bias, so its GEMMs have other epilogues than with more."""
    is_language_model = getattr(model, "main_input_name", None) == "input_ids" and model.can_generate()
    if not is_language_model or model.config.is_encoder_decoder:
        return []
    tokens = partial(torch.zeros, dtype=torch.long, device=model.device)
    return [{"input_ids": tokens(batch, 1), "use_cache": False} for batch in (1, 2)]


def _compiled_gemms(model: nn.Module, example: Inputs, max_tokens: int, is_decode_step: bool) -> Iterator[Any]:
    """The GEMMs of the example itself, and the same with other numbers of tokens."""
    from cutlass_backend.inductor import lookahead

    args = [example] if torch.is_tensor(example) else [] if isinstance(example, Mapping) else example
    with _evaluating(model):
        traced = lookahead.trace(partial(model, *args, **example if isinstance(example, Mapping) else {}))
    for gemm in traced:
        yield gemm
        fused, problem = gemm.fused, gemm.problem
        if problem.m == 1 or fused.spec.batched:
            continue
        rows_per_token = problem.m // 2 if is_decode_step else 1
        for batch in _DECODING_BATCHES if is_decode_step else ():
            if batch <= max_tokens:
                yield gemm._replace(problem=problem._replace(m=batch * rows_per_token))
        yield (symbolic := gemm._replace(max_m=max_tokens * rows_per_token))
        for n in fused.spec.widths(problem.n) if fused.parts else ():  # many tokens are not fused horizontally
            yield symbolic._replace(fused=replace(fused, parts=()), problem=problem._replace(n=n))


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Running the model then updates no statistics, and draws no random numbers."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def _progress_bars() -> Iterator[warming.Progress]:
    columns = TextColumn("cutlass_backend: {task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False) as bars:

        def advance(verb: str, count: int, total: int, _subject: str) -> None:
            task = next((x.id for x in bars.tasks if x.description == verb), None)
            bars.update(bars.add_task(verb) if task is None else task, completed=count, total=total)

        yield advance
