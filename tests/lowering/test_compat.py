"""What happens when one of torch's private names moves."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier

import pytest
import torch
from torch._inductor.choices import InductorChoices
from torch._inductor.codecache import FxGraphCache
from torch._inductor.fx_passes import pad_mm, post_grad
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.select_algorithm import AlgorithmSelectorCache

from cutlass_backend import CutlassBackendWarning, report
from cutlass_backend.cli import doctor
from cutlass_backend.cli.main import main
from cutlass_backend.errors import UnsupportedError
from cutlass_backend.inductor import compat
from tests.lowering.on_cpu import assert_like_eager
from tests.lowering.test_selection import ALL_THREE, ALONE, compile_mm, makers, with_the_fx_cache

BF16 = torch.bfloat16


def warnings_of(work):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        work()
    return [str(x.message) for x in seen if x.category is CutlassBackendWarning]


def break_import(monkeypatch, module):
    monkeypatch.setitem(sys.modules, f"cutlass_backend.inductor.{module}", None)


def compile_twice(lowering, **how):
    """A GEMM with an epilogue, at two sizes. Gives our warnings."""

    def work():
        for m in (64, 256):
            lowering.compile(lambda x, w: (x @ w.T).relu(), lowering.tensor(m, 512), lowering.tensor(1024, 512), **how)

    return warnings_of(work)


@pytest.mark.parametrize("hook", compat.HOOKS, ids=lambda hook: hook.name)
def test_every_hook_fits_this_torch(hook):
    assert compat.probe(hook) is None


def test_a_probe_sees_a_missing_name_and_a_changed_signature(monkeypatch):
    assert "torch._inductor.gone.name is missing" in compat.probe(
        replace(compat.DDP, uses=["torch._inductor.gone:name"])
    )
    monkeypatch.setattr(pad_mm, "can_pad", lambda match, mat1, mat2, op: True)
    assert "can_pad no longer takes (mat1, mat2, op)" in compat.probe(compat.PADDING)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (InductorChoices, "should_use_persistent_reduction"),
        (post_grad, "is_valid_mm_plus_mm"),
    ],
    ids=["reductions", "mm_plus_mm"],
)
def test_a_missing_optional_name_costs_one_warning_and_no_other_feature(lowering, monkeypatch, owner, name):
    with monkeypatch.context() as moved:
        moved.delattr(owner, name)
        (warning,) = compile_twice(lowering, backend="cutlass")
    assert name in warning
    assert ["relu" in plan.kernels[0].name for plan in lowering.plans] == [True]


def test_without_fusion_our_kernels_still_run_the_gemm(fresh_inductor, empty_cache):
    """In a new process, since a pass that has been installed stays."""
    program = """
import pytest, torch
from tests.lowering import on_cpu, test_compat
cpu, x = on_cpu.pretend(pytest.MonkeyPatch()), torch.randn(16, 16).bfloat16()
del torch._inductor.inductor_prims.force_stride_order
(warning,) = test_compat.warnings_of(lambda: on_cpu.run(cpu, lambda x: (x @ x).relu(), [x]))
print(warning, type(cpu.launches[-1][0].epilogue).__name__)
"""
    out = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    assert "epilogues are not fused" in out
    assert out.split()[-1] == "Accumulator"


def test_without_tritons_templates_the_other_choices_remain(lowering, monkeypatch):
    break_import(monkeypatch, "triton_choices")
    (warning,) = compile_twice(lowering, options=ALL_THREE)
    assert "Triton's templates" in warning
    assert "triton" not in makers(lowering.autotuned[-1])
    assert lowering.plans


def test_a_missing_essential_name_leaves_the_compile_to_inductor(lowering, monkeypatch):
    monkeypatch.delattr(AlgorithmSelectorCache, "add_preprocessing_fn")
    (warning,) = compile_twice(lowering, options=ALONE)
    assert "plain Inductor" in warning
    assert "extern_kernels.mm(" in lowering.code


def test_options_still_apply_without_torchs_own_reader_of_them(lowering, monkeypatch):
    monkeypatch.delattr(torch, "_TorchCompileInductorWrapper")
    from cutlass_backend.inductor.backend import _config_patches

    with pytest.warns(CutlassBackendWarning, match="does not check the types"):
        assert _config_patches("max-autotune", None)["max_autotune"]


@pytest.mark.parametrize(
    ("module", "is_ours"), [("gemm_report", True), ("activation_quant", True), ("selection", False)]
)
def test_a_broken_import_gives_one_warning_and_right_results(cpu, monkeypatch, module, is_ours):
    break_import(monkeypatch, module)
    x = torch.randn(16, 16, dtype=BF16)

    def check(**how):
        for function in (lambda: x @ x, lambda: x @ x.T):
            assert_like_eager(torch.compile(function, **how)(), function())

    assert not warnings_of(check)
    (warning,) = warnings_of(lambda: check(options=ALONE))
    assert module in warning
    assert bool(cpu.launches) == is_ours


def test_a_compile_that_did_not_select_us_imports_next_to_nothing(fresh_inductor):
    program = """
