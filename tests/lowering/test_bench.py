"""The benchmarks' own logic, on the CPU: the reference stands in for our kernels, and everything timed takes 2 us."""

import json
import os
import pkgutil
import re
import signal
import sys
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from cutlass_backend.autotune import timer
from cutlass_backend.bench import (
    aten,
    builds,
    cold_process,
    compiled,
    costs,
    diffusion,
    fusion,
    generate,
    generate_process,
    harness,
    kernels,
    linears,
    models,
    package,
    processes,
    recipes,
    results,
    startup,
    warm,
)
from cutlass_backend.bench.generate_process import Contender, Errors, Generator, Lap, Prepared, Profile, Span, Split
from cutlass_backend.bench.model_process import Compiled
from cutlass_backend.bench.report import MODEL_LINEARS, SUITE, Generation, Options
from cutlass_backend.cli.bench import _SECTIONS
from cutlass_backend.cli.main import main
from cutlass_backend.errors import CutlassBackendError, MismatchError, UnsupportedError
from cutlass_backend.kernels import registry
from cutlass_backend.spec import DType, GemmSpec, Problem
from cutlass_backend.weights import routing
from tests.lowering.cpp_on_cpu import Libraries
from tests.models import save_llama
from tests.test_compare import V1

SMALL = Options([Problem(32, 96, 128)], DType.BF16, rounds=7, announce=print)


@pytest.fixture
def bench(cpu, monkeypatch, capsys):
    """Runs the command, and gives its status, stdout and stderr."""

    def time_all(timed, rounds):
        for function, copies in timed:
            for weight in copies:
                function(*weight)
        return [[2.0] * rounds for _ in timed]

    def our_launches(work):
        cpu.launches.clear()
        return work(), ["cutlass_plugin_ours" for _ in cpu.launches]

    for name, module in list(sys.modules.items()):
        if name.startswith("cutlass_backend.bench"):
            fakes = {"DEVICE": torch.device("cpu"), "gpu_of": lambda _: cpu.gpu, "index_of": lambda _: 0}
            for key in fakes.keys() & vars(module).keys():
                monkeypatch.setattr(module, key, fakes[key])
    monkeypatch.setattr(harness, "Launcher", lambda kernel, device, pdl: cpu.launcher(kernel, device))
    for module in (fusion, compiled):
        monkeypatch.setattr(module, "our_launches", our_launches)
    monkeypatch.setattr(kernels, "_copy_bytes_per_us", lambda _: 1)
    monkeypatch.setattr(timer, "time_rounds", time_all)
    monkeypatch.setattr("cutlass_backend.cli.bench.require_gpu", lambda: "CPU")
    for module in (fusion, compiled, harness):  # Inductor's own autotuning is for GPUs
        monkeypatch.setattr(module, "max_autotune", lambda function, *_: function)

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(f"bench {line}".split())
        return stop.value.code, *capsys.readouterr()

    return run


def test_host_time_of_layers(bench, cpu, monkeypatch):
    monkeypatch.setattr(compiled, "_HOST_LAYERS", 2)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    status, out, _ = bench("host-layers --rounds 7")
    assert (status, "does nothing" in out, "is a CUDA graph" in out) == (0, True, True)
    assert {str(spec.weights) for spec, _ in cpu.launches} == {"int4_g128bf16_point"}


def test_every_section_has_a_function():
    assert all(callable(pkgutil.resolve_name(f"cutlass_backend.bench.{path}")) for path in _SECTIONS.values())


