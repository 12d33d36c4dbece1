"""Which backends compete, for each way of selecting us."""

from concurrent.futures import ThreadPoolExecutor
from math import inf

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.graph import GraphLowering
from torch._inductor.output_code import CompiledFxGraph

from cutlass_backend import CutlassBackendWarning
from cutlass_backend.inductor import timing
from cutlass_backend.kernels import registry

COMPILE_TO_MODULE = GraphLowering.compile_to_module
ALONE = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "CUTLASS_PLUGIN"}
ALL_THREE = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "ATEN,TRITON,CUTLASS_PLUGIN"}


def compile_mm(lowering, m=256, **how):
    return lowering.compile(lambda x, w: x @ w.T, lowering.tensor(m, 512), lowering.tensor(1024, 512), **how)


def makers(names):
    return {name.split("_")[0] for name in names}


def test_our_backend_alone_gives_our_kernel_even_when_aten_is_faster(lowering, capsys):
    lowering.winner = "mm"
    code = compile_mm(lowering, options=ALONE)
    ((kernel,),) = (plan.kernels for plan in lowering.plans)
    assert "extern_kernels.mm" not in code
    table = capsys.readouterr().err.partition("AUTOTUNE mm(256x512, 512x1024)")[2]
    assert f"  {kernel.name} " in table
    assert "  mm " not in table


@pytest.mark.parametrize(
    ("winner", "call"), [("cutlass", " cutlass_plugin_sm90_"), ("mm", "extern_kernels.mm("), ("triton", "triton_tem_")]
)
def test_each_of_three_backends_can_win(lowering, winner, call):
    lowering.winner = winner
    code = compile_mm(lowering, options=ALL_THREE)
    assert [makers(names) for names in lowering.autotuned] == [{"mm", "triton", "cutlass"}]
    assert call in code
    assert bool(lowering.plans) == (winner == "cutlass")


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ({}, {"mm", "cutlass"}),
        ({"mode": "reduce-overhead"}, {"mm", "cutlass"}),
        ({"mode": "max-autotune"}, {"mm", "triton", "cutlass"}),
        ({"options": {"max_autotune_gemm_backends": "aten, triton"}}, {"mm", "triton", "cutlass"}),
    ],
)
def test_named_backend(lowering, how, expected):
    from cutlass_backend.inductor.backend import backend

    compile_mm(lowering, backend=backend, **how)
    assert makers(lowering.autotuned[0]) == expected
    assert lowering.plans


def test_our_backend_in_the_global_config(lowering):
    with config.patch(max_autotune_gemm_backends="aten,cutlass_plugin"):
        compile_mm(lowering, mode="max-autotune")
    assert lowering.plans


def test_from_a_worker_thread_beside_a_users_pass(lowering):
    graphs = []
    options = {**ALONE, "post_grad_custom_pre_pass": graphs.append, "compile_threads": 1}
    with ThreadPoolExecutor(1) as pool:
        pool.submit(compile_mm, lowering, options=options).result()
    assert graphs
    assert lowering.plans


@pytest.mark.parametrize("dynamic", [False, True])
def test_single_row_reaches_us_under_max_autotune(lowering, dynamic):
    options = {**torch._inductor.list_mode_options("max-autotune"), **ALONE}
    compile_mm(lowering, m=1, options=options, dynamic=dynamic)
    assert lowering.plans[0].kernels[0].config.swap


def test_a_later_compile_without_our_backend_gets_inductors_own_single_row(lowering):
    options = {**torch._inductor.list_mode_options("max-autotune"), **ALONE}
    compile_mm(lowering, m=1, options=options)
    assert "_fused_mm" in compile_mm(lowering, m=1, options=options | {"max_autotune_gemm_backends": "ATEN"})


def test_autotuning_off_warns_once(lowering):
    with pytest.warns(CutlassBackendWarning, match="GEMM autotuning is off") as caught:
        for m in (64, 128):
            assert "extern_kernels.mm(" in compile_mm(lowering, m, options={**ALONE, "max_autotune_gemm": False})
    assert sum(warning.category is CutlassBackendWarning for warning in caught) == 1