import sys, torch, cutlass_backend
x = torch.eye(8)
assert torch.equal(torch.compile(torch.mm)(x, x), x)
print(*sorted(x.split(".")[-1] for x in sys.modules if x.startswith("cutlass_backend.inductor.")))
"""
    out = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True)
    assert out.stdout.split() == ["backend_list", "compat", "entry"]


def test_without_the_cache_hooks_no_graph_is_reused(lowering, monkeypatch):
    compile_expecting = with_the_fx_cache(lowering, monkeypatch)
    save = FxGraphCache._save_graph
    monkeypatch.setattr(FxGraphCache, "_save_graph", staticmethod(lambda renamed, *rest: save(renamed, *rest)))
    with pytest.warns(CutlassBackendWarning, match="graph caches"):
        assert [compile_expecting("ours") for _ in range(2)] == ["miss", "miss"]


def test_turning_off_the_pattern_matcher_is_named(lowering):
    with pytest.warns(CutlassBackendWarning, match="not fused.*pattern_matcher is off"):
        compile_mm(lowering, options=ALONE | {"pattern_matcher": False})
    assert lowering.plans


def test_report_names_its_missing_hook(monkeypatch):
    break_import(monkeypatch, "gemm_report")
    with pytest.raises(UnsupportedError, match=r"report does not work.*gemm_report"):
        report(print)


def test_overlapping_reports_leave_torch_as_it_was(cpu):
    compiled, x = torch.compile(torch.mm, options=ALONE), torch.eye(16, dtype=BF16)
    compiled(x, x)
    before, barrier = vars(CompiledFxGraph)["__call__"], Barrier(2, timeout=60)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(report, lambda: (barrier.wait(), barrier.wait(), compiled(x, x)))
        barrier.wait()
        ours = report(lambda: (barrier.wait(), other.result(), compiled(x, x)))
    assert len(ours.gemms) == len(other.result().gemms) == 1
    assert vars(CompiledFxGraph)["__call__"] is before


def test_doctor_lists_the_hooks_and_fails_only_for_an_essential_one(monkeypatch, capsys):
    def run():
        with pytest.raises(SystemExit) as stop:
            main(["doctor"])
        return stop.value.code, [x for x in capsys.readouterr().out.splitlines() if "torch hook" in x]

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(doctor.registry, "build", lambda _: "built")
    monkeypatch.setattr(doctor.runner, "build_worker", lambda: "built")
    monkeypatch.delattr(InductorChoices, "should_use_persistent_reduction")
    status, rows = run()
    assert (status, len(rows)) == (0, len(compat.HOOKS))
    (absent,) = (x for x in rows if " ok " not in x)
    assert "should_use_persistent_reduction is missing" in absent
    monkeypatch.delattr(AlgorithmSelectorCache, "get_inputs")
    assert run()[0] == 1
