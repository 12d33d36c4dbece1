"""Kernels that between them use every feature of the family. CI builds them, and the GPU suite runs them."""

from cutlass_backend import Epilogue, GemmSpec, Kernel, LeanConfig, WeightFormat
from cutlass_backend.kernels import DecodeConfig, MixedConfig, SparseConfig
from cutlass_backend.kernels.kernel import config_types_for
from cutlass_backend.spec import Prologue

ACC = Epilogue.acc()


def _kernel(config, dtype="bf16", layouts="rc", epilogue=ACC, weights=None):
    a_layout, b_layout = ({"r": "row", "c": "column"}[letter] for letter in layouts)
    return Kernel(GemmSpec(dtype, a_layout=a_layout, b_layout=b_layout, epilogue=epilogue, weights=weights), config)


def _input(broadcast, dtype="bf16", index=0):
    return Epilogue.input(index, broadcast, dtype)


KERNELS = [
    _kernel(LeanConfig(128, 256, 64, 4, cluster_m=2)),
    _kernel(LeanConfig(256, 192, 64, 3, cluster_n=2), "fp16", "rr", ACC + _input("row", "fp16")),
    _kernel(LeanConfig(128, 208, 64, 5, cluster_m=2, pingpong=True), epilogue=(ACC + _input("row")).apply("relu")),
    _kernel(LeanConfig(128, 128, 64, 3, cluster_m=2, cluster_n=2, pingpong=True), "bf16", "cr"),
    _kernel(LeanConfig(64, 48, 128, 4, pingpong=True, swap=True), epilogue=ACC * 0.5 + _input("column") * -2),
    _kernel(LeanConfig(64, 16, 256, 5, split_k=2, swap=True), epilogue=(ACC + _input("row")).apply("silu")),
    _kernel(LeanConfig(128, 32, 64, 5, split_k=8, swap=True), "fp16", "rr", ACC * _input("scalar", "fp32")),
    _kernel(LeanConfig(64, 80, 128, 2, split_k=3), "bf16", "cc", (ACC + _input("full")).apply("gelu")),
    _kernel(LeanConfig(128, 64, 64, 4, cluster_m=2, split_k=2, swap=True), "fp16", "cr", ACC + _input("full", "fp16")),
    _kernel(
        LeanConfig(64, 96, 64, 6, cluster_n=4),
        epilogue=(ACC * _input("row", "fp32") + _input("column", index=1)).apply("gelu_tanh"),
    ),
    _kernel(DecodeConfig(8, 8, 16, 4), epilogue=ACC + _input("full")),
    _kernel(DecodeConfig(16, 16, 8, 4), "fp16", epilogue=(ACC + _input("row", "fp16")).apply("relu")),
]


def _format(codes, scales=None, group_size=None, zeros="none"):
    return WeightFormat(codes, scale_dtype=scales, group_size=group_size, zeros=zeros)


def _wgmma(weights, *tile, dtype="bf16", layouts="rc", epilogue=ACC, **options):
    return _kernel(MixedConfig(*tile, weights=weights, **options), dtype, layouts, epilogue, weights)


def _decode(weights, *config, dtype="bf16", epilogue=ACC, arch="sm90"):
    return Kernel(GemmSpec(dtype, epilogue=epilogue, weights=weights), DecodeConfig(*config), arch)


