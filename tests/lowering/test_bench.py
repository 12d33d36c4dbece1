"""The benchmarks' own logic, on the CPU: the reference stands in for our kernels, and every contender takes 2 us."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
import torch

from cutlass_backend import families
from cutlass_backend.bench import batched, comparison, fp8_linear, fusion, gated, harness, kernels, scaled, warm
from cutlass_backend.bench.report import Options
from cutlass_backend.bench.shapes import SUITE
from cutlass_backend.cli.main import main
from cutlass_backend.errors import MismatchError
from cutlass_backend.spec import DType, Problem
from cutlass_backend.tuning import timer

SMALL = Options([Problem(32, 96, 128)], DType.BF16, rounds=7, announce=print)


@pytest.fixture
def bench(cpu, monkeypatch, capsys):
    """Runs the command, and gives its status, stdout and stderr."""

    def race(entrants, rounds):
        for contender, copies in entrants:
            for weight in copies:
                contender(*weight)
        return [[2.0] * rounds for _ in entrants]

    def our_launches(work):
        cpu.launches.clear()
        return work(), ["cutlass_plugin_ours" for _ in cpu.launches]

    for name, module in list(sys.modules.items()):
        if name.startswith("cutlass_backend.bench"):
            fakes = {"DEVICE": torch.device("cpu"), "gpu_of": lambda _: cpu.gpu, "index_of": lambda _: 0}
            for key in fakes.keys() & vars(module).keys():
                monkeypatch.setattr(module, key, fakes[key])
    monkeypatch.setattr(kernels, "Launcher", lambda kernel, device, pdl: cpu.launcher(kernel, device))
    monkeypatch.setattr(comparison, "our_launches", our_launches)
    monkeypatch.setattr(timer, "race", race)
    monkeypatch.setattr("cutlass_backend.cli.bench.require_gpu", lambda: "CPU")
    for module in (fusion, gated):  # Inductor's own autotuning is for GPUs
        monkeypatch.setattr(module, "compiled", lambda function, _: function)

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(f"bench {line}".split())
        return stop.value.code, *capsys.readouterr()

    return run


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


def test_a_wrong_result_stops_its_section_and_no_other(bench, monkeypatch):
    monkeypatch.setattr(fp8_linear, "with_our_backend", lambda function: lambda *x: function(*x).roll(1, 1))
    with pytest.raises(MismatchError, match="ours has a relative error"):
        fp8_linear.run(SMALL)
    status, out, err = bench("fp8-linear bmm --shape 32x96x128")
    assert status == 1
    assert "these sections failed: fp8-linear" in err
    assert "TF32" in out


def test_the_usual_sizes_all_have_kernels(bench):
    options = Options(SUITE, DType.BF16, rounds=7, announce=print)
    assert [len(module.entrants(options)) for module in (scaled, batched)] == [48, 9]
    assert [len(module.comparisons(options)) for module in (fusion, gated, fp8_linear)] == [3, 6, 4]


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
    monkeypatch.setattr(families, "start_builds", lambda kernels: started.extend(kernels) or {})
    warm.warm([module.__name__ for module in (fp8_linear, batched, harness)], SMALL)
    assert len(started) == 6

    monkeypatch.setattr(fp8_linear, "with_our_backend", lambda _: lambda x, weight: shapes.append(weight.shape))
    (arguments,) = children
    warm.compile_row(*arguments)
    assert shapes == [(96, 128)]
