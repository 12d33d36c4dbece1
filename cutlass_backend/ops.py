"""The GEMM op, `torch.ops.cutlass_backend.gemm`, and the ops for compressed weights that decompose to it.

`gemm` takes a kernel's tensors and its spec. The other ops only check their arguments and name the spec, which Dynamo
could not trace. So a Dynamo graph holds those, and Inductor sees only `gemm`.
"""

import json
import re
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cutlass_backend import log
from cutlass_backend.autotune import on_demand
from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.runtime import evaluation, fallback
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.dispatch import Dispatcher, Launch
from cutlass_backend.runtime.launcher import Launcher
from cutlass_backend.runtime.operands import dtype_of, output_size, torch_dtype, weight_type_of
from cutlass_backend.spec import (
    Accumulator,
    Broadcast,
    Call,
    DType,
    Epilogue,
    GemmSpec,
    Input,
    Layout,
    Problem,
    WeightFormat,
    Zeros,
)
from cutlass_backend.spec.epilogue import activation_named, gate, linear_epilogue, rounded, scaled_linear_epilogue
from cutlass_backend.spec.formats import SCALE_BLOCK, kept_values, metadata_shape
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES
from cutlass_backend.spec.tensors import scale_blocks

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_MAX_CACHED_CALLS = 16384

Optional = Tensor | None
# Checks an op's arguments, and gives its spec and the result's dtype. It takes an activation after the arguments.
Describe = Callable[..., tuple[GemmSpec, torch.dtype]]
# The launch, and the dtype and size of its result, by everything about the arguments that `Describe` reads.
_calls: dict[Hashable, tuple[Launch, torch.dtype, tuple[int, ...], bool]] = {}


class Gemm(NamedTuple):
    """The arguments of `gemm`, and the dtype of its result, which unlike a spec's may be fp64."""

    tensors: list[Tensor]
    spec: str
    dtype: torch.dtype


def run(describe: Describe, tensors: Sequence[Optional], *options: Hashable) -> Tensor:
    """Computes a compressed GEMM now, without autograd. Eager decoding is bound by the time spent here.

    If no kernel can run it, ATen does, with a warning on a GPU.
    """
    key = _key(describe, tensors, options)
    a, b, *rest = [x for x in tensors if x is not None]
    if not (call := _calls.get(key)):
        spec, dtype = describe(*tensors, *options)
        if not (launch := _choose(spec, dtype, a, b, *rest)):
            return fallback.compute(spec, a, b, *rest, dtype=dtype)
        if len(_calls) >= _MAX_CACHED_CALLS:
            _calls.clear()
        call = _calls[key] = launch, dtype, output_size(spec, [a, b, *rest]), spec.a_is_k_major
    launch, dtype, size, is_k_major = call
    out = a.new_empty(size, dtype=dtype)
    launch(aligned(a) if is_k_major else aligned(a.t()).t(), b, *rest, out=out)
    return out


def is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_observed(x: Tensor, bias: Optional) -> bool:
    """Whether autograd, a tracer, a dispatch mode or a tensor subclass needs to see a product with these as an op."""
    return bool(
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or needs_gradient(x, bias)
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
    )


def needs_gradient(rows: Tensor, bias: Optional) -> bool:
    return torch.is_grad_enabled() and (rows.requires_grad or (bias is not None and bias.requires_grad))


def launcher_of(describe: Describe, tensors: Sequence[Optional], *options: Hashable) -> Launcher | None:
    """The kernel that `run` has settled on for these arguments, if it has."""
    launch, *_ = _calls.get(_key(describe, tensors, options), (None,))
    a = tensors[0]
    assert a is not None
    return launch.launcher(a.shape[0], a.get_device()) if isinstance(launch, Dispatcher) else None


def _key(describe: Describe, tensors: Sequence[Optional], options: Sequence[Hashable]) -> Hashable:
    signature = [x if x is None else (x.shape, x.dtype, x.device) for x in tensors]
    return describe, *signature, *options, torch.are_deterministic_algorithms_enabled()


def aligned(a: Tensor) -> Tensor:
    """The activations, or a copy whose rows are contiguous and start on 16 bytes. It is small beside the weight."""
    (m, k), (pitch, step) = a.shape, a.stride()
    unit = ALIGNMENT_BYTES // a.element_size()
    if step == 1 and pitch >= k and pitch % unit == 0 and a.data_ptr() % ALIGNMENT_BYTES == 0:
        return a
    return a.new_empty((m, k + -k % unit))[:, :k].copy_(a)


def autocast(x: Tensor, device_type: str) -> Tensor:
    """An activation or a bias, as autocast hands it to a GEMM."""
    is_eligible = x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(device_type)) if is_eligible else x


def warn_fallback(cost: str, reason: object) -> None:
    message = f"{cost} and multiplied by torch, because {reason}"
    log.warn_once(message, topic=re.sub(r"\d+", "", message))  # once for all sizes


@lru_cache(maxsize=1024)
def dumps(spec: GemmSpec) -> str:
    """A spec as an argument of `gemm`. It has no double quotes, which Inductor's C++ wrapper would not escape."""
    return json.dumps(spec.to_json()).replace('"', "'")


@lru_cache(maxsize=1024)
def loads(text: str) -> GemmSpec:
    return GemmSpec.from_json(json.loads(text.replace("'", '"')))


def _choose(spec: GemmSpec, dtype: torch.dtype, a: Tensor, b: Tensor, *rest: Tensor) -> Launch | None:
    *groups, m, n = output_size(spec, [a, b, *rest])
    if a.is_cpu or a.is_meta or 0 in (a.numel(), m, n, *groups):
        return None
    try:
        gpu_of(a.device)
        if a.element_size() > 2:
            raise UnsupportedError(f"the activations are {a.dtype}, and our kernels need bf16 or fp16")
        if _has_fp64(dtype, rest):
            raise UnsupportedError("there are no kernels for torch.float64")
        return on_demand.dispatcher(spec, Problem(m, n, a.shape[1], *groups, *b.shape[:-2]), a.device)
    except UnsupportedError as reason:
        warn_fallback(fallback.describe(spec), reason)
        return None


def _has_fp64(dtype: torch.dtype, tensors: Sequence[Tensor]) -> bool:
    return torch.float64 in (dtype, *(x.dtype for x in tensors))


def _spec_dtype(dtype: torch.dtype) -> DType:
    """Specs have no fp64. Only the fallback computes in it, and that takes the dtype from the tensors."""
    return DType.FP32 if dtype == torch.float64 else dtype_of(dtype)


def weight_format(
    codes: torch.dtype, scales: torch.dtype | None, has_points: bool, has_offsets: bool, group_size: int | None
) -> WeightFormat:
    """Raises SpecError."""
    if has_points and has_offsets:
        raise SpecError("a weight has zero points or offsets, not both")
    try:
        code_type, scale_dtype = weight_type_of(codes), None if scales is None else dtype_of(scales)
    except UnsupportedError:
        raise SpecError(
            "codes must be uint8 (packed int4), int8 or float8_e4m3fn, and scales bf16, fp16 or fp32; "
            f"got {codes} and {scales}"
        ) from None
    zeros = Zeros.POINT if has_points else Zeros.OFFSET if has_offsets else Zeros.NONE
    return WeightFormat(code_type, scale_dtype=scale_dtype, group_size=group_size, zeros=zeros)


# These raise SpecError. They read no values, and sizes may be symbolic.


def describe_mixed(
    a: Tensor,
    b: Tensor,
    scales: Optional,
    points: Optional,
    offsets: Optional,
    bias: Optional,
    group_size: int | None,
    activation: str | None = None,
) -> tuple[GemmSpec, torch.dtype]:
    """`mixed_mm`: 16-bit activations times a quantised weight (W4A16 or W8A16)."""
    scale_dtype = None if scales is None else scales.dtype
    weights = weight_format(b.dtype, scale_dtype, points is not None, offsets is not None, group_size)
    if a.dtype not in FLOAT_DTYPES:
        raise SpecError(f"the activations must be floating point, not {a.dtype}")
    if a.dim() != 2 or b.dim() != 2 or b.shape[0] != weights.code_bytes(a.shape[1]):
        raise SpecError(f"cannot multiply {list(a.shape)} by {weights.dtype} codes of shape {list(b.shape)}")
    groups, n = weights.groups(a.shape[1]), b.shape[1]
    by_group = {
        name: x for name, x in {"scales": scales, "points": points, "offsets": offsets}.items() if x is not None
    }
    for name, x in by_group.items():
        if x.shape != (groups, n) and (group_size or x.shape != (n,)):
            raise SpecError(f"{name} must be [{groups}, {n}], not {list(x.shape)}")
        if x.dtype != scale_dtype:
            raise SpecError(f"{name} must be {scale_dtype}, as the scales are, not {x.dtype}")
    dtype, bias_dtype = _spec_dtype(a.dtype), _check_bias_and_devices(a, b, bias, None, **by_group)
    return GemmSpec(dtype, weights=weights, epilogue=linear_epilogue(dtype, bias_dtype, activation)), a.dtype


def describe_sparse(
    a: Tensor, b: Tensor, metadata: Tensor, bias: Optional, activation: str | None = None
) -> tuple[GemmSpec, torch.dtype]:
    """`sparse_mm`: activations times a 2:4 weight of their dtype, whose kept values are `b`."""
    if a.dtype not in FLOAT_DTYPES or b.dtype != a.dtype:
        raise SpecError(f"the activations and the values must have one floating dtype, not {a.dtype} and {b.dtype}")
    _check_two_of_four(a, b, metadata)
    dtype, bias_dtype = _spec_dtype(a.dtype), _check_bias_and_devices(a, b, bias, metadata)
    return GemmSpec(dtype, sparse=True, epilogue=linear_epilogue(dtype, bias_dtype, activation)), a.dtype


