"""Sections that measure what a user of torch.compile gets, and the demo's transformer block."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.select_algorithm import get_algorithm_selector_cache
from torch.nn import functional

from cutlass_backend.bench.harness import (
    DEVICE,
    QUIET,
    Case,
    Matmul,
    check_model,
    describe_speedups,
    max_autotune,
    median_us,
)
from cutlass_backend.bench.report import DEMO_EPS, DEMO_LINEARS, DEMO_TOKENS, DEMO_WIDTH, Options, Report, library
from cutlass_backend.bench.results import Figure, Time
from cutlass_backend.inductor.backend import backend
from cutlass_backend.inductor.backend_list import CONFIG_KEY, PLUGIN
from cutlass_backend.inductor.choices import PlanChoice
from cutlass_backend.ops import mixed_mm
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.runtime.operands import TORCH_DTYPES
from cutlass_backend.spec import GemmSpec, Problem, WeightFormat, WeightType
from cutlass_backend.spec.formats import INT4_GROUP_SIZE, usual_format
from cutlass_backend.weights.quantize import quantize_

_ALL_BACKENDS = f"ATEN,TRITON,{PLUGIN}"
_FIRST_M, _LATER_M = 2048, 8
_HOST_PROBLEM = Problem(16, 256, 256)  # so small that the GPU always waits for the host
_HOST_LAYERS, _HOST_WIDTH = 250, 256
_HOST_LAUNCHES = 512  # per measurement; few enough to fit the driver's queue
_BERT_BATCH, _BERT_TOKENS = 8, 128
_HEAD_WIDTH = 128


def _dense_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


def against_eager(options: Options) -> Report:
    report = Report(f"{_ALL_BACKENDS} against eager", ["M x N x K", "winner", "eager us", "compiled us", "speed-up"])
    for problem in options.problems:
        options.announce(f"compiling {problem}")
        case, matmul = Case(problem, GemmSpec(options.dtype)), max_autotune(_dense_matmul, _ALL_BACKENDS)
        eager_us, compiled_us = median_us(case.checked({"eager": torch.mm, "compiled": matmul}), options).values()
        _, ours = our_launches(lambda: matmul(case.a, *case.weight))  # noqa: B023
        described = {"op": "compiled", "work": problem, "dtype": options.dtype, "kernel": ", ".join(ours)}
        figure = Figure.against({"eager": eager_us}, compiled_us, **described)
        report.add_timed([problem, "ours" if ours else "ATen or Triton"], [eager_us, compiled_us], figure)
    report.summary.append(describe_speedups("All shapes", report.speedups))
    return report


def symbolic_m(options: Options, matmul: Matmul = _dense_matmul, weights: WeightFormat | None = None) -> Report:
    title = f"A graph first seen at M = {_FIRST_M}, against one tuned for M = {_LATER_M} ({weights or 'dense'})"
    report = Report(title, ["M x N x K", "static us", "dynamic us", "dynamic / static"])
    spec = GemmSpec(options.dtype, weights=weights)
    for n, k in dict.fromkeys(problem[1:3] for problem in options.problems):
        problem = Problem(_LATER_M, n, k)
        options.announce(f"compiling {problem}")
        first, dynamic = Case(Problem(_FIRST_M, n, k), spec), max_autotune(matmul, _ALL_BACKENDS)
        torch._dynamo.mark_dynamic(first.a, 0)
        dynamic(first.a, *first.weight)

        case, static = Case(problem, spec), max_autotune(matmul, _ALL_BACKENDS)
        static(case.a, *case.weight)
        with torch.compiler.set_stance("fail_on_recompile"):
            static_us, dynamic_us = median_us(case.checked({"static": static, "dynamic": dynamic}), options).values()
        op = f"{weights.dtype if weights else 'dense'}, symbolic M"
        figure = Figure.against({"static": static_us}, dynamic_us, op=op, work=problem, dtype=options.dtype)
        report.add([str(problem), f"{static_us:.1f}", f"{dynamic_us:.1f}", f"{dynamic_us / static_us:.3f}"], figure)
    return report


def symbolic_m_int4(options: Options) -> Report:
    return symbolic_m(options, _int4_matmul, usual_format(WeightType.INT4, options.dtype))


def _int4_matmul(a: torch.Tensor, b: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
    out: torch.Tensor = mixed_mm(a, b, scales, zeros, None, None, INT4_GROUP_SIZE)
    return out


def host_time(options: Options) -> Report:
    """Host time per GEMM in a compiled graph, without CUDA graphs."""
    report = Report("Host time per GEMM", ["GEMMs in the graph", "ATen us", "ours us", "ours / ATen"])
    case = Case(_HOST_PROBLEM, GemmSpec(options.dtype))
    b = case.weight[0] / _HOST_PROBLEM.k**0.5
    for length in (1, 32):
        options.announce(f"compiling a chain of {length}")
        patches = [{**QUIET, "max_autotune_gemm": True, "max_autotune_gemm_backends": x} for x in ("ATEN", PLUGIN)]
        calls = [partial(torch.compile(_chain, options=x, dynamic=False), case.a, b, length) for x in patches]
        laps = [
            [_host_us(call, _HOST_LAUNCHES // length) / length for call in calls] for _ in range(options.rounds + 1)
        ]
        aten_us, our_us = map(Time.of, zip(*laps[1:], strict=True))
        figure = Figure.against({"ATen": aten_us}, our_us, op="host time", work=f"{length} GEMMs", dtype=options.dtype)
        report.add([str(length), f"{aten_us:.1f}", f"{our_us:.1f}", f"{our_us / aten_us:.2f}"], figure)
    return report


@torch.no_grad()
def layers_host_time(options: Options) -> Report:
    """Host time for one call of a compiled stack of layers: guards, gathering inputs, and any CUDA graph's launch."""
    report = Report(f"Host time for {_HOST_LAYERS} layers", ["graph", "dense us", "int4 us", "int4 / dense"])
    x = torch.zeros(1, _HOST_WIDTH, dtype=TORCH_DTYPES[options.dtype], device=DEVICE)
    dense = nn.Sequential(*(nn.Linear(_HOST_WIDTH, _HOST_WIDTH, bias=False) for _ in range(_HOST_LAYERS))).to(x)
    quantize_(int4 := copy.deepcopy(dense), "int4")
    does_nothing = {"backend": aot_autograd(fw_compiler=lambda *_: make_boxed_func(lambda *_: [x]))}
    replays = {"mode": "reduce-overhead"}
    ways: dict[str, list[dict[str, Any]]] = {
        "does nothing": [does_nothing, does_nothing],
        "is a CUDA graph": [replays, replays | {"backend": backend}],
    }
    for label, settings in ways.items():
        options.announce(f"compiling {_HOST_LAYERS} layers whose graph {label}")
        calls = [partial(_compiled_call(model, **how), x) for model, how in zip((dense, int4), settings, strict=True)]
        # Few calls in a round, so that the host never waits for the GPU's queue.
        rounds = [[_host_us(call, 5) for call in calls] for _ in range(options.rounds + 1)]
        dense_us, our_us = map(Time.of, zip(*rounds[1:], strict=True))
        figure = Figure.against({"dense": dense_us}, our_us, op="host time", work=label, dtype=options.dtype)
        report.add([label, f"{dense_us:.0f}", f"{our_us:.0f}", f"{our_us / dense_us:.2f}"], figure)
    return report