@pytest.mark.parametrize(
    ("line", "rows", "cells"),
    [
        ("kernels", 1, r"\S+ +2.0 +2.0( +1.000){3}"),
        ("int4 --no-peers", 1, r"\S+ +2.0 +2.0( +1.000){3} +[\d.]+"),
        ("fp8", 1, r"\S+ +2.0 +2.0( +1.000){4} +[\d.]+"),
        ("block-fp8", 1, r"\S+ +2.0 +2.0( +1.000){3} +[\d.]+"),
        ("untuned", 5, r"\S+ +\S+ +2.0 +2.0 +1.000"),
        ("tuned", 4, r"\S+ +\S+ +2.0 +2.0 +1.000"),
        ("invariant", 2, r"\S+ +\S+ +2.0 +2.0 +1.000"),
        ("linears", 1, r"2.0( +1.000 \(2.0\)){5}"),
        ("compiled", 1, "ATen or Triton +2.0 +2.0 +1.000"),
        ("dynamic dynamic-int4", 2, "2.0 +2.0 +1.000"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*computed by torch")
def test_a_section_prints_its_rows(bench, line, rows, cells):
    status, out, _ = bench(f"{line} --shape 8x96x128")
    assert status == 0
    assert len(re.findall(f"8x96x128 +{cells} *$", out, re.MULTILINE)) == rows, out


def test_linears_reports_each_model_and_a_wrong_shape_costs_only_its_row(bench, cpu, monkeypatch, tmp_path):
    def time_all(timed, _options):
        (m, _), wait = timed["cuBLAS"][0].args[0].shape, timed["dense"][1][0][0].shape[1] / 64
        return {name: results.Time.of([m if name == "cuBLAS" else wait] * 2) for name in timed}

    def launching(kernel, launch=harness.launching):
        return lambda a, *weight: launch(kernel)(a, *weight) * (-1 if len(a) == 3 else 1)

    sizes = {"Llama-3-8B": (64, [1, 200, 800]), "Qwen2.5-7B": (64, [3]), "Llama-3.2-1B": (256, [1])}
    for model, (n, ms) in sizes.items():
        monkeypatch.setitem(MODEL_LINEARS, model, [Problem(m, n, 128) for m in ms])
    monkeypatch.setattr(harness, "median_us", time_all)
    monkeypatch.setattr(harness, "launching", launching)
    status, out, err = bench(f"linears --json {tmp_path}/out.jsonl")
    assert (status, "linears failed: 3x64x128: dense got" in err) == (1, True)
    overall = out.partition("Over Llama-3-8B, Qwen2.5-7B, Llama-3.2-1B:")[2]
    assert "e4m3: geometric means 0.500 at M = 1, 400.000 at M = 200 to 4096; worst 0.250 at 1x256x128" in overall
    assert "int4 without Llama-3.2-1B: geometric means 1.000 at M = 1, 400.000 at M = 200 to 4096" in overall
    figures = results.read(tmp_path / "out.jsonl")
    assert (len(figures), len({x.kernel for x in figures[:5]})) == (20, 5)
    assert next(linears.every_format(Options(SUITE, DType.BF16, 7, print))).title.startswith("Llama-3-8B")


def test_invariant_times_a_batch_invariant_kernel_against_the_usual_winner(bench, cpu, monkeypatch):
    problem, spec = Problem(1, 128, 8192), GemmSpec(DType.BF16)
    usual, kernel = (x(spec, problem, cpu.gpu)[0] for x in (registry.candidates, registry.batch_invariant_candidates))
    assert (usual.config.is_batch_invariant, kernel.config.is_batch_invariant) == (False, True)
    times = {True: results.Time.of([5, 5]), False: results.Time.of([4, 4])}
    monkeypatch.setattr(kernels, "median_us", lambda timed, _: {x: times[x == kernel.name] for x in timed})
    status, out, _ = bench(f"invariant --shape {problem}")
    assert status == 0
    assert "dense: geometric mean 0.800x, worst 0.800x, or +25.0% in time; 0.800 at M = 1" in out


def test_the_cost_of_a_compile_counts_its_autotuning_runs(bench):
    before = dict(vars(timer))
    cost = costs.cost_of(lambda: [harness.median_us({"nothing": (int, [[]])}, SMALL) for _ in range(2)])
    assert (cost.built, cost.timed) == (0, 2)
    assert vars(timer) == before


def test_what_a_model_process_replaces_is_put_back(monkeypatch):
    layer = torch.nn.Identity()
    monkeypatch.setenv("KEPT", "before")
    with costs.replaced(layer, "forward", torch.neg), processes._environment({"KEPT": "1", "ADDED": "2"}):
        assert (layer(torch.ones(())), os.environ["KEPT"], os.environ["ADDED"]) == (-1, "1", "2")
    assert ("forward" in vars(layer), os.environ["KEPT"], "ADDED" in os.environ) == (False, "before", False)


def test_scaled_mm_times_every_variant_that_torch_takes(bench, monkeypatch):
    def scaled_mm(a, b, a_scales, b_scales, *, out_dtype, use_fast_accum):
        if a_scales.numel() > 1 and use_fast_accum:
            raise RuntimeError("not this one\nand more")
        return (a.float() @ b.float() * a_scales * b_scales).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    status, out, _ = bench("scaled-mm --shape 32x96x128")
    assert status == 0
    assert re.search(r"32x96x128( +1.000 +2.0 / 2.0){3} +- / 2.0 +\d+x", out)
    assert "torch refuses 32x96x128, row-wise, fast: not this one\n" in out
    assert out.count("geometric mean 1.000x") == 3


def test_bmm_has_a_row_of_each_kind(bench):
    status, out, _ = bench("bmm --shape 32x96x128")
    assert status == 0
    assert re.findall(r"^ (\w+) +(32x\w+) .* 1.000", out, re.MULTILINE) == [
        ("bmm", "32x96x128x32"),
        ("TF32", "32x96x128"),
        ("int8", "32x96x128"),
    ]
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.filterwarnings("ignore:.*linear is computed by torch")
@pytest.mark.parametrize(("section", "rows"), [("fusion", 2), ("gated", 4), ("fp8-linear", 1)])
def test_each_compiled_row_is_one_launch(bench, section, rows):
    status, out, _ = bench(f"{section} --shape 16x384x128")
    assert status == 0
    assert len(re.findall(r"16x384x128 .* 1.000 +ours *$", out, re.MULTILINE)) == rows, out


@pytest.mark.slow
def test_norms_has_a_row_for_each_format_and_checks_the_new_residual(bench, monkeypatch):
    status, out, _ = bench("norms --shape 8x384x128")
    assert status == 0
    assert len(re.findall(r"^ norm, .* 8x384x128 +unfused 2.0 +2.0 +1.000 +ours", out, re.MULTILINE)) == 6, out
    monkeypatch.setattr(fusion, "_norm_apart", lambda _: lambda x, *rest: (fusion._normed_qkv(x, *rest)[0], x))
    with pytest.raises(MismatchError, match="unfused has a relative error"):
        fusion.norms(SMALL)


@pytest.mark.slow
def test_a_diffusion_block_is_checked_timed_and_warmed(bench, monkeypatch):
    for name, small in {"WIDTH": 128, "HEADS": 2, "BATCHES": [(1, 32), (4, 8)]}.items():
        monkeypatch.setattr(diffusion, name, small)
    monkeypatch.setattr(warm, "_in_child", lambda *row: warm.compile_row(*row[:2], SUITE, "bf16"))
    monkeypatch.setenv("CUTLASS_BACKEND_BUILD_JOBS", "1")
    status, out, _ = bench("diffusion --warm")
    assert status == 0
    assert re.findall(r"(\d x \d+) tokens +default 2.0 +2.0 +1.000 +ours", out) == ["1 x 32", "4 x 8"]
    monkeypatch.setattr(diffusion, "with_our_backend", lambda _: lambda x, conditioning, block: x)
    with pytest.raises(MismatchError, match="the compiled model's error"):
        diffusion.block_time(SMALL)


@pytest.mark.slow
def test_a_package_is_timed_at_each_m_only_if_it_runs_our_kernels(bench, cpu, monkeypatch, tmp_path):
    def our_launches(work):
        libraries.launches.clear()
        return work(), [f"cutlass_plugin_m{m}" for _, m in libraries.launches]

    def packaged_once(*arguments, build=package._packaged):
        built.extend([] if built else [build(*arguments)])
        return built[0]

    pytest.importorskip("transformers")
    libraries, built = Libraries().install(monkeypatch, tmp_path), []
    sizes = TINY | {"num_attention_heads": 4, "num_key_value_heads": 2}
    monkeypatch.setitem(recipes.RANDOM_MODELS, package.MODEL, recipes.RANDOM_MODELS[package.MODEL] | sizes)
    monkeypatch.setattr(package, "TOKENS", (1, 16, 40))
    monkeypatch.setattr(package, "_packaged", packaged_once)
    monkeypatch.setattr(fusion, "our_launches", our_launches)
    status, out, err = bench(f"package --json {tmp_path}/out.jsonl")
    assert (status, "static 2.0, symbolic M 2.0" in out) == (0, True), err
    found = [(x.work, set(x.kernel.split(", "))) for x in results.read(tmp_path / "out.jsonl")]
    assert found == [(f"M = {m}", {f"m{m}"}) for m in (1, 16, 40)]

    monkeypatch.setattr(fusion, "our_launches", lambda work: (work(), []))
    with pytest.raises(UnsupportedError, match="the package ran 0 of our kernels"):
        package.against_compile(SMALL)


def test_a_wrong_result_stops_its_section_and_no_other(bench, monkeypatch):
    monkeypatch.setattr(fusion, "with_our_backend", lambda function: lambda *x: function(*x).roll(1, 1))
    with pytest.raises(MismatchError, match="ours has a relative error"):
        fusion.fp8_linear(SMALL)
    status, out, err = bench("fp8-linear bmm --shape 32x96x128")
    assert status == 1
    assert "these sections failed: fp8-linear" in err
    assert "TF32" in out


def test_results_are_added_to_a_file_and_drawn(bench, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shapes = "--shape 16x96x128 --shape 32x96x128 --no-peers --json out.jsonl --commit abc1234"
    assert bench(f"kernels int8 {shapes} --plot plot.svg")[0] == bench(f"sparse {shapes} --dtype fp16")[0] == 0
    figures = results.read(tmp_path / "out.jsonl")
    assert [(x.section, x.op, x.work, x.dtype) for x in figures[::2]] == [
        ("kernels", "dense", "16x96x128", "bf16"),
        ("int8", "int8 weights", "16x96x128", "bf16"),
        ("sparse", "2:4 weights", "16x96x128", "fp16"),
    ]
    assert all(x.kernel.startswith("sm90_") and x.speedup == 1 for x in figures)
    assert (figures[0].environment["torch"], figures[0].environment["commit"]) == (torch.__version__, "abc1234")
    assert "int8 weights, over cuBLAS" in (tmp_path / "plot.svg").read_text()


def test_lean_and_stock_kernels_are_side_by_side(bench):
    report = kernels.families(SMALL)
    assert [x.op for x in report.figures if "_stock_" in x.kernel] == ["dense, stock", "int8, stock", "sparse, stock"]
    assert len(report.figures) == 2 * len(report.rows)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--json missing/out.jsonl", "folder is missing"),
        ("--json notes.txt", "only to a file of results"),
        ("--json wide.jsonl", "not in UTF-8"),
        ("--plot notes.txt", "must end in .png"),
        ("models --plot out.png", "no M to plot against"),
        ("models --batch 4", "are for generate, generate-startup"),
        ("eager-startup --weights int4@8", "are for the generate section"),
        ("generate --weights int4@0", "alone or as in int4@8"),
        ("generate --weights int3", "is not one of int4, int8"),
    ],
)
def test_outputs_are_checked_before_anything_is_measured(bench, cpu, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "wide.jsonl").write_text(V1.read_text(), "utf-16")
    status, out, err = bench(options)
    assert (status, out, (tmp_path / "notes.txt").read_text()) == (2, "", "mine")
    assert cause in err


def test_a_configuration_that_fails_costs_only_its_own_rows(monkeypatch):
    class Runner:
        def __init__(self, config, *_):
            self.config, self.started = config, Future()
            self.started.set_result(None)

        def compile(self, _):
            result = Future()
            if self.config.weights == "int8":
                result.set_exception(MismatchError("it is wrong"))
            else:
                result.set_result(Compiled(None, 0.01, ["cutlass_plugin_ours"] * 2, ["bf16 x bf16"]))
            return result

        def lap_us(self, _):
            return {"default": 12, "max-autotune": 11, "cutlass": 10}[self.config.compiler]

        def close(self):
            pass

    monkeypatch.setattr(models, "Runner", Runner)
    monkeypatch.setattr(models, "library", lambda _: None)
    report = models.step_time(SMALL)
    assert len(report.failures) == 2
    assert len(report.figures) == 9
    assert {(x.baseline, x.speedup, x.kernel) for x in report.figures} == {("max-autotune", 1.1, "ours")}


def test_the_usual_sizes_all_have_kernels(bench):
    options = Options(SUITE, DType.BF16, rounds=7, announce=print)
    assert [len(each(options)) for each in (aten.scaled_mm_candidates, aten.bmm_candidates)] == [48, 9]
    assert [len(rows(options)) for rows in fusion.COMPARISONS.values()] == [3, 6, 12, 4]


def test_warming_shares_binaries_and_no_choices(bench, monkeypatch, empty_cache):
    started, children, shapes = [], [], []
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)  # Inductor sets it when it first compiles

    def child(command, variables):
        private = Path(variables["CUTLASS_BACKEND_CACHE_DIR"])
        assert [path.resolve() for path in private.iterdir()] == [empty_cache / "kernels"]
        assert private in Path(variables["TORCHINDUCTOR_CACHE_DIR"]).parents
        assert variables["TRITON_CACHE_DIR"].startswith(os.environ["TORCHINDUCTOR_CACHE_DIR"])
        children.append(json.loads(command[-1]))

    monkeypatch.setattr(warm, "output_of", child)
    monkeypatch.setattr(registry, "start_builds", lambda kernels: started.extend(kernels) or {})
    warm.warm(["fp8-linear", "bmm", "host"], SMALL)
    assert len(started) == 6

    monkeypatch.setattr(fusion, "with_our_backend", lambda _: lambda x, weight: shapes.append(weight.shape))
    (arguments,) = children
    warm.compile_row(*arguments)
    assert shapes == [(96, 128)]


class InThisProcess:
    """Stands in for a Process."""

    def __init__(self, make, _variables):
        self.held, self.started = make(), Future()
        self.started.set_result(None)

    def call(self, method):
        future = Future()
        try:
            future.set_result(getattr(self.held, method.__name__)())
        except CutlassBackendError as error:
            future.set_exception(error)
        return future

    def close(self):
        pass


@pytest.fixture
def generating(bench, cpu, monkeypatch):
    """The CPU has no CUDA graphs or kernels to profile, so the launches of the stand-in are listed instead."""

    def spans(_, work):
        _, specs = cpu.specs_in(work)
        return [Span("cutlass_plugin_ours", index, index + 1) for index in range(len(specs))]

    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(transformers.CompileConfig, "_compile_all_devices", True)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (80e9, 80e9))
    monkeypatch.setitem(recipes.RANDOM_MODELS, "tiny", recipes.RANDOM_MODELS["qwen3-8b"] | TINY)
    for module in (generate, startup):
        monkeypatch.setattr(module, "Process", InThisProcess)
    monkeypatch.setattr(cold_process, "our_launches", fusion.our_launches)
    monkeypatch.setattr(generate_process, "gpu_lock", lambda _: torch.no_grad())
    monkeypatch.setattr(Generator, "_spans", spans)
    return bench


