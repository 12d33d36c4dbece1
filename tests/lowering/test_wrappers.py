"""Which wrappers and packages get our kernels, and what runs in those that do not."""

import logging
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch._inductor import config, ir
from torch._inductor.compile_fx import compile_fx_aot
from torch._inductor.graph import GraphLowering
from torch.fx.experimental.proxy_tensor import make_fx

from cutlass_backend import CutlassBackendWarning
from tests.lowering.conftest import WrapperWritten
from tests.lowering.on_cpu import assert_like_eager
from tests.lowering.test_selection import ALONE, compile_mm
from tests.wrapped import CONVERSIONS, QUICK_PACKAGE, EveryLayer, K, run_without_us

OUR_OPS = ["torch.ops.cutlass_backend.gemm.default"]
WITHOUT_US = {"max_autotune_gemm_backends": "ATEN"}


@pytest.fixture
def lowered(lowering, monkeypatch):
    """Stops at Inductor's IR, since the C++ for a GPU cannot be written without one."""
    state = SimpleNamespace(calls=set(), generated_dtypes=set())

    def stop(graph):
        for x in graph.operations:
            if call := getattr(x, "python_kernel_name", None):
                state.calls.add(call)
            elif isinstance(x, ir.ComputedBuffer) and not x.is_no_op():
                state.generated_dtypes.update(map(graph.get_dtype, [x.name, *x.get_read_names()]))
        raise WrapperWritten

    monkeypatch.setattr(GraphLowering, "codegen_with_cpp_wrapper", stop)
    monkeypatch.setattr(GraphLowering, "codegen", stop)
    return state


def on_fake_gpu(lowering, model):
    def fake(x):
        if not hasattr(x, "packing"):
            return lowering.tensor(*x.shape, dtype=x.dtype)
        return type(x)({name: fake(part) for name, part in x.parts.items()}, x.packing, x.dtype)

    for module in model.modules():
        for name, x in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(fake(x), requires_grad=False))
    return model


def test_the_fx_wrapper_leaves_gemms_to_aten_and_compressed_weights_to_our_ops(lowering, lowered, caplog):
    model = on_fake_gpu(lowering, EveryLayer(["dense", "convolution", "int4", "fp8 activations", "2:4"], "meta"))
    caplog.set_level(logging.INFO, "cutlass_backend")
    with pytest.warns(CutlassBackendWarning, match=r"takes no part in this compile, because .* fx_wrapper replaces"):
        lowering.compile(model, lowering.tensor(16, K), options=ALONE | {"fx_wrapper": True})
    assert "which fx_wrapper replaces" in caplog.text
    assert lowered.calls - {"extern_kernels.addmm", "extern_kernels.mm"} == {*OUR_OPS, "extern_kernels.convolution"}
    assert not any(name.startswith("cutlass") for names in lowering.autotuned for name in names)


def test_the_warning_comes_once_and_the_next_compile_is_ours(lowering):
    with warnings.catch_warnings(record=True) as seen, config.patch(fx_wrapper=True):
        warnings.simplefilter("always")
        for m in (1, 256):
            assert "cutlass_plugin" not in compile_mm(lowering, m, backend="cutlass")
    (warning,) = (str(x.message) for x in seen if x.category is CutlassBackendWarning)
    assert "fx_wrapper" in warning
    compile_mm(lowering, backend="cutlass")
    assert lowering.plans


def lower_package(lowering, function, options):
    x = lowering.tensor(16, K)
    with lowering.fake_mode:  # torch.export cannot take weights whose parts are fake already
        graph = make_fx(function)(x)
    with pytest.raises(Exception, match="WrapperWritten"), torch.no_grad():
        compile_fx_aot(graph, [x], config_patches=options | {"joint_graph_constant_folding": False})


def test_a_converted_layer_on_a_gpu_selects_us_for_its_package(lowering, lowered):
    kinds = [kind for kind in CONVERSIONS if kind != "convolution"]
    lower_package(lowering, on_fake_gpu(lowering, EveryLayer(kinds, "meta")), {})
    assert all(name.startswith("cutlass_plugin_") for name in lowered.calls)
    assert len(lowered.calls) == len(kinds)


@pytest.mark.parametrize(("major", "kinds"), [(9, list(CONVERSIONS)), (8, ["fp8", "fp8 2:4"])])
def test_a_package_whose_backends_leave_us_out_calls_none_of_our_ops(lowering, lowered, major, kinds):
    lowering.card.major = major
    with pytest.warns(CutlassBackendWarning, match="at every call"):
        lower_package(lowering, on_fake_gpu(lowering, EveryLayer(kinds, "meta")), WITHOUT_US)
    assert "extern_kernels.mm_dtype" in lowered.calls
    assert all(name.startswith(("extern_kernels.", "torch.ops.aten.")) for name in lowered.calls)
    assert (torch.float8_e4m3fn in lowered.generated_dtypes) == (major == 9)


def test_a_package_without_our_ops_is_untouched_by_one_that_held_them(lowering, lowered):
    lowering.card.major = 8  # where a package that holds our ops leaves FP8 casts to ATen
    with pytest.warns(CutlassBackendWarning, match="at every call"):
        lower_package(lowering, on_fake_gpu(lowering, EveryLayer(["fp8"], "meta")), WITHOUT_US)
    assert "torch.ops.aten.copy.default" in lowered.calls
    lowered.calls.clear()
    lower_package(lowering, lambda x: [x.to(torch.float8_e4m3fn)], {})
    assert not lowered.calls


@pytest.mark.slow
@pytest.mark.usefixtures("cpu")
def test_a_package_is_right_in_a_process_without_us(tmp_path):
    model, x = EveryLayer(CONVERSIONS), torch.randn(16, K, dtype=torch.bfloat16)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("m", max=64)}])
    with pytest.warns(CutlassBackendWarning, match="in this AOTInductor package"):
        package = torch._inductor.aoti_compile_and_package(
            program, package_path=str(tmp_path / "model.pt2"), inductor_configs=dict(QUICK_PACKAGE)
        )
    (outs,), _ = run_without_us(package, x[:5])
    for out, eager in zip(outs, model(x[:5]), strict=True):
        assert_like_eager(out, eager)
