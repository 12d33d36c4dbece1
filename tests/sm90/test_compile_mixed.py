"""torch.compile with quantised weights, end to end. Each test compiles once."""

import pytest
import torch
from torch import nn
from torch.nn.functional import linear

from cutlass_backend import quantize_
from tests.gpu.checks import (
    ALONE,
    assert_close_in_norm,
    assert_rounded_once,
    check,
    ours_alone,
    poisoned,
    randn,
    timed_rows,
)

pytestmark = pytest.mark.usefixtures("fresh_inductor")
N, K = 384, 512


def codes(*size, dtype=torch.int8):
    if dtype == torch.int8:
        return torch.randint(-128, 128, size, dtype=dtype, device="cuda")
    return (randn(*size) * 32).to(dtype)


def scales(*size, dtype=torch.bfloat16):
    return randn(*size, dtype=dtype) / 64


def scaled_after(x, w, s):
    return linear(x, w.to(x.dtype)) * s


def test_int8_with_a_scale_and_a_bias():
    def torchao(x, w, s, bias):
        y = x.reshape(-1, K) @ w.t().to(x.dtype)
        return (y * s.flatten()).reshape(*x.shape[:-1], N) + bias

    (name,) = check(ours_alone(torchao), torchao, randn(2, 9, K), codes(N, K), scales(N, 1), randn(N))
    assert "_int8_chbf16_bf16_rc_" in name
    assert name.endswith("_bias")


def test_fp8_stored_along_n_with_one_scale_before():
    def project(x, w, s):
        return x @ (w.to(s.dtype) * s).to(x.dtype)

    inputs = randn(200, K, dtype=torch.float16), codes(K, N, dtype=torch.float8_e4m3fn), scales(dtype=torch.float32)
    (name,) = check(ours_alone(project), project, *inputs)
    assert "_fp8_chfp32_fp16_rr_" in name


def test_grouped_scales():
    def project(x, w, s):
        return x @ (w.view(-1, 64, N) * s[:, None]).view(K, N)

    x, w, s = randn(24, K), codes(K, N), scales(K // 64, N)
    compiled = ours_alone(project)
    compiled(x, w, s)
    out, (name,) = poisoned(lambda: compiled(x, w, s))
    assert "_int8_g64bf16_" in name
    assert_close_in_norm(out, project(x.double(), w, s.double()))


def test_a_weight_written_by_the_kernel_just_before():
    def requantise(x, w, s):
        return scaled_after(x, w // 2, s)

    compiled, x, s = ours_alone(requantise), randn(16, K), scales(N)
    for w in [codes(N, K) for _ in range(3)]:
        compiled(x, torch.zeros_like(w), s)  # leaves other codes in the buffer
        out, ours = poisoned(lambda w=w: compiled(x, w, s))
        assert len(ours) == 1
        assert_rounded_once(out, requantise(x.double(), w, s.double()))


def test_every_kind_of_row_is_timed_at_one_row_with_cuda_graphs(capfd):
    options = torch._inductor.list_mode_options("max-autotune") | {
        "max_autotune_gemm_backends": "ATEN,TRITON,CUTLASS_PLUGIN",
        "autotune_num_choices_displayed": None,
    }
    compiled = torch.compile(lambda *inputs: scaled_after(*inputs).relu(), options=options, fullgraph=True)
    w, s = codes(N, K), scales(N)
    for x in [randn(1, 1, K) for _ in range(3)]:  # warm-up, capture and replay
        assert_close_in_norm(compiled(x, w, s), scaled_after(x.double(), w, s.double()).relu())
    timed = timed_rows(capfd, "mixed_mm")
    for prefix in ("cutlass_plugin_sm90_int8_", "triton_mm_cast_", "cast_mm", "cast_reduction", "weight_int8pack_mm"):
        assert any(name.startswith(prefix) for name in timed), f"no {prefix} among {timed}"


def test_tritons_row_is_right_when_it_wins():
    def project(x, w, s, bias):
        return scaled_after(x, w, s) + bias

    inputs = randn(24, K), codes(N, K, dtype=torch.float8_e4m3fn), scales(N), randn(N)
    options = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON,CUTLASS_PLUGIN"}
    with torch._inductor.config.patch({"test_configs.autotune_choice_name_regex": "triton_mm_cast"}):
        out = torch.compile(project, options=options, fullgraph=True)(*inputs)
    assert_rounded_once(out, project(*(x.double() for x in inputs)))


def test_symbolic_m_changes_kernel_without_recompiling():
    x, w, s = randn(1024, K), codes(N, K), scales(N)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=1024)
    compiled = torch.compile(scaled_after, options=ALONE | {"deterministic": True})  # if timed, one could win all
    large = check(compiled, scaled_after, x, w, s)
    with torch.compiler.set_stance("fail_on_recompile"):
        kernels = [check(compiled, scaled_after, randn(m, K), w, s) for m in (2, 17, 100)]
    assert all("_int8_" in name for (name,) in [large, *kernels])
    assert kernels[0] != large


@pytest.mark.parametrize(("kind", "k"), [("int4", K), ("int8", 250)])
@torch.no_grad()
def test_a_quantised_model_with_cuda_graphs(kind, k):
    model = nn.Sequential(nn.Linear(k, N), nn.ReLU(), nn.Linear(N, 100)).to("cuda", torch.bfloat16)
    quantize_(model, kind)
    first, second = ((layer.weight.dequantize(torch.float64), layer.bias.double()) for layer in model[::2])
    compiled = torch.compile(model, options=ALONE | {"triton.cudagraphs": True}, fullgraph=True)
    compiled(randn(2, 4, k))
    for x in [randn(2, 4, k) for _ in range(3)]:
        compiled(x)
        out, ours = poisoned(lambda x=x: compiled(x))
        assert [f"_{kind}_" in name for name in ours] == [True, True]
        assert_close_in_norm(out, linear(linear(x.double(), *first).relu(), *second))
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots
