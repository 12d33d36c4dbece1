"""The GEMM op, `torch.ops.cutlass_backend.gemm`, and the ops for compressed weights that decompose to it.

`gemm` takes a kernel's tensors and its spec. `mixed_mm`, `sparse_mm` and `scaled_mm` only check their arguments and
name the spec, which Dynamo could not trace. So a Dynamo graph holds those three, and Inductor sees only `gemm`.
"""

import json
import re
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from cutlass_backend import log
from cutlass_backend.autotune import on_demand
from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.runtime import evaluation, fallback
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.dispatch import Dispatcher, Launch
from cutlass_backend.runtime.launcher import Launcher
from cutlass_backend.runtime.operands import dtype_of, torch_dtype, weight_type_of
from cutlass_backend.spec import Accumulator, Call, DType, GemmSpec, Input, Problem, WeightFormat, Zeros
from cutlass_backend.spec.epilogue import linear_epilogue, scaled_linear_epilogue
from cutlass_backend.spec.formats import kept_values, metadata_shape
from cutlass_backend.spec.gemm import ALIGNMENT_BYTES

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_MAX_CACHED_CALLS = 16384

Optional = Tensor | None
# Checks an op's arguments, and gives its spec and the result's dtype. It takes an activation after the arguments.
Describe = Callable[..., tuple[GemmSpec, torch.dtype]]
_calls: dict[Hashable, tuple[Launch, torch.dtype]] = {}  # by everything about the arguments that `Describe` reads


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
        call = _calls[key] = launch, dtype
    launch, dtype = call
    out = a.new_empty((a.shape[0], b.shape[1]), dtype=dtype)
    launch(aligned(a), b, *rest, out=out)
    return out


def launcher_of(describe: Describe, tensors: Sequence[Optional], *options: Hashable) -> Launcher | None:
    """The kernel that `run` has settled on for these arguments, if it has."""
    launch, _ = _calls.get(_key(describe, tensors, options), (None, None))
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


def dumps(spec: GemmSpec) -> str:
    """A spec as an argument of `gemm`. It has no double quotes, which Inductor's C++ wrapper would not escape."""
    return json.dumps(spec.to_json()).replace('"', "'")


@lru_cache(maxsize=1024)
def loads(text: str) -> GemmSpec:
    return GemmSpec.from_json(json.loads(text.replace("'", '"')))


def _choose(spec: GemmSpec, dtype: torch.dtype, a: Tensor, b: Tensor, *rest: Tensor) -> Launch | None:
    if a.is_cpu or a.is_meta or a.numel() * b.shape[1] == 0:
        return None
    try:
        gpu_of(a.device)
        if a.element_size() > 2:
            raise UnsupportedError(f"the activations are {a.dtype}, and our kernels need bf16 or fp16")
        if _has_fp64(dtype, rest):
            raise UnsupportedError("there are no kernels for torch.float64")
        return on_demand.dispatcher(spec, Problem(a.shape[0], b.shape[1], a.shape[1]), a.device)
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


# These three raise SpecError. They read no values, and sizes may be symbolic.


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


def _describe_gemm(*arguments: Any) -> tuple[GemmSpec, torch.dtype]:
    spec = loads(arguments[-1])
    return spec, torch_dtype(spec.out_dtype)


def _fake_gemm(tensors: list[Tensor], spec: str) -> Tensor:
    a, b, *_ = tensors
    return a.new_empty((a.shape[0], b.shape[1]), dtype=torch_dtype(loads(spec).out_dtype))


def _save_for_backward(ctx: Any, inputs: tuple[list[Tensor], str], output: Tensor) -> None:
    (a, *after_a), spec = inputs[0], loads(inputs[1])
    match spec.epilogue:
        case Call("add", (product, Input())):
            *fixed, _bias = after_a
        case product:
            fixed = after_a
    if any(x.requires_grad for x in fixed) or (a.requires_grad and product != Accumulator()):
        raise UnsupportedError(
            "there is no gradient for codes or scales, nor for a weight's zeros or kept values; detach them"
        )
    ctx.spec, ctx.k = spec, a.shape[1]
    ctx.save_for_backward(*after_a[: spec.weight_operands] * a.requires_grad)


def _backward(ctx: Any, grad: Tensor) -> tuple[list[Optional], None]:
    needs_a, *others, needs_bias = ctx.needs_input_grad[0]
    grad_a = (
        grad @ evaluation.dense_weight(ctx.spec, ctx.k, *ctx.saved_tensors, dtype=grad.dtype).t() if needs_a else None
    )
    return [grad_a, *[None] * len(others), grad.sum(0) if needs_bias else None], None


def _decompose(describe: Describe, *arguments: Any) -> Tensor:
    spec, dtype = describe(*arguments)
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    if not _has_fp64(dtype, tensors):
        result: Tensor = gemm(tensors, dumps(spec))
        return result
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
_library.impl("gemm", partial(run, _describe_gemm), "CompositeExplicitAutograd")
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
