"""Kernels that between them use every feature of the lean `cp.async` kernel. All fit an sm86's shared memory."""

from cutlass_backend import GemmSpec, Kernel
from cutlass_backend.kernels import AmpereConfig, DecodeConfig
from tests.kernels import (
    ACC,
    ADD_AND_NORM,
    BIAS,
    BIAS_FP16,
    BY_SEQUENCE,
    GATED,
    INT4,
    INT8,
    RESIDUAL,
    SCALED,
    UP,
    _format,
    _input,
)


def _ampere(weights, tile, stages, warps, dtype="bf16", epilogue=ACC):
    spec = GemmSpec(dtype, epilogue=epilogue, weights=weights, sparse=weights is None)
    return Kernel(spec, AmpereConfig(*tile, stages, *warps), "sm80")


SPARSE = None
AMPERE_KERNELS = [
    _ampere(_format("int4", "bf16", 128, "point"), (256, 128, 64), 3, (4, 2, 1), epilogue=BIAS),
    _ampere(_format("int4", "bf16", 32), (64, 32, 256), 3, (2, 1, 4), epilogue=(ACC + _input("full")).apply("gelu")),
    _ampere(_format("int4", "fp32", 64, "offset"), (128, 96, 128), 2, (2, 2, 2), "fp16", BIAS_FP16.apply("relu")),
    _ampere(
        _format("int4", "fp16", None, "point"), (32, 16, 256), 6, (1, 1, 8), "fp16", ACC * _input("scalar", "fp32")
    ),
    _ampere(_format("int8", "bf16"), (128, 128, 64), 3, (2, 2, 1), epilogue=BIAS.apply("silu")),
    _ampere(_format("int8", "fp16", 32, "point"), (16, 24, 256), 4, (1, 1, 4), "fp16"),
    _ampere(_format("fp8", "fp32", 128), (64, 64, 128), 3, (2, 1, 2), epilogue=ACC * 0.5 + _input("column") * -2),
    _ampere(_format("fp8"), (128, 64, 64), 4, (4, 2, 1), "fp16"),
    _ampere(SPARSE, (256, 128, 64), 2, (4, 2, 1), epilogue=BIAS),
    _ampere(SPARSE, (128, 48, 128), 3, (2, 1, 2), "fp16", ACC + _input("full", "fp16")),
    _ampere(SPARSE, (32, 8, 256), 5, (1, 1, 8), epilogue=SCALED.apply("gelu_tanh")),
    _ampere(SPARSE, (16, 16, 256), 4, (1, 1, 4), "fp16"),
]


def _with(config, dtype="bf16", layouts="rc", **spec):
    a_layout, b_layout = ({"r": "row", "c": "column"}[letter] for letter in layouts)
    config = config if isinstance(config, DecodeConfig) else AmpereConfig(*config)
    return Kernel(GemmSpec(dtype, a_layout=a_layout, b_layout=b_layout, **spec), config, "sm80")


DENSE_KERNELS = [
    _with((128, 128, 64, 3, 2, 2, 1), epilogue=BIAS.apply("gelu")),
    _with((256, 128, 64, 2, 4, 2, 1), layouts="cr"),
    _with((128, 48, 128, 2, 2, 1, 2), "fp16", "rr", epilogue=ACC + _input("full", "fp16")),
    _with((16, 8, 256, 4, 1, 1, 8), "fp16", "cr", epilogue=ACC * 0.5 + _input("column") * -2),
    _with((32, 256, 64, 2, 1, 4, 1), layouts="cc", alignment=8),
    _with((64, 64, 64, 4, 2, 1, 2), layouts="rr", alignment=4, epilogue=RESIDUAL),
    _with((64, 32, 64, 3, 2, 1, 2), "fp16", alignment=2, epilogue=BIAS_FP16),
    _with((32, 16, 128, 3, 1, 1, 4), layouts="cr", alignment=2),
    _with(DecodeConfig(8, 8, 8, 4), epilogue=BIAS),
]
SHARED_INPUT_KERNELS = [
    _with((128, 96, 64, 3, 2, 2, 1), epilogue=GATED),
    _with((16, 16, 256, 3, 1, 1, 4), layouts="cc", epilogue=BIAS * UP + _input("full", index=1)),
    _with((64, 32, 128, 3, 2, 1, 2), epilogue=BIAS, parts=(4, 1, 1)),
    _with((64, 32, 256, 3, 2, 1, 4), epilogue=GATED, weights=INT4),
    _with((32, 16, 256, 4, 1, 1, 4), epilogue=BIAS, weights=INT8, parts=(2, 1, 1)),
    _with((64, 16, 128, 4, 2, 1, 2), sparse=True, parts=(3, 1)),
    _with((64, 64, 64, 4, 2, 1, 2), epilogue=BY_SEQUENCE),
    _with((64, 32, 128, 3, 2, 1, 2), epilogue=GATED, prologue=ADD_AND_NORM),
    _with(DecodeConfig(16, 4, 8, 2), epilogue=GATED, weights=INT4),
    _with(DecodeConfig(16, 8, 8, 4), epilogue=BIAS, parts=(4, 1, 1)),
]
AMPERE_KERNELS += DENSE_KERNELS + SHARED_INPUT_KERNELS
