"""Inductor's C++ and FX wrappers and AOTInductor, on one model with every kind of layer."""

import pytest
import torch

from cutlass_backend import CutlassBackendWarning
from tests.gpu.checks import ALONE, assert_close_in_norm, poisoned
from tests.weights import untied_tokens
from tests.wrapped import CONVERSIONS, QUICK_PACKAGE, EveryLayer, K, run_without_us

pytestmark = pytest.mark.usefixtures("fresh_inductor")
# Torch's FX wrapper cannot hold a convolution's asserts, or run a kernel that another process compiled.
SIMPLE = {"size_asserts": False, "alignment_asserts": False, "compile_threads": 1}


@pytest.fixture(autouse=True)
def _one_kernel_for_each_layer(_sm90, monkeypatch):
    monkeypatch.setenv("CUTLASS_BACKEND_CANDIDATES", "1")


def tokens():
    return untied_tokens("fp8", 16, K, dtype=torch.bfloat16, device="cuda")


def assert_all_close(outs, expected):
    for out, each in zip(outs, expected, strict=True):
        assert_close_in_norm(out.cpu().float(), each.float())


@pytest.mark.parametrize("wrapper", ["cpp_wrapper", "fx_wrapper"])
def test_only_compressed_weights_keep_our_kernels(wrapper):
    model, x = EveryLayer(["dense", "convolution", "int4", "fp8 activations", "2:4"]), tokens()
    expected = model(x.cpu())
    compiled = torch.compile(model.cuda(), options=ALONE | {wrapper: True} | SIMPLE, fullgraph=True)
    with pytest.warns(CutlassBackendWarning, match=f"which {wrapper} replaces"):
        compiled(x)
    outs, ours = poisoned(lambda: compiled(x))
    assert sorted(name.split("_")[3] for name in ours) == ["dense", "int4", "sparse"]
    assert any("_dense_fp8_" in name for name in ours)
    assert_all_close(outs, expected)


def test_a_package_is_right_in_a_process_without_us(tmp_path):
    model, x = EveryLayer(CONVERSIONS), tokens()
    expected = model(x.cpu())
    program = torch.export.export(model.cuda(), (x,))
    with pytest.warns(CutlassBackendWarning, match="AOTInductor package"):
        package = torch._inductor.aoti_compile_and_package(
            program, package_path=str(tmp_path / "model.pt2"), inductor_configs=ALONE | QUICK_PACKAGE
        )
    assert_all_close(run_without_us(package, x), expected)
