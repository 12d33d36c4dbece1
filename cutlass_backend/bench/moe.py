"""The `moe` section: a whole mixture-of-experts layer with its router, against transformers' compiled `grouped_mm`."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutlass_backend.bench import harness
from cutlass_backend.bench.harness import DEVICE, Timed, with_defaults, with_our_backend
from cutlass_backend.bench.recipes import QWEN3_30B_A3B
from cutlass_backend.bench.report import Options, Report, library
from cutlass_backend.bench.results import Figure
from cutlass_backend.errors import MismatchError, UnsupportedError
from cutlass_backend.kernels.kernel import NAME_PREFIX
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.spec import DType, method
from cutlass_backend.weights.dequantize import dequantize_
from cutlass_backend.weights.experts import IMPLEMENTATION
from cutlass_backend.weights.quantize import quantize_

Layer = Callable[[Tensor, Any], tuple[Tensor, Tensor, Tensor]]


class Contender(NamedTuple):
    implementation: str
    weights: tuple[Any, ...] = ()  # the arguments of `quantize_`
    allowed_error: float = 0.02  # in any token's results, which are rounded to bf16 several times


class Model(NamedTuple):
    block: str  # its class in transformers.models
    config: dict[str, Any]
    contenders: tuple[str, ...]
    skewed_tokens: tuple[int, ...] = ()


BASELINE = "grouped_mm"
CONTENDERS = {
    "bf16, unchanged": Contender(BASELINE),
    "bf16": Contender(IMPLEMENTATION),
    "block FP8": Contender(IMPLEMENTATION, ("fp8", 128, "fp8"), 0.1),  # the reference does not round activations
    "int4": Contender(IMPLEMENTATION, ("int4",)),
}
MODELS = {
    "Qwen3-30B-A3B": Model(
        "qwen3_moe.modeling_qwen3_moe.Qwen3MoeSparseMoeBlock",
        QWEN3_30B_A3B,
        tuple(CONTENDERS),
        skewed_tokens=(4096,),
    ),
    "Mixtral-8x7B": Model(
        "mixtral.modeling_mixtral.MixtralSparseMoeBlock",
        {"model_type": "mixtral", "hidden_size": 4096, "intermediate_size": 14336}
        | {"num_local_experts": 8, "num_experts_per_tok": 2},
        ("bf16, unchanged", "bf16"),
    ),
}
TOKENS = (1, 16, 256, 4096)
_COLUMNS = ("layer", "tokens", "routing", "experts", f"{BASELINE} us", "ours us", "speed-up", "our kernels")


@torch.no_grad()
def layers(options: Options) -> Report:
    """The token counts are the M of any shapes that the user gave."""
    if options.dtype is not DType.BF16:
        raise UnsupportedError(f"transformers' {BASELINE} runs in a CUDA graph only in bf16")
    report = Report('A mixture-of-experts layer with its router, with backend="cutlass"', _COLUMNS)
    counts = TOKENS if options.is_suite else tuple(dict.fromkeys(problem.m for problem in options.problems))
    for title, model in MODELS.items():
        blocks = dict(_blocks(model))
        for tokens in counts:
            options.announce(f"compiling {title} at {tokens} tokens")
            compiled = {name: (with_defaults if name == BASELINE else with_our_backend)(_layer) for name in blocks}
            for is_skewed in (False, True)[: 1 + (tokens in model.skewed_tokens)]:
                _add_rows(report, title, tokens, is_skewed, blocks, compiled, options)
    return report


def _layer(x: Tensor, block: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The block's `forward`. It also gives the routing, in which implementations may break near ties differently."""
    _, weights, ids = block.gate(x)
    return block.experts(x, ids, weights), ids, weights


def _blocks(model: Model) -> Iterator[tuple[str, Any]]:
    """The baseline and each contender, made from the same random weights."""
    module, _, name = model.block.rpartition(".")
    config = library("transformers").AutoConfig.for_model(**model.config)
    torch.manual_seed(0)
    with torch.device("meta"):
        dense = getattr(library(f"transformers.models.{module}"), name)(config)
    dense = dense.bfloat16().to_empty(device=DEVICE).requires_grad_(False).eval()
    for weight in dense.parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5)
    config._experts_implementation = BASELINE
    yield BASELINE, dense
    for label in model.contenders:
        block = copy.deepcopy(dense, {id(weight): weight for weight in dense.parameters()})
        block.experts.config._experts_implementation = CONTENDERS[label].implementation
        if CONTENDERS[label].weights:
            quantize_(block, *CONTENDERS[label].weights)
        yield label, block


