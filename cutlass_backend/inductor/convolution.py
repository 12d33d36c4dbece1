"""Turns 1x1 and patch-embedding convolutions into GEMMs, where that is faster than cuDNN."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from math import prod
from typing import Any

import torch
from torch._inductor import config, inductor_prims
from torch._inductor.graph import GraphLowering
from torch._inductor.pattern_matcher import CallFunctionVarArgs
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, has_free_symbols, statically_known_true

from cutlass_backend import log
from cutlass_backend.autotune import pins, timer
from cutlass_backend.autotune.measurement import Measurement
from cutlass_backend.autotune.records import Record
from cutlass_backend.errors import TuningError, UnsupportedError
from cutlass_backend.inductor import graph_cache, notes, patches, precision, site, specs, traced
from cutlass_backend.inductor.traced import hints, value
from cutlass_backend.spec import Problem

CONVOLUTION = torch.ops.aten.convolution.default
Form = Callable[..., torch.Tensor]  # of (x, weight, bias)


class _Way(Enum):
    CUDNN = "cudnn"
    GEMM = "gemm"


def rewrite_convolutions(graph: Graph) -> None:
    convolutions = graph.find_nodes(op="call_function", target=CONVOLUTION)
    gemms = [node for node in convolutions if _has_separate_windows(node)]
    for node in convolutions:
        _keep_with_cudnn_unless_tf32_is_allowed(node)
    is_relaid = 0 < len(gemms) < len(convolutions) and _goes_channels_last(graph)
    for node in gemms:
        try:
            form = _choose_form(node, is_relaid)
        except UnsupportedError as reason:
            traced.log_declined("convolution", [value(x) for x in node.args[:2]], reason)
            notes.declined(node, reason)
            continue
        match: Any = CallFunctionVarArgs(CONVOLUTION).match(node)
        match.replace_by_example(lambda *operands, form=form: (form(*operands),), list(filter(None, node.args[:3])))


def _keep_with_cudnn_unless_tf32_is_allowed(node: Any) -> None:
    """With GEMM autotuning on, Inductor makes a 1x1 convolution an mm, which follows the matmul setting alone."""
    weight = value(node.args[1])
    if weight.is_cuda and precision.allows_tf32() and all(statically_known_true(x == 1) for x in weight.shape[2:]):
        try:
            precision.check_convolution(weight.dtype)
        except UnsupportedError:
            node.meta["should_fallback"] = True


def _has_separate_windows(node: Any) -> bool:
    _, weight, _, stride, padding, dilation, is_transposed, _, groups = node.args
    window = value(weight).shape[2:]
    if has_free_symbols(value(weight)) or is_transposed or groups != 1:
        return False
    strides = list(stride) * (len(window) // len(stride))  # one number may stand for all
    return strides == list(window) and set(padding) == {0} and set(dilation) == {1}


def _goes_channels_last(graph: Graph) -> bool:
    """Whether Inductor may lay out the whole network so, whatever strides it was traced with."""
    module: Any = graph.owning_module
    return any(GraphLowering.decide_layout_opt(module, is_inference=each) for each in (False, True))


def _choose_form(node: Any, is_relaid: bool) -> Form:
    """Raises UnsupportedError with the reason."""
    x, weight = map(value, node.args[:2])
    if free_unbacked_symbols(x) or 0 in [each for each in (*x.shape, *weight.shape) if isinstance(each, int)]:
        raise UnsupportedError("it is empty, or its size depends on data")
    precision.check_convolution(x.dtype)
    is_1x1, is_channels_last = prod(weight.shape[2:]) == 1, patches.is_channels_last(x)
    is_relaid &= x.dim() == 4 and not is_channels_last
    if is_relaid and is_1x1:
        raise UnsupportedError("Inductor makes it an mm once the network is channels-last, and we race that")
    gives_channels_last = patches.is_channels_last(value(node))
    with V.fake_mode:
        stand_ins = _like(x, is_relaid), _like(weight)
        by_images = is_1x1 and not (is_channels_last or gives_channels_last) and not has_free_symbols(x.shape[2:])
        by_images = by_images and traced.is_served(*patches.as_images(*stand_ins))
        a, b = (patches.as_images if by_images else patches.as_rows)(*stand_ins)
    traced.check_mm(a, b)

    gemm = patches.by_images if by_images else patches.by_rows
    form = gemm if gives_channels_last else lambda *operands: gemm(*operands).contiguous()
    if is_1x1 and is_channels_last:  # Inductor would make this mm itself, but too late for fusion
        return form if node.args[0].op == "placeholder" else partial(_in_place, form)
    if not (is_1x1 and config.conv_1x1_as_mm):
        _check_faster(gemm if is_relaid else form, specs.problem_of(traced.matrix(a), traced.matrix(b)), *stand_ins)
    return form


def _in_place(gemm: Form, x: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
    """Has the producer of `x` write it channels-last. Inductor would otherwise write it twice, in two shapes."""
    return gemm(inductor_prims.force_stride_order(x, x.stride()), *rest)


def _like(x: torch.Tensor, channels_last: bool = False) -> torch.Tensor:
    """Uninitialised, and at the hints."""
    empty = torch.empty_strided(hints(x.shape), hints(x.stride()), dtype=x.dtype, device=x.device)
    return empty.contiguous(memory_format=torch.channels_last) if channels_last else empty


def _check_faster(form: Form, problem: Problem, x: torch.Tensor, weight: torch.Tensor) -> None:
    if not all(pin.names_aten for pin in pins.covering(problem)):
        return
    if site.is_deterministic():
        raise UnsupportedError("deterministic mode times nothing, and only a race can tell if a GEMM is faster")
    try:
        times = _ConvolutionMeasurement(problem, x.device, form, x, weight).run(list(_Way))
    except TuningError as reason:
        graph_cache.skip_this_graph()
        raise UnsupportedError(f"it cannot be timed, because {reason}") from None
    verdict = (
        f"cuDNN takes {times[_Way.CUDNN]:.1f} us, and a GEMM of {problem} takes {times[_Way.GEMM]:.1f} with its copies"
    )
    if timer.fastest(times) is _Way.CUDNN:
        raise UnsupportedError(verdict)
    log.info(f"a convolution becomes a GEMM: {verdict}")


@dataclass
class _ConvolutionMeasurement(Measurement[_Way]):
    problem: Problem
    device: torch.device
    form: Form
    x: torch.Tensor
    weight: torch.Tensor

    def record(self, choices: Sequence[_Way]) -> Record:
        operands = "_".join(f"{list(each.shape)}{list(each.stride())}" for each in (self.x, self.weight))
        return Record(self.problem, [f"{way.value}_{self.x.dtype}_{operands}" for way in choices], self.device)

    def time(self, choices: Sequence[_Way]) -> dict[_Way, float]:
        return dict(zip(_Way, _race(self.form, self.x, self.weight, self.problem), strict=True))


def _race(form: Form, x: torch.Tensor, weight: torch.Tensor, problem: Problem) -> list[float]:
    """With ATen's GEMM and copies, so nothing is built. The later race and Inductor's fusion only improve on those."""
    with unset_fake_temporarily(), torch.no_grad(), torch.cuda.device(x.device):
        generator = torch.Generator(x.device).manual_seed(0)
        x, weight = _like(x), _like(weight)
        for each in (x, weight):
            each.new_empty(0).set_(each.untyped_storage()).normal_(generator=generator)
        window = list(weight.shape[2:])
        ones, zeros = [1] * len(window), [0] * len(window)
        contenders: dict[_Way, timer.Call] = {
            _Way.CUDNN: lambda weight: CONVOLUTION(x, weight, None, window, zeros, ones, False, zeros, 1),
            _Way.GEMM: partial(form, x),
        }
        return list(timer.rank(contenders, timer.weight_copies([weight], problem.m)).values())
