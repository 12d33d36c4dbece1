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
from torch.nn import functional

from cutlass_backend import log
from cutlass_backend.autotune import pins, timer
from cutlass_backend.autotune.measurement import Measurement
from cutlass_backend.autotune.records import Record
from cutlass_backend.errors import TuningError, UnsupportedError
from cutlass_backend.inductor import graph_cache, precision
from cutlass_backend.inductor.gemm_report import note_declined
from cutlass_backend.inductor.specs import check_mm, is_deterministic, log_declined, matrix, problem_of, supports_mm
from cutlass_backend.inductor.views import hints, value
from cutlass_backend.spec import Problem
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES

CONVOLUTION = torch.ops.aten.convolution.default
Form = Callable[..., torch.Tensor]  # a convolution as a GEMM, which takes (x, weight, bias)


class _Method(Enum):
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
            log_declined("convolution", [value(x) for x in node.args[:2]], reason)
            note_declined(node, reason)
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
    """Whether Inductor may make the whole network channels-last, whatever strides it was traced with."""
    module: Any = graph.owning_module
    return any(GraphLowering.decide_layout_opt(module, is_inference=each) for each in (False, True))


def _choose_form(node: Any, is_relaid: bool) -> Form:
    """The GEMM to replace this convolution with. Raises UnsupportedError if cuDNN should keep it."""
    x, weight = map(value, node.args[:2])
    if free_unbacked_symbols(x) or 0 in [each for each in (*x.shape, *weight.shape) if isinstance(each, int)]:
        raise UnsupportedError("it is empty, or its size depends on data")
    precision.check_convolution(x.dtype)
    is_1x1, is_channels_last = prod(weight.shape[2:]) == 1, _is_channels_last(x)
    is_relaid &= x.dim() == 4 and not is_channels_last
    if is_relaid and is_1x1:
        raise UnsupportedError("Inductor makes it an mm once the network is channels-last, and we autotune that")
    gives_channels_last = _is_channels_last(value(node))
    with V.fake_mode:
        stand_ins = _like(x, is_relaid), _like(weight)
        by_images = is_1x1 and not (is_channels_last or gives_channels_last) and not has_free_symbols(x.shape[2:])
        by_images = by_images and supports_mm(*_per_image_operands(*stand_ins))
        a, b = (_per_image_operands if by_images else _im2col_operands)(*stand_ins)
    check_mm(a, b)

    gemm = _per_image_gemm if by_images else _im2col_gemm
    form = gemm if gives_channels_last else lambda *operands: gemm(*operands).contiguous()
    if is_1x1 and is_channels_last:  # Inductor would make this mm itself, but too late for fusion
        return form if node.args[0].op == "placeholder" else partial(_in_place, form)
    if not (is_1x1 and config.conv_1x1_as_mm):
        _check_faster(gemm if is_relaid else form, problem_of(matrix(a), matrix(b)), *stand_ins)
    return form


