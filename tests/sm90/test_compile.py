"""torch.compile, end to end."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from cutlass_backend import CutlassBackendWarning
from cutlass_backend.inductor.backend import backend
from cutlass_backend.kernels import registry
from cutlass_backend.runtime.device import our_launches
from tests.gpu.checks import ALONE, check, check_gradients, ours_alone, randn

pytestmark = pytest.mark.usefixtures("fresh_inductor")


def mm(a, b):
    return a @ b


def linear(x, w, bias):
    return functional.linear(x, w, bias)


@pytest.mark.parametrize(("a_is_row_major", "b_is_row_major"), [(1, 1), (1, 0), (0, 1), (0, 0)])
def test_layouts(a_is_row_major, b_is_row_major):
    a = randn(200, 328, dtype=torch.float16) if a_is_row_major else randn(328, 200, dtype=torch.float16).T
    b = randn(328, 264, dtype=torch.float16) if b_is_row_major else randn(264, 328, dtype=torch.float16).T
    check(ours_alone(mm), mm, a, b)


@pytest.mark.parametrize("shape", [(128,), (1, 128), (128, 1), (128, 128), ()])
def test_bias_forms_with_alpha_and_beta(shape):
    def addmm(c, a, b):
        return torch.addmm(c, a, b, alpha=0.5, beta=-3)

    check(ours_alone(addmm), addmm, randn(*shape), randn(128, 256), randn(256, 128))


def test_zero_beta_ignores_nan():
    def addmm(c, a, b):
        return torch.addmm(c, a, b, beta=0)

    check(ours_alone(addmm), addmm, randn(128) * torch.nan, randn(128, 256), randn(256, 128))


def test_operands_that_share_storage():
    def gram(x):
        return torch.addmm(x[:, :128], x, x.T)

    check(ours_alone(gram), gram, randn(128, 256))


def test_an_odd_vocabulary():
    check(ours_alone(linear), linear, randn(2, 9, 256), randn(1001, 256), randn(1001))


@pytest.mark.parametrize("shape", [(0, 40, 30), (64, 128, 0), (64, 128, 30)])
def test_declined_shapes_are_still_computed(shape):
    m, n, k = shape
    check(ours_alone(linear), linear, randn(m, k), randn(n, k), randn(n), launches=0)


def test_misaligned_views_inside_and_outside_the_graph():
    def inside(flat, b):
        return flat[1 : 1 + 128 * 256].view(128, 256) @ b

    flat, b = randn(1 + 128 * 256), randn(256, 128)
    check(ours_alone(inside), inside, flat, b, launches=0)
    compiled = ours_alone(mm)
    check(compiled, mm, flat[:-1].view(128, 256), b)
    check(compiled, mm, flat[1:].view(128, 256), b)  # Inductor copies an input that has lost its alignment


def test_all_three_backends_share_one_table(capfd):
    options = {"max_autotune_gemm": True, "autotune_num_choices_displayed": None}
    options["max_autotune_gemm_backends"] = "ATEN,TRITON,CUTLASS_PLUGIN"
    inputs = randn(48, 1024), randn(1536, 1024), randn(1536)
    out = torch.compile(lambda *inputs: linear(*inputs).relu(), options=options)(*inputs)
    torch.testing.assert_close(out.double(), linear(*(x.double() for x in inputs)).relu(), rtol=0.02, atol=0.5)

    rows = [line.split() for line in capfd.readouterr().err.splitlines() if line.startswith("  ") and " ms " in line]
    for prefix in ("cutlass_plugin_sm90_", "triton_mm", "aten_unfused"):
        assert any(name.startswith(prefix) and float(ms) < float("inf") for name, ms, *_ in rows)


def test_one_row_under_max_autotune_with_cuda_graphs():
    def project(x, w):
        return x @ w.T

    w = randn(2048, 1024)
    with torch._inductor.config.patch(max_autotune_gemm_backends="CUTLASS_PLUGIN"):
        compiled = torch.compile(project, mode="max-autotune")
        for _ in range(3):  # warm-up, capture and replay, each on new values
            check(compiled, project, randn(1, 1024), w)
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots


def test_symbolic_m_changes_kernel_without_recompiling():
    w, bias, x = randn(1024, 2048), randn(1024), randn(2048, 2048)
    torch._dynamo.mark_dynamic(x, 0)
    compiled = ours_alone(linear)
    large = check(compiled, linear, x, w, bias)
    with torch.compiler.set_stance("fail_on_recompile"):
        kernels = [check(compiled, linear, randn(m, 2048), w, bias) for m in (2, 17, 300, 8192, 20000)]
    assert kernels[0] != large


def test_a_symbolic_k_that_loses_alignment_goes_to_aten_with_a_warning():
    a, b = randn(64, 256), randn(256, 128)
    torch._dynamo.mark_dynamic(a, 1)
    torch._dynamo.mark_dynamic(b, 0)
    compiled = ours_alone(mm)
    check(compiled, mm, a, b)
    with pytest.warns(CutlassBackendWarning, match="not a multiple of 16 bytes, so ATen runs"):
        check(compiled, mm, randn(64, 250), randn(250, 128), launches=0)


def test_backward():
    check_gradients(ours_alone(linear), 200, 384, 256)


@pytest.mark.parametrize(("right", "wrong", "cause"), [("= acc;", "= -acc;", "wrong"), ("= acc;", "?", "error")])
def test_a_bad_candidate_is_dropped_with_one_warning(monkeypatch, empty_cache, right, wrong, cause):
    a, b = randn(256, 3520), randn(3520, 2048)
    render, candidates, broken = registry.render, registry.candidates, []

    def note_first(*args, **kwargs):
        found = candidates(*args, **kwargs)
        broken.append(found[0])
        return found

    def break_first(kernel):
        sources = render(kernel)
        return replace(sources, device=sources.device.replace(right, wrong)) if kernel in broken[:1] else sources

    monkeypatch.setattr(registry, "candidates", note_first)
    monkeypatch.setattr(registry, "render", break_first)
    with pytest.warns(CutlassBackendWarning, match=f"was dropped: .*{cause}") as caught:
        ours = check(ours_alone(mm), mm, a, b)
    assert ours != [broken[0].name]
    assert sum(warning.category is CutlassBackendWarning for warning in caught) == 1


def test_a_model_still_runs_without_a_compiler(monkeypatch, empty_cache):
    monkeypatch.setenv("CUTLASS_BACKEND_CC", "no-such-cc")
    with pytest.warns(CutlassBackendWarning, match="'no-such-cc' was not found") as caught:
        check(ours_alone(mm), mm, randn(64, 64), randn(64, 64), launches=0)
    assert sum(warning.category is CutlassBackendWarning for warning in caught) == 1


def test_tuning_leaves_the_random_stream_alone():
    a, b = randn(64, 64), randn(64, 64)
    state = torch.cuda.get_rng_state()
    compiled = torch.compile(mm, backend=backend, dynamic=True, options=ALONE)
    compiled(a, b)
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert our_launches(lambda: compiled(a, b))[1]


def test_an_fx_cache_hit_in_a_new_process_rebuilds_what_it_lacks(tmp_path):
    script = """
from unittest import mock
from torch._dynamo.utils import counters
from cutlass_backend.autotune import timer, measurement
from tests.sm90.test_compile import check, linear, ours_alone, randn
with mock.patch.object(timer, "time_rounds", wraps=timer.time_rounds) as timed:
    ours = check(ours_alone(linear), linear, randn(64, 512), randn(256, 512), randn(256))
print(*ours, counters["inductor"]["fxgraph_cache_hit"], timed.call_count)
"""
    lines = []
    for name in ("first", "second"):
        environment = {**os.environ, "CUTLASS_BACKEND_CACHE_DIR": str(tmp_path / name)}
        lines.append(subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split())
    assert lines == [[lines[0][0], "0", "1"], [lines[0][0], "1", "0"]]
    assert len(list((tmp_path / "second").rglob("kernel.so"))) == 1
