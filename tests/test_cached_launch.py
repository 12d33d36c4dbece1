"""A layer's cached launch must hand the kernel's library exactly what its general path would."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from cutlass_backend import ops, quantize_
from cutlass_backend.autotune import on_demand
from cutlass_backend.errors import SpecError
from cutlass_backend.kernels import Plan, Range, registry
from cutlass_backend.runtime import dispatch, launcher, validation
from cutlass_backend.spec import Arch, Gpu, Problem
from cutlass_backend.weights import activations, cached_launch, stacked
from cutlass_backend.weights import layer as layer_module
from cutlass_backend.weights.gemms import eager_gemms
from cutlass_backend.weights.routing import route
from tests import experts
from tests.test_launcher import Args
from tests.weights import convert_, scale_


@pytest.fixture
def calls(monkeypatch):
    """Treats the CPU as a GPU whose kernels only note their arguments."""
    calls = SimpleNamespace(launches=[], general=0)

    def launch(packed):
        calls.launches.append(Args.from_buffer_copy(packed))

    def choose(spec, _dtype, a, b, *_):
        problem = Problem(a.shape[0], b.shape[-1], a.shape[1], *b.shape[:-2])
        kernel = registry.candidates(spec, problem, Gpu.portable(Arch.SM90))[0]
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
    monkeypatch.setattr(stacked, "_launches", {})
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


@pytest.mark.parametrize(("kind", "k"), [("int8", 128), ("fp8", 144), ("fp8", 136), ("fp8 2:4", 128), ("blocks", 384)])
def test_a_w8a8_layer_launches_on_each_calls_own_codes_and_scales(calls, monkeypatch, kind, k):
    layer = nn.Linear(k, 72, dtype=torch.bfloat16).requires_grad_(False)
    quantize_(layer, "fp8", 128, "fp8") if kind == "blocks" else scale_(layer, kind)
    for m in (1, 5):
        x = torch.randn(m, k).bfloat16()
        assert not is_cached(calls, layer, x)
        quantised = activations.quantize_padded(x, layer.weight_codes.dtype, layer._packing.BLOCK)
        with monkeypatch.context() as patch:
            for module in (activations, cached_launch):
                patch.setattr(module, "quantize_padded", lambda *_, found=quantised: found)
            assert is_cached(calls, layer, x) == (k != 136)  # which needs padding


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


@pytest.mark.parametrize("kind", [None, *experts.FORMATS])
@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_experts_launch_the_same_arguments_again(calls, monkeypatch, family, kind):
    module, inputs = experts.layer(family, kind), experts.routed(5)
    routing, kept, allocate = route(inputs[1], 4), [], torch.Tensor.new_empty
    monkeypatch.setattr("cutlass_backend.integrations.transformers.experts.route", lambda *_: routing)
    stored = {x.untyped_storage().data_ptr(): x.nbytes for x in (*module.parameters(), *routing)}

    def new_empty(*arguments, **options):
        kept.append(allocate(*arguments, **options))
        return kept[-1]

    def launched():
        """The last call's arguments, with 1 for the address of anything that it made, and the results' addresses."""
        kept.clear()
        module(*inputs)
        assert [args.matrices[0][0] for args in calls.launches[-2:]] == [x.data_ptr() for x in kept]
        for matrix in (matrix for args in calls.launches[-2:] for matrix in args.matrices if matrix[0]):
            matrix[0] = matrix[0] if any(0 <= matrix[0] - start < size for start, size in stored.items()) else 1
        return [bytes(args) for args in calls.launches[-2:]]

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty, raising=False)
    assert launched() == launched()
    assert calls.general == 2
    moved = module.down_proj.weight_codes if kind else module.down_proj
    moved.data = (before := moved.data).clone()
    module(*inputs)
    assert calls.general == 3
    assert calls.launches[-1].matrices[2][0] == moved.data_ptr() != before.data_ptr()


@pytest.mark.parametrize("kind", [None, *experts.FORMATS])
@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_builds_start_for_the_gemms_that_calls_then_run(calls, monkeypatch, family, kind):
    started, chosen, choose = [], set(), ops._choose
    monkeypatch.setattr(layer_module, "_started", set())
    monkeypatch.setattr(on_demand, "start_builds", lambda *gemm: started.append(gemm))
    monkeypatch.setattr(
        ops, "_choose", lambda spec, *rest: chosen.add((spec, rest[2].shape[-1])) or choose(spec, *rest)
    )
    model = nn.ModuleList([experts.layer(family, kind), nn.Linear(128, 72, dtype=torch.bfloat16).requires_grad_(False)])
    assert not started and not eager_gemms(model)

    with monkeypatch.context() as patch:
        patch.setattr(nn.Parameter, "is_cuda", True, raising=False)
        quantize_(model[1], *experts.FORMATS[kind or "int4"])
        gemms = eager_gemms(model.to("cpu").to("cpu"))
    one_row = [(spec, problem._replace(m=1), device) for spec, problem, device in gemms]
    assert set(started) == set(one_row if kind else one_row[:1]) and len(started) == len(set(started))
    assert [problem.m for _, problem, _ in gemms] == [1, 2, 2]  # a token goes to two experts
    assert not calls.launches
    model[0](*experts.routed(1)), model[1](tokens(1))
    assert {(spec, problem.n) for spec, problem, _ in gemms} == chosen
