"""Quantised activations through Inductor."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional

from cutlass_backend import CutlassBackendWarning, ops
from cutlass_backend.autotune import on_demand
from cutlass_backend.spec import Arch, Gpu
from tests.lowering.on_cpu import assert_like_eager
from tests.lowering.test_selection import ALONE
from tests.weights import SCALED_KINDS, scale_, untied_tokens, with_rounded_tokens


def fake_weight(lowering, kind, n=256, k=4096):
    weight = scale_(nn.Linear(k, n, bias=False, device="meta", dtype=torch.bfloat16), kind).weight
    parts = {name: lowering.tensor(*x.shape, dtype=x.dtype) for name, x in weight.parts.items()}
    return type(weight)(parts, weight.packing, weight.dtype)


def triton_kernels(code):
    return re.findall(r"^ +(triton_\w+)\.run\(", code, re.MULTILINE)


@pytest.mark.parametrize(("kind", "m", "k"), [("int8", 1, 4096), ("fp8", 4096, 14336), ("fp8 2:4", 16, 1000)])
def test_quantising_is_one_kernel_without_our_backend(lowering, kind, m, k):
    code = lowering.compile(functional.linear, lowering.tensor(m, k), fake_weight(lowering, kind, k=k))
    assert len(triton_kernels(code)) == 1
    assert "torch.ops.cutlass_backend.gemm.default(" in code


def test_linears_share_one_quantised_input_which_their_norm_writes(lowering):
    def block(x, gain, *weights):
        normed = functional.rms_norm(x, gain.shape, gain)
        return [functional.linear(normed, weight) for weight in weights]

    weights = [fake_weight(lowering, "fp8") for _ in range(3)]
    code = lowering.compile(block, lowering.tensor(2, 512, 4096), lowering.tensor(4096), *weights, options=ALONE)
    (kernel,) = triton_kernels(code)
    assert kernel.startswith("triton_per_")
    assert len(re.findall(r"= empty_strided_cuda\(.*float8_e4m3fn", code)) == 1
    assert lowering.plans


@pytest.mark.parametrize(
    ("kind", "k", "options", "loop"),
    [
        ("fp8", 14336, ALONE, "per"),
        ("int8", 4096, ALONE, "per"),
        ("fp8", 28672, ALONE, "red"),
        ("fp8", 4096, {}, "red"),
    ],
)
def test_a_token_is_read_once_if_it_fits_in_registers(lowering, kind, k, options, loop):
    x, weight = lowering.tensor(4096, k), fake_weight(lowering, kind, k=k)
    (kernel,) = triton_kernels(lowering.compile(functional.linear, x, weight, options=options))
    assert kernel.startswith(f"triton_{loop}_")


def test_a_gated_gemm_leaves_the_widening_to_the_quantiser(lowering):
    def mlp(x, gate, up, down):
        return functional.linear(functional.silu(functional.linear(x, gate)) * functional.linear(x, up), down)

    weights = [fake_weight(lowering, "fp8", *size) for size in [(512, 4096), (512, 4096), (256, 512)]]
    lowering.compile(mlp, lowering.tensor(2048, 4096), *weights, options=ALONE)
    assert [plan.spec.out_dtype for plan in lowering.plans if plan.spec.gated] == ["bf16"]


@pytest.mark.parametrize("function", [functional.linear, lambda x, weight: torch.mm(x, weight.t())])
def test_triton_sees_no_fp8_on_a_gpu_without_it(lowering, function):
    lowering.card.major = 8
    code = lowering.compile(function, lowering.tensor(16, 4096), fake_weight(lowering, "fp8"))
    assert "opaque_to_fp8" in code
    assert "fp8e4nv" not in code


@pytest.mark.parametrize("kind", SCALED_KINDS)
@pytest.mark.parametrize("options", [{}, ALONE], ids=["Inductor", "ours"])
def test_a_ragged_layer_gives_the_right_values(cpu, kind, options):
    layer, x = scale_(nn.Linear(70, 20).bfloat16(), kind), untied_tokens(kind, 3, 70, dtype=torch.bfloat16)
    compiled = torch.compile(layer, options=options, fullgraph=True)
    compiled(x)
    out, specs = cpu.specs_in(lambda: compiled(x))
    assert_like_eager(out, with_rounded_tokens(layer, x).bfloat16())
    assert [(spec.operands, spec.sparse) for spec in specs] == [(kind.split()[0], "2:4" in kind)] * bool(options)


@pytest.fixture
def eager(cpu, monkeypatch):
    """Makes eager GEMMs take the CPU for a GPU."""
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(ops, "gpu_of", lambda _: cpu.gpu)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(ops, "_calls", {})
    yield cpu
    on_demand._launches.clear()


@pytest.mark.parametrize("kind", SCALED_KINDS)
def test_eager_layers_feed_our_kernels(eager, kind):
    layer, x = scale_(nn.Linear(70, 20).bfloat16(), kind), untied_tokens(kind, 3, 70, dtype=torch.bfloat16)
    layer(x)
    out, (spec,) = eager.specs_in(lambda: layer(x))
    assert_like_eager(out, with_rounded_tokens(layer, x).bfloat16())
    assert (spec.operands, spec.sparse, spec.fast_accumulation) == (kind.split()[0], "2:4" in kind, False)


def test_another_arch_gets_one_warning(eager):
    eager.gpu = Gpu.typical(Arch.SM80)
    layer, x = scale_(nn.Linear(64, 24).half(), "int8"), untied_tokens("int8", 3, 64, dtype=torch.float16)
    with pytest.warns(CutlassBackendWarning, match="widened and multiplied by torch, because .*sm80") as caught:
        out, _ = layer(x), layer(x[:1])
    assert len(caught) == 1
    assert_like_eager(out, with_rounded_tokens(layer, x).half())
