"""Precision settings and Inductor's caches, with real kernels."""

from math import inf

import pytest
import torch
from torch._inductor import CompiledArtifact, standalone_compile
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from cutlass_backend.inductor import convolution, timing
from tests.gpu.checks import ALONE, assert_close_in_norm, poisoned, randn
from tests.precision import no_tf32_in_convolutions, tf32

pytestmark = pytest.mark.usefixtures("fresh_inductor")


def every_kernel_fails(_make_inputs, choices):
    return {choice: inf if choice.name.startswith("cutlass_plugin") else 1.0 for choice in choices}


@pytest.mark.parametrize(("window", "layout"), [(4, torch.contiguous_format), (1, torch.channels_last)])
def test_an_fp32_convolution_follows_cudnns_setting(monkeypatch, window, layout):
    def convolve(x, weight):
        return functional.conv2d(x, weight, stride=window)

    def error_and_kernels():
        compiled(x, weight)
        out, ours = poisoned(lambda: compiled(x, weight))
        return (out - exact).norm() / exact.norm(), ours

    monkeypatch.setattr(convolution, "_check_faster", lambda *_: None)
    x = randn(8, 64, 16, 16, dtype=torch.float32).contiguous(memory_format=layout)
    weight = randn(128, 64, window, window, dtype=torch.float32)
    compiled, exact = torch.compile(convolve, options=ALONE), convolve(x.double(), weight.double())
    with tf32(True):
        error, ours = error_and_kernels()
        assert ours
        assert 5e-5 < error < 2e-3
        with no_tf32_in_convolutions():
            error, ours = error_and_kernels()
        assert not ours
        assert error < 1e-5


@pytest.mark.parametrize("is_bundled", [False, True])
def test_a_failure_under_standalone_compile_does_not_stick(monkeypatch, tmp_path, is_bundled):
    inputs, path = [randn(136, 328), randn(392, 328).T], str(tmp_path / "artifact")

    def kernels_of_saved_artifact():
        graph, options = make_fx(lambda x, w: (torch.mm(x, w),))(*inputs), {"config_patches": ALONE}
        saved = standalone_compile(graph, inputs, dynamic_shapes="from_example_inputs", options=options, aot=is_bundled)
        saved.save(path=path)
        loaded = CompiledArtifact.load(path=path)
        loaded(*inputs)
        (out,), ours = poisoned(lambda: loaded(*inputs))
        assert_close_in_norm(out, inputs[0].double() @ inputs[1].double())
        return ours

    with monkeypatch.context() as failing:
        failing.setattr(timing, "time_choices", every_kernel_fails)
        failing.setattr(timing, "recall", lambda _: None)
        assert not kernels_of_saved_artifact()
    assert kernels_of_saved_artifact()