BIAS, BIAS_FP16 = ACC + _input("row"), ACC + _input("row", "fp16")
MIXED_KERNELS = [
    _wgmma(_format("int4", "bf16", 128, "point"), 64, 16, 256, 6, split_k=2, epilogue=BIAS),
    _wgmma(_format("int4", "bf16", 128), 128, 256, 64, 5, cluster_m=2),
    _wgmma(_format("int4", "bf16", 32, "offset"), 128, 16, 256, 3, split_k=4),
    _wgmma(_format("int4", "fp16", 64, "point"), 64, 80, 128, 6, pingpong=True, epilogue=BIAS.apply("silu")),
    _wgmma(_format("int4", "fp16", 64), 128, 64, 256, 4, dtype="fp16", epilogue=BIAS_FP16),
    _wgmma(_format("int4", "fp32", None, "offset"), 64, 32, 128, 4, dtype="fp16"),
    _wgmma(_format("int8", "bf16"), 128, 208, 64, 5, epilogue=BIAS),
    _wgmma(_format("int8"), 128, 64, 128, 4, layouts="rr", split_k=3, epilogue=ACC * _input("full")),
    _wgmma(_format("int8", "fp16", 32, "point"), 64, 64, 64, 6, dtype="fp16", layouts="cr"),
    _wgmma(_format("fp8", "fp32", 128), 128, 128, 128, 4),
    _wgmma(_format("fp8", "fp32"), 64, 48, 256, 4, dtype="fp16", layouts="rr"),
    _decode(_format("int4", "bf16", 128, "point"), 16, 4, 8, 2, epilogue=BIAS),
    _decode(_format("int4", "bf16", 32), 32, 8, 16, 1),
    _decode(_format("int4", "fp16", None, "point"), 16, 16, 4, 3, dtype="fp16", epilogue=BIAS_FP16.apply("relu")),
    _decode(_format("int8", "bf16"), 16, 4, 4, 4),
    _decode(_format("fp8", "fp32", 128), 32, 16, 8, 2, dtype="fp16"),
    _decode(_format("int4", "fp32", 64, "offset"), 32, 32, 8, 1, arch="sm80", epilogue=ACC + _input("full")),
    _decode(_format("int8", "fp16", 64, "point"), 16, 4, 8, 2, dtype="fp16", arch="sm80"),
    _decode(_format("fp8", "bf16", 32), 16, 8, 8, 2, arch="sm80"),
    _decode(_format("fp8"), 16, 4, 8, 1, dtype="fp16", arch="sm80"),
]


def _sparse(*tile, dtype="bf16", epilogue=ACC, operands=None, fast=False, **options):
    spec = GemmSpec(dtype, epilogue=epilogue, sparse=True, operands=operands, fast_accumulation=fast)
    return Kernel(spec, SparseConfig(*tile, **options, **SparseConfig.spec_fields(spec)))


SCALED = ACC * _input("row", "fp32") * _input("column", "fp32", index=1)
SPARSE_KERNELS = [
    _sparse(64, 16, 256, 4, split_k=2, epilogue=BIAS),
    _sparse(128, 256, 64, 5, cluster_m=2),
    _sparse(256, 128, 128, 3, cluster_n=2, dtype="fp16", epilogue=BIAS_FP16.apply("relu")),
    _sparse(128, 48, 64, 6, split_k=3, epilogue=(ACC + _input("full")).apply("gelu")),
    _sparse(128, 96, 128, 4, pingpong=True, dtype="fp16"),
    _sparse(256, 144, 128, 4, cluster_m=2, operands="fp8", fast=True, epilogue=SCALED),
    _sparse(256, 128, 128, 5, cluster_n=2, operands="fp8", epilogue=SCALED + _input("row", index=2)),
    _sparse(64, 16, 128, 8, split_k=4, operands="fp8", dtype="fp16"),
]


def _featured(*tile, dtype="bf16", layouts="rc", spec=None, **options):
    a_layout, b_layout = ({"r": "row", "c": "column"}[letter] for letter in layouts)
    spec = GemmSpec(dtype, a_layout=a_layout, b_layout=b_layout, **spec)
    kind = DecodeConfig if options.pop("decode", False) else config_types_for(spec)[0]
    return Kernel(spec, kind(*tile, **options, **kind.spec_fields(spec)))


