"""One model under one backend, as its own process generates with it: by the recipe in docs/models.md."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from itertools import pairwise
from math import inf
from statistics import median
from time import perf_counter
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._inductor import config as inductor_config
from torch.nn import functional
from torch.profiler import DeviceType, ProfilerActivity, profile

from cutlass_backend.autotune import timer
from cutlass_backend.bench import recipes
from cutlass_backend.bench.costs import Cost, cost_of, replaced
from cutlass_backend.bench.harness import QUIET
from cutlass_backend.bench.processes import gpu_lock
from cutlass_backend.bench.recipes import OURS, PLAIN, PROMPT_TOKENS
from cutlass_backend.bench.report import BYTES_PER_WEIGHT, DENSE
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.kernels.kernel import NAME_PREFIX
from cutlass_backend.reporting import report
from cutlass_backend.runtime.compressed import CODE_DTYPES
from cutlass_backend.weights import activations, experts
from cutlass_backend.weights.packed import PackedWeight

CACHE_LENGTH = 1024
_TIMED_STEPS = 32  # decode steps, which follow the first token
_FEW_STEPS = 8  # for whatever is slower, or varies less
_SPLIT_STEPS, _SPLIT_CYCLE = 24, 3  # one step in each cycle is timed on the GPU, and the others by the wall clock
_WORKING_BYTES = 4e9  # for a CUDA context, the validation worker, and the autotuner's copies of a weight
_HEAD_START_CYCLES = 4_000_000  # about 2 ms, which is longer than any graph takes to launch


class Contender(NamedTuple):
    model: str
    batch: int
    weights: str = DENSE
    backend: str = PLAIN

    @property
    def baseline(self) -> "Contender":
        return Contender(self.model, self.batch)

    @property
    def work(self) -> str:
        return f"{self.model}, batch {self.batch}"

    @property
    def runs_uncompiled(self) -> bool:
        """Whether it is also timed with no compile. The host limits that at any batch size, so one is enough."""
        return self.batch == 1 and (self.weights != DENSE or self.backend != OURS)

    def __str__(self) -> str:
        return f"{self.work}, {self.weights} under {self.backend}"


class Errors(NamedTuple):
    """Relative errors of the logits, against the same weights in fp32."""

    found: float
    eager: float  # that of torch's own kernels in bf16, which shows how far this model amplifies rounding


class Prepared(NamedTuple):
    first_call: Cost
    errors: Errors
    uncompiled_errors: Errors | None


class Lap(NamedTuple):
    """In microseconds."""

    first_token: float
    token: float


class Split(NamedTuple):
    """The microseconds of a decode step."""

    gpu: float  # in its CUDA graph
    host: float  # the rest of its wall-clock time
    busy: float  # the host's own work, with the part that the graph's time hides


class Span(NamedTuple):
    name: str
    start: float
    end: float


class Profile(NamedTuple):
    """What ran on the GPU."""

    us: dict[str, float]  # by kernel, in a compiled decode step
    launches: float  # of our kernels, in that step
    prefill_launches: int
    uncompiled_launches: int | None  # in a decode step with no compile
    dtypes: list[str]  # of the compiled GEMMs


class Generator:
    """Call `load` and then `prepare` before any other method but `needed_bytes`."""

    def __init__(self, contender: Contender, lock: str) -> None:
        self._contender, self._gpu = contender, gpu_lock(lock)
        self._config = recipes.config_of(contender.model)

    def needed_bytes(self) -> float:
        """An estimate of the GPU memory that this process takes once it is loaded."""
        model = recipes.random_model(self._config, torch.device("meta"))
        linear = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, nn.Linear))
        stacks = [sum(x.numel() for x in each.parameters()) for each in filter(experts.is_experts, model.modules())]
        converted = linear + sum(stacks) * (self._contender.weights != "2:4")
        others = sum(x.numel() for x in model.parameters()) - converted
        text = self._config.get_text_config()
        heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
        width = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        cached = 2 * text.num_hidden_layers * self._contender.batch * heads * CACHE_LENGTH * width
        working = _WORKING_BYTES + 4 * max(stacks, default=0)  # the reference holds one layer's experts in fp32
        return float(converted * BYTES_PER_WEIGHT[self._contender.weights] + 2 * (others + cached) + working)

    def load(self) -> None:
        name, batch, weights, backend = self._contender
        self._model = recipes.load(name)
        recipes.convert_(self._model, weights)
        torch.manual_seed(0)
        self._generate = recipes.Server(self._model, backend, batch, CACHE_LENGTH).generate
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def prepare(self) -> Prepared:
        """Makes the first call, and checks the logits of a later one."""
        with inductor_config.patch(QUIET):
            first_call = cost_of(partial(self._generate, _FEW_STEPS))
        uncompiled = self._errors(is_compiled=False) if self._contender.runs_uncompiled else None
        return Prepared(first_call, self._errors(is_compiled=True), uncompiled)

    def _errors(self, is_compiled: bool) -> Errors:
        out = self._generate(_FEW_STEPS, is_compiled, return_dict_in_generate=True, output_logits=True)
        with self._gpu:
            exact, eager = (
                _reference(self._model, out.sequences[:, :-1], dtype) for dtype in (torch.float32, torch.bfloat16)
            )
            errors = Errors(*(float((x - exact).norm() / exact.norm()) for x in (torch.stack(out.logits, 1), eager)))
            torch.cuda.empty_cache()
        return errors

    def lap(self) -> Lap:
        self._generate(2)  # wakes the GPU
        return Lap(*self._wall_us(_TIMED_STEPS, is_compiled=True))

    def uncompiled_lap(self) -> float:
        """The microseconds of a token, with no compile and the default cache."""
        self._generate(0, is_compiled=False)
        return self._wall_us(_FEW_STEPS, is_compiled=False)[1]

    def _wall_us(self, steps: int, is_compiled: bool) -> tuple[float, float]:
        """The time to the first token, and that of each later one."""
        start = perf_counter()
        self._generate(0, is_compiled)
        middle = perf_counter()
        self._generate(steps, is_compiled)
        first, whole = middle - start, perf_counter() - middle
        return 1e6 * first, 1e6 * (whole - first) / steps

    def split(self) -> Split:
        """All times come from neighbouring steps of one call, which share the GPU's clock and leave out the prefill.

        A step lasts from its first replay to the next step's. Raises UnsupportedError unless it replays a CUDA graph.
        """
        graphs, replay = self._graphs_per_step, torch.cuda.CUDAGraph.replay
        starts, times, waits = list[float](), list[float](), list[float]()

        def timed(graph: torch.cuda.CUDAGraph) -> None:
            starts.append(perf_counter())
            if (len(starts) - 1) // graphs % _SPLIT_CYCLE:
                replay(graph)
            else:
                torch.cuda._sleep(_HEAD_START_CYCLES)  # or the GPU's wait for the launch would count
                watch, launched = timer.Stopwatch(partial(replay, graph)), perf_counter()
                times.append(watch.us())
                waits.append(perf_counter() - launched)

        with replaced(torch.cuda.CUDAGraph, "replay", timed):
            self._generate(steps := _SPLIT_STEPS + 1)
        if len(starts) != steps * graphs:
            raise UnsupportedError(
                f"{steps} decode steps replayed {len(starts)} CUDA graphs, and one replayed {graphs}"
            )
        gpu_us, waited = ([sum(x[at : at + graphs]) for at in range(0, len(x), graphs)] for x in (times, waits))
        walls = [end - start for start, end in pairwise(starts[::graphs])]
        undisturbed, gpu = median(x for step, x in enumerate(walls) if step % _SPLIT_CYCLE), median(gpu_us)
        busy = median(wall - wait for wall, wait in zip(walls[::_SPLIT_CYCLE], waited, strict=False))
        # Where the GPU hides all of the host's work, noise can make the difference negative.
        return Split(gpu, max(1e6 * undisturbed - gpu, 1), 1e6 * busy)

    @cached_property
    def _graphs_per_step(self) -> int:
        replay, replays = torch.cuda.CUDAGraph.replay, list[None]()
        with replaced(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph))):
            self._generate(1)
        if not replays:
            raise UnsupportedError("a decode step replayed no CUDA graph")
        return len(replays)

    def profile(self) -> Profile:
        """Must come after every lap, since launches can stay slower once the profiler has run."""
        with self._gpu:
            dtypes = sorted({f"{x.a} x {x.b}" for x in report(self._generate, 1).gemms})
        prefill, whole = (self._spans(partial(self._generate, steps)) for steps in (0, _FEW_STEPS))
        before, after = busy_us(prefill), busy_us(whole)
        decoding = Counter(span.name for span in whole) - Counter(span.name for span in prefill)
        us = {name: (after[name] - before.get(name, 0)) / _FEW_STEPS for name in decoding}
        uncompiled = None
        if self._contender.runs_uncompiled:
            uncompiled = _ours(self._spans(partial(self._generate, 1, is_compiled=False))) - _ours(prefill)
        return Profile(us, (_ours(whole) - _ours(prefill)) / _FEW_STEPS, _ours(prefill), uncompiled, dtypes)

    def _spans(self, work: Callable[[], object]) -> list[Span]:
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace, self._gpu:
            work()
        events = [event for event in trace.events() or [] if event.device_type == DeviceType.CUDA]
        return [Span(event.name, event.time_range.start, event.time_range.end) for event in events]


def _ours(spans: Iterable[Span]) -> int:
    return sum(span.name.startswith(NAME_PREFIX) for span in spans)


def busy_us(spans: Iterable[Span]) -> dict[str, float]:
    """Each kernel's time. With PDL one starts early and waits, so an overlap counts for the one that ends first."""
    totals, busy_until = defaultdict[str, float](float), -inf
    for name, start, end in sorted(spans, key=lambda span: span.end):
        totals[name] += end - max(start, busy_until)
        busy_until = end
    return dict(totals)


