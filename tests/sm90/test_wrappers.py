"""Inductor's C++ and FX wrappers and AOTInductor, on one model with every kind of layer."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from cutlass_backend import CutlassBackendWarning, GemmSpec, Kernel, LeanConfig
from tests import experts
from tests.gpu.checks import ALONE, assert_close_in_norm, poisoned, randn
from tests.norms import Block
from tests.weights import untied_tokens
from tests.wrapped import CONVERSIONS, EveryLayer, Function, K, package, run_from_cpp, run_without_us

pytestmark = pytest.mark.usefixtures("fresh_inductor")
# Torch's FX wrapper cannot hold a convolution's asserts, or run a kernel that another process compiled.
SIMPLE = {"size_asserts": False, "alignment_asserts": False, "compile_threads": 1}
ANY_M = {0: torch.export.Dim("m", max=256)}


@pytest.fixture(autouse=True)
def _one_kernel_for_each_layer(_sm90, monkeypatch):
    monkeypatch.setenv("CUTLASS_BACKEND_CANDIDATES", "1")


def tokens(m=16):
    return untied_tokens("fp8", m, K, dtype=torch.bfloat16, device="cuda")


def assert_all_close(outs, expected):
    for out, each in zip(outs, expected, strict=True):
        assert_close_in_norm(out.cpu().float(), each.cpu().float())


def test_under_the_fx_wrapper_only_compressed_weights_keep_our_kernels():
    model, x = EveryLayer(["dense", "convolution", "int4", "fp8 activations", "2:4"]), tokens()
    expected = model(x.cpu())
    compiled = torch.compile(model.cuda(), options=ALONE | {"fx_wrapper": True} | SIMPLE, fullgraph=True)
    with pytest.warns(CutlassBackendWarning, match="which fx_wrapper replaces"):
        compiled(x)
    outs, ours = poisoned(lambda: compiled(x))
    assert sorted(name.split("_")[3] for name in ours) == ["dense", "int4", "sparse"]
    assert any("_dense_fp8_" in name for name in ours)
    assert_all_close(outs, expected)


def test_the_cpp_wrapper_runs_our_kernels_on_the_current_stream():
    model, x = EveryLayer(["dense", "int4", "fp8 activations", "2:4"]), tokens()
    expected = model(x.cpu())
    compiled = torch.compile(model.cuda(), options=ALONE | {"cpp_wrapper": True} | SIMPLE, fullgraph=True)
    compiled(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outs = compiled(x)
    _, ours = poisoned(graph.replay)
    assert sorted(name.split("_")[3] for name in ours) == ["dense", "dense", "int4", "sparse"]
    assert_all_close(outs, expected)


def test_the_cpp_wrapper_runs_prologues_inputs_for_a_part_of_m_and_stream_k(monkeypatch, tmp_path):
    def function(x, residual, norm, gate, tokens, weight):
        total = x + residual
        return gate * (functional.rms_norm(total, [512], norm, 1e-5) @ weight.T), total, tokens @ weight.T

    kernel = Kernel(GemmSpec("bf16"), LeanConfig(128, 128, 64, 5, stream_k=True))
    (tmp_path / "pins").write_text(f"300x1024x512 {kernel.name}")
    monkeypatch.setenv("CUTLASS_BACKEND_PINS", str(tmp_path / "pins"))
    inputs = [randn(*size) for size in [(2, 2, 512), (2, 2, 512), (512,), (2, 1, 1024), (300, 512), (1024, 512)]]
    compiled = torch.compile(function, options=ALONE | {"cpp_wrapper": True}, fullgraph=True)
    compiled(*inputs)
    outs, ours = poisoned(lambda: compiled(*inputs))
    assert sorted(("add_rmsnorm" in name and "_mul" in name, "streamk" in name) for name in ours) == [(0, 1), (1, 0)]
    for out, exact in zip(outs, function(*(x.double() for x in inputs)), strict=True):
        assert_close_in_norm(out, exact)


def test_the_cpp_wrapper_dispatches_over_m():
    model, inputs = EveryLayer(["dense", "int4", "fp8 activations", "2:4"]), [tokens(m) for m in (16, 3, 200)]
    expected = [model(x.cpu()) for x in inputs]
    compiled = torch.compile(model.cuda(), options=ALONE | {"cpp_wrapper": True}, fullgraph=True)
    torch._dynamo.mark_dynamic(inputs[0], 0)
    compiled(inputs[0])
    for x, each in zip(inputs, expected, strict=True):
        with torch.compiler.set_stance("fail_on_recompile"):
            outs, ours = poisoned(partial(compiled, x))
        assert sorted(name.split("_")[3] for name in ours) == ["dense", "dense", "int4", "sparse"]
        assert_all_close(outs, each)


@torch.no_grad()
def test_the_cpp_wrapper_runs_quantised_experts_at_any_m():
    layer = experts.layer(kind="int4", device="cuda")
    compiled = torch.compile(layer, options=ALONE | {"cpp_wrapper": True}, fullgraph=True)
    for count in (7, 40, 300):  # the second call makes M symbolic
        inputs = experts.routed(count, device="cuda")
        compiled(*inputs)
        out, ours = poisoned(partial(compiled, *inputs))
        assert len(ours) == 2
        assert_all_close([out], [layer(*inputs)])


def test_a_package_runs_our_kernels_at_any_m_in_a_process_without_us(tmp_path):
    model, inputs = EveryLayer(["dense", "int4", "fp8 activations", "2:4"]), [tokens(m) for m in (1, 16, 200)]
    expected = [model(x.cpu()) for x in inputs]
    path = package(tmp_path, model.cuda(), (tokens(),), [ANY_M], **ALONE)
    results, kernels = run_without_us(path, *inputs)
    assert sum("cutlass_plugin" in name for name in kernels) == len(model) * len(inputs)
    for outs, each in zip(results, expected, strict=True):
        assert_all_close(outs, each)


@torch.no_grad()
def test_a_package_for_any_m_runs_prologues_and_horizontal_fusion(tmp_path):
    block = Block(512, "int4", "cuda")
    path = package(tmp_path, block, (randn(200, 512), randn(200, 512)), [ANY_M] * 2)
    run = torch._inductor.aoti_load_package(path)
    for m in (1, 5, 256):
        inputs = randn(m, 512), randn(m, 512)
        outs, ours = poisoned(partial(run, *inputs))
        assert [("add_rmsnorm" in name, "parts" in name) for name in ours] == [(1, 1), (0, 0), (1, 0), (0, 0)]
        assert_all_close(outs, block(*inputs))


def test_a_converted_layer_needs_no_options_and_runs_from_cpp(tmp_path):
    model, x = EveryLayer(["int4"]).cuda(), torch.ones(16, K, dtype=torch.bfloat16, device="cuda")
    path = package(tmp_path, model, (x,))
    _, ours = poisoned(lambda: torch._inductor.aoti_load_package(path)(x))
    assert [name.split("_")[3] for name in ours] == ["int4"]
    assert run_from_cpp(path, *x.shape) == pytest.approx(model(x)[0].float().sum().item(), rel=0.01)


def test_a_package_holds_quantised_experts(tmp_path):
    model = Function(lambda layer, *inputs: layer(*inputs), experts.layer(kind="int4", device="cuda"))
    run = torch._inductor.aoti_load_package(package(tmp_path, model, experts.routed(7, device="cuda"), [(ANY_M,) * 3]))
    inputs = experts.routed(40, device="cuda")
    out, ours = poisoned(lambda: run(*inputs))
    assert len(ours) == 2
    assert_all_close([out], [model(*inputs)])


def test_a_package_whose_backends_leave_us_out_is_right(tmp_path):
    model, x = EveryLayer(CONVERSIONS), tokens()
    expected = model(x.cpu())
    with pytest.warns(CutlassBackendWarning, match="AOTInductor package"):
        path = package(tmp_path, model.cuda(), (x,), max_autotune_gemm_backends="ATEN")
    assert_all_close(torch._inductor.aoti_load_package(path)(x), expected)
