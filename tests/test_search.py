import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cutlass_backend
from cutlass_backend import GemmSpec, WeightFormat
from cutlass_backend.errors import SettingError, UnsupportedError
from cutlass_backend.spec import DecodeConfig

extents = st.integers(1, 300) | st.integers(1, 200_000)
layouts = st.sampled_from(["row", "column"])


def best(m, n, k):
    return cutlass_backend.candidates(GemmSpec("bf16"), m, n, k)[0].config


@settings(deadline=None, derandomize=True, max_examples=60)
@given(extents, extents, extents, layouts, layouts)
def test_every_problem_has_distinct_candidates_that_render(m, n, k, a_layout, b_layout):
    kernels = cutlass_backend.candidates(GemmSpec("fp16", a_layout=a_layout, b_layout=b_layout), m, n, k)
    assert 2 <= len(set(kernels)) == len(kernels) <= 8
    for kernel in kernels:
        assert f"void {kernel.name}(" in cutlass_backend.render(kernel)["kernel.cu"]


formats = st.builds(
    WeightFormat,
    st.sampled_from(["int4", "int8"]),
    scale_dtype=st.sampled_from(["bf16", "fp16", "fp32"]),
    group_size=st.sampled_from([None, 32, 64, 128]),
    zeros=st.sampled_from(["none", "point", "offset"]),
)


@settings(deadline=None, derandomize=True, max_examples=60)
@given(extents, extents, extents, formats, layouts, st.sampled_from(["sm80", "sm90"]))
def test_every_quantised_problem_has_candidates_that_render(m, n, k, weights, a_layout, arch):
    spec = GemmSpec("bf16", a_layout=a_layout if arch == "sm90" else "row", weights=weights)
    kernels = cutlass_backend.candidates(spec, m, n, k, arch=arch)
    assert 2 <= len(set(kernels)) == len(kernels) <= 8
    for kernel in kernels:
        assert f"void {kernel.name}(" in cutlass_backend.render(kernel)["kernel.cu"]


@settings(deadline=None, derandomize=True, max_examples=40)
@given(extents, extents, extents, st.sampled_from([(None, False), ("fp8", False), ("fp8", True)]))
def test_every_sparse_problem_has_candidates_that_render(m, n, k, kind):
    spec = GemmSpec("fp16", sparse=True, operands=kind[0], fast_accumulation=kind[1])
    kernels = cutlass_backend.candidates(spec, m, n, k)
    assert 2 <= len(set(kernels)) == len(kernels) <= 8
    for kernel in kernels:
        assert f"void {kernel.name}(" in cutlass_backend.render(kernel)["kernel.cu"]


def test_both_quantised_kernels_race_for_a_few_tokens():
    spec = GemmSpec("bf16", weights=WeightFormat("int4", scale_dtype="bf16", group_size=128))

    def decodes(m):
        return {isinstance(kernel.config, DecodeConfig) for kernel in cutlass_backend.candidates(spec, m, 5120, 5120)}

    assert decodes(1) == decodes(8) == {True, False}
    assert decodes(200) == {False}


def test_the_cost_model_follows_the_shape():
    assert best(2, 5120, 5120).swap
    assert best(16, 256, 16384).split_k > 1
    assert best(8192, 8192, 8192).accumulators >= 128
    assert best(16384, 8192, 128).pingpong


@pytest.mark.parametrize(
    ("dtype", "shape", "arch", "reason"),
    [
        ("fp32", (8, 8, 8), "sm90", "bf16 or fp16"),
        ("bf16", (8, 8, 8), "sm80", "need sm90"),
        ("bf16", (8, 8, 0), "sm90", "is empty"),
        ("bf16", (2**31, 8, 8), "sm90", "extent above"),
    ],
)
def test_refusals_give_their_reason(dtype, shape, arch, reason):
    with pytest.raises(UnsupportedError, match=reason):
        cutlass_backend.candidates(GemmSpec(dtype), *shape, arch=arch)


def test_the_number_of_candidates_is_a_setting(monkeypatch):
    monkeypatch.setenv("CUTLASS_BACKEND_CANDIDATES", "3")
    assert len(cutlass_backend.candidates(GemmSpec("bf16"), 512, 512, 512)) == 3
    monkeypatch.setenv("CUTLASS_BACKEND_CANDIDATES", "many")
    with pytest.raises(SettingError, match="CUTLASS_BACKEND_CANDIDATES='many'"):
        cutlass_backend.candidates(GemmSpec("bf16"), 512, 512, 512)
