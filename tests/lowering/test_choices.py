"""Records, ties, pins, deterministic mode and `warm`, for eager calls, plain GEMMs and fused GEMMs."""

import re
import shutil
from concurrent.futures import Future
from itertools import count

import pytest
import torch
from torch._inductor.utils import clear_caches
from torch.nn import functional

import cutlass_backend
from cutlass_backend import CutlassBackendWarning, Epilogue, GemmSpec, ops
from cutlass_backend import eager as eager_linear
from cutlass_backend.autotune import jobs, measurement, on_demand, tuner, warming
from cutlass_backend.cli import warm as warm_command
from cutlass_backend.cli.main import main
from cutlass_backend.eager import forget_choices
from cutlass_backend.errors import LaunchError
from cutlass_backend.inductor import timing
from cutlass_backend.kernels import registry
from cutlass_backend.runtime import device, dispatch
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.spec import Family, Problem
from cutlass_backend.standalone import runner
from tests.kernels import KERNELS
from tests.lowering.test_gemms import UNTIMED_FUSION
from tests.lowering.test_selection import ALL_THREE, with_the_fx_cache

DEVICE = torch.device("cuda:0")
N, K = 1024, 512
DENSE, GELU = GemmSpec("bf16"), GemmSpec("bf16", epilogue=Epilogue.acc().apply("to_bf16").apply("gelu"))
ODD = KERNELS[0]  # which no search would pick at these sizes
WITH_ATEN = UNTIMED_FUSION | {"max_autotune_gemm_backends": "ATEN,CUTLASS_PLUGIN"}


def plain(x, w):
    return x @ w.T


def fused(x, w):
    return functional.gelu(x @ w.T)


def ranked(spec, m):
    return registry.candidates(spec, Problem(m, N, K), gpu_of(DEVICE))


def pooled(m, spec=DENSE, n=N, k=K):
    """What is timed in one range of a symbolic M or of eager calls. The first is the cost model's choice."""
    each = tuner.Tuner(jobs.Job(jobs.Way.EAGER, spec, (Problem(m, n, k),)), gpu_of(DEVICE))
    return each.candidates(*each.searches.values())


def compile_at(lowering, m, function=plain, options=WITH_ATEN, pitch=K, max_m=64):
    """An `m` of None is symbolic, up to `max_m`. Gives our plan, if we won."""
    x = lowering.tensor(m or 24, K, stride=(pitch, 1))
    if m is None:
        torch._dynamo.mark_dynamic(x, 0, min=2, max=max_m)
    lowering.compile(function, x, lowering.tensor(N, K), options=options)
    return next(iter(lowering.plans), None)


def eager_at(m, spec=DENSE):
    launch = on_demand.dispatcher(spec, Problem(m, N, K), DEVICE)
    return getattr(launch, "_dispatcher", launch)._plan.kernel_for(m)


def warm_eager(m):
    job = jobs.Job(jobs.Way.EAGER, DENSE, (Problem(m, N, K),))
    return warming.tune(tuner.Tuner(job, gpu_of(DEVICE)), DEVICE)[0].kernel


@pytest.fixture(autouse=True)
def _eager(monkeypatch):
    monkeypatch.setenv("CUTLASS_BACKEND_CANDIDATES", "3")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    forget_choices()
    yield
    torch.use_deterministic_algorithms(False)
    forget_choices()


@pytest.fixture
def forget_inductor(monkeypatch, tmp_path):
    """As on another machine that has only our cache."""
    names = count()

    def forget():
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / f"inductor{next(names)}"))
        clear_caches()
        forget_choices()

    return forget


def rig(monkeypatch, step):
    """Makes each choice take `step` times as long as the one before it."""

    def times(choices):
        return {choice: 100 * step**place for place, choice in enumerate(choices)}

    def ours_first(choices):
        return sorted(choices, key=lambda choice: not choice.name.startswith("cutlass_plugin_"))

    monkeypatch.setattr(measurement, "time_kernels", lambda _spec, _problem, choices, *_: times(choices))
    monkeypatch.setattr(timing, "time_all", lambda _gemm, _inputs, choices: times(ours_first(choices)))


def forbid_timing(monkeypatch):
    for module, name in [(measurement, "time_kernels"), (timing, "time_all")]:
        monkeypatch.setattr(module, name, lambda *_: pytest.fail("something was timed"))


