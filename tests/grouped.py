"""A spec for each sort of grouped and block-scaled GEMM."""

from cutlass_backend.kernels import AmpereConfig, DecodeConfig, Kernel, LeanConfig, MixedConfig
from cutlass_backend.spec import DType, Epilogue, GemmSpec, WeightFormat
from cutlass_backend.spec.epilogue import gate, linear_epilogue, scaled_linear_epilogue

SWIGLU = gate(Epilogue.acc(), Epilogue.acc(1), "silu", None, None)
CLAMPED = gate(*(Epilogue.acc(i) + Epilogue.input(i, "row", "bf16") for i in range(2)), "silu", 7.0, 1.702)
BIAS = linear_epilogue(DType.BF16, DType.BF16)
SCALED = scaled_linear_epilogue(DType.BF16, DType.FP32, DType.BF16)
INT4 = WeightFormat("int4", scale_dtype="bf16", group_size=128, zeros="point")
INT8 = WeightFormat("int8", scale_dtype="bf16")
FP8 = WeightFormat("fp8", scale_dtype="fp32", group_size=128)


def grouped(dtype="bf16", **keywords):
    return GemmSpec(dtype, grouped=True, **keywords)


SPECS = {
    "dense": grouped(),
    "fp16_gathered": grouped("fp16", gathered=True),
    "n_major": grouped(b_layout="row", epilogue=BIAS, gathered=True),
    "swiglu": grouped(epilogue=SWIGLU, gathered=True),
    "clamped": grouped(epilogue=CLAMPED, gathered=True),
    "int4": grouped(weights=INT4, epilogue=BIAS),
    "int4_swiglu": grouped(weights=INT4, epilogue=SWIGLU, gathered=True),
    "int8_clamped": grouped(weights=INT8, epilogue=CLAMPED, gathered=True),
    "fp8": grouped(weights=FP8),
    "w8a8_int8": grouped(operands="int8", epilogue=SCALED, gathered=True),
    "w8a8_fp8": grouped(operands="fp8", epilogue=SCALED, gathered=True),
    "block": grouped(operands="fp8", block_scaled=True),
    "block_swiglu": grouped(operands="fp8", block_scaled=True, epilogue=SWIGLU, gathered=True),
    "block_plain": GemmSpec("bf16", operands="fp8", block_scaled=True, epilogue=BIAS),
    "along_k": GemmSpec("bf16", a_layout="column", b_layout="row", grouped_k=True),
}


def wgmma(name, *tile, **options):
    spec = SPECS[name]
    kind = MixedConfig if spec.weights else LeanConfig
    return Kernel(spec, kind(*tile, **options, **kind.spec_fields(spec)))


GROUPED_KERNELS = [
    wgmma("dense", 64, 16, 128, 5, swap=True),
    wgmma("dense", 128, 256, 64, 4, cluster_n=2),
    wgmma("dense", 128, 144, 64, 5, swap=True, pingpong=True, cluster_n=2),
    wgmma("fp16_gathered", 64, 96, 64, 5),
    wgmma("n_major", 128, 128, 64, 5, pingpong=True),
    wgmma("swiglu", 128, 16, 128, 5, swap=True, pingpong=True),
    wgmma("swiglu", 128, 256, 64, 4, cluster_m=2),
    wgmma("clamped", 256, 144, 64, 4, swap=True),
    wgmma("clamped", 64, 48, 128, 4, swap=True),
    wgmma("int4", 128, 16, 256, 4),
    wgmma("int4_swiglu", 128, 32, 128, 6),
    wgmma("int4_swiglu", 128, 16, 256, 8, scaled_sums=True),
    wgmma("int8_clamped", 128, 144, 64, 6),
    wgmma("fp8", 64, 80, 128, 5, pingpong=True),
    wgmma("w8a8_int8", 128, 32, 256, 4, swap=True),
    wgmma("w8a8_fp8", 128, 128, 128, 5),
    wgmma("block", 128, 16, 256, 5, swap=True),
    wgmma("block", 128, 192, 128, 5, cluster_n=2),
    wgmma("block_swiglu", 128, 32, 256, 4, swap=True, pingpong=True),
    wgmma("block_swiglu", 64, 16, 128, 8, swap=True),
    wgmma("block_swiglu", 128, 128, 128, 6),
    wgmma("block_plain", 64, 16, 256, 5, swap=True, split_k=2),
    wgmma("block_plain", 256, 128, 128, 4, cluster_n=2),
    wgmma("block_plain", 128, 128, 128, 6, cluster_m=2),
    wgmma("along_k", 128, 256, 64, 4, cluster_m=2),
    wgmma("along_k", 128, 128, 64, 5, pingpong=True),
    Kernel(SPECS["swiglu"], DecodeConfig(8, 8, 8, 4)),
    Kernel(SPECS["int4"], DecodeConfig(16, 4, 4, 2)),
    Kernel(SPECS["int8_clamped"], DecodeConfig(32, 16, 8, 1)),
    Kernel(SPECS["int4_swiglu"], DecodeConfig(16, 4, 8, 2), "sm80"),
    Kernel(SPECS["int4_swiglu"], AmpereConfig(128, 64, 64, 4, 4, 1, 1), "sm80"),
    Kernel(SPECS["int8_clamped"], AmpereConfig(16, 16, 256, 3, 1, 1, 4), "sm80"),
    Kernel(SPECS["fp8"], AmpereConfig(128, 128, 64, 3, 4, 2, 1), "sm80"),
]
