"""Inputs that are known to break GEMM libraries, through the ways in that need Hopper or many dense kernels."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import cutlass_backend
from cutlass_backend import CutlassBackendWarning, settings
from cutlass_backend.runtime.device import our_launches
from tests.gpu.awkward import ALIASED, EMPTY, FRESH, check_awkward
from tests.gpu.checks import assert_rounded_once, check, ours_alone, poisoned, randn
from tests.gpu.hazards import TUNED
from tests.gpu.random_layers import COMPRESSED_OPS, compressed
from tests.gpu.suite import one_kernel_for_each_spec, require_memory
from tests.weights import scale_, untied_tokens, with_rounded_tokens

pytestmark = pytest.mark.usefixtures("fresh_inductor")


@pytest.fixture
def few_builds(monkeypatch):
    one_kernel_for_each_spec(monkeypatch)


def project(x, w):
    return x @ w.T


def test_a_pitch_or_a_pointer_that_loses_its_alignment_after_tuning(few_builds):
    w, flat = randn(128, 256), randn(1 + 128 * 260)
    check(cutlass_backend.linear, project, flat[: 128 * 256].view(128, 256), w)
    odd = {"16-byte boundary": flat[1 : 1 + 128 * 256].view(128, 256), "strides": flat[:-1].view(128, 260)[:, :256]}
    for cause, x in odd.items():
        with pytest.warns(CutlassBackendWarning, match=cause):
            check(cutlass_backend.linear, project, x, w, launches=0)


@pytest.mark.parametrize("name", EMPTY)
def test_empty_operands_over_dirty_memory(name):
    check_awkward(EMPTY[name], poisoned)


@pytest.mark.parametrize("op", COMPRESSED_OPS)
def test_an_empty_batch_through_a_compressed_layer(op):
    layer = compressed(nn.Linear(30, 40, dtype=torch.bfloat16, device="cuda"), op)
    for run in (layer, ours_alone(layer)):
        assert run(randn(0, 30)).shape == (0, 40)


@pytest.mark.parametrize("name", ALIASED)
def test_operands_that_share_storage_or_are_broadcast(name, few_builds):
    check_awkward(ALIASED[name], poisoned)


@pytest.mark.parametrize("name", FRESH)
def test_a_weight_that_the_graph_has_just_written(name, few_builds, monkeypatch):
    monkeypatch.setenv(settings.pdl.variable, "1")
    check_awkward(FRESH[name], poisoned)


def test_a_compiled_operand_above_4_gb_and_a_small_view_far_into_it(few_builds):
    require_memory(32)  # tuning has operands of its own
    huge, w = randn(49152, 65536), randn(16, 65536)
    compiled = ours_alone(project)
    compiled(huge, w)
    out, ours = poisoned(lambda: compiled(huge, w))
    assert len(ours) == 1
    assert_rounded_once(out[-16:], project(huge[-16:].double(), w.double()))

    far = ours_alone(lambda x, w: project(x[-48:, -512:], w[:, :512]))
    far(huge, w)
    out, ours = poisoned(lambda: far(huge, w))
    assert len(ours) == 1
    assert_rounded_once(out, project(huge[-48:, -512:].double(), w[:, :512].double()))


def test_a_graph_that_was_compiled_at_one_m_serves_the_others():
    x, w = randn(TUNED.m, TUNED.k), randn(TUNED.n, TUNED.k)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=8192)
    compiled = ours_alone(project)
    check(compiled, project, x, w)
    with torch.compiler.set_stance("fail_on_recompile"):
        for m in (17, 300, 8192):
            check(compiled, project, randn(m, TUNED.k), w)
    check(compiled, project, randn(1, TUNED.k), w)  # Dynamo gives a single row a graph of its own


def test_a_graph_that_was_warmed_on_the_default_stream_runs_on_another_and_is_captured(few_builds):
    compiled, x, w = ours_alone(project), randn(128, 256), randn(128, 256)
    check(compiled, project, x, w)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # a launch on any other stream would see the old values
        out = compiled(x.neg_(), w)
    stream.synchronize()
    assert_rounded_once(out, project(x.double(), w.double()))

    with torch.cuda.graph(graph):
        out = compiled(x, w)
    x.normal_()
    assert len(our_launches(graph.replay)[1]) == 1
    assert_rounded_once(out, project(x.double(), w.double()))


@pytest.mark.parametrize(("activation", "approximate"), [("gelu", "none"), ("gelu_tanh", "tanh")])
def test_each_gelu_is_the_one_that_was_asked_for(activation, approximate, few_builds):
    """Between -3.5 and -2.5 the two differ by 2 % or more."""

    def mlp(x, w):
        return functional.gelu(project(x, w), approximate=approximate)

    x, identity = torch.rand(128, 256, device="cuda").half() - 3.5, torch.eye(256, device="cuda").half()
    for run in (lambda x, w: cutlass_backend.linear(x, w, None, activation), ours_alone(mlp)):
        run(x, identity)
        out, ours = poisoned(lambda run=run: run(x, identity))
        assert len(ours) == 1
        torch.testing.assert_close(out.double(), mlp(x.double(), identity.double()), rtol=0.004, atol=0)


def test_int8_activations_at_every_m_up_to_16(few_builds):
    layer = scale_(nn.Linear(328, 200, dtype=torch.bfloat16, device="cuda").requires_grad_(False), "int8")
    for m in range(1, 17):
        x = untied_tokens("int8", m, 328, dtype=torch.bfloat16, device="cuda")
        layer(x)
        out, (name,) = poisoned(lambda x=x: layer(x))
        assert "_dense_int8_" in name
        assert_rounded_once(out, with_rounded_tokens(layer, x))
