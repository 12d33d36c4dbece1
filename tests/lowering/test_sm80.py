"""What differs on sm80: dense kernels of both families take any alignment, and only stock ones need nvcc."""

import re

import pytest
import torch
from torch.nn.functional import linear

from cutlass_backend import CutlassBackendWarning, GemmSpec, WeightFormat
from cutlass_backend.autotune import measurement, on_demand, tuner
from cutlass_backend.autotune.jobs import Job, Way
from cutlass_backend.errors import ToolchainError, UnsupportedError
from cutlass_backend.jit import locate
from cutlass_backend.kernels import registry
from cutlass_backend.runtime.device import gpu_of
from cutlass_backend.runtime.operands import Strided, dense_spec
from cutlass_backend.spec import Arch, DType, Epilogue, Family, Gpu, Problem
from tests.lowering.on_cpu import run
from tests.lowering.quantised import BF16, VECTOR, K, N, W, X, gpt_fast
from tests.lowering.test_gemms import UNTIMED_FUSION
from tests.lowering.test_mixed import SINGLE_ROWS_REDUCE, WITH_ATEN, launches, lower, packed_int4, packed_linear
from tests.lowering.test_selection import ALONE
from tests.lowering.test_sparse import sparse_mm, weight

DEVICE = torch.device("cuda:0")


@pytest.fixture
def a100(lowering):
    lowering.card.major = 8
    return lowering


@pytest.fixture
def with_stock(monkeypatch):
    monkeypatch.setenv("CUTLASS_BACKEND_STOCK", "1")


def lose_nvcc(monkeypatch):
    def missing():
        raise ToolchainError("nvcc was not found.")

    monkeypatch.setattr(locate, "nvcc_version", missing)


def table(capsys, op):
    return re.findall(r"^  (\w+) ", capsys.readouterr().err.partition(f"AUTOTUNE {op}(")[2], re.MULTILINE)


@pytest.mark.parametrize(("forced", "arch"), [("sm80", "sm80"), ("", "sm90")], ids=["sm80", "sm90"])
def test_stock_kernels_are_in_the_table(lowering, with_stock, monkeypatch, capsys, forced, arch):
    monkeypatch.setenv("CUTLASS_BACKEND_ARCH", forced)
    lowering.winner = ".*_stock_"
    lower(lowering, linear, [X, (BF16, N, K), VECTOR], ALONE | WITH_ATEN)
    assert re.fullmatch(rf"cutlass_plugin_{arch}_dense_bf16_rc_stock_\w+_bias", table(capsys, "addmm")[0])
    assert [kernel.family for plan in lowering.plans for kernel in plan.kernels] == [Family.STOCK]


@pytest.mark.parametrize(
    ("a", "b", "view", "alignment"),
    [
        ((64, 64), (64, 64), lambda a: a, 16),
        ((64, 64), (64, 36), lambda a: a, 8),
        ((64, 30), (30, 64), lambda a: a, 4),
        ((64, 65), (64, 64), lambda a: a[:, :64], 2),
        ((64, 72), (64, 64), lambda a: a[:, 2:66], 4),
        ((64, 72), (64, 64), lambda a: a[:, :60].T, 8),
    ],
    ids=["aligned", "b's pitch", "K", "a's pitch", "offset", "width"],
)
def test_operands_are_read_where_they_are_without_nvcc(a100, monkeypatch, a, b, view, alignment):
    lose_nvcc(monkeypatch)
    a100.compile(lambda a, b: view(a) @ b, a100.tensor(*a), a100.tensor(*b), options=ALONE)
    assert [plan.spec.alignment for plan in a100.plans] == [alignment]
    assert launches(a100) == ["cutlass_plugin_"]


def test_a_pinned_stock_kernel_runs_without_being_asked_for(a100, pin):
    name = "cutlass_plugin_sm80_dense_bf16_rc_stock_128x128x32_s5_w2x2"
    pin(f"512x1024x256 {name}")
    a100.compile(linear, a100.tensor(512, 256), a100.tensor(1024, 256), options=ALONE)
    assert [kernel.name for plan in a100.plans for kernel in plan.kernels] == [name]


def test_an_unaligned_input_may_come_back_at_another_offset(cpu):
    cpu.gpu = Gpu.typical(Arch.SM80)
    flat, b = torch.randn(4 + 32 * 64, dtype=BF16), torch.randn(64, 48, dtype=BF16)
    for offset in (4, 1):
        a = flat[offset : offset + 32 * 64].view(32, 64)
        assert [spec.alignment for spec in run(cpu, torch.mm, [a, b])] == [2]


