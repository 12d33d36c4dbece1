"""`linear` and `run` where there is no GPU to run on."""

import warnings

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import cutlass_backend
from cutlass_backend.errors import CutlassBackendWarning, SpecError, UnsupportedError
from tests.kernels import KERNELS

X, WEIGHT, BIAS = torch.randn(2, 3, 16), torch.randn(8, 16), torch.randn(8)


def test_cpu_tensors_go_to_torch_with_one_warning():
    with pytest.warns(CutlassBackendWarning, match="the tensors are on cpu") as caught:
        results = [cutlass_backend.linear(X, WEIGHT, BIAS, "gelu_tanh") for _ in range(2)]
    assert len(caught) == 1
    assert torch.equal(results[1], functional.gelu(functional.linear(X, WEIGHT, BIAS), approximate="tanh"))


def test_linear_traces_without_a_graph_break():
    compiled = torch.compile(lambda x: cutlass_backend.linear(x, WEIGHT, BIAS, "silu"), backend="eager", fullgraph=True)
    assert torch.equal(compiled(X), functional.silu(functional.linear(X, WEIGHT, BIAS)))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*deprecated")
@pytest.mark.parametrize("trace", [getattr(torch.jit, "trace", None), lambda function, x: make_fx(function)(x)])
def test_other_tracers_get_torch_ops(trace, monkeypatch):
    if trace is None:
        pytest.skip("this torch has no torch.jit.trace")
    monkeypatch.setattr("cutlass_backend.eager.matmul", lambda a, b, *_: a.new_zeros(a.shape[0], b.shape[1]))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        traced = trace(lambda x: cutlass_backend.linear(x, WEIGHT), X)
    assert torch.equal(traced(X), functional.linear(X, WEIGHT))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((X, WEIGHT.T), r"x must be \[..., K\] and weight \[N, K\], not \[2, 3, 16\] and \[16, 8\]"),
        ((X, WEIGHT, BIAS[:4]), r"bias must be \[8\]"),
        ((X, WEIGHT.half()), "but weight is torch.float16"),
        ((X, WEIGHT, None, "swish"), "unknown activation 'swish'"),
    ],
)
def test_linear_names_the_mistake(arguments, cause):
    with pytest.raises(SpecError, match=cause):
        cutlass_backend.linear(*arguments)


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ((X[0], WEIGHT.T), SpecError, "takes 1 inputs, and 0 were given"),
        ((X[0], WEIGHT, BIAS), SpecError, "cannot multiply"),
        ((X[0], WEIGHT.T, BIAS[:4]), SpecError, r"does not broadcast to \[1, 8\]"),
        ((X[0], WEIGHT.T, BIAS), UnsupportedError, "on cpu"),
    ],
)
def test_run_never_falls_back(arguments, error, cause):
    with pytest.raises(error, match=cause):
        cutlass_backend.run(KERNELS[2], *(x.bfloat16() for x in arguments))
