"""Dense GEMMs, which on sm80 take any alignment in both families."""

import pytest
import torch
from torch.nn import functional

import cutlass_backend
from cutlass_backend import CutlassBackendWarning
from cutlass_backend.spec import Family
from tests.gpu.checks import (
    ALONE,
    assert_close_in_norm,
    check,
    check_gradients,
    ours_alone,
    randn,
    timed_rows,
)
from tests.gpu.layers import K, M, N
from tests.gpu.programs import check_that_an_edit_is_caught
from tests.gpu.suite import use_only
from tests.stock_sm80_kernels import STOCK_SM80_KERNELS

pytestmark = pytest.mark.usefixtures("fresh_inductor")
FP16 = torch.float16


@pytest.fixture(params=Family)
def few_builds(request, monkeypatch):
    use_only(request.param, monkeypatch)


def linear(x, w, bias):
    return functional.linear(x, w, bias)


@pytest.mark.parametrize("family", Family)
def test_lean_kernels_compete_with_cublas_and_stock_ones_on_request(monkeypatch, capfd, family):
    monkeypatch.setenv("CUTLASS_BACKEND_STOCK", "1" * (family is Family.STOCK))
    monkeypatch.setenv("CUTLASS_BACKEND_CANDIDATES", "1")
    inputs = randn(M, K), randn(N, K), randn(N)
    out = torch.compile(linear, options=ALONE | {"max_autotune_gemm_backends": "ATEN,CUTLASS_PLUGIN"})(*inputs)
    assert_close_in_norm(out, linear(*(x.double() for x in inputs)))
    timed = timed_rows(capfd, "addmm")
    assert "addmm" in timed
    assert any(name.startswith("cutlass_plugin_sm80_dense_bf16_rc_async_") for name in timed)
    assert any("_stock_" in name for name in timed) == (family is Family.STOCK)


@pytest.mark.parametrize(("k", "alignment"), [(K + 4, 8), (K + 2, 4), (K + 1, 2)])
def test_a_ragged_k_and_an_odd_n(few_builds, k, alignment):
    inputs = randn(M, k, dtype=FP16), randn(N + 1, k, dtype=FP16), randn(N + 1, dtype=FP16)
    compiled = torch.compile(linear, options=ALONE | {"shape_padding": False}, dynamic=False)  # Inductor times that
    for run in (cutlass_backend.linear, compiled):
        (name,) = check(run, linear, *inputs)
        assert f"_align{alignment}_" in name


def test_misaligned_views_inside_and_outside_the_graph(few_builds):
    def inside(flat, w, bias):
        return linear(flat[1 : 1 + M * K].view(M, K), w, bias)

    flat, rest = randn(4 + M * K, dtype=FP16), (randn(N, K, dtype=FP16), randn(N, dtype=FP16))
    names = check(ours_alone(inside), inside, flat, *rest)
    compiled = ours_alone(linear)
    for offset in (4, 1):  # the second does not recompile, so the first must not count on its 8 bytes
        names += check(compiled, linear, flat[offset : offset + M * K].view(M, K), *rest)
    names += check(cutlass_backend.linear, linear, flat[3:-1].view(M, K), *rest)
    assert all("_align2_" in name for name in names)


def test_symbolic_m_with_a_ragged_k(few_builds):
    x, rest = randn(M, K + 1, dtype=FP16), (randn(N, K + 1, dtype=FP16), randn(N, dtype=FP16))
    torch._dynamo.mark_dynamic(x, 0, min=2, max=300)
    compiled = ours_alone(linear)
    check(compiled, linear, x, *rest)
    with torch.compiler.set_stance("fail_on_recompile"):
        for m in (2, 17, 300):
            check(compiled, linear, randn(m, K + 1, dtype=FP16), *rest)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_backward(few_builds, is_compiled):
    check_gradients(ours_alone(linear) if is_compiled else cutlass_backend.linear, M, N, K)


def test_lean_kernels_run_if_stock_ones_are_asked_for_without_nvcc(monkeypatch):
    monkeypatch.setenv("CUTLASS_BACKEND_STOCK", "1")
    x = randn(K, M).T  # no other test caches a stock kernel for this layout
    with pytest.warns(CutlassBackendWarning, match="no-such-nvcc") as caught:
        for run in (ours_alone(linear), cutlass_backend.linear):
            (name,) = check(run, linear, x, randn(N, K), randn(N))
            assert "_async_" in name
    assert sum(warning.category is CutlassBackendWarning for warning in caught) == 1


@pytest.mark.nvcc
def test_an_edited_stock_program_is_rebuilt_and_fails(tmp_path):
    check_that_an_edit_is_caught(STOCK_SM80_KERNELS[2], tmp_path)