def test_our_records_answer_for_a_static_shape_when_inductors_cache_is_empty(lowering, forget_inductor):
    lowering.winner = "triton"
    compile_at(lowering, 256, options=ALL_THREE)
    forget_inductor()
    lowering.winner = "mm"
    compile_at(lowering, 256, options=ALL_THREE)
    assert len(lowering.autotuned) == 1
    assert "triton_tem_" in lowering.code


def test_other_strides_are_another_problem(lowering):
    for pitch in (K, 2 * K):
        compile_at(lowering, 256, pitch=pitch)
    assert len(lowering.autotuned) == 2


def test_our_record_outranks_inductors_own(lowering, empty_cache, monkeypatch, tmp_path):
    with monkeypatch.context() as other_rank:
        other_rank.setenv("CUTLASS_BACKEND_CACHE_DIR", str(tmp_path / "other"))
        lowering.winner = "mm"
        assert not compile_at(lowering, 256)
    shutil.move(tmp_path / "inductor", tmp_path / "stale")
    clear_caches()
    lowering.winner = "cutlass"
    winner = compile_at(lowering, 256)
    shutil.copytree(tmp_path / "stale", tmp_path / "inductor", dirs_exist_ok=True)
    clear_caches()
    assert winner
    assert compile_at(lowering, 256) == winner


def test_timings_that_inductor_has_cached_reach_a_new_cache(lowering, monkeypatch, tmp_path, forget_inductor):
    lowering.winner = "triton"
    compile_at(lowering, 256, options=ALL_THREE)
    monkeypatch.setenv("CUTLASS_BACKEND_CACHE_DIR", str(tmp_path / "exported"))
    forbid_timing(monkeypatch)
    compile_at(lowering, 256, options=ALL_THREE)
    forget_inductor()
    compile_at(lowering, 256, options=ALL_THREE)
    assert "triton_tem_" in lowering.code


def test_ranks_that_cannot_build_the_same_kernel_still_autotune_once(lowering, monkeypatch, forget_inductor):
    monkeypatch.setattr(dispatch.validation, "validated", lambda kernels, *_: kernels[1:])
    winners = warm_eager(16), compile_at(lowering, 256)
    forget_inductor()
    forbid_timing(monkeypatch)
    assert all(winners)
    assert (warm_eager(16), compile_at(lowering, 256)) == winners


def test_no_tensor_is_made_before_the_check_and_a_faulty_kernel_is_not_timed(lowering, monkeypatch, forget_inductor):
    first, second, third = ranked(DENSE, 256)
    lowering.validator.faulty = f"{first.name}$"
    checked = []
    monkeypatch.setattr(
        timing.AlgorithmSelectorCache, "get_inputs", lambda *_, **__: checked.extend(lowering.validator.checked)
    )
    assert compile_at(lowering, 256).kernels == [second]
    assert [kernel for kernel, _ in checked] == [first, second, third]
    forget_inductor()
    assert compile_at(lowering, 256).kernels == [second]
    assert lowering.autotuned == [["mm", second.name, third.name]]


def test_a_kernel_that_fails_in_a_late_range_wins_no_early_one(lowering, monkeypatch):
    victim, validate = pooled(64)[0], lowering.validator.validated
    rig(monkeypatch, 2)

    def fail_when_large(kernels, problem, where):
        if problem.m > 64:
            lowering.validator.failed.add(victim)
        return validate(kernels, problem, where)

    assert victim in pooled(96)
    monkeypatch.setattr(dispatch.validation, "validated", fail_when_large)
    assert victim not in compile_at(lowering, None, max_m=128).kernels


@pytest.mark.parametrize(("step", "place"), [(0.999, 0), (0.9, -1)], ids=["near", "clear"])
def test_a_near_tie_goes_to_the_top_ranked_kernel(lowering, monkeypatch, step, place):
    rig(monkeypatch, step)
    assert warm_eager(16) == eager_at(16) == pooled(16)[place]
    plans = [compile_at(lowering, 256), compile_at(lowering, 256, fused), compile_at(lowering, None)]
    if place:
        assert not any(plan and plan.kernels for plan in plans[::2])
    else:
        winners = [plans[0].kernel_for(256), plans[1].kernel_for(256), plans[2].kernel_for(8)]
        assert winners == [ranked(DENSE, 256)[0], ranked(GELU, 256)[0], pooled(8)[0]]


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_a_pin_holds_in_eager_and_compiled_calls_and_is_validated_but_not_timed(
    lowering, monkeypatch, pin, is_deterministic
):
    with_gelu = cutlass_backend.Kernel(GELU, ODD.config)
    pin(f"*x{N}x{K} {ODD.name}", f"*x{N}x{K} {with_gelu.name}")
    torch.use_deterministic_algorithms(is_deterministic)
    forbid_timing(monkeypatch)
    assert eager_at(5) == ODD
    assert compile_at(lowering, 256).kernels == compile_at(lowering, None).kernels == [ODD]
    assert compile_at(lowering, 256, fused).kernels == [with_gelu]
    assert {kernel for kernel, _ in lowering.validator.checked} == {ODD, with_gelu}


