"""Writes fixtures/: layers that were quantised, packed and dequantised by libraries too heavy for the tests.

    pip install --no-deps --target libraries auto-gptq==0.7.1 autoawq==0.2.9 gptqmodel==7.7.0 \
        compressed-tensors==0.13.0 torchao accelerate charset-normalizer defuser device-smi logbar loguru pillow \
        protobuf psutil pypcre requests threadpoolctl tokenicer urllib3 amd-quark==0.13 auto-round==0.16.1 py-cpuinfo
    pip install datasets
    PYTHONPATH=libraries python -m tests.importers.make_fixtures [NAME...]

No GPU is needed. compressed-tensors is an older release, because newer ones cannot write act-order.
"""

import importlib.util
import json
import sys
from importlib import metadata
from unittest import mock

import torch
from safetensors.torch import save_file
from torch import nn

from tests.importers.folders import FIXTURES, digest

SIZE = 256


def dense_layer():
    torch.manual_seed(0)
    return nn.Linear(SIZE, SIZE, bias=False, dtype=torch.float16).requires_grad_(False)


def min_max_grid(weight, bits, group_size):
    """Scales and zero points, as [N, groups], and the weight rounded to them."""
    groups = weight.float().unflatten(1, (-1, group_size))
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True)
    scales = ((high - low) / (2**bits - 1)).half().float()
    zeros = (-low / scales).round()
    rounded = (((groups / scales).round() + zeros).clamp(0, 2**bits - 1) - zeros) * scales
    return scales[..., 0], zeros[..., 0], rounded.flatten(1)


