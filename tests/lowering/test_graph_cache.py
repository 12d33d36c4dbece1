"""A graph that was compiled while our kernels failed: later compiles do not reuse it, and its artifacts load."""

from contextlib import contextmanager
from math import inf

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import CompiledArtifact, standalone_compile
from torch._inductor.utils import fresh_cache
from torch.fx.experimental.proxy_tensor import make_fx

from cutlass_backend.autotune import timer
from cutlass_backend.inductor import timing
from tests.lowering.on_cpu import assert_like_eager
from tests.lowering.test_selection import ALONE


def product(x, w):
    return (torch.mm(x, w),)


def operands():
    return [torch.randn(32, 64).bfloat16(), torch.randn(64, 48).bfloat16()]


@contextmanager
def every_kernel_fails(monkeypatch):
    with monkeypatch.context() as failing:
        failing.setattr(timing, "time_all", lambda _gemm, _inputs, choices: dict.fromkeys(choices, inf))
        yield


def standalone(inputs, is_bundled):
    counters.clear()
    graph, options = make_fx(product)(*inputs), {"config_patches": ALONE}
    return standalone_compile(graph, inputs, dynamic_shapes="from_example_inputs", options=options, aot=is_bundled)


def runs_our_kernel(cpu, artifact, inputs):
    (out,), specs = cpu.specs_in(lambda: artifact(*inputs))
    assert_like_eager(out, *product(*inputs))
    return bool(specs)


@pytest.mark.parametrize(("is_bundled", "form"), [(True, "binary"), (False, "binary"), (False, "unpacked")])
def test_a_failure_under_standalone_compile_does_not_stick(cpu, monkeypatch, tmp_path, is_bundled, form):
    inputs = operands()

    def save_and_load(artifact, name):
        artifact.save(path=str(tmp_path / name), format=form)
        with fresh_cache():  # as on another machine
            elsewhere = runs_our_kernel(cpu, CompiledArtifact.load(path=str(tmp_path / name), format=form), inputs)
        assert runs_our_kernel(cpu, CompiledArtifact.load(path=str(tmp_path / name), format=form), inputs) == elsewhere
        return elsewhere

    with every_kernel_fails(monkeypatch):
        fallback = standalone(inputs, is_bundled)
    assert not runs_our_kernel(cpu, fallback, inputs)
    assert not save_and_load(fallback, "fallback")  # loading fills the caches too

    for hits in (0, 1):
        artifact = standalone(inputs, is_bundled)
        assert counters["aot_autograd"]["autograd_cache_hit"] == hits
        assert runs_our_kernel(cpu, artifact, inputs)
        assert save_and_load(artifact, f"ours{hits}")


@pytest.mark.parametrize("is_bundled", [False, True])
@pytest.mark.parametrize("fails_in", ["forward", "backward"])
def test_a_failure_in_either_half_of_a_training_step_does_not_stick(cpu, monkeypatch, is_bundled, fails_in):
    x, w = operands()
    w.requires_grad_()

    def step(fails_in):
        torch.compiler.reset()
        counters.clear()
        compiled = torch.compile(product, options=ALONE)
        for _ in range(2):  # the second time, no launch comes from autotuning
            with every_kernel_fails(monkeypatch) if fails_in == "forward" else torch.enable_grad():
                (out,), forward = cpu.specs_in(lambda: compiled(x, w))
            with every_kernel_fails(monkeypatch) if fails_in == "backward" else torch.enable_grad():
                _, backward = cpu.specs_in(lambda out=out: out.backward(torch.ones_like(out)))
        return len(forward), len(backward), counters["aot_autograd"]["autograd_cache_hit"]

    with torch._functorch.config.patch(bundled_autograd_cache=is_bundled):
        assert step(fails_in) == ((0, 1, 0) if fails_in == "forward" else (1, 0, 0))
        assert [step(None), step(None)] == [(1, 1, 0), (1, 1, 1)]


@pytest.mark.parametrize("is_bundled", [False, True])
def test_a_recorded_run_sees_a_cached_graph_and_its_artifact_loads(cpu, monkeypatch, tmp_path, is_bundled):
    inputs, path = operands(), str(tmp_path / "artifact")
    standalone(inputs, is_bundled)
    monkeypatch.setenv("CUTLASS_BACKEND_RECORD", str(tmp_path / "run.jsonl"))
    standalone(inputs, is_bundled).save(path=path)
    assert len((tmp_path / "run.jsonl").read_text().splitlines()) == 1
    assert runs_our_kernel(cpu, CompiledArtifact.load(path=path), inputs)


@pytest.mark.parametrize("is_bundled", [False, True])
def test_a_failure_with_a_symbolic_m_does_not_stick(cpu, monkeypatch, tmp_path, is_bundled):
    """As vLLM compiles: from a Dynamo backend, which saves each artifact."""
    path = str(tmp_path / "artifact")

    def backend(graph, inputs):
        options = {"config_patches": ALONE}
        standalone_compile(graph, inputs, dynamic_shapes="from_graph", options=options, aot=is_bundled).save(path=path)
        return graph

    def loaded_artifact_is_ours():
        torch.compiler.reset()
        x, w = operands()
        torch._dynamo.mark_dynamic(x, 0, min=2, max=64)
        torch.compile(product, backend=backend)(x, w)
        (out,), specs = cpu.specs_in(lambda: CompiledArtifact.load(path=path)(len(x), x, w))
        assert_like_eager(out, x @ w)
        return bool(specs)

    with monkeypatch.context() as failing:
        failing.setattr(timer, "rank", lambda calls, _: {x: inf if x else 1.0 for x in calls})
        assert not loaded_artifact_is_ours()
    assert loaded_artifact_is_ours()