def _in_place(gemm: Form, x: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
    """Has the producer of `x` write it channels-last. Inductor would otherwise write it twice, in two shapes."""
    return gemm(inductor_prims.force_stride_order(x, x.stride()), *rest)


def _like(x: torch.Tensor, channels_last: bool = False) -> torch.Tensor:
    """An uninitialised tensor like `x`, with each symbolic size replaced by its hint."""
    empty = torch.empty_strided(hints(x.shape), hints(x.stride()), dtype=x.dtype, device=x.device)
    return empty.contiguous(memory_format=torch.channels_last) if channels_last else empty


def _check_faster(form: Form, problem: Problem, x: torch.Tensor, weight: torch.Tensor) -> None:
    if not all(pin.names_aten for pin in pins.covering(problem)):
        return
    if is_deterministic():
        raise UnsupportedError("deterministic mode times nothing, and only timing can tell if a GEMM is faster")
    try:
        times = _ConvolutionMeasurement(problem, x.device, form, x, weight).run(list(_Method))
    except TuningError as reason:
        graph_cache.skip_this_graph()
        raise UnsupportedError(f"it cannot be timed, because {reason}") from None
    cudnn_us, gemm_us = times[_Method.CUDNN], times[_Method.GEMM]
    comparison = f"cuDNN takes {cudnn_us:.1f} us, and a GEMM of {problem} takes {gemm_us:.1f} with its copies"
    if timer.fastest(times) is _Method.CUDNN:
        raise UnsupportedError(comparison)
    log.info(f"a convolution becomes a GEMM: {comparison}")


@dataclass
class _ConvolutionMeasurement(Measurement[_Method]):
    problem: Problem
    device: torch.device
    form: Form
    x: torch.Tensor
    weight: torch.Tensor

    def record(self, choices: Sequence[_Method]) -> Record:
        operands = "_".join(f"{list(each.shape)}{list(each.stride())}" for each in (self.x, self.weight))
        return Record(self.problem, [f"{method.value}_{self.x.dtype}_{operands}" for method in choices], self.device)

    def time(self, choices: Sequence[_Method]) -> dict[_Method, float]:
        return dict(zip(_Method, _time_both(self.form, self.x, self.weight, self.problem), strict=True))


def _time_both(form: Form, x: torch.Tensor, weight: torch.Tensor, problem: Problem) -> list[float]:
    """Times cuDNN and the GEMM form. ATen runs the GEMM, so nothing is built; autotuning can only improve on it."""
    with unset_fake_temporarily(), torch.no_grad(), torch.cuda.device(x.device):
        generator = torch.Generator(x.device).manual_seed(0)
        x, weight = _like(x), _like(weight)
        for each in (x, weight):
            each.new_empty(0).set_(each.untyped_storage()).normal_(generator=generator)
        window = list(weight.shape[2:])
        ones, zeros = [1] * len(window), [0] * len(window)
        calls: dict[_Method, timer.Call] = {
            _Method.CUDNN: lambda weight: CONVOLUTION(x, weight, None, window, zeros, ones, False, zeros, 1),
            _Method.GEMM: partial(form, x),
        }
        return list(timer.rank(calls, timer.weight_copies([weight], problem.m)).values())


def _im2col_operands(x: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The operands, [patches, K] and [K, channels]. K is in the weight's memory order, and padded for TMA."""
    patches = x
    for dim, (count, extent) in enumerate(zip(_grid(x, weight), weight.shape[2:], strict=True)):
        axis = 2 + 2 * dim
        patches = (patches.narrow(axis, 0, count * extent) if extent > 1 else patches).unflatten(axis, (count, extent))
    grid, window = range(2, patches.dim(), 2), range(3, patches.dim(), 2)
    if _is_channels_last(weight):
        patches, weight = patches.permute(0, *grid, *window, 1), weight.movedim(1, -1)
    else:
        patches = patches.permute(0, *grid, 1, *window)
    weight = weight.flatten(1)
    rows = patches.reshape(-1, weight.shape[1])
    if padding := -weight.shape[1] % (ALIGNMENT_BYTES // x.element_size()):
        rows, weight = functional.pad(rows, (0, padding)), functional.pad(weight, (0, padding))
    return rows.contiguous(), weight.contiguous().t()


def _im2col_gemm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """The result is channels-last. A 1x1 convolution of a channels-last input takes no copy."""
    a, b = _im2col_operands(x, weight)
    product = torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)
    return product.view(x.shape[0], *_grid(x, weight), b.shape[1]).movedim(-1, 1)


def _per_image_operands(x: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For a 1x1 convolution: the one weight, and a [channels, pixels] matrix for each image."""
    return weight.flatten(1).expand(x.shape[0], -1, -1), x.flatten(2)


def _per_image_gemm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """The result is contiguous, and a contiguous input takes no copy."""
    product = torch.bmm(*_per_image_operands(x, weight))
    # Not baddbmm: should ATen win, it would first copy the bias to the whole output.
    return torch.unflatten(product if bias is None else product + bias.unsqueeze(1), 2, x.shape[2:])


def _is_channels_last(x: torch.Tensor) -> bool:
    return isinstance(x.stride(1), int) and x.stride(1) == 1


def _grid(x: torch.Tensor, weight: torch.Tensor) -> list[int]:
    return [size // extent for size, extent in zip(x.shape[2:], weight.shape[2:], strict=True)]
