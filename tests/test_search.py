import json
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cutlass_backend
from cutlass_backend import GemmSpec, Kernel, WeightFormat
from cutlass_backend.errors import SettingError, SpecError, UnsupportedError
from cutlass_backend.kernels import AmpereConfig, DecodeConfig, registry
from cutlass_backend.kernels.kernel import kernel_named
from cutlass_backend.spec import Arch, Family, Gpu, Problem
from tests.kernels import ACC, BIAS, FEATURE_KERNELS, GATED, STORING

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


@settings(deadline=None, derandomize=True, max_examples=60)
@given(extents, extents, extents, layouts, layouts, st.sampled_from([2, 4, 8, 16]), st.sampled_from(["sm80", "sm120"]))
def test_every_dense_problem_has_lean_mma_sync_candidates(m, n, k, a_layout, b_layout, alignment, arch):
    spec = GemmSpec("fp16", a_layout=a_layout, b_layout=b_layout, alignment=alignment)
    kernels = cutlass_backend.candidates(spec, m, n, k, arch=arch, family="lean")
    assert 2 <= len(set(kernels)) == len(kernels) <= 8
    for kernel in kernels:
        assert f"void {kernel.name}(" in cutlass_backend.render(kernel)["kernel.cu"]
        assert kernel_named(kernel.name) == kernel == Kernel.from_json(kernel.to_json())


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
    kernels = cutlass_backend.candidates(spec, m, n, k, arch=arch, family="lean")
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


@settings(deadline=None, derandomize=True, max_examples=60)
@given(extents, extents, extents, st.sampled_from([x.spec for x in FEATURE_KERNELS if not x.spec.prologue]))
def test_every_feature_has_candidates_that_render_and_are_stored_whole(m, share, k, spec):
    kernels = cutlass_backend.candidates(spec, m, share * sum(spec.parts or [1]), k, family="lean")
    assert 2 <= len({kernel.name for kernel in kernels}) == len(kernels)
    for kernel in kernels:
        assert f"void {kernel.name}(" in cutlass_backend.render(kernel)["kernel.cu"]
        assert Kernel.from_json(json.loads(json.dumps(kernel.to_json()))) == kernel
        assert kernel_named(kernel.name) == kernel or spec.epilogue not in (ACC, BIAS)


@pytest.mark.parametrize("spec", [x.spec for x in FEATURE_KERNELS if x.spec.prologue])
def test_a_prologue_is_fused_while_its_tokens_fit(spec):
    n = 256 * sum(spec.parts or [1])
    for kernel in cutlass_backend.candidates(spec, 4, n, 4096):
        assert f"void {kernel.name}(" in cutlass_backend.render(kernel)["kernel.cu"]
        assert Kernel.from_json(json.loads(json.dumps(kernel.to_json()))) == kernel
    if spec.quantizes_activations:
        with pytest.raises(UnsupportedError, match="fits this GPU"):
            cutlass_backend.candidates(spec, 4, n, 32768)
    else:
        assert all(x.config.has_separate_norm(spec) for x in cutlass_backend.candidates(spec, 4, n, 32768))


def test_a_heavy_epilogue_is_overlapped_with_the_next_tile():
    gelu = GemmSpec("bf16", epilogue=BIAS.apply("gelu"))
    assert cutlass_backend.candidates(gelu, 16384, 5120, 1280)[0].config.pingpong


@pytest.mark.parametrize(
    ("spec", "arch", "reason"),
    [
        (GemmSpec("fp32"), "sm90", "TF32 where it is allowed"),
        (GemmSpec("fp32", tf32=True, b_layout="row"), "sm90", "contiguous along K"),
        (GemmSpec("bf16", epilogue=GATED, sparse=True), "sm90", "no gated kernels for 2:4"),
        (GemmSpec("bf16", operands="int8", sparse=True), "sm90", "e4m3"),
        (GemmSpec("bf16", batched=True), "sm80", "only lean kernels for sm90 take a batch"),
        (GemmSpec("bf16", epilogue=GATED, sparse=True), "sm80", "no gated kernels for 2:4"),
        (GemmSpec("bf16", epilogue=STORING), "sm120", "only lean kernels for sm90 take stored intermediates"),
    ],
)
def test_features_without_kernels_are_refused_by_name(spec, arch, reason):
    with pytest.raises(UnsupportedError, match=reason):
        cutlass_backend.candidates(spec, 64, 512, 512, arch=arch)


INT4 = GemmSpec("bf16", weights=WeightFormat("int4", scale_dtype="bf16", group_size=128))
SPARSE = GemmSpec("fp16", sparse=True)


@pytest.mark.parametrize(("spec", "arch"), list(product([INT4, GemmSpec("bf16")], ["sm80", "sm90"])))
def test_both_kernels_are_candidates_for_a_few_tokens(spec, arch):
    def decodes(m):
        kernels = cutlass_backend.candidates(spec, m, 5120, 5120, arch=arch, family="lean")
        return {isinstance(kernel.config, DecodeConfig) for kernel in kernels}

    assert decodes(1) == decodes(8) == {True, False}
    assert decodes(200) == {False}


