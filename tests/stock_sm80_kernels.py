"""Stock kernels for sm80 that between them use every feature. The first three are one of each kind."""

from cutlass_backend import GemmSpec, Kernel, WeightFormat
from cutlass_backend.kernels import StockSm80Config
from tests.kernels import ACC, BIAS, BIAS_FP16, _input

SEMI = {"sparse": True, "semi_structured": True}


def _kernel(config, dtype="bf16", layouts="rc", **spec):
    a_layout, b_layout = ({"r": "row", "c": "column"}[letter] for letter in layouts)
    return Kernel(GemmSpec(dtype, a_layout=a_layout, b_layout=b_layout, **spec), StockSm80Config(*config), "sm80")


STOCK_SM80_KERNELS = [
    _kernel((128, 256, 64, 3, 2, 4), epilogue=BIAS.apply("gelu")),
    _kernel((128, 128, 64, 3, 2, 2), weights=WeightFormat("int8", scale_dtype="bf16"), epilogue=BIAS),
    _kernel((128, 128, 64, 3, 2, 2, 8, True), **SEMI, epilogue=BIAS),
    _kernel((64, 64, 64, 5, 2, 2), "fp16", "rr", epilogue=ACC * _input("scalar", "fp32") + _input("full", "fp16", 1)),
    _kernel((256, 64, 32, 4, 4, 1), "bf16", "cr", epilogue=ACC * 0.5 + _input("column") * -2),
    _kernel((128, 128, 32, 3, 2, 2, 4), "fp16", "cc", alignment=8),
    _kernel((64, 128, 32, 6, 2, 2, 2), alignment=4, epilogue=(ACC + _input("full", "fp32")).apply("silu")),
    _kernel((128, 64, 32, 2, 2, 2, 1), "fp16", alignment=2, epilogue=BIAS_FP16),
    _kernel((64, 64, 32, 2, 2, 2, 1), "bf16", "cr", alignment=2),
    _kernel((128, 64, 64, 5, 2, 2), "fp16", weights=WeightFormat("int8"), epilogue=ACC * 2**-6),
    _kernel(
        (64, 64, 128, 3, 2, 2, 8, True),
        "fp16",
        **SEMI,
        epilogue=ACC * _input("column", "fp32") + _input("full", "fp16", 1),
    ),
    _kernel((256, 64, 64, 3, 4, 1, 8, True), **SEMI),
]
