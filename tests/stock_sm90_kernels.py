"""Stock sm90 kernels that between them use every kind and feature. Each takes a minute or more to build."""

from cutlass_backend import Epilogue, GemmSpec, Kernel, WeightFormat
from cutlass_backend.kernels import StockSm90Config as Config

_ACC, _input = Epilogue.acc(), Epilogue.input
_BIAS = _ACC + _input(0, "row", "bf16")
_SCALED = _ACC * _input(0, "column", "fp32") * _input(1, "row", "fp32")
_EVERY_BROADCAST = (
    _ACC * _input(0, "scalar", "fp32") + _input(1, "row", "fp16") + _input(2, "column", "bf16") * -0.5
).apply("relu") + _input(3, "full", "fp16")

ONE_OF_EACH_KIND = [
    Kernel(GemmSpec("bf16", epilogue=_BIAS.apply("silu")), Config(128, 16, 128, stream_k=True, swap=True)),
    Kernel(
        GemmSpec("bf16", weights=WeightFormat("int8", scale_dtype="bf16"), epilogue=_BIAS),
        Config(64, 16, 256, pingpong=True, swap=True),
    ),
    Kernel(GemmSpec("bf16", operands="fp8", epilogue=_SCALED), Config(64, 128, 128, pingpong=True)),
    Kernel(
        GemmSpec("fp16", sparse=True, epilogue=_ACC + _input(0, "full", "fp32")),
        Config(64, 32, 256, pingpong=True, swap=True),
    ),
]

STOCK_SM90_KERNELS = [
    *ONE_OF_EACH_KIND,
    Kernel(GemmSpec("fp16", b_layout="row", epilogue=_EVERY_BROADCAST), Config(128, 256, 64, cluster_m=2)),
    Kernel(
        GemmSpec("bf16", a_layout="column", b_layout="row", epilogue=_BIAS.apply("gelu")),
        Config(128, 128, 64, cluster_n=2, pingpong=True),
    ),
    Kernel(GemmSpec("bf16", weights=WeightFormat("fp8")), Config(256, 128, 64, stream_k=True, swap=True)),
    Kernel(
        GemmSpec("bf16", sparse=True, operands="fp8", fast_accumulation=True, epilogue=_SCALED.apply("gelu_tanh")),
        Config(256, 128, 128, cluster_n=2, swap=True),
    ),
    Kernel(GemmSpec("fp16", a_layout="column"), Config(128, 32, 128, cluster_m=2, swap=True)),
]