@pytest.mark.parametrize(
    ("spec", "tile", "reason"),
    [
        (INT4, (8, 8), "only a dense weight has tiles of 8 rows"),
        (GemmSpec("bf16"), (16, 4), "only a quantised one has tiles of 4 tokens"),
        (GemmSpec("bf16", b_layout="row"), (16, 8), "contiguous along K"),
    ],
)
def test_the_decode_kernel_says_what_it_cannot_read(spec, tile, reason):
    with pytest.raises(UnsupportedError, match=reason):
        cutlass_backend.render(Kernel(spec, DecodeConfig(*tile, 8, 4)))


@settings(deadline=None, derandomize=True, max_examples=40)
@given(extents, extents, extents, st.sampled_from([INT4, SPARSE]), st.sampled_from([101_376, 166_912]))
def test_sm80_candidates_fit_the_gpu_and_their_names_spell_them_out(m, n, k, spec, shared_bytes):
    kernels = registry.candidates(spec, Problem(m, n, k), Gpu(Arch.SM80, 84, 9e5, shared_bytes), family=Family.LEAN)
    assert len(set(kernels)) == 8
    for kernel in kernels:
        assert isinstance(kernel.config, DecodeConfig) or kernel.config.shared_bytes(spec) <= shared_bytes
        assert kernel_named(kernel.name) == kernel == Kernel.from_json(kernel.to_json())


@pytest.mark.parametrize("spec", [INT4, SPARSE], ids=["int4", "sparse"])
def test_the_sm80_cost_model_follows_the_shape(spec):
    a100 = Gpu.typical(Arch.SM80)
    few, many = (registry.candidates(spec, Problem(m, 4096, 4096), a100, family=Family.LEAN)[0] for m in (32, 8192))
    assert few.config.warps_k > 1
    assert few.config.tile_m <= 64
    assert (many.config.accumulators, many.config.warps_k) == (128, 1)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ((96, 64, 64, 3, 2, 2, 1), "tile_m must be"),
        ((64, 64, 32, 3, 2, 2, 1), "tile_k must be"),
        ((64, 64, 64, 1, 2, 2, 1), "2 to 8 stages"),
        ((64, 96, 64, 3, 2, 3, 1), "4 or 8 warps"),
        ((64, 64, 64, 3, 1, 1, 4), "multiple of 16x8x32"),
        ((256, 256, 64, 3, 4, 2, 1), "fit in registers"),
    ],
)
def test_invalid_sm80_configs_are_refused(fields, reason):
    with pytest.raises(SpecError, match=reason):
        AmpereConfig(*fields)


def test_a_column_major_a_needs_a_tile_that_its_swizzle_divides():
    with pytest.raises(UnsupportedError, match="tile_n must be a power of two"):
        cutlass_backend.render(
            Kernel(GemmSpec("bf16", a_layout="column"), AmpereConfig(64, 48, 64, 3, 2, 2, 1), "sm80")
        )


def test_a_pipeline_that_no_sm80_gpu_can_hold_is_refused():
    with pytest.raises(UnsupportedError, match="bytes of shared memory"):
        cutlass_backend.render(Kernel(SPARSE, AmpereConfig(256, 128, 256, 4, 4, 2, 1), "sm80"))


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (GemmSpec("bf16", grouped=True), "weights of a grouped GEMM must be quantised"),
        (GemmSpec("bf16", sparse=True, alignment=8), "must start on 16 bytes"),
        (GemmSpec("bf16", sparse=True, operands="fp8"), "no lean fp8 kernels for sm80"),
        (GemmSpec("bf16", sparse=True, semi_structured=True), "only stock kernels"),
        (GemmSpec("bf16", b_layout="row", weights=WeightFormat("int8")), "contiguous along K"),
    ],
)
def test_the_lean_family_says_what_it_lacks_on_sm80(spec, reason):
    with pytest.raises(UnsupportedError, match=reason):
        cutlass_backend.candidates(spec, 64, 64, 64, arch="sm80", family="lean")


def test_the_cost_model_follows_the_shape():
    assert isinstance(best(2, 5120, 5120), DecodeConfig)
    assert best(24, 5120, 5120).swap
    assert best(16, 256, 16384).split_k > 1
    assert best(8192, 8192, 8192).accumulators >= 128
    assert best(16384, 8192, 128).pingpong


@pytest.mark.parametrize(
    ("dtype", "shape", "arch", "reason"),
    [
        ("fp32", (8, 8, 8), "sm90", "bf16 or fp16"),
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


def test_no_fp8_candidate_has_a_tile_that_ptxas_miscompiles():
    spec, problem = GemmSpec("bf16", operands="fp8"), Problem(1, 151936, 4096)
    tiles = {(x.config.blocks, x.config.tile_k) for x in registry.candidates(spec, problem, Gpu(), 64)}
    assert {(1, 256), (2, 128)} <= tiles
    assert (2, 256) not in tiles
