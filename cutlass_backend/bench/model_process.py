"""The models that `bench` runs, and the process in which one of them is compiled in one way and timed.

The models are from transformers and timm, at full width and with random weights.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from cutlass_backend.autotune import timer
from cutlass_backend.bench import harness
from cutlass_backend.bench.costs import Cost, cost_of, replaced
from cutlass_backend.bench.processes import Process, gpu_lock
from cutlass_backend.bench.recipes import DEVICE, LLAMA_3_8B, OURS
from cutlass_backend.bench.report import library
from cutlass_backend.errors import MismatchError
from cutlass_backend.reporting import report
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.weights.packed import PackedWeight
from cutlass_backend.weights.quantize import quantize_
from cutlass_backend.weights.sparsify import sparsify_

LLAMA_LAYERS = 8
_VIT = "vit_base_patch16_224"
_CACHED_TOKENS, _CACHE_LENGTH = 128, 256
MOST_STEPS = _CACHE_LENGTH - _CACHED_TOKENS  # decode steps until the KV cache is full and must be rewound
COMPILERS: dict[str, Callable[[Callable[..., Any]], Callable[..., Any]]] = {
    "default": harness.with_defaults,
    "max-autotune": harness.max_autotune,
    OURS: harness.with_our_backend,
}
_CONVERSIONS: dict[str, Callable[[nn.Module], object]] = {
    "dense": lambda _: None,
    "int8": partial(quantize_, weights="int8"),
    "int4": partial(quantize_, weights="int4"),
    "2:4": partial(sparsify_, prune=True),
    "fp8 x fp8": partial(quantize_, weights="fp8", activations="fp8"),
}
# The relative error allowed in the logits. Eight random layers amplify bf16's rounding to 0.03, and FP8's to 0.25.
_ERROR, _FP8_ERROR = 0.08, 0.4
_LAP_US = 30_000


class Step(NamedTuple):
    function: Callable[..., Any]  # takes the model and the arguments, and returns the logits first
    arguments: tuple[Any, ...]
    rewind: Callable[[], object] = lambda: None


class Workload(NamedTuple):
    name: str
    make_step: Callable[[Any, int], Step]
    size: int  # a batch, or a number of tokens

    def step(self, model: nn.Module) -> Step:
        torch.manual_seed(1)
        with DEVICE:
            return self.make_step(model, self.size)


def llama(layers: int = LLAMA_LAYERS) -> nn.Module:
    transformers = library("transformers")
    torch.manual_seed(0)
    with DEVICE:
        config = transformers.LlamaConfig(num_hidden_layers=layers, **LLAMA_3_8B)
        model: nn.Module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.eval()


def vit() -> nn.Module:
    torch.manual_seed(0)
    model: nn.Module = library("timm").create_model(_VIT)
    return model.eval().to(DEVICE, torch.float16)


def _decode(model: Any, batch: int) -> Step:
    config = model.config
    cache = library("transformers").StaticCache(config, max_cache_len=_CACHE_LENGTH)
    shape = batch, config.num_key_value_heads, _CACHED_TOKENS, config.head_dim
    for index in range(config.num_hidden_layers):
        cache.update(torch.randn(shape, dtype=model.dtype), torch.randn(shape, dtype=model.dtype), index)

    def rewind() -> None:
        for layer in cache.layers:
            layer.cumulative_length.fill_(_CACHED_TOKENS)

    return Step(_next_logits, (torch.randint(config.vocab_size, (batch, 1)), cache), rewind)


def _next_logits(model: nn.Module, tokens: torch.Tensor, cache: object) -> tuple[torch.Tensor]:
    return (model(tokens, past_key_values=cache, use_cache=True).logits,)


def _prefill(model: Any, tokens: int) -> Step:
    return Step(_last_logits_and_cache, (torch.randint(model.config.vocab_size, (1, tokens)),))


def _last_logits_and_cache(model: nn.Module, tokens: torch.Tensor) -> tuple[Any, ...]:
    """What `generate` asks of a prompt."""
    out = model(tokens, use_cache=True, logits_to_keep=1)
    return out.logits, [(layer.keys, layer.values) for layer in out.past_key_values.layers]


def _classify(model: Any, batch: int) -> Step:
    return Step(_class_logits, (torch.randn(batch, 3, *model.patch_embed.img_size, dtype=torch.float16),))


def _class_logits(model: nn.Module, images: torch.Tensor) -> tuple[torch.Tensor]:
    return (model(images),)


DECODES = tuple(Workload(f"Llama decode, batch {batch}", _decode, batch) for batch in (1, 8))
PREFILL = Workload("Llama prefill, 2048 tokens", _prefill, 2048)
CLASSIFY = Workload("ViT-B/16, batch 64", _classify, 64)


class Configuration(NamedTuple):
    model: Callable[[], nn.Module]
    compiler: str
    weights: str = "dense"


class Compiled(NamedTuple):
    cost: Cost
    error: float  # against eager, on the same weights dequantised
    kernels: list[str]  # each launch of ours in one step
    dtypes: list[str]  # of the GEMMs, under our backend only


class Runner(Process):
    """A process that holds one configuration. Loading uses the GPU without the lock."""

    def __init__(self, config: Configuration, works: Sequence[Workload], lock: str, variables: dict[str, str]) -> None:
        super().__init__(partial(_Process, config, works, lock), variables)

    def compile(self, workload: Workload) -> Future[Compiled]:
        """Waits until the model is loaded, then starts to compile. If loading failed, the future has that error."""
        return self.call(_Process.compile, workload)

    def lap_us(self, workload: Workload) -> float:
        return self.call(_Process.lap_us, workload).result()


class _Process:
    """The state of a Runner's process."""

    @torch.no_grad()
    def __init__(self, config: Configuration, works: Sequence[Workload], lock: str) -> None:
        self._config, self._gpu = config, gpu_lock(lock)
        self._graphs: dict[Workload, torch.cuda.CUDAGraph] = {}
        self._functions: list[object] = []  # kept alive, since they own buffers that the graphs read
        self._model = config.model().requires_grad_(False)
        _CONVERSIONS[config.weights](self._model)
        self._steps = {work: work.step(self._model) for work in works}
        self._expected = {work: _reference(self._model, step) for work, step in self._steps.items()}
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    @torch.no_grad()
    def compile(self, workload: Workload) -> Compiled:
        step, expected, is_ours = self._steps[workload], self._expected[workload], self._config.compiler == OURS
        function = COMPILERS[self._config.compiler](step.function)
        run = partial(function, self._model, *step.arguments)
        cost = cost_of(run)

        with self._gpu, torch.compiler.set_stance("fail_on_recompile"):
            dtypes = sorted({f"{x.a} x {x.b}" for x in report(run).gemms}) if is_ours else []
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                logits, *_ = run()
            self._graphs[workload] = graph
            self._functions.append(function)
            step.rewind()
            logits.fill_(torch.nan)
            _, kernels = our_launches(graph.replay)
            error = float((logits - expected).norm() / expected.norm())
        if not error <= (_FP8_ERROR if "fp8 x fp8" in dtypes else _ERROR):
            _, compiler, weights = self._config
            raise MismatchError(f"{workload.name}, {weights}, has a relative error of {error:.1e} under {compiler}")
        return Compiled(cost, error, kernels, dtypes)

    def lap_us(self, workload: Workload) -> float:
        """The time of one step. Two replays come first: one wakes the GPU, and one says how many fill a lap."""
        graph, step = self._graphs[workload], self._steps[workload]
        with self._gpu:
            step.rewind()
            graph.replay()
            count = min(ceil(_LAP_US / timer.Stopwatch(graph.replay).us()), MOST_STEPS - 2)
            return timer.Stopwatch(partial(_replay, graph, count)).us() / count


def _replay(graph: torch.cuda.CUDAGraph, count: int) -> None:
    for _ in range(count):
        graph.replay()


def _reference(model: nn.Module, step: Step) -> torch.Tensor:
    """The logits in eager mode, on dequantised weights and without our kernels."""

    def dequantised(layer: Any, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, layer.weight.to_dense(), layer.bias)

    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(getattr(layer, "weight", None), PackedWeight):
                stack.enter_context(replaced(layer, "forward", partial(dequantised, layer)))
        logits: torch.Tensor = step.function(model, *step.arguments)[0]
    step.rewind()
    return logits.float()