@torch.no_grad()
def _reference(model: Any, tokens: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The logits from the prompt's last token on, in one eager pass without a cache or our kernels."""
    embedded, kept = model.get_input_embeddings()(tokens).to(dtype), tokens.shape[1] - PROMPT_TOKENS + 1
    logits: torch.Tensor = _twin(model, dtype)(inputs_embeds=embedded, use_cache=False, logits_to_keep=kept).logits
    return logits.float()


def _twin(module: Any, dtype: torch.dtype) -> Any:
    """A module that computes in that dtype. It shares the matrices, and dequantises and casts each only to use it.

    A W8A8 layer still rounds its activations.

    The original is not patched instead, since Dynamo's guards get slower once a module has changed.
    """

    def linear(x: torch.Tensor) -> torch.Tensor:
        weight = module.weight
        dense = weight.to_dense() if isinstance(weight, PackedWeight) else weight
        return functional.linear(_rounded(x, weight), dense.to(dtype), twin.bias)

    children = {name: None if child is None else _twin(child, dtype) for name, child in module._modules.items()}
    is_cast_later = isinstance(module, nn.Linear | nn.Embedding) or experts.is_experts(module)
    parameters = {
        name: x if x is None or (is_cast_later and x.dim() > 1) else x.to(dtype)
        for name, x in module._parameters.items()
    }
    twin = _copy(module, _modules=children, _parameters=parameters)
    if isinstance(module, nn.Linear):
        vars(twin)["forward"] = linear
    elif experts.is_experts(module):
        vars(twin)["forward"] = partial(_run_experts, module, dtype)
    return twin


def _run_experts(module: Any, dtype: torch.dtype, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """By transformers' own `grouped_mm`, on dense copies of the weights."""
    converted = experts.converted(module)
    first, down = (converted[name].weight if converted else None for name in experts.projections(module))
    dense = {name: experts.dense_weight(module, name).to(dtype) for name in converted}
    twin = _copy(
        module,
        _modules={name: child for name, child in module._modules.items() if name not in converted},
        _parameters={name: x.to(dtype) for name, x in module.named_parameters(recurse=False)} | dense,
        config=SimpleNamespace(_experts_implementation="grouped_mm"),
    )
    gate = "_apply_gate" if module.has_gate else "act_fn"
    vars(twin)[gate] = lambda inner: _rounded(getattr(module, gate)(inner), down)
    return twin.forward(_rounded(x, first), *args, **kwargs)


def _rounded(x: torch.Tensor, weight: object) -> torch.Tensor:
    """Activations, with the values that a layer with this weight multiplies."""
    if not isinstance(weight, PackedWeight) or not weight.activations:
        return x
    codes, scales = activations.quantize(x.flatten(0, -2), CODE_DTYPES[weight.activations])
    return (codes.float() * scales).to(x.dtype).view(x.shape)


def _copy(module: Any, **changes: object) -> Any:
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **changes)
    return twin
