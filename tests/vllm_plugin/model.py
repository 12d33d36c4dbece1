"""A small model of vLLM's own layers, which vLLM compiles as it does any other."""

import torch
from torch import nn
from vllm.compilation.decorators import support_torch_compile
from vllm.config import CompilationConfig, DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.utils import default_unquantized_gemm

RECIPE = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "ATEN,CUTLASS_PLUGIN"}
WIDTH = 64

# vLLM's last pass compares each node with these ops of its extension, which does not load without a driver.
for name in [
    *("rotary_embedding", "fused_qk_norm_rope", "silu_and_mul", "silu_and_mul_quant", "rms_norm", "fused_add_rms_norm"),
    *("rms_norm_static_fp8_quant", "fused_add_rms_norm_static_fp8_quant", "rms_norm_dynamic_per_token_quant"),
]:
    if not hasattr(torch.ops._C, name):
        torch.library.define(f"_C::{name}", "() -> ()")


@torch.library.custom_op("cutlass_backend_tests::attention", mutates_args=["out"])
def attention(qkv: torch.Tensor, out: torch.Tensor) -> None:
    """Stands in for the op at which vLLM splits a graph."""
    out.copy_(qkv.unflatten(1, (3, WIDTH)).sum(1))


def linear(x, weight):
    return default_unquantized_gemm(None, x, weight)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        shapes = (3 * WIDTH, WIDTH), (WIDTH, WIDTH), (4 * WIDTH, WIDTH), (WIDTH, 2 * WIDTH)
        self.qkv, self.o, self.gate_up, self.down = (nn.Parameter(torch.randn(n, k) / k**0.5) for n, k in shapes)
        self.norm, self.activation = RMSNorm(WIDTH), SiluAndMul()

    def forward(self, x):
        out = torch.empty_like(x)
        attention(linear(x, self.qkv), out)
        x, _ = self.norm(linear(out, self.o), x.clone())
        return linear(self.activation(linear(x, self.gate_up)), self.down)


@support_torch_compile
class Model(nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = ""):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(2))

    def forward(self, x: torch.Tensor):
        for layer in self.layers:
            x = layer(x)
        return x


def config_of(options=RECIPE, compile_sizes=(), **more):
    compilation = CompilationConfig(
        inductor_compile_config={**options, "combo_kernels": False},  # which need a GPU
        pass_config={"fuse_rope_kvcache_cat_mla": False},  # likewise
        splitting_ops=["cutlass_backend_tests::attention"],
        compile_sizes=list(compile_sizes),
        **more,
    )
    return VllmConfig(device_config=DeviceConfig("cpu"), compilation_config=compilation)


def build(config):
    """The model as a function of its input, compiled and not."""
    torch.manual_seed(0)
    with set_current_vllm_config(config):
        model = Model(vllm_config=config).bfloat16()

    def in_context(function):
        def call(x):
            with torch.inference_mode(), set_current_vllm_config(config), set_forward_context(None, config):
                return function(x)

        return call

    return in_context(model), in_context(model.forward)