TINY = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "vocab_size": 256}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*computed by torch")
def test_generate_compiles_checks_and_profiles_a_quantised_model(generating, cpu, monkeypatch):
    generator = Generator(Contender("tiny", 1, "int4", "cutlass"), "")
    generator.load()
    _, errors, uncompiled = generator.prepare()
    assert cpu.timed
    assert all(0 < x.found < 2 * x.eager < 0.05 for x in (errors, uncompiled))
    with torch.compiler.set_stance("fail_on_recompile"):
        with pytest.raises(UnsupportedError, match="replayed no CUDA graph"):
            generator.split()
        profile = generator.profile()
        assert profile.us == {"cutlass_plugin_ours": profile.launches}
        assert profile.launches >= 5
        assert "bf16 x int4" in profile.dtypes
        cpu.spoil = True
        assert generator.prepare().errors.found > 1


@pytest.mark.filterwarnings("ignore:.*computed by torch")
@pytest.mark.parametrize("weights", ["fp8", "2:4", "w8a8-fp8", "w8a8-int8"])
def test_each_format_is_checked_against_a_reference_that_rounds_as_it_does(generating, weights):
    generator = Generator(Contender("tiny", 1, weights, "cutlass"), "")
    generator.load()
    weight = generator._model.lm_head.weight
    assert (weight.activations or "") == weights.partition("-")[2]
    assert str(weight.format.dtype if weight.format else "2:4") in weights
    errors = generator._errors(is_compiled=False)
    assert 0 < errors.found < 2 * errors.eager < 0.2


