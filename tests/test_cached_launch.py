"""A layer's cached launch must hand the kernel's library exactly what its general path would."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from cutlass_backend import candidates, ops
from cutlass_backend.errors import SpecError
from cutlass_backend.kernels import Plan, Range
from cutlass_backend.runtime import dispatch, launcher, validation
from cutlass_backend.weights import cached_launch
from tests.test_launcher import Args
from tests.weights import convert_


@pytest.fixture
def calls(monkeypatch):
    """Treats the CPU as a GPU whose kernels only note their arguments."""
    calls = SimpleNamespace(launches=[], general=0)

    def launch(packed):
        calls.launches.append(Args.from_buffer_copy(packed))

    def choose(spec, _dtype, a, b, *_):
        kernel = candidates(spec, a.shape[0], b.shape[1], a.shape[1])[0]
        return dispatch.Dispatcher(Plan(spec, (Range(a.shape[0], kernel),)))

    def run(*arguments, original=ops.run):
        calls.general += 1
        return original(*arguments)

    monkeypatch.setattr(launcher, "_open", lambda *_: SimpleNamespace(load=lambda _: None, launch=launch))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 7, raising=False)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    monkeypatch.setattr(validation, "may_run", lambda *_: True)
    for name, value in {"_choose": choose, "run": run, "_calls": {}}.items():
        monkeypatch.setattr(ops, name, value)
    monkeypatch.setattr(cached_launch, "_launchers", {})
    return calls


def layer_of(kind, n=72, k=128, bias=True):
    return convert_(nn.Linear(k, n, bias, dtype=torch.bfloat16), kind).requires_grad_(False)


def tokens(*shape):
    return torch.randn(*shape, 128).bfloat16()


def is_cached(calls, layer, x):
    """Also checks its launch against that of the general path."""
    before = calls.general
    out = layer(x)
    was_cached = calls.general == before
    expected = layer._multiply(layer._packing, x)
    assert (out.shape, out.stride(), out.dtype) == (expected.shape, expected.stride(), expected.dtype)
    first, second = calls.launches[-2:]
    assert first.matrices[0][0] == out.data_ptr()
    first.matrices[0][0] = second.matrices[0][0]
    assert bytes(first) == bytes(second) or not was_cached
    return was_cached


@pytest.mark.parametrize("kind", ["int4", "int8", "fp8", "2:4"])
@pytest.mark.parametrize(("n", "bias"), [(72, True), (128, False), (70, True)])
@pytest.mark.parametrize("shape", [(), (1, 1), (5,), (2, 50)])
def test_a_repeated_call_launches_the_same_arguments(calls, kind, n, bias, shape):
    layer = layer_of(kind, n, bias=bias)
    assert [is_cached(calls, layer, tokens(*shape)) for _ in range(3)] == [False, True, True]


def test_layers_of_one_kind_learn_a_new_length_together(calls):
    first, second = layer_of("int4"), layer_of("int4")
    for layer in (first, second):
        layer(tokens(1))
    assert [is_cached(calls, layer, tokens(37)) for layer in (first, second)] == [False, True]


def _move(parameter):
    parameter.data = parameter.data.clone()


CHANGES = {
    "codes move": lambda layer: _move(layer.weight_codes),
    "the bias moves": lambda layer: _move(layer.bias),
    "the bias goes": lambda layer: setattr(layer, "bias", None),
    "scales are cast": lambda layer: setattr(layer.weight_scales, "data", layer.weight_scales.view(torch.float16)),
    "another weight": lambda layer: setattr(layer, "weight", layer_of("fp8").weight),
    "assigned": lambda layer: layer.load_state_dict(layer_of("int8").state_dict(), assign=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_parameters_is_seen(calls, change):
    layer, x = layer_of("int8"), tokens(3)
    layer(x)
    CHANGES[change](layer)
    assert [is_cached(calls, layer, x) for _ in range(2)] == [False, True]


def test_other_inputs_and_modes_take_the_general_path(calls):
    layer = layer_of("int8")
    layer(tokens(4))
    assert not is_cached(calls, layer, tokens(8)[::2])
    assert not is_cached(calls, layer, tokens(5).flatten()[1:513].view(4, 128))
    with pytest.raises(SpecError, match=r"x must be \[..., 128\]"):
        layer(tokens(4).view(8, 64))
    with pytest.raises(SpecError, match="float16"):
        layer(tokens(4).half())
    assert layer(tokens(4).requires_grad_()).grad_fn
    assert layer.bias.requires_grad_() is layer.bias and layer(tokens(4)).grad_fn


def test_a_bias_that_is_computed_is_never_remembered(calls):
    layer = layer_of("int8")
    parametrize.register_parametrization(layer, "bias", nn.Tanh())
    assert not any(is_cached(calls, layer, tokens(4)) for _ in range(2))


def test_copies_launch_on_their_own_weights(calls):
    layer = layer_of("int4")
    layer(tokens(4))
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert [is_cached(calls, twin, tokens(4)) for _ in range(2)] == [False, True]