def test_pins_and_deny_patterns_may_leave_out_the_rounding(lowering, monkeypatch, pin):
    unrounded = GemmSpec("bf16", epilogue=Epilogue.acc().apply("gelu"))
    best = ranked(GELU, 64)[0]
    pin(f"256x{N}x{K} {cutlass_backend.Kernel(unrounded, ODD.config).name}")
    monkeypatch.setenv("CUTLASS_BACKEND_DENY", cutlass_backend.Kernel(unrounded, best.config).name)
    assert compile_at(lowering, 256, fused).kernels == [cutlass_backend.Kernel(GELU, ODD.config)]
    assert registry.is_denied(best)


def test_an_eager_call_times_nothing_and_runs_a_recorded_winner_or_the_cost_models_choice(lowering, monkeypatch):
    rig(monkeypatch, 0.5)
    warm_eager(16)
    forbid_timing(monkeypatch)
    assert [eager_at(16), eager_at(32)] == [pooled(16)[-1], pooled(32)[0]]
    assert len(pooled(16)) > 1


def test_the_first_eager_call_validates_the_kernels_of_every_m(lowering):
    eager_at(100)
    checked = set(lowering.validator.checked)
    assert {eager_at(m) for m in [*range(1, 300, 7), 1000, 5000, 10**6]} == {kernel for kernel, _ in checked}
    assert set(lowering.validator.checked) == checked
    assert {size for _, size in checked} == {Problem(16, N, K), Problem(1024, N, K)}


def test_a_pin_to_aten_holds_in_eager_and_compiled_calls(lowering, monkeypatch, pin):
    pin(f"*x{N}x{K} aten")
    forbid_timing(monkeypatch)
    assert eager_at(5) is None
    for m, function in [(256, plain), (256, fused), (None, plain)]:
        assert not compile_at(lowering, m, function, ALL_THREE)
        assert "extern_kernels.mm(" in lowering.code
    assert not lowering.autotuned


def test_a_pin_for_one_m_leaves_its_neighbours_to_autotuning(lowering, pin):
    pin(f"20x{N}x{K} {ODD.name}")
    plan = compile_at(lowering, None)
    for kernel_for in (plan.kernel_for, eager_at):
        assert [kernel_for(m) == ODD for m in (19, 20, 21)] == [False, True, False]


@pytest.mark.parametrize("cause", ["faulty", "denied"])
def test_a_pin_that_cannot_be_honoured_warns_and_is_not_cached(lowering, monkeypatch, pin, cause):
    pin(f"256x{N}x{K} {ODD.name}")
    if cause == "faulty":
        lowering.validator.faulty = ODD.name
    else:
        monkeypatch.setenv("CUTLASS_BACKEND_DENY", ODD.name)
    compile_expecting = with_the_fx_cache(lowering, monkeypatch)
    with pytest.warns(CutlassBackendWarning, match=r"pins.txt:1 is not honoured: its kernel is denied"):
        assert [compile_expecting("ours") for _ in range(2)] == ["miss", "miss"]
    assert eager_at(256) == pooled(256)[0]


def test_a_pin_for_a_gemm_that_is_declined_warns(lowering, pin):
    pin(f"256x{N}x{K} {ODD.name}")
    with pytest.warns(CutlassBackendWarning, match="not honoured: a has strides"):
        assert not compile_at(lowering, 256, pitch=K + 1)


def test_deterministic_mode_ignores_times_and_records(lowering, monkeypatch):
    rig(monkeypatch, 0.5)
    assert warm_eager(16) == eager_at(16) != pooled(16)[0]
    assert not compile_at(lowering, 256)
    torch.use_deterministic_algorithms(True)
    forbid_timing(monkeypatch)
    assert eager_at(16) == pooled(16)[0]
    assert compile_at(lowering, 256, options=ALL_THREE | {"deterministic": False}).kernels == ranked(DENSE, 256)[:1]
    assert compile_at(lowering, 256, fused).kernels == ranked(GELU, 256)[:1]
    plan = compile_at(lowering, None)
    assert all(plan.kernel_for(m) == pooled(m)[0] for m in (8, 16, 32, 48, 64))