def _compiled_call(model: nn.Module, **how: Any) -> Callable[[torch.Tensor], object]:
    def call(x: torch.Tensor) -> object:
        return model(x)

    # Dynamo keeps graphs by code object, and would try another model's guards first.
    call.__code__ = call.__code__.replace()
    return torch.compile(call, fullgraph=True, dynamic=False, **how)


def _chain(a: torch.Tensor, b: torch.Tensor, length: int) -> torch.Tensor:
    for _ in range(length):
        a = a @ b
    return a


def _host_us(call: Callable[[], object], repeats: int) -> float:
    torch.cuda.synchronize()
    start = perf_counter()
    for _ in range(repeats):
        call()
    return (perf_counter() - start) * 1e6 / repeats


@torch.no_grad()
def bert(options: Options) -> Report:
    """The accuracy of BERT-base in fp16 with random weights, and how many of our kernels it launches."""
    transformers = library("transformers")
    options.announce("compiling BERT-base")
    torch.manual_seed(0)
    config = transformers.BertConfig()
    model = transformers.BertModel(config).eval().to(DEVICE, torch.float16)
    tokens = torch.randint(config.vocab_size, (_BERT_BATCH, _BERT_TOKENS), device=DEVICE)
    compiled = torch.compile(model, backend=backend, options={**QUIET, CONFIG_KEY: PLUGIN})
    compiled(tokens)
    output, launches = our_launches(lambda: compiled(tokens))

    exact, eager = copy.deepcopy(model).double()(tokens), model(tokens)
    errors = check_model(output.last_hidden_state, eager.last_hidden_state, exact.last_hidden_state)
    linears = sum(isinstance(module, torch.nn.Linear) for module in model.modules())
    return Report(
        f"BERT-base in fp16 on {_BERT_BATCH} x {_BERT_TOKENS} tokens, with {PLUGIN} alone",
        ["linear layers", "our launches in the profile", "our error against float64", "eager's error"],
        [[str(linears), str(len(launches)), *(f"{error:.1e}" for error in errors)]],
    )