UP = Epilogue.acc(1)
GATED = ACC.apply("silu") * UP
RESIDUAL = BIAS + _input("full", index=1)
STORING = BIAS.store(0, "bf16").apply("gelu")
MASKED = _input("full", "bool").apply("where", ACC, 0) + _input("row", "bool", 1) + _input("full", "fp32", 2)
INT4, INT8 = _format("int4", "bf16", 128, "point"), _format("int8", "bf16")
FP8, FAST = {"operands": "fp8"}, {"operands": "fp8", "fast_accumulation": True}
FEATURE_KERNELS = [
    _featured(128, 256, 64, 4, cluster_m=2, spec={"epilogue": RESIDUAL}),
    _featured(128, 144, 64, 5, pingpong=True, spec={"epilogue": STORING + _input("full", "fp16", 1)}),
    _featured(128, 96, 64, 4, spec={"epilogue": MASKED, "out_dtype": "fp32"}),
    _featured(
        64,
        48,
        128,
        4,
        swap=True,
        split_k=2,
        spec={"epilogue": BIAS.store(0, "fp32").apply("tanh").store(1, "fp16") * 2},
    ),
    _featured(128, 256, 64, 4, cluster_m=2, spec={"epilogue": GATED}),
    _featured(64, 224, 64, 5, split_k=2, spec={"epilogue": STORING * (UP + _input("row", index=1)).store(1, "bf16")}),
    _featured(128, 128, 128, 4, pingpong=True, spec={"epilogue": GATED + _input("full"), **FAST}),
    _featured(64, 16, 128, 6, split_k=2, spec={"epilogue": GATED, "weights": INT4}),
    _featured(
        128, 208, 64, 5, spec={"epilogue": BIAS.store(0, "fp32") * UP + _input("full", index=1), "weights": INT8}
    ),
    _featured(128, 64, 256, 3, spec={"epilogue": GATED, "weights": _format("fp8", "fp32", 64, "none")}),
    _featured(16, 4, 8, 2, decode=True, spec={"epilogue": GATED, "weights": INT4}),
    _featured(32, 8, 4, 2, decode=True, spec={"epilogue": STORING * UP, "weights": INT8, "out_dtype": "fp32"}),
    _featured(64, 16, 256, 5, swap=True, spec={"epilogue": BIAS, "parts": (4, 1, 1)}),
    _featured(64, 16, 256, 4, split_k=2, spec={"epilogue": BIAS, "weights": INT4, "parts": (1, 1, 1)}),
    _featured(16, 8, 8, 2, decode=True, spec={"epilogue": BIAS, "weights": INT4, "parts": (2, 1, 1)}),
    _featured(128, 32, 128, 4, cluster_m=2, spec={"sparse": True, "parts": (3, 1)}),
    _featured(128, 128, 64, 4, cluster_m=2, layouts="rr", spec={"epilogue": RESIDUAL, "batched": True}),
    _featured(
        64,
        64,
        64,
        4,
        swap=True,
        pingpong=True,
        dtype="fp16",
        layouts="cc",
        spec={"epilogue": ACC * _input("column"), "batched": True},
    ),
    _featured(128, 256, 128, 4, cluster_m=2, spec={"epilogue": SCALED, **FAST}),
    _featured(256, 128, 128, 4, cluster_n=2, spec={"epilogue": SCALED + _input("row", index=2), **FP8, "e5m2": "a"}),
    _featured(64, 16, 256, 6, swap=True, split_k=2, dtype="fp32", spec={**FP8, "e5m2": "a"}),
    _featured(128, 128, 128, 6, cluster_m=2, spec={"epilogue": SCALED, **FP8}),
    _featured(128, 96, 128, 4, swap=True, split_k=2, spec={**FP8, "e5m2": "b"}),
    _featured(128, 256, 128, 4, dtype="fp32", spec={"operands": "int8", "out_dtype": "int32"}),
    _featured(64, 48, 256, 4, swap=True, split_k=3, dtype="fp16", spec={"epilogue": SCALED, "operands": "int8"}),
    _featured(128, 208, 32, 4, cluster_m=2, dtype="fp32", spec={"epilogue": ACC + _input("row", "fp32"), "tf32": True}),
    _featured(64, 32, 64, 4, swap=True, split_k=2, dtype="fp32", spec={"tf32": True, "batched": True}),
    _featured(8, 8, 8, 4, decode=True, spec={"epilogue": STORING * UP}),
    _featured(16, 8, 8, 4, decode=True, spec={"epilogue": BIAS, "parts": (4, 1, 1), "out_dtype": "fp32"}),
    _featured(256, 112, 64, 4, swap=True, spec={"epilogue": RESIDUAL}),
    _featured(128, 192, 128, 5, spec={"epilogue": SCALED, **FP8}),
    _featured(128, 144, 128, 2, split_k=2, spec={"epilogue": RESIDUAL, **FP8}),
    _featured(128, 208, 64, 4, spec={"epilogue": RESIDUAL, "sparse": True}),
    _featured(128, 16, 64, 6, swap=True, spec={"epilogue": GATED}),
    _featured(64, 48, 256, 4, swap=True, split_k=2, spec={"epilogue": STORING * UP + _input("full", index=1), **FP8}),
    _featured(128, 112, 64, 5, cluster_m=2, spec={"epilogue": RESIDUAL * _input("full", index=2), "weights": INT4}),
]