def test_in_deterministic_mode_a_faulty_kernel_gives_way_to_the_next_and_no_cached_one_steps_in(lowering, monkeypatch):
    first = pooled(16)[0]
    second = next(kernel for kernel in ranked(DENSE, 16) if kernel != first)
    stock = registry.candidates(DENSE, Problem(16, N, K), gpu_of(DEVICE), 1, family=Family.STOCK)
    monkeypatch.setattr(registry, "indexed_stock_kernels", lambda *_: stock)
    monkeypatch.setattr(registry, "find", lambda _: True)
    assert stock[0] in ranked(DENSE, 16)
    torch.use_deterministic_algorithms(True)
    lowering.validator.faulty = f"{first.name}$"
    assert eager_at(16) == second
    forget_choices()
    lowering.validator.faulty = "(?!.*stock)"
    assert eager_at(16) is None


def test_a_deterministic_graph_whose_choice_rests_on_a_hint_is_not_cached(lowering, monkeypatch):
    skips = []
    monkeypatch.setattr("cutlass_backend.inductor.graph_cache.skip_this_graph", lambda: skips.append(True))
    torch.use_deterministic_algorithms(True)
    compile_at(lowering, None)
    assert not skips
    w = lowering.tensor(N, K)
    torch._dynamo.mark_dynamic(w, 0)
    lowering.compile(plain, lowering.tensor(16, K), w, options=WITH_ATEN)
    assert skips


@pytest.mark.parametrize("kind", ["dense", "int4", "sparse", "fp8"])
def test_the_switch_reaches_an_eager_layer_that_was_already_tuned(cpu, monkeypatch, kind):
    layer, x, ran = torch.nn.Linear(128, 64).bfloat16().requires_grad_(False), torch.randn(3, 128).bfloat16(), []
    if kind == "sparse":
        cutlass_backend.sparsify_(layer, prune=True)
    elif kind != "dense":
        cutlass_backend.quantize_(layer, kind, activations="fp8" if kind == "fp8" else None)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    for module in (eager_linear, ops):
        monkeypatch.setattr(module, "gpu_of", lambda _: cpu.gpu)
    monkeypatch.setattr(dispatch, "Launcher", lambda kernel, _: lambda *_, out: ran.append(kernel))
    monkeypatch.setattr(measurement.KernelMeasurement, "recall", lambda _, kernels: {kernels[-1]: 1.0})
    for is_on in (False, True, False):
        torch.use_deterministic_algorithms(is_on)
        cutlass_backend.linear(x, layer.weight, layer.bias)
    each = tuner.Tuner(jobs.Job(jobs.Way.EAGER, ran[0].spec, (Problem(3, 64, 128),)), cpu.gpu)
    best, *_, fastest = each.candidates(*each.searches.values())
    assert ran == [fastest, best, fastest]


@pytest.mark.filterwarnings("ignore::cutlass_backend.CutlassBackendWarning")
@pytest.mark.parametrize("step", ["build", "load"])
def test_an_eager_call_does_not_remember_a_failure_that_passes(cpu, monkeypatch, step):
    layer, x = torch.nn.Linear(128, 64).bfloat16().requires_grad_(False), torch.randn(3, 128).bfloat16()
    cutlass_backend.quantize_(layer, "int4")
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(ops, "gpu_of", lambda _: cpu.gpu)

    def fail_to_load(*_):
        raise LaunchError("out of memory")

    with monkeypatch.context() as failing:
        if step == "build":
            failing.setattr(dispatch.validation, "validated", lambda *_: [])
        else:
            failing.setattr(dispatch, "Launcher", fail_to_load)
        assert not cpu.specs_in(lambda: layer(x))[1]
    assert len(cpu.specs_in(lambda: layer(x))[1]) == 1