def skip_package_init(name):
    """It imports model code that needs an old transformers. The layers below it do not."""
    if name not in sys.modules:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def auto_gptq(bits=4, group_size=128, sym=False, desc_act=False):
    skip_package_init("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    layer = dense_layer().float()
    solver = GPTQ(layer)
    solver.quantizer.configure(bits, perchannel=True, sym=sym)
    solver.add_batch(torch.randn(1024, SIZE) * torch.rand(SIZE), None)
    with mock.patch("torch.cuda.synchronize"):
        scales, zeros, g_idx = solver.fasterquant(group_size=group_size, actorder=desc_act)
    packed = QuantLinear(bits, group_size, SIZE, SIZE, bias=False)
    packed.pack(layer.half(), scales, zeros, g_idx)
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return "auto-gptq", config, packed.state_dict(), packed(torch.eye(SIZE, dtype=torch.float16)).t()


def gptqmodel(layout):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    layer = dense_layer()
    layer.weight[::3].abs_()  # zero points of 0, which v1 cannot hold without borrowing
    scales, zeros, layer.weight.data = min_max_grid(layer.weight, 4, 64)
    config = QuantizeConfig(bits=4, group_size=64, sym=False, desc_act=False, format=layout, offload_to_disk=False)
    packed = TorchLinear(4, 64, sym=False, desc_act=False, in_features=SIZE, out_features=SIZE)
    packed.pack_original(layer, scales, zeros, torch.arange(SIZE, dtype=torch.int32) // 64)
    with torch.compiler.set_stance("force_eager"):
        packed.post_init()
        reference = packed.dequantize_weight().t()
    if layout == "gptq":
        with torch.inference_mode():
            convert_gptq_v2_to_v1_format_module(packed, config)
    return "gptqmodel", config.to_dict(), packed.state_dict(), reference


def autoawq():
    skip_package_init("awq")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    layer = dense_layer()
    scales, zeros, layer.weight.data = min_max_grid(layer.weight, 4, 128)
    packed = WQLinear_GEMM.from_linear(layer, 4, 128, scales=scales.t().contiguous(), zeros=zeros.t().contiguous())
    config = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
    reference = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 128).t()
    return "autoawq", config, packed.state_dict(), reference


def quark(dtype, pack_method):
    for package in ("quark", "quark.torch", "quark.torch.utils", "quark.torch.quantization", "quark.torch.export"):
        skip_package_init(package)
    from quark.torch.utils.pack import Pack_4_bits

    groups = dense_layer().weight.unflatten(1, (-1, 128))
    scales = groups.abs().amax(2) / 7.5
    zeros = torch.full(scales.shape, 0 if dtype == "int4" else 8, dtype=torch.int32)
    codes = (groups / scales[..., None]).round().clamp(-8, 7).int() + zeros[..., None]
    packer, reorder = Pack_4_bits("per_group", dtype), pack_method == "reorder"
    parts = {"qweight": packer.pack(codes.flatten(1), reorder), "qzeros": packer.pack(zeros, reorder)}
    codes, zeros = (packer.unpack(words, reorder) for words in parts.values())
    reference = (codes.unflatten(1, (-1, 128)) - zeros[..., None]) * scales[..., None]
    config = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": False}
    export = {"kv_cache_group": [], "min_kv_scale": 0.0, "weight_format": "real_quantized", "pack_method": pack_method}
    config |= {"pack_method": pack_method, "export": export}
    return "amd-quark", config, parts | {"scales": scales.t()}, reference.flatten(1)


def auto_round(packing_format):
    from auto_round.export.export_to_autoround.export import dynamic_import_quant_linear_for_packing

    layer = dense_layer()
    scales, zeros, rounded = min_max_grid(layer.weight, 4, 128)
    layer.weight.data = rounded
    kind = dynamic_import_quant_linear_for_packing(packing_format, 4, 128, sym=False)
    packed = kind(4, 128, SIZE, SIZE, False)
    packed.device = "cpu"
    packed.pack(layer, scales, zeros, None, device="cpu")
    config = {"quant_method": "auto-round", "bits": 4, "group_size": 128, "sym": False, "data_type": "int"}
    config |= {"packing_format": packing_format, "autoround_version": metadata.version("auto-round")}
    return "auto-round", config, packed.state_dict(), packed(torch.eye(SIZE, dtype=torch.float16)).t()


def compressed_tensors_act_order():
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

    weight, order = dense_layer().weight, torch.randperm(SIZE)
    scales, zeros, _ = min_max_grid(weight[:, order], 4, 128)
    g_idx = (order.argsort() // 128).int()
    arguments = QuantizationArgs(num_bits=4, symmetric=False, group_size=128, actorder="group")
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format="pack-quantized")
    compressor = PackedQuantizationCompressor(config)
    parts = {"weight_scale": scales.half(), "weight_g_idx": g_idx}
    parts |= compressor.compress_weight(weight, scales.half(), arguments, (zeros - 8).to(torch.int8), g_idx)
    reference = compressor.decompress_weight(dict(parts), arguments)
    return "compressed-tensors", config.model_dump(mode="json"), parts, reference


MAKERS = {
    "gptq_v1": auto_gptq,
    "gptq_symmetric": lambda: auto_gptq(sym=True),
    "gptq_act_order": lambda: auto_gptq(group_size=32, desc_act=True),
    "gptq_8_bits": lambda: auto_gptq(bits=8, group_size=-1),
    "gptq_v1_zero_points_of_0": lambda: gptqmodel("gptq"),
    "gptq_v2": lambda: gptqmodel("gptq_v2"),
    "awq": autoawq,
    "quark_signed": lambda: quark("int4", "reorder"),
    "quark_signed_in_order": lambda: quark("int4", "order"),
    "quark_unsigned_in_order": lambda: quark("uint4", "order"),
    "auto_round": lambda: auto_round("auto_round"),
    "auto_round_gptq": lambda: auto_round("auto_round:auto_gptq"),
    "compressed_tensors_act_order": compressed_tensors_act_order,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or MAKERS:
        library, config, parts, reference = MAKERS[name]()
        assert reference.dtype == torch.float16
        notes = {"made_by": f"{library} {metadata.version(library)}", "digest": digest(reference)}
        notes["quantization_config"] = json.dumps(config)
        save_file({part: x.contiguous() for part, x in parts.items()}, FIXTURES / f"{name}.safetensors", notes)
