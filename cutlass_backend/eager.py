"""`cutlass_backend.linear`: a linear layer on our kernels, without torch.compile."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn import functional

from cutlass_backend import log, ops, settings
from cutlass_backend.autotune import on_demand
from cutlass_backend.errors import SpecError, ToolchainError, UnsupportedError
from cutlass_backend.kernels import registry
from cutlass_backend.ops import autocast
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.dispatch import Launch
from cutlass_backend.runtime.evaluation import activate
from cutlass_backend.runtime.operands import Strided, dense_spec, dtype_of
from cutlass_backend.spec import Problem
from cutlass_backend.spec.epilogue import activation_named, linear_epilogue
from cutlass_backend.spec.functions import ACTIVATIONS
from cutlass_backend.weights import cached_launch
from cutlass_backend.weights.packed import PackedWeight

_Strided = tuple[tuple[int, ...], tuple[int, ...], int]  # a Strided, which would take longer to make


def linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, activation: str | None = None
) -> torch.Tensor:
    """`activation(x @ weight.T + bias)`, where `activation` is "relu", "gelu", "gelu_tanh", "silu" or None.

    The weight is a plain tensor, or one that `quantize_` or `sparsify_` made.
    Each range of M runs a pinned kernel, the winner of `warm`, or the cost model's choice. The first call builds them.
    What no kernel supports is computed by torch, with one warning that gives the reason.
    """
    if activation is not None and activation not in ACTIVATIONS:
        activation = activation_named(activation)
    if not (torch.is_tensor(x) and torch.is_tensor(weight) and (bias is None or torch.is_tensor(bias))):
        raise SpecError(f"x, weight and any bias must be tensors, not {[type(t).__name__ for t in (x, weight, bias)]}")
    if isinstance(weight, PackedWeight):
        with torch._C.DisableTorchFunctionSubclass():  # or each look at its dtype is a call into Python
            return weight.linear(x, bias, activation)
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or get_proxy_mode():
        return activate(functional.linear(x, weight, bias), activation)  # a tracer cannot see our launches

    tensors = [x, weight] if bias is None else [x, weight, bias]
    if x.device.type in ("cuda", "cpu") and torch.is_autocast_enabled(x.device.type):
        tensors = [autocast(t, x.device.type) for t in tensors]
        x, weight, bias = tensors[0], tensors[1], None if bias is None else tensors[2]
    _check(x, weight, bias)
    if (bias is not None or activation) and settings.batch_invariant():  # unfused, as in a compile or under autograd
        product = linear(x, weight)
        return activate(product if bias is None else product + bias, activation)

    try:
        if not all(map(_is_plain, tensors)):
            raise UnsupportedError("an operand is a tensor subclass, is sparse, or is under a function transform")
        rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
        if torch.is_grad_enabled() and any(t.requires_grad for t in tensors):
            out = activate(_differentiable_matmul(rows, weight.t(), bias), activation)
        else:
            out = matmul(rows, weight.t(), bias, activation)
        return out.view(*x.shape[:-1], weight.shape[0])
    except UnsupportedError as reason:
        _warn_fallback(reason)
        return activate(functional.linear(x, weight, bias), activation)


def forget_choices() -> None:
    """Makes every later eager call, of a layer or of `linear`, choose its kernel again."""
    on_demand.forget()
    _prepare.cache_clear()
    ops._calls.clear()
    for launchers in cached_launch._launchers.values():
        launchers.clear()


def _check(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
    if weight.dim() != 2 or x.dim() < 1 or x.shape[-1] != weight.shape[1]:
        raise SpecError(f"x must be [..., K] and weight [N, K], not {list(x.shape)} and {list(weight.shape)}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise SpecError(f"bias must be [{weight.shape[0]}], not {list(bias.shape)}")
    for name, other in (("weight", weight), ("bias", bias)):
        if other is not None and (other.dtype != x.dtype or other.device != x.device):
            raise SpecError(f"x is {x.dtype} on {x.device}, but {name} is {other.dtype} on {other.device}")


def _is_plain(x: torch.Tensor) -> bool:
    return (
        type(x) in (torch.Tensor, torch.nn.Parameter)
        and x.layout == torch.strided
        and not torch._C._functorch.is_functorch_wrapped_tensor(x)
        and forward_ad.unpack_dual(x).tangent is None
    )


def _warn_fallback(reason: UnsupportedError) -> None:
    if isinstance(reason.__cause__, ToolchainError):  # a missing compiler has had its own warning
        return
    log.warn_once(f"linear is computed by torch, because {reason}", topic=re.sub(r"\d+", "", str(reason)))


class _Matmul(torch.autograd.Function):
    """`a @ b + bias`, with gradients on our kernels too."""

    @staticmethod
    def forward(ctx: Any, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(a, b)
        return matmul(a, b, bias, None)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        a, b = ctx.saved_tensors
        grad = grad.contiguous()
        needs_a, needs_b, needs_bias = ctx.needs_input_grad
        return (
            _gradient(grad, b.t()) if needs_a else None,
            _gradient(grad.t(), a).t() if needs_b else None,
            grad.sum(0) if needs_bias else None,
        )


_differentiable_matmul: Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor] = _Matmul.apply


def _gradient(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    try:
        if _is_plain(a) and _is_plain(b):
            return _differentiable_matmul(a, b, None)
    except UnsupportedError as reason:
        _warn_fallback(reason)
    return a @ b


def matmul(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, activation: str | None) -> torch.Tensor:
    """`activation(a @ b + bias)`, for operands that agree. Raises UnsupportedError, having run nothing."""
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    dispatcher = _prepare(a.device, a.dtype, _strided(a), _strided(b), bias is not None, activation, is_deterministic)
    if isinstance(dispatcher, UnsupportedError):
        raise UnsupportedError(*dispatcher.args) from dispatcher.__cause__  # a new one, or its traceback would grow
    out = a.new_empty((a.shape[0], b.shape[1]))
    dispatcher(a, b, *(() if bias is None else (bias,)), out=out)
    return out


def _strided(x: torch.Tensor) -> _Strided:
    return x.shape, x.stride(), x.data_ptr() % 16 // 2


@lru_cache(maxsize=4096)
def _prepare(
    device: torch.device,
    dtype: torch.dtype,
    a: _Strided,
    b: _Strided,
    has_bias: bool,
    activation: str | None,
    _is_deterministic: bool,
) -> Launch | UnsupportedError:
    """The dispatcher for such a call, or why there is none. That is cached too, since it can take a search for nvcc."""
    gpu = gpu_of(device)
    (m, k), (_, n) = a[0], b[0]
    epilogue = linear_epilogue(dtype_of(dtype), dtype_of(dtype) if has_bias else None, activation)
    spec = dense_spec(dtype_of(dtype), Strided(*a), Strided(*b), gpu.arch, epilogue)
    try:
        registry.check(spec, Problem(m, n, k), gpu)
    except UnsupportedError as reason:
        return reason.with_traceback(None)
    return on_demand.dispatcher(spec, Problem(m, n, k), device)