@pytest.fixture
def warm(lowering, monkeypatch, capsys):
    """Runs the command on the pretend GPU. From then on, to need another kernel is a failure."""
    ready = set()

    def build(kernels):
        futures = {kernel: Future() for kernel in kernels}
        for future in futures.values():
            future.set_result(None)
        ready.update(futures)
        return futures

    def find(kernels):
        assert set(kernels) <= ready

    def run(*arguments, status=0):
        monkeypatch.setattr(registry, "start_builds", build)
        with pytest.raises(SystemExit, match=str(status)):
            main(["warm", *map(str, arguments)])
        monkeypatch.setattr(registry, "start_builds", find)
        return capsys.readouterr()[bool(status)]

    monkeypatch.setattr(warm_command, "require_gpu", str)
    monkeypatch.setattr(runner, "build_worker", str)
    return run


def test_after_warming_shapes_nothing_is_built_or_timed(lowering, monkeypatch, warm):
    lowering.validator.faulty = f"{pooled(32)[0].name}$"
    table = warm("--shape", f"200x{N}x{K}", "--shape", f"1-64x{N}x{K}")
    forbid_timing(monkeypatch)
    for options in (WITH_ATEN, UNTIMED_FUSION):
        for m in (200, None):
            assert all(kernel.name in table for kernel in compile_at(lowering, m, options=options).kernels)
    assert all(eager_at(m).name in table for m in (1, 40, 200))


@pytest.mark.parametrize("options", ["--op=dense", "--op=int4", "--deterministic"])
@pytest.mark.parametrize("m", ["16", "1-16"])
def test_a_shape_at_which_every_kernel_failed_is_not_pinned_to_aten(lowering, tmp_path, warm, options, m):
    lowering.validator.faulty = ""
    error = warm(options, "--shape", f"{m}x{N}x{K}", "--write-pins", tmp_path / "pins.txt", status=1)
    assert re.search(f"none of our kernels finished at .*16x{N}x{K}", error)
    assert not (tmp_path / "pins.txt").exists()


def test_warm_takes_a_dense_layers_alignment_from_its_k(lowering, warm):
    assert "strides (100, 1)" in warm("--shape", f"16x{N}x100", status=2)
    lowering.card.major = 8
    device._describe.cache_clear()
    assert "_align8_" in warm("--shape", f"16x{N}x100")


def test_a_recorded_run_warms_another_cache_and_its_winners_can_be_pinned(
    lowering, monkeypatch, tmp_path, forget_inductor, warm
):
    def program():
        return eager_at(5), compile_at(lowering, 100, pitch=2 * K), compile_at(lowering, None)

    run, pins = tmp_path / "run.jsonl", tmp_path / "pins.txt"
    with monkeypatch.context() as recording:
        recording.setenv("CUTLASS_BACKEND_RECORD", str(run))
        recording.setenv("CUTLASS_BACKEND_CACHE_DIR", str(tmp_path / "first"))
        program(), eager_at(6), compile_at(lowering, 100, fused)
    assert [job.way for job in jobs.read(run)] == ["eager", "static", "symbolic", "static", "unfused"]

    forget_inductor()
    rig(monkeypatch, 1.5)
    warm(run, "--write-pins", pins)
    compile_at(lowering, 100, fused)  # which times Inductor's own choices
    forbid_timing(monkeypatch)
    tuned = program()

    forget_inductor()
    monkeypatch.setenv("CUTLASS_BACKEND_CACHE_DIR", str(tmp_path / "third"))
    monkeypatch.setenv("CUTLASS_BACKEND_PINS", str(pins))
    assert program() == tuned
    assert compile_at(lowering, 100, fused).kernels == ranked(GELU, 100)[:1]


def test_the_pins_are_the_winners_of_a_compile_that_has_run(lowering, monkeypatch, tmp_path, warm):
    monkeypatch.setenv("CUTLASS_BACKEND_RECORD", str(tmp_path / "run.jsonl"))
    lowering.winner = f"{ranked(DENSE, 256)[-1].name}$"
    (winner,) = compile_at(lowering, 256).kernels
    forbid_timing(monkeypatch)
    warm(tmp_path / "run.jsonl", "--write-pins", tmp_path / "pins.txt")
    assert (tmp_path / "pins.txt").read_text().split() == ["version", "1", f"256x{N}x{K}", winner.name]


def test_a_graph_that_inductor_has_cached_is_recorded_too(lowering, monkeypatch, tmp_path):
    compile_expecting = with_the_fx_cache(lowering, monkeypatch)
    compile_expecting("ours")
    monkeypatch.setenv("CUTLASS_BACKEND_RECORD", str(tmp_path / "run.jsonl"))
    compile_expecting("ours")
    assert [job.problems for job in jobs.read(tmp_path / "run.jsonl")] == [(Problem(256, N, K),)]
