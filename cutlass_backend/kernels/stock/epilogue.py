"""What a stock kernel's epilogue computes."""

from dataclasses import replace

from cutlass_backend.errors import UnsupportedError
from cutlass_backend.spec import Accumulator, Broadcast, Epilogue, GemmSpec, Input, WeightFormat, Zeros
from cutlass_backend.spec.epilogue import substitute


def check_scales(weights: WeightFormat) -> None:
    if weights.group_size or weights.zeros is not Zeros.NONE:
        raise UnsupportedError("stock kernels take one scale for each channel, and no zeros")


def with_scales(spec: GemmSpec) -> Epilogue:
    """The spec's, with a weight's scales as one more input. They come first, as they do among the operands."""
    if not (spec.weights and spec.weights.scale_dtype):
        return spec.epilogue
    scaled = Epilogue.acc() * Input(0, Broadcast.ROW, spec.weights.scale_dtype)

    def rewritten(node: Epilogue) -> Epilogue:
        if isinstance(node, Input):
            return replace(node, index=node.index + 1)
        return scaled if isinstance(node, Accumulator) else node

    return substitute(spec.epilogue, rewritten)