def describe_scaled(
    a: Tensor,
    b: Tensor,
    metadata: Optional,
    a_scales: Tensor,
    b_scales: Tensor,
    bias: Optional,
    out_dtype: torch.dtype,
    activation: str | None = None,
) -> tuple[GemmSpec, torch.dtype]:
    """`scaled_mm`: `(a @ b) * a_scales * b_scales + bias`, in int8 or e4m3 (W8A8). With metadata, `b` is 2:4."""
    if a.dtype not in (torch.int8, torch.float8_e4m3fn) or b.dtype != a.dtype:
        raise SpecError(f"a and b must both be int8 or both be float8_e4m3fn, not {a.dtype} and {b.dtype}")
    if metadata is not None:
        _check_two_of_four(a, b, metadata)
    elif a.dim() != 2 or b.dim() != 2 or b.shape[0] != a.shape[1]:
        raise SpecError(f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    m, n = a.shape[0], b.shape[1]
    if a_scales.shape != (m, 1) or a_scales.dtype != torch.float32:
        raise SpecError(f"a_scales must be torch.float32 [{m}, 1], not {a_scales.dtype} {list(a_scales.shape)}")
    if b_scales.shape != (1, n) or b_scales.dtype not in FLOAT_DTYPES:
        found = f"{list(b_scales.shape)} and {b_scales.dtype}"
        raise SpecError(f"b_scales must be [1, {n}] and floating point, not {found}")
    if out_dtype not in FLOAT_DTYPES:
        raise SpecError(f"out_dtype must be bfloat16, float16, float32 or float64, not {out_dtype}")
    bias_dtype = _check_bias_and_devices(a, b, bias, metadata, a_scales=a_scales, b_scales=b_scales)
    dtype = _spec_dtype(out_dtype)
    epilogue = scaled_linear_epilogue(dtype, _spec_dtype(b_scales.dtype), bias_dtype, activation)
    return GemmSpec(dtype, operands=weight_type_of(a.dtype), sparse=metadata is not None, epilogue=epilogue), out_dtype


def describe_block_scaled(
    a: Tensor,
    b: Tensor,
    b_scales: Tensor,
    a_scales: Tensor,
    bias: Optional,
    out_dtype: torch.dtype,
    activation: str | None = None,
) -> tuple[GemmSpec, torch.dtype]:
    """`block_scaled_mm`: e4m3 operands, with a scale for each 128x128 block of `b` and each 1x128 group of `a`."""
    if a.dtype != torch.float8_e4m3fn or b.dtype != a.dtype:
        raise SpecError(f"a and b must both be float8_e4m3fn, not {a.dtype} and {b.dtype}")
    if a.dim() != 2 or b.dim() != 2 or b.shape[0] != a.shape[1]:
        raise SpecError(f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    _check_tensor("a_scales", a_scales, (a.shape[0], scale_blocks(a.shape[1])), torch.float32)
    _check_tensor("b_scales", b_scales, (scale_blocks(a.shape[1]), scale_blocks(b.shape[1])), torch.float32)
    if out_dtype not in FLOAT_DTYPES:
        raise SpecError(f"out_dtype must be bfloat16, float16, float32 or float64, not {out_dtype}")
    bias_dtype = _check_bias_and_devices(a, b, bias, a_scales=a_scales, b_scales=b_scales)
    dtype = _spec_dtype(out_dtype)
    epilogue = linear_epilogue(dtype, bias_dtype, activation)
    return GemmSpec(dtype, operands="fp8", block_scaled=True, epilogue=epilogue), out_dtype


def _check_tensor(name: str, x: Optional, shape: Sequence[int], *dtypes: torch.dtype) -> None:
    if x is None or x.shape != tuple(shape) or x.dtype not in dtypes:
        found = None if x is None else f"{x.dtype} {list(x.shape)}"
        raise SpecError(f"{name} must be {' or '.join(map(str, dtypes))} {list(shape)}, not {found}")


def grouped_call(
    a: Tensor,
    b: Tensor,
    ends: Tensor,
    indices: Optional = None,
    scales: Optional = None,
    points: Optional = None,
    offsets: Optional = None,
    a_scales: Optional = None,
    bias: Optional = None,
    group_size: int | None = None,
    activation: str | None = None,
    gated: bool = False,
    limit: float | None = None,
    alpha: float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Gemm:
    """`grouped_mm`: rows `ends[g - 1]` to `ends[g]` of `a`, or of `a[indices]`, times `b[g]`, plus `bias[g]`.

    `b` and its scales and zeros are those of a linear layer, stacked. With `a_scales` it is W8A8, and a `group_size`
    of 128 then means block scales. If it is `gated`, the first half of the channels gates the second.
    """
    named = {"b": b, "ends": ends, "indices": indices, "a_scales": a_scales, "bias": bias}
    extras = {name: x for name, x in {"scales": scales, "points": points, "offsets": offsets}.items() if x is not None}
    for name, x in (named | extras).items():
        if x is not None and x.device != a.device:
            raise SpecError(f"the activations are on {a.device}, but {name} is on {x.device}")
    if a.dim() != 2 or b.dim() != 3 or not b.shape[0]:
        raise SpecError(f"a must be [rows, K] and b [groups, K, N], not {list(a.shape)} and {list(b.shape)}")
    k, (groups, depth, n) = a.shape[1], b.shape
    is_w8a8, is_block_scaled = a_scales is not None, a_scales is not None and group_size is not None
    weights = None
    if is_w8a8:
        if a.dtype not in (torch.int8, torch.float8_e4m3fn) or b.dtype != a.dtype:
            raise SpecError(f"a and b must both be int8 or both be float8_e4m3fn, not {a.dtype} and {b.dtype}")
        if points is not None or offsets is not None or group_size not in (None, SCALE_BLOCK):
            raise SpecError(f"with a_scales there are no zeros, and group_size is {SCALE_BLOCK} or None")
        blocks = scale_blocks(k) if is_block_scaled else 1
        _check_tensor("a_scales", a_scales, (a.shape[0], blocks), torch.float32)
        if is_block_scaled:
            _check_tensor("scales", scales, (groups, blocks, scale_blocks(n)), torch.float32)
        else:
            _check_tensor("scales", scales, (groups, 1, n), *FLOAT_DTYPES)
    elif a.dtype not in FLOAT_DTYPES:
        raise SpecError(f"the activations must be floating point, or have a_scales, not {a.dtype}")
    elif b.dtype != a.dtype or extras or group_size is not None:
        scale_dtype = None if scales is None else scales.dtype
        weights = weight_format(b.dtype, scale_dtype, points is not None, offsets is not None, group_size)
        for name, x in extras.items():
            _check_tensor(name, x, (groups, weights.groups(k), n), scale_dtype or x.dtype)
    if depth != (weights.code_bytes(k) if weights else k):
        raise SpecError(f"cannot multiply {list(a.shape)} by {b.dtype} {list(b.shape)}")
    _check_tensor("ends", ends, (groups,), torch.int32)
    if indices is not None:
        _check_tensor("indices", indices, (indices.numel(),), torch.int32)
        if isinstance(a.shape[0], int) and a.shape[0] == 0 and indices.numel() != 0:
            raise SpecError("a has no rows for the indices to pick")
    if bias is not None:
        _check_tensor("bias", bias, (groups, n), *FLOAT_DTYPES)
    if gated and n % (unit := 2 * SCALE_BLOCK if is_block_scaled else 2):
        raise SpecError(f"a gated weight must have a multiple of {unit} channels, not {n}")
    if (dtype := out_dtype or a.dtype) not in FLOAT_DTYPES:
        raise SpecError(f"out_dtype must be bfloat16, float16, float32 or float64, not {out_dtype}")

    def halves(x: Tensor) -> Sequence[Tensor]:
        return x.split(x.shape[-1] // 2, -1) if gated else [x]

    # Per-token and per-channel scales of W8A8 are inputs of the epilogue.
    channel_scales = extras.pop("scales") if is_w8a8 and not is_block_scaled else None
    by_channel = [
        half for x in (channel_scales, None if bias is None else bias[:, None]) if x is not None for half in halves(x)
    ]
    stored = [x for weight in zip(*map(halves, (b, *extras.values())), strict=True) for x in weight]
    of_rows = [a_scales, ends, indices] if is_block_scaled else [ends, indices, a_scales]
    tensors = [x for x in (a, *stored, *of_rows, *by_channel) if x is not None]
    dtypes = (None if x is None else _spec_dtype(x.dtype) for x in (channel_scales, bias))
    text = _grouped_spec(
        _spec_dtype(dtype if is_w8a8 else a.dtype),
        _grouped_epilogue(_spec_dtype(dtype), *dtypes, activation, gated, limit, alpha),
        b_layout=Layout.ROW if b.stride(2) == 1 and b.stride(1) != 1 else Layout.COLUMN,
        weights=weights,
        operands=weight_type_of(a.dtype) if is_w8a8 else None,
        out_dtype=_spec_dtype(dtype),
        gathered=indices is not None,
        block_scaled=is_block_scaled,
    )
    return Gemm(tensors, text, dtype)


@lru_cache(maxsize=256)
def _grouped_spec(dtype: DType, epilogue: Epilogue, **keywords: Any) -> str:
    return dumps(GemmSpec(dtype, epilogue=epilogue, grouped=True, **keywords))


@lru_cache(maxsize=256)
def _grouped_epilogue(
    dtype: DType,
    scales: DType | None,
    bias: DType | None,
    activation: str | None,
    gated: bool,
    limit: float | None,
    alpha: float | None,
) -> Epilogue:
    """Its inputs are W8A8's scales for the tokens and for each weight's channels, and then each weight's bias."""
    weights = 1 + gated

    def linear(index: int) -> Epilogue:
        x = Epilogue.acc(index)
        if scales:
            x = x * Input(0, Broadcast.COLUMN, DType.FP32) * Input(1 + index, Broadcast.ROW, scales)
        return x + Input((1 + weights) * bool(scales) + index, Broadcast.ROW, bias) if bias else x

    if gated and activation:
        return gate(rounded(linear(0), dtype), rounded(linear(1), dtype), activation, limit, alpha)
    if gated or limit is not None or alpha is not None:
        raise SpecError("a gated GEMM needs an activation, and only a gated one has a limit or alpha")
    return rounded(linear(0), dtype).apply(activation_named(activation)) if activation else linear(0)


def _check_two_of_four(a: Tensor, b: Tensor, metadata: Tensor) -> None:
    if a.dim() != 2 or b.dim() != 2 or b.shape[0] != kept_values(a.shape[1]):
        raise SpecError(f"cannot multiply {list(a.shape)} by 2:4 values of shape {list(b.shape)}")
    shape = metadata_shape(b.shape[1], a.shape[1])
    if metadata.dtype != torch.uint8 or metadata.shape != shape:
        raise SpecError(f"the metadata must be torch.uint8 {list(shape)}, not {metadata.dtype} {list(metadata.shape)}")


def _check_bias_and_devices(
    a: Tensor, b: Tensor, bias: Optional, metadata: Optional = None, **others: Optional
) -> DType | None:
    """Returns the dtype of the bias."""
    if bias is not None and (bias.shape != b.shape[1:] or bias.dtype not in FLOAT_DTYPES):
        raise SpecError(f"bias must be [{b.shape[1]}] and floating point, not {list(bias.shape)} and {bias.dtype}")
    for name, x in {"the weight": b, "the metadata": metadata, **others, "bias": bias}.items():
        if x is not None and x.device != a.device:
            raise SpecError(f"the activations are on {a.device}, but {name} is on {x.device}")
    return None if bias is None else _spec_dtype(bias.dtype)


def describe_gemm(*arguments: Any) -> tuple[GemmSpec, torch.dtype]:
    spec = loads(arguments[-1])
    return spec, torch_dtype(spec.out_dtype)


def _fake_gemm(tensors: list[Tensor], spec: str) -> Tensor:
    return tensors[0].new_empty(output_size(loads(spec), tensors), dtype=torch_dtype(loads(spec).out_dtype))


def _save_for_backward(ctx: Any, inputs: tuple[list[Tensor], str], output: Tensor) -> None:
    (a, *after_a), spec = inputs[0], loads(inputs[1])
    ctx.spec, ctx.k = spec, a.shape[1]
    if spec.has_offsets:
        codes = [a, *after_a[: spec.weight_operands + spec.block_scaled]][not spec.operands :]
        if (spec.operands or spec.weights) and any(x.requires_grad for x in codes):
            raise UnsupportedError("there is no gradient for codes or scales, nor for a weight's zeros; detach them")
        ctx.save_for_backward(a, *after_a)
        return
    match spec.epilogue:
        case Call("add", (product, Input())):
            *fixed, _bias = after_a
        case product:
            fixed = after_a
    if any(x.requires_grad for x in fixed) or (a.requires_grad and (product != Accumulator() or spec.operands)):
        raise UnsupportedError(
            "there is no gradient for codes or scales, nor for a weight's zeros or kept values; detach them"
        )
    ctx.save_for_backward(*after_a[: spec.weight_operands] * a.requires_grad)


def _backward(ctx: Any, grad: Tensor) -> tuple[list[Optional], None]:
    if ctx.spec.has_offsets:
        return _grouped_backward(ctx, grad), None
    needs_a, *others, needs_bias = ctx.needs_input_grad[0]
    grad_a = (
        grad @ evaluation.dense_weight(ctx.spec, ctx.k, *ctx.saved_tensors, dtype=grad.dtype).t() if needs_a else None
    )
    return [grad_a, *[None] * len(others), grad.sum(0) if needs_bias else None], None


def _grouped_backward(ctx: Any, grad: Tensor) -> list[Optional]:
    """Computes the GEMM again in torch, and differentiates that."""
    needs = ctx.needs_input_grad[0]
    tensors = [x.detach().requires_grad_(needed) for x, needed in zip(ctx.saved_tensors, needs, strict=True)]
    with torch.enable_grad():
        result = fallback.compute(ctx.spec, *tensors, dtype=grad.dtype)
    if not result.requires_grad:  # every group is empty
        return [torch.zeros_like(x) if x.requires_grad else None for x in tensors]
    found = iter(torch.autograd.grad(result, [x for x in tensors if x.requires_grad], grad, materialize_grads=True))
    return [next(found) if needed else None for needed in needs]


def _decompose(describe: Describe, *arguments: Any) -> Tensor:
    spec, dtype = describe(*arguments)
    return _gemm_or_fp64([x for x in arguments if isinstance(x, Tensor)], dumps(spec), dtype)


def _gemm_or_fp64(tensors: list[Tensor], text: str, dtype: torch.dtype) -> Tensor:
    if not _has_fp64(dtype, tensors):
        result: Tensor = gemm(tensors, text)
        return result
    spec = loads(text)
    if tensors[0].is_cuda:
        warn_fallback(fallback.describe(spec), "there are no kernels for torch.float64")
    return fallback.compute(spec, *tensors, dtype=dtype)


def _mixed_under_autocast(device_type: str, a: Tensor, *rest: Any) -> Any:
    """Torch's own rule would round the scales, and cast FP8 codes."""
    *weight, bias, group_size = rest
    with torch.autocast(device_type, enabled=False):
        return mixed_mm(
            autocast(a, device_type), *weight, bias if bias is None else autocast(bias, device_type), group_size
        )


def _sparse_under_autocast(device_type: str, a: Tensor, b: Tensor, metadata: Tensor, bias: Optional) -> Any:
    """Torch's own cast would drop the padding that keeps each channel of `b` on 16 bytes."""
    with torch.autocast(device_type, enabled=False):
        values, kept = autocast(b, device_type), b.shape[0]
        if values is not b and (padding := -kept % (ALIGNMENT_BYTES // values.element_size())):
            values = torch.nn.functional.pad(values.t(), (0, padding))[:, :kept].t()
        return sparse_mm(
            autocast(a, device_type), values, metadata, bias if bias is None else autocast(bias, device_type)
        )


_library = torch.library.Library("cutlass_backend", "FRAGMENT")


def _define(name: str, arguments: str, describe: Describe, under_autocast: Callable[..., Any] | None = None) -> Any:
    _library.define(f"{name}({arguments}) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
    _library.impl(name, partial(_decompose, describe), "CompositeImplicitAutograd")
    if under_autocast:
        for device_type in ("cpu", "cuda"):
            _library.impl(name, partial(under_autocast, device_type), f"Autocast{device_type.upper()}")
    return getattr(torch.ops.cutlass_backend, name).default


# Inductor must keep the strides, which hold the weight's padding.
_library.define(
    "gemm(Tensor[] tensors, str spec) -> Tensor", tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
)
_library.impl("gemm", partial(run, describe_gemm), "CompositeExplicitAutograd")
gemm = torch.ops.cutlass_backend.gemm.default
torch.library.register_fake(gemm, _fake_gemm)
torch.library.register_autograd(gemm, _backward, setup_context=_save_for_backward)

mixed_mm = _define(
    "mixed_mm",
    "Tensor a, Tensor b, Tensor? scales, Tensor? points, Tensor? offsets, Tensor? bias, int? group_size",
    describe_mixed,
    _mixed_under_autocast,
)
sparse_mm = _define(
    "sparse_mm", "Tensor a, Tensor b, Tensor metadata, Tensor? bias", describe_sparse, _sparse_under_autocast
)
scaled_mm = _define(
    "scaled_mm",
    "Tensor a, Tensor b, Tensor? metadata, Tensor a_scales, Tensor b_scales, Tensor? bias, ScalarType out_dtype",
    describe_scaled,
)
block_scaled_mm = _define(
    "block_scaled_mm",
    "Tensor a, Tensor b, Tensor b_scales, Tensor a_scales, Tensor? bias, ScalarType out_dtype",
    describe_block_scaled,
)
_library.define(
    "grouped_mm(Tensor a, Tensor b, Tensor ends, Tensor? indices=None, Tensor? scales=None, Tensor? points=None, "
    "Tensor? offsets=None, Tensor? a_scales=None, Tensor? bias=None, int? group_size=None, str? activation=None, "
    "bool gated=False, float? limit=None, float? alpha=None, ScalarType? out_dtype=None) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
_library.impl("grouped_mm", lambda *arguments: _gemm_or_fp64(*grouped_call(*arguments)), "CompositeImplicitAutograd")
grouped_mm = torch.ops.cutlass_backend.grouped_mm.default
