"""Our dispatcher in real C++ wrappers and AOTInductor packages, built and run on the CPU."""

import pytest
import torch
import torch._inductor.codecache
from torch import nn

from cutlass_backend import CutlassBackendWarning
from cutlass_backend.autotune import measurement
from cutlass_backend.runtime.launcher import Status
from tests import experts
from tests.lowering.cpp_on_cpu import Libraries
from tests.lowering.on_cpu import assert_like_eager
from tests.lowering.test_selection import ALONE
from tests.norms import Block
from tests.wrapped import EveryLayer, Function, K, package

pytestmark = pytest.mark.slow
ANY_M = {0: torch.export.Dim("m", max=128)}


@pytest.fixture
def libraries(cpu, monkeypatch, tmp_path):
    return Libraries().install(monkeypatch, tmp_path)


def randn(*size):
    return torch.randn(size, dtype=torch.bfloat16)


def loaded(tmp_path, *arguments, **options):
    """Without the kernels' own files."""
    path = package(tmp_path, *arguments, **ALONE | options)
    for library in tmp_path.glob("*.so"):
        library.unlink()
    return torch._inductor.aoti_load_package(path)


def test_a_package_dispatches_over_m_and_names_what_fails(libraries, tmp_path, monkeypatch, capfd):
    winners = {}

    def time_kernels(spec, problem, choices, *_):
        """The winner changes from range to range. ATen takes the first, which C++ gives to our best kernel."""
        winner = winners[spec, problem.m] = [x for x in choices if x][-(problem.m == 16)]
        return {x: 2.0 if x == winner else 1.9 if x is None and problem.m == 8 else 3.0 for x in choices}

    monkeypatch.setattr(measurement, "time_kernels", time_kernels)
    model = EveryLayer(["int4", "int8 activations", "dense"])
    run = loaded(tmp_path, model, (randn(16, K),), [ANY_M], max_autotune_gemm_backends="ATEN,CUTLASS_PLUGIN")

    libraries.load_status = Status.DRIVER_ERROR
    with pytest.raises(RuntimeError) as error:
        run(randn(16, K))
    assert "built for CPU (sm90), and does not load on GPU" in f"{error.value}{capfd.readouterr().err}"
    assert not libraries.launches

    libraries.load_status = Status.OK
    for m in (8, 16, 128):
        x = randn(m, K)
        for out, eager in zip(run(x), model(x), strict=True):
            assert_like_eager(out, eager)
    assert [m for _, m in libraries.launches] == [8] * 3 + [16] * 3 + [128] * 3
    assert all(kernel == winners[kernel.spec, m] for kernel, m in libraries.launches)
    assert len({kernel for kernel, _ in libraries.launches}) > 3
    assert set(libraries.loaded) == set(libraries.kernels)

    libraries.launch_status = Status.UNSUPPORTED
    with pytest.raises(RuntimeError) as error:
        run(randn(16, K))
    assert f"{libraries.launches[-1][0].name}: it was told to fail" in f"{error.value}{capfd.readouterr().err}"


@pytest.mark.parametrize(("weights", "steps"), [("dense", None), ("int4", ["add", "rmsnorm"])])
def test_a_package_for_any_m_has_the_fusions_of_decoding(libraries, tmp_path, weights, steps):
    block, any_size = Block(K, weights), {0: torch.export.Dim("batch", max=4), 1: torch.export.Dim("tokens", max=64)}
    run = loaded(tmp_path, block, (randn(2, 48, K), randn(2, 48, K)), [any_size] * 2)
    for size in [(1, 1, K), (3, 50, K)]:
        libraries.launches.clear()
        inputs = randn(*size), randn(*size)
        for out, eager in zip(run(*inputs), block(*inputs), strict=True):
            assert_like_eager(out, eager)
        qkv, _, gated, _ = (kernel for kernel, _ in libraries.launches)
        assert (qkv.spec.parts, gated.spec.gated, gated.spec.epilogue.stores) == ((2, 1, 1), True, ())
        assert [x.spec.prologue and x.spec.prologue.steps for x in (qkv, gated)] == [steps] * 2


def test_a_package_holds_experts_and_their_routing(libraries, tmp_path):
    model = Function(lambda layer, *inputs: layer(*inputs), experts.layer(kind="int4"))
    run = loaded(tmp_path, model, experts.routed(7), [(ANY_M,) * 3])
    for tokens in (2, 40):
        inputs = experts.routed(tokens, seed=tokens)
        assert_like_eager(run(*inputs), model(*inputs))
    assert [(kernel.spec.gathered, m) for kernel, m in libraries.launches] == [(1, 4), (0, 4), (1, 80), (0, 80)]


def test_a_package_runs_our_kernels_while_it_folds_constants(libraries, tmp_path):
    layers = nn.ModuleList(nn.Linear(K, K, dtype=torch.bfloat16) for _ in range(2))
    model = Function(lambda layers, x: x @ (layers[0].weight @ layers[1].weight), layers.requires_grad_(False))
    run = loaded(tmp_path, model, (x := randn(8, K),), **{"aot_inductor.use_runtime_constant_folding": True})
    for _ in range(2):
        assert_like_eager(run(x), model(x))
    assert [m for _, m in libraries.launches] == [K, 8, 8]


def fused(x, gate, up, bias, keys):
    hidden = torch.nn.functional.silu(x @ gate.t()) * (x @ up.t())
    residual = (hidden @ gate + bias).relu() + x
    return torch.bmm(residual.view(2, -1, K)[:, 1:], keys)


def test_cpp_wrapper_runs_gated_fused_and_batched_gemms(cpu, libraries):
    inputs = randn(24, K), randn(64, K) / 16, randn(64, K) / 16, randn(K), randn(2, K, 32)
    out = torch.compile(fused, options=ALONE | {"cpp_wrapper": True}, fullgraph=True)(*inputs)
    assert_like_eager(out, fused(*inputs))
    assert [(x.spec.gated, x.spec.batched, m) for x, m in libraries.launches] == [(1, 0, 24), (0, 0, 24), (0, 1, 11)]
    assert "plugin_unfused" in cpu.timed


def test_sizes_that_could_be_misaligned_are_left_to_aten(libraries):
    def function(x, codes):
        return x @ x.t() @ x, x @ codes.to(x.dtype)

    x, codes = randn(16, K), torch.randint(-8, 8, (K, 32), dtype=torch.int8)
    torch._dynamo.mark_dynamic(x, 0)
    torch._dynamo.mark_dynamic(codes, 1)
    compiled = torch.compile(function, options=ALONE | {"cpp_wrapper": True}, fullgraph=True)
    with pytest.warns(CutlassBackendWarning, match="a size other than M is symbolic"):
        compiled(x, codes)
    inputs = randn(13, K), codes[:, :29].clone()
    for out, eager in zip(compiled(*inputs), function(*inputs), strict=True):
        assert_like_eager(out, eager)
    assert not libraries.kernels