@pytest.mark.filterwarnings("ignore:.*computed by torch")
@pytest.mark.parametrize("weights", ["bf16", "w8a8-int8"])
def test_experts_are_checked_without_our_kernels(generating, cpu, monkeypatch, weights):
    sizes = TINY | {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128, "initializer_range": 0.1}
    monkeypatch.setitem(recipes.RANDOM_MODELS, "tiny", recipes.RANDOM_MODELS["qwen3-30b-a3b"] | sizes)
    generator = Generator(Contender("tiny", 1, weights, "cutlass"), "")
    generator.load()
    errors = generator._errors(is_compiled=False)
    assert 0 < errors.found < 2 * errors.eager < 0.2
    if weights != "bf16":
        monkeypatch.setattr(routing, "_combine_in_torch", lambda results, rows, _: results[rows].sum(1))
        assert generator._errors(is_compiled=False).found > 2 * errors.eager


def test_the_mixture_of_experts_has_the_real_size_and_fits_18_gb_in_int4(generating):
    model = recipes.random_model(recipes.config_of("qwen3-30b-a3b"), torch.device("meta"))
    assert model.num_parameters() / 1e9 == pytest.approx(30.53, abs=0.005)
    recipes.convert_(model, "int4")
    assert (stored := sum(x.nbytes for x in model.parameters())) < 18e9
    assert 4e9 < Generator(Contender("qwen3-30b-a3b", 1, "int4"), "").needed_bytes() - stored < 8e9