BY_SEQUENCE = _input("full") + ACC * _input("runs", index=1) + _input("periodic", index=2)
FEATURE_KERNELS += [
    _featured(128, 256, 64, 4, cluster_m=2, spec={"epilogue": BY_SEQUENCE}),
    _featured(64, 48, 128, 4, swap=True, spec={"epilogue": ACC * _input("runs", "fp32") + _input("periodic", index=1)}),
    _featured(16, 8, 8, 2, decode=True, spec={"epilogue": BY_SEQUENCE, "weights": INT4}),
    _featured(192, 96, 64, 5, cluster_n=2, pingpong=True, swap=True, spec={"epilogue": RESIDUAL}),
    _featured(192, 64, 64, 4, cluster_m=2, pingpong=True, spec={"epilogue": GATED}),
    _featured(192, 128, 64, 4, pingpong=True, layouts="cr", spec={"epilogue": BIAS, "batched": True}),
    _featured(128, 200, 64, 4, spec={"epilogue": RESIDUAL * _input("full", index=2), "out_dtype": "fp32"}),
    _featured(128, 72, 128, 4, spec={"epilogue": RESIDUAL * _input("full", index=2), "weights": INT4}),
    _featured(128, 256, 64, 4, cluster_m=2, stream_k=True, spec={"epilogue": RESIDUAL}),
    _featured(128, 160, 64, 5, stream_k=True, pingpong=True, swap=True, spec={"epilogue": STORING}),
    _featured(128, 128, 64, 5, stream_k=True, cluster_n=2, spec={"epilogue": GATED}),
    _featured(128, 256, 64, 4, stream_k=True, spec={"epilogue": BIAS, "weights": INT4}),
    _featured(64, 32, 256, 4, stream_k=True, spec={"epilogue": GATED, "weights": INT8}),
    _featured(128, 128, 128, 6, stream_k=True, spec={"epilogue": SCALED, **FP8}),
    _featured(128, 128, 128, 5, stream_k=True, spec={"block_scaled": True, **FP8}),
    _featured(256, 128, 128, 3, stream_k=True, spec={"sparse": True}),
    _featured(64, 200, 64, 3, split_k=8, spec={"weights": INT8}),
    _featured(128, 200, 128, 3, spec={"sparse": True, "epilogue": BIAS}),
    _featured(128, 104, 128, 5, swap=True, spec={"epilogue": SCALED, **FP8}),
    _featured(128, 136, 64, 4, spec={"epilogue": GATED, "weights": INT4}),
    _featured(128, 104, 64, 5, swap=True, spec={"epilogue": BY_SEQUENCE}),
    _featured(64, 16, 256, 5, split_k=2, scaled_sums=True, spec={"epilogue": BIAS, "weights": INT4}),
    _featured(128, 32, 256, 4, scaled_sums=True, spec={"epilogue": GATED, "weights": INT4}),
    _featured(
        64, 16, 128, 5, pingpong=True, scaled_sums=True, layouts="rr", spec={"weights": _format("fp8", "fp32", 64)}
    ),
]


def _with_prologue(prologue, *config, dtype="bf16", arch="sm90", **spec):
    return Kernel(GemmSpec(dtype, prologue=prologue, **spec), DecodeConfig(*config), arch)


ADD_AND_NORM = Prologue(adds_residual=True, eps=1e-5, weight="after_rounding")
FEATURE_KERNELS += [
    _with_prologue(ADD_AND_NORM, 16, 4, 8, 2, weights=INT4, epilogue=BIAS, parts=(7, 1, 1)),
    _with_prologue(ADD_AND_NORM, 32, 8, 8, 2, weights=_format("int4", "bf16", 32), epilogue=GATED),
    _with_prologue(Prologue(eps=1e-6, weight="plus_one"), 16, 8, 16, 2, dtype="fp16", epilogue=BY_SEQUENCE),
    _with_prologue(Prologue(True, 0.5, "before_rounding"), 8, 8, 8, 4, epilogue=GATED),
    _with_prologue(Prologue(True, 1e-5, quantizes=True), 16, 4, 4, 3, weights=_format("fp8", "bf16")),
    _with_prologue(Prologue(quantizes=True), 16, 8, 8, 4, weights=INT8, epilogue=BIAS),
    _with_prologue(ADD_AND_NORM, 16, 4, 8, 3, weights=_format("int8", "fp32", None, "point"), arch="sm80"),
    _with_prologue(ADD_AND_NORM, 16, 16, 8, 2, True, weights=INT4, epilogue=BIAS, parts=(7, 1, 1)),
    _featured(128, 128, 64, 5, stream_k=True, spec={"prologue": ADD_AND_NORM, "epilogue": GATED, "weights": INT4}),
    _featured(128, 256, 64, 4, dtype="fp16", spec={"prologue": Prologue(eps=1e-6, weight="plus_one")}),
]