@pytest.mark.parametrize("stride", [(128, 2), (0, 1)])
def test_strides_that_no_kernel_reads_are_refused(stride):
    a, b = Strided((64, 64), stride, 0), Strided((64, 64), (64, 1), 0)
    with pytest.raises(UnsupportedError, match="a has strides"):
        dense_spec(DType.BF16, a, b, Arch.SM80, Epilogue.acc())


def test_symbolic_m_with_a_ragged_k(a100, empty_cache):
    x = a100.tensor(100, 250)
    torch._dynamo.mark_dynamic(x, 0)
    a100.compile(lambda x, w: x @ w.T, x, a100.tensor(4096, 250), options=ALONE)
    (plan,) = a100.plans
    assert plan.spec == GemmSpec("bf16", alignment=4)
    assert all(kernel.family is Family.LEAN for _, kernel in plan.ranges)


@pytest.mark.parametrize(
    ("function", "operands"), [(gpt_fast, [W, VECTOR]), (linear, [(BF16, N, K)])], ids=["int8", "dense"]
)
def test_a_single_row_is_ours(a100, function, operands):
    lower(a100, function, [(BF16, 1, K), *operands], ALONE | SINGLE_ROWS_REDUCE)
    assert a100.plans[0].kernels[0].arch is Arch.SM80


@pytest.mark.parametrize(("function", "operands"), [(packed_linear, packed_int4), (sparse_mm, weight)])
@pytest.mark.parametrize("is_symbolic", [False, True])
def test_a_compressed_weight_is_not_made_dense_at_any_m(a100, empty_cache, function, operands, is_symbolic):
    a100.winner, x = "de(quantize|compress)_mm", a100.tensor(4096, 256)
    if is_symbolic:
        torch._dynamo.mark_dynamic(x, 0)
    a100.compile(function, x, *operands(a100), options=UNTIMED_FUSION | WITH_ATEN)
    assert launches(a100) == ["cutlass_plugin_"]
    assert all(kernel for _, kernel in a100.plans[0].ranges)


@pytest.fixture
def timed(monkeypatch, lowering, empty_cache):
    """The choices that were timed at each problem."""
    seen = {}

    def time_kernels(_spec, problem, choices, _device):
        seen[problem] = choices
        return dict.fromkeys(choices, 1.0)

    monkeypatch.setattr(measurement, "time_kernels", time_kernels)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    yield seen
    on_demand._launches.clear()


def symbolic(spec, problems):
    return tuner.Tuner(Job(Way.SYMBOLIC, spec, tuple(problems)), gpu_of(DEVICE))


def test_both_families_are_timed_in_every_range(a100, with_stock, timed):
    spec = GemmSpec("bf16", weights=WeightFormat("int8", scale_dtype="bf16"))
    problems = [Problem(m, 4096, 4096) for m in (8, 256, 4096)]
    assert symbolic(spec, problems).tune(DEVICE).used_preferred_kernels
    assert [{kernel.family for kernel in timed[problem]} for problem in problems] == [set(Family)] * 3


def test_a_kernel_enters_only_the_ranges_that_it_suits(a100, with_stock, timed):
    spec, problems = GemmSpec("bf16", a_layout="column"), [Problem(m, 512, 512) for m in (62, 64)]
    tuning = symbolic(spec, problems)
    assert tuning.tune(DEVICE).used_preferred_kernels
    assert not all(kernel.can_run(problems[0], Gpu.typical(Arch.SM80)) for kernel in tuning.pool.timed)
    assert all(kernel.can_run(each, Gpu.typical(Arch.SM80)) for each in problems for kernel in timed[each])


def test_eager_leaves_out_a_family_that_takes_only_the_rounded_size(monkeypatch):
    monkeypatch.setenv("CUTLASS_BACKEND_STOCK", "1")
    spec = GemmSpec("bf16", a_layout="column")
    assert registry.serving(spec, Problem(256, 256, 201), Arch.SM90) == [Family.LEAN]
    for k, expected in [(201, {Family.LEAN}), (256, set(Family))]:
        (search,) = tuner.Tuner(Job(Way.EAGER, spec, (Problem(256, 256, k),)), Gpu()).searches.values()
        assert (search.size.k, {kernel.family for kernel in search.candidates()}) == (256, expected)


def test_without_nvcc_one_warning_and_the_lean_kernels_remain(a100, with_stock, monkeypatch):
    def two_layers(x, w, scales, dense):
        return linear(gpt_fast(x, w, scales), dense)

    lose_nvcc(monkeypatch)
    with pytest.warns(CutlassBackendWarning, match="nvcc was not found") as caught:
        lower(a100, two_layers, [X, W, VECTOR, (BF16, 64, N)], UNTIMED_FUSION)
    assert sum(warning.category is CutlassBackendWarning for warning in caught) == 1
    assert launches(a100) == ["cutlass_plugin_"] * 2