@pytest.mark.parametrize("graphs", [1, 2])
def test_host_time_is_the_wall_clock_of_undisturbed_steps_minus_the_gpus(generating, monkeypatch, graphs):
    clock, gpu = [0], [0]  # the second is when the GPU's queue will be empty

    def wait(us):
        clock[0] += us

    def enqueue(us):
        gpu[0] = max(clock[0], gpu[0]) + us

    class Stopwatch:
        def __init__(self, work):
            self.start = gpu[0]
            work()
            self.end = gpu[0]

        def us(self):
            clock[0] = max(clock[0], self.end)
            return self.end - self.start

    def run(steps):
        wait(30_000)
        for _ in range(steps):
            wait(1500)
            for _ in range(graphs):
                torch.cuda.CUDAGraph.replay(None)
            wait(700)  # while the graphs run
            wait(max(gpu[0] - clock[0], 0))

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda _: enqueue(4000 / graphs))
    monkeypatch.setattr(torch.cuda, "_sleep", lambda _: enqueue(2000))
    monkeypatch.setattr(timer, "Stopwatch", Stopwatch)
    monkeypatch.setattr(generate_process, "perf_counter", lambda: clock[0] / 1e6)
    generator = Generator(Contender("tiny", 1), "")
    generator._generate = run
    assert generator.split() == pytest.approx((4000, 1500, 2200))


