"""One model under one backend, as its own process generates with it: by the recipe in docs/models.md."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from math import inf
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._inductor import config as inductor_config
from torch.nn import functional
from torch.profiler import DeviceType, ProfilerActivity, profile

from cutlass_backend.autotune import timer
from cutlass_backend.bench.harness import DEVICE, QUIET
from cutlass_backend.bench.model_process import LLAMA_3_8B, OURS
from cutlass_backend.bench.processes import gpu_lock
from cutlass_backend.bench.report import library
from cutlass_backend.bench.startup import Cost, cost_of, replaced
from cutlass_backend.errors import MismatchError, UnsupportedError
from cutlass_backend.kernels.kernel import NAME_PREFIX
from cutlass_backend.reporting import report
from cutlass_backend.weights.packed import PackedWeight
from cutlass_backend.weights.quantize import quantize_

PLAIN, DENSE = "inductor", "bf16"
PROMPT_TOKENS, CACHE_LENGTH = 100, 1024
_TIMED_STEPS = 32  # decode steps, which follow the first token
_FEW_STEPS = 8  # for whatever is slower, or varies less
_RANDOM_MODELS: dict[str, dict[str, Any]] = {
    "llama-3-8b": {"model_type": "llama", "num_hidden_layers": 32, **LLAMA_3_8B},
    "qwen3-8b": {
        "model_type": "qwen3",
        "num_hidden_layers": 36,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
    },
}
_BYTES_PER_WEIGHT = {"int4": 0.54, "int8": 1, DENSE: 2}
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
    gpu: float  # of one decode step's CUDA graph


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
        self._transformers = library("transformers")
        configs, shape = self._transformers.AutoConfig, _RANDOM_MODELS.get(contender.model)
        try:
            self._config = configs.for_model(**shape) if shape else configs.from_pretrained(contender.model)
        except (OSError, ValueError) as error:
            names = ", ".join(_RANDOM_MODELS)
            raise UnsupportedError(f"{contender.model!r} is not {names} or a model that loads: {error}") from None

    def needed_bytes(self) -> float:
        """An estimate of the GPU memory that this process takes once it is loaded."""
        with torch.device("meta"):
            model = self._random_model()
        linear = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, nn.Linear))
        others = sum(x.numel() for x in model.parameters()) - linear
        text = self._config.get_text_config()
        heads = getattr(text, "num_key_value_heads", None) or text.num_attention_heads
        width = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        cached = 2 * text.num_hidden_layers * self._contender.batch * heads * CACHE_LENGTH * width
        return float(linear * _BYTES_PER_WEIGHT[self._contender.weights] + 2 * (others + cached) + _WORKING_BYTES)

    def _random_model(self) -> Any:
        return self._transformers.AutoModelForCausalLM.from_config(self._config, dtype=torch.bfloat16)

    def load(self) -> None:
        name, batch, weights, backend = self._contender
        torch.manual_seed(0)
        if name in _RANDOM_MODELS:
            with DEVICE:
                model = self._random_model()
        else:
            model = self._transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(DEVICE)
        self._model = model.eval()
        if weights != DENSE:
            quantize_(model, weights)
        self._cache = self._transformers.StaticCache(model.config, max_cache_len=CACHE_LENGTH)
        how = self._transformers.CompileConfig(backend=backend, mode="reduce-overhead", fullgraph=True)
        self._recipe = {"past_key_values": self._cache, "compile_config": how}
        self._vocabulary = model.config.get_text_config().vocab_size
        prompt = torch.randint(self._vocabulary, (batch, PROMPT_TOKENS), device=DEVICE)
        self._tokens = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def _generate(self, steps: int, is_compiled: bool = True, **options: Any) -> Any:
        """The first token and `steps` more. No token is the EOS, yet `generate` checks for it as it usually does."""
        if is_compiled:
            self._cache.reset()
        options |= self._recipe if is_compiled else {"disable_compile": True}
        options |= {"do_sample": False, "eos_token_id": self._vocabulary, "pad_token_id": 0}
        out = self._model.generate(**self._tokens, max_new_tokens=1 + steps, **options)
        torch.cuda.synchronize()
        if (count := getattr(out, "sequences", out).shape[1] - PROMPT_TOKENS) != 1 + steps:
            raise MismatchError(f"generate stopped after {count} of {1 + steps} tokens")
        return out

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
        gpu = self._graph_us()  # first, since it also wakes the GPU
        return Lap(*self._wall_us(_TIMED_STEPS, is_compiled=True), gpu)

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

    def _graph_us(self) -> float:
        """The GPU time of a decode step. Raises UnsupportedError unless each step replays a CUDA graph."""
        replay, watches = torch.cuda.CUDAGraph.replay, list[timer.Stopwatch]()

        def timed(graph: torch.cuda.CUDAGraph) -> None:
            torch.cuda._sleep(_HEAD_START_CYCLES)  # or the GPU's wait for the launch would count
            watches.append(timer.Stopwatch(partial(replay, graph)))

        with replaced(torch.cuda.CUDAGraph, "replay", timed):
            self._generate(_FEW_STEPS)
        if len(watches) < _FEW_STEPS:
            raise UnsupportedError(f"{_FEW_STEPS} decode steps replayed only {len(watches)} CUDA graphs")
        return sum(watch.us() for watch in watches) / _FEW_STEPS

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

    The original is not patched instead, since Dynamo's guards get slower once a module has changed.
    """

    def linear(x: torch.Tensor) -> torch.Tensor:
        weight = module.weight.to_dense() if isinstance(module.weight, PackedWeight) else module.weight
        return functional.linear(x, weight.to(dtype), twin.bias)

    twin = object.__new__(type(module))
    vars(twin).update(
        vars(module),
        _modules={name: None if child is None else _twin(child, dtype) for name, child in module._modules.items()},
        _parameters={name: x if x is None or x.dim() > 1 else x.to(dtype) for name, x in module._parameters.items()},
    )
    if isinstance(module, nn.Linear):
        vars(twin)["forward"] = linear
    return twin