class Block(nn.Module):
    """The demo's model: one transformer block."""

    def __init__(self) -> None:
        super().__init__()
        self.linears = nn.ModuleDict({name: nn.Linear(k, n, bias=False) for name, (_, n, k, _) in DEMO_LINEARS.items()})

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.linears["qkv"](functional.rms_norm(x, [DEMO_WIDTH], eps=DEMO_EPS))
        q, k, v = qkv.unflatten(-1, (3, -1, _HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.linears["out"](attended.transpose(1, 2).flatten(2))
        hidden = functional.gelu(self.linears["up"](functional.rms_norm(x, [DEMO_WIDTH], eps=DEMO_EPS)))
        return torch.add(x, self.linears["down"](hidden))


@dataclass(frozen=True)
class DemoOutcome:
    timings: dict[Problem, dict[str, float]]  # microseconds, by the name of the choice
    launches: Sequence[str]
    our_error: float
    eager_error: float


@torch.no_grad()
def compile_demo_block() -> DemoOutcome:
    """Compiles the block, keeps the autotuner's timings for each GEMM, and checks the result."""
    timings: dict[Problem, dict[str, float]] = {}

    def keep(times: dict[Any, float], *_: Any, **__: Any) -> None:
        if ours := next((choice for choice in times if isinstance(choice, PlanChoice)), None):
            timings[ours.lowered.problem] = {choice.name: 1000 * ms for choice, ms in times.items()}

    torch.manual_seed(0)
    with DEVICE:
        block, x = Block().bfloat16(), torch.randn(1, DEMO_TOKENS, DEMO_WIDTH, dtype=torch.bfloat16)
    compiled = torch.compile(block, backend=backend, options=QUIET)
    listeners = get_algorithm_selector_cache().feedback_saver_fns
    listeners.append(keep)
    try:
        with torch._inductor.config.patch(fx_graph_cache=False):  # a cached graph would have no timings to show
            compiled(x)
    finally:
        listeners.remove(keep)
    output, launches = our_launches(lambda: compiled(x))
    return DemoOutcome(timings, launches, *check_model(output, block(x), copy.deepcopy(block).double()(x.double())))