def test_a_format_can_be_run_at_one_batch_size(bench, scripted, tmp_path):
    assert bench(f"generate --model one --weights INT4@4 --weights 2:4 --batch 1 --json {tmp_path}/out.jsonl")[0] == 0
    found = {(x.op.partition(",")[0], x.work) for x in results.read(tmp_path / "out.jsonl")}
    assert found == {("int4", "one, batch 4"), ("2:4", "one, batch 1")}


@pytest.mark.filterwarnings("ignore:.*computed by torch")
def test_a_cold_eager_forward_and_later_prompts_beside_the_dense_models(generating, cpu, monkeypatch, tmp_path):
    def launches(work):
        return work(), ["cutlass_plugin_ours"]

    monkeypatch.setattr(cold_process, "LATER_PROMPTS", (40, 3))
    status, _, err = generating("eager-startup --model tiny --weights bf16 --no-peers")
    assert (status, "none of our kernels ran" in err) == (1, True)
    monkeypatch.setattr(cold_process, "our_launches", launches)
    status, out, _ = generating(f"eager-startup --model tiny --json {tmp_path}/out.jsonl")
    assert status == 0
    assert re.search(r"conversion +[\d.]+ +0 +0 *\n first forward, of 100 tokens +[\d.]+ +0 +0( +[\d.]+){2}", out), out
    assert re.findall(r"^ (\d+) +[\d.]+ +0 +0( +-?[\d.]+){3} *$", out, re.MULTILINE)[1][0] == "3"
    assert re.search(r"Worst: \S+ s more than a repeat, at (3|40) tokens. Kernels built: 0", out)
    assert [x.op for x in results.read(tmp_path / "out.jsonl")] == ["first forward, of 100 tokens"]