def _add_rows(
    report: Report,
    title: str,
    tokens: int,
    is_skewed: bool,
    blocks: dict[str, Any],
    compiled: dict[str, Layer],
    options: Options,
) -> None:
    turns = {name: _turns(block, tokens, is_skewed) for name, block in blocks.items()}
    for name, own in turns.items():
        _check(f"{name} for {title} at {tokens} tokens", compiled[name], *own[0], CONTENDERS.get(name))
    timed: Timed = {name: (compiled[name], own) for name, own in turns.items()}
    with torch.compiler.set_stance("fail_on_recompile"):
        us = harness.median_us(timed, options)

    x, block = turns[BASELINE][0]
    loads = _layer(x, block)[1].flatten().bincount(minlength=len(block.gate.weight))
    routing = f"skewed: {float(loads.max() / loads.float().mean()):.1f}x the mean" if is_skewed else "random"
    baseline = us.pop(BASELINE)
    for name, ours in us.items():
        _, launches = our_launches(partial(compiled[name], *turns[name][0]))
        kernels = ", ".join(launch.removeprefix(NAME_PREFIX) for launch in launches) or "none: ATen won"
        work = f"{title}, {tokens} tokens{', skewed' * is_skewed}"
        figure = Figure.against({BASELINE: baseline}, ours, op=name, work=work, dtype=options.dtype, kernel=kernels)
        times = f"{baseline:.1f}", f"{ours:.1f}", f"{figure.speedup:.3f}"
        report.add([title, str(tokens), routing, name, *times, kernels], figure)


def _turns(block: Any, tokens: int, is_skewed: bool) -> list[tuple[Tensor, Any]]:
    """Inputs and copies of the block to rotate through, so that the weights that calls read overflow L2 many times.

    Copies alone would not do, since a few tokens read only a few experts. The first inputs are the same for any block.
    """
    experts, width = block.gate.weight.shape
    whole = sum(x.nbytes for x in block.experts.parameters())
    wanted = method.l2_multiple(tokens) * _l2_bytes()
    copies = [block, *(copy.deepcopy(block) for _ in range(min(ceil(wanted / whole), method.MAX_CALLS) - 1))]
    count = min(ceil(wanted / (whole * min(1, tokens * block.gate.top_k / experts))), method.MAX_CALLS)

    torch.manual_seed(1)  # with the weights' seed, each token would equal one of their rows
    # A direction that all tokens share favours some experts, by as much as the tokens' own differences do.
    shared = torch.randn(width, device=DEVICE) * is_skewed
    inputs = [(torch.randn(tokens, width, device=DEVICE) + shared) / (1 + is_skewed) ** 0.5 for _ in range(count)]
    return list(zip((x.bfloat16() for x in inputs), cycle(copies), strict=False))


def _l2_bytes() -> int:
    return int(torch.cuda.get_device_properties(DEVICE).L2_cache_size)


def _check(name: str, layer: Layer, x: Tensor, block: Any, contender: Contender | None) -> None:
    """Against transformers' own loop over the same weights in fp32, on the routing that the layer chose."""
    twin = copy.deepcopy(block).float()
    dequantize_(twin)
    twin.experts.config._experts_implementation = "eager"
    layer(x, block)  # compiles
    out, ids, weights = layer(x, block)
    exact = twin.experts(x.float(), ids, weights.float())
    worst = float(((out - exact).norm(dim=1) / exact.norm(dim=1)).max())
    if not worst <= (contender or Contender(BASELINE)).allowed_error:
        raise MismatchError(f"{name} has a relative error of {worst:.1e}")
    if not float((weights.sort().values - twin.gate(x.float())[1].sort().values).abs().max()) <= 0.02:
        raise MismatchError(f"{name} has wrong routing weights")