def test_other_compiles_see_neither_our_kernels_nor_our_timings(lowering):
    for _ in range(2):
        compile_mm(lowering, options=ALL_THREE)
    assert len(lowering.autotuned) == 1

    code = compile_mm(lowering, options={**ALL_THREE, "max_autotune_gemm_backends": "ATEN,TRITON"})
    assert "cutlass" not in code.partition("def call(")[2]
    assert [makers(names) for names in lowering.autotuned[1:]] == [{"mm", "triton"}]


def test_aten_takes_over_when_all_of_ours_fail_and_that_is_not_remembered(lowering, monkeypatch):
    with monkeypatch.context() as failing:
        failing.setattr(timing, "time_all", lambda _gemm, _inputs, choices: dict.fromkeys(choices, inf))
        assert "extern_kernels.mm(" in compile_mm(lowering, options=ALONE)
    compile_mm(lowering, options=ALONE)
    assert lowering.plans


def with_the_fx_cache(lowering, monkeypatch, function=lambda x, w: x @ w.T, inputs=None):
    """A function that compiles, checks who runs the GEMM, and says whether that was a "hit" or a "miss"."""

    def report_instead_of_running(graph, _inputs):
        raise LookupError("ours" if "cutlass_plugin.bind(" in graph.source_code else "aten")

    def compile_expecting(winner):
        torch.compiler.reset()
        counters.clear()
        with pytest.raises(LookupError, match=winner), torch.no_grad():
            torch.compile(function, options=ALONE)(*inputs or (lowering.tensor(256, 512), lowering.tensor(1024, 512)))
        return "hit" if counters["inductor"]["fxgraph_cache_hit"] else "miss"

    monkeypatch.setattr(GraphLowering, "compile_to_module", COMPILE_TO_MODULE)
    monkeypatch.setattr(CompiledFxGraph, "__call__", report_instead_of_running)
    return compile_expecting


def test_a_graph_is_cached_only_if_nothing_failed(lowering, monkeypatch):
    compile_expecting = with_the_fx_cache(lowering, monkeypatch)
    with monkeypatch.context() as failing:
        failing.setattr(timing, "time_all", lambda _gemm, _inputs, choices: dict.fromkeys(choices, inf))
        assert compile_expecting("aten") == "miss"
    assert [compile_expecting("ours") for _ in range(2)] == ["miss", "hit"]


def test_a_graph_that_never_reaches_the_cache_does_not_keep_out_the_next(lowering, monkeypatch):
    with monkeypatch.context() as failing:
        failing.setattr(timing, "time_all", lambda _gemm, _inputs, choices: dict.fromkeys(choices, inf))
        compile_mm(lowering, options=ALONE)  # stops once the wrapper is written
    compile_expecting = with_the_fx_cache(lowering, monkeypatch)
    assert [compile_expecting("ours") for _ in range(2)] == ["miss", "hit"]


def test_a_full_gpu_gives_aten_and_a_warning(lowering, monkeypatch):
    def no_room(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(timing, "time_all", no_room)
    with pytest.warns(CutlassBackendWarning, match="too little free GPU memory"):
        assert "extern_kernels.mm(" in compile_mm(lowering, options=ALONE)


def test_more_equal_layers_start_no_more_builds(lowering, monkeypatch):
    started, counts = [], []
    monkeypatch.setattr(registry, "start_builds", lambda kernels: started.extend(kernels) or {})

    def layers(x, *weights):
        for weight in weights:
            x = (x @ weight).relu() @ weight  # one fused GEMM, and one plain
        return x

    for depth in (1, 3):
        started.clear()
        lowering.compile(layers, *(lowering.tensor(256, 256) for _ in range(1 + depth)), backend="cutlass")
        counts.append(len(started))
    assert 0 < counts[1] <= counts[0]


def test_deterministic_mode_times_nothing(lowering):
    compile_mm(lowering, options={**ALONE, "deterministic": True})
    assert lowering.plans
    assert not lowering.autotuned


@pytest.mark.parametrize("batch", [(), (1,)])
def test_a_single_row_on_the_cpu_is_left_alone(fresh_inductor, batch):
    x, w = torch.randn(*batch, 1, 128), torch.randn(*batch, 128, 64)
    compiled = torch.compile(lambda x, w: x @ w, options=ALONE | {"coordinate_descent_tuning": True})
    torch.testing.assert_close(compiled(x, w), x @ w)