@pytest.mark.filterwarnings("ignore:.*computed by torch")
@pytest.mark.parametrize(
    ("section", "steps"),
    [
        ("generate-startup --model tiny", ["conversion", "first generate, at batch 1", "then at batch 8"]),
        ("training-startup", ["first forward and backward"]),
    ],
)
def test_a_cold_program_has_its_steps_under_each_backend(generating, monkeypatch, section, steps):
    backends = []
    monkeypatch.setattr(torch, "compile", lambda function, backend, **_: backends.append(backend) or function)
    monkeypatch.setattr(cold_process, "our_launches", lambda work: (work(), ["cutlass_plugin_ours"]))
    monkeypatch.setattr(cold_process, "SMALL_LLAMA", TINY | {"num_attention_heads": 4})
    for name, small in {"LATER_PROMPTS": [3], "_CACHE_LENGTH": 128, "TRAINING_BATCH": (2, 16)}.items():
        monkeypatch.setattr(cold_process, name, small)
    status, out, _ = generating(section)
    assert (status, backends) == (0, ["cutlass", "inductor"])
    assert re.findall(r"^ ([a-z].*?) +[\d.]+ +0 +0\b", out, re.MULTILINE) == steps


def test_cold_programs_run_in_turn_and_only_the_warm_one_inherits_caches(bench, monkeypatch):
    caches, events = [], []

    class Process(InThisProcess):
        def __init__(self, make, variables):
            super().__init__(make, variables)
            caches.append(variables["CUTLASS_BACKEND_CACHE_DIR"])
            events.append("start")

        def close(self):
            events.append("close")

    def run(program):
        events.append("run")
        if program._is_symbolic:
            raise MismatchError("it is wrong")
        return cold_process.Waits(
            {"compile": costs.Cost(*(4, 8, 1) if program._backend == "cutlass" else (1, 0, 0))}, {}, 0
        )

    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(startup, "Process", Process)
    monkeypatch.setattr(cold_process.Program, "run", run)
    status, out, err = bench("startup --shape 8x96x128")
    assert (status, "symbolic M: it is wrong" in err) == (1, True)
    assert re.search(r"cold, with our backend +4.00 +8 +1 +3.00", out)
    assert [caches.index(x) for x in caches] == [0, 0, 2, 3]
    assert events[:12] == ["start"] * 4 + ["run", "close"] * 4


@pytest.mark.slow
def test_builds_are_timed_in_a_cache_of_their_own(monkeypatch, empty_cache):
    monkeypatch.setattr(builds, "SAMPLE", 1)
    report = builds.one_core(SMALL)
    ((_, _, seconds, parses),) = report.rows
    assert (float(seconds) > 0.1, parses, list(empty_cache.glob("kernels/*"))) == (True, "yes", [])


def test_generate_takes_a_folder_and_never_stops_at_its_eos(generating, tmp_path):
    generator = Generator(Contender(save_llama(tmp_path / "model"), 2), "")
    generator.load()
    generator._model.generation_config.eos_token_id = list(range(512))
    assert generator._generate(3, is_compiled=False).shape == (2, 104)
    status, _, err = generating(f"generate --model {tmp_path}")
    assert (status, "is not llama-3-8b, qwen3-8b, qwen3-30b-a3b, tiny or a model that loads" in err) == (2, True)


@pytest.mark.parametrize(("model", "billions"), [("llama-3-8b", 8.03), ("qwen3-8b", 8.19)])
def test_the_random_models_have_the_real_sizes(generating, model, billions):
    needs = [Generator(Contender(model, batch), "").needed_bytes() for batch in (0, 8)]
    assert (needs[0] - generate_process._WORKING_BYTES) / 2e9 == pytest.approx(billions, abs=0.005)
    assert 1e9 < needs[1] - needs[0] < 1.3e9


@pytest.fixture
def scripted(generating, monkeypatch):
    """Gives each contender fixed results, with the changes that a test puts in the dict under its weights."""
    changes = {}

    def scripted_generator(contender, _lock):
        def result(name, value):
            value = changes.get(contender.weights, {}).get(name, value)
            if isinstance(value, BaseException):
                raise value
            return value

        gpu, errors = 3000 if contender.backend == "cutlass" else 7000, Errors(0.01, 0.01)
        usual = {
            "needed_bytes": 30e9,  # so that each wave has a baseline and one of ours
            "load": None,
            "prepare": Prepared(costs.Cost(20, 0, 0), errors, errors),
            "lap": Lap(25_000, gpu + 1000),
            "split": Split(gpu, 1000, 1800),
            "uncompiled_lap": 20_000,
            "profile": Profile({"cutlass_plugin_ours": 1500, "norm": 500}, 5, 8, 8, ["bf16 x bf16"]),
        }
        return SimpleNamespace(**{name: partial(result, name, value) for name, value in usual.items()})

    monkeypatch.setattr(generate, "Process", lambda make, _: InThisProcess(partial(scripted_generator, *make.args), {}))
    return changes


