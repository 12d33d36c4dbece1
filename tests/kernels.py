"""Kernels that between them use every feature of the family. CI builds them, and the GPU suite runs them."""

from cutlass_backend import Epilogue, GemmSpec, Kernel, LeanConfig

ACC = Epilogue.acc()


def _kernel(config, dtype="bf16", layouts="rc", epilogue=ACC):
    a_layout, b_layout = ({"r": "row", "c": "column"}[letter] for letter in layouts)
    return Kernel(GemmSpec(dtype, a_layout=a_layout, b_layout=b_layout, epilogue=epilogue), config)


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
]
