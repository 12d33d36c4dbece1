"""A spec for each sort of grouped and block-scaled GEMM."""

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