@pytest.mark.parametrize("cold", ["", "--cold"])
def test_generate_prints_and_stores_its_figures(bench, scripted, tmp_path, cold):
    status, out, _ = bench(f"generate --model one --weights int4 {cold} --json {tmp_path}/out.jsonl")
    assert status == 0
    row = r"int4 +cutlass +(\S+) +2.000 +4000 +3000 +1000 +1.000 \+- 0.000 +1800 +1.000 \+- 0.000 +25.0 +1.000 +20.0"
    assert re.findall(row, out) == ["250.0", "2000.0"]
    assert re.search(r"int4 +2000 +1500 +75% +5 +8", out)
    assert ("not cold waits" in out) != bool(cold)
    figures = {x.op: x.speedup for x in results.read(tmp_path / "out.jsonl") if x.work == "one, batch 1"}
    alike = ["host time", "host busy time", "first token", "token with no compile", *["cold first call"] * bool(cold)]
    assert figures == {"int4, token": 2, "int4, GPU time": 7 / 3, **{f"int4, {what}": 1 for what in alike}}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"load": CutlassBackendError("out of memory")}, "out of memory"),
        ({"split": UnsupportedError("no CUDA graphs")}, "no CUDA graphs"),
        ({"prepare": Prepared(costs.Cost(1, 0, 0), Errors(torch.nan, 0.01), Errors(0, 0))}, "error is nan"),
        ({"prepare": Prepared(costs.Cost(1, 0, 0), Errors(0, 0), Errors(0.03, 0.01))}, "error is 3.0e-02"),
        ({"profile": Profile({"cublas": 1}, 0, 8, 8, [])}, "none of our kernels ran in a compiled step"),
        ({"profile": Profile({"cutlass_plugin_ours": 1}, 5, 8, 0, [])}, "none of our kernels ran in an eager call"),
    ],
)
def test_a_contender_that_fails_has_no_figures_and_costs_no_others(bench, scripted, tmp_path, change, cause):
    scripted["int4"] = change
    status, _, err = bench(f"generate --model one --batch 1 --json {tmp_path}/out.jsonl")
    assert status == 1
    assert re.search(f"generate failed: one, batch 1, int4 under cutlass: .*{cause}", err)
    assert {x.op.partition(",")[0] for x in results.read(tmp_path / "out.jsonl")} == {"int8", "bf16"}


def test_a_run_that_is_cut_off_has_given_its_first_figures(bench, scripted, tmp_path):
    scripted["int8"] = {"prepare": KeyboardInterrupt()}
    status, out, _ = bench(f"generate --json {tmp_path}/out.jsonl")
    assert status
    assert re.search(r"int4 +cutlass +250.0", out)
    assert {x.work for x in results.read(tmp_path / "out.jsonl")} == {"llama-3-8b, batch 1"}


@pytest.mark.parametrize(("free", "sizes"), [(1, [1] * 6), (35, [2, 1, 2, 1]), (50, [3, 3]), (100, [6])])
def test_a_wave_fits_on_the_gpu_with_its_baselines(free, sizes):
    ours = generate.contenders(Generation(batches=[1]))
    needs = {x: {"int4": 5, "int8": 9, "bf16": 16}[x.weights] for each in ours for x in (each, each.baseline)}
    assert [len(wave) for wave in generate.waves(ours, needs, free)] == sizes


def test_kernels_that_overlap_are_not_counted_twice():
    spans = [Span("gemm", 1, 9), Span("norm", 0, 3), Span("norm", 20, 22)]
    assert generate_process.busy_us(spans) == {"norm": 5, "gemm": 6}


@pytest.mark.slow
def test_a_process_holds_its_object_and_reports_errors_and_its_death():
    process = processes.Process(partial(os.getenv, "WORDS"), {"WORDS": "a b"})
    assert process.call(str.split).result() == ["a", "b"]
    assert "ValueError: invalid literal" in str(process.call(int).exception())
    os.kill(*process._pool._processes, signal.SIGKILL)
    assert all("terminated abruptly" in str(process.call(len).exception()) for _ in range(2))
    process.close()
