"""What the package supports, read from its own lists, so that a new op, function or arch is tested at once."""

from contextlib import suppress
from itertools import cycle, product
from math import prod

from cutlass_backend.errors import SpecError, UnsupportedError
from cutlass_backend.kernels import Kernel, LeanConfig, registry
from cutlass_backend.runtime.operands import size_of
from cutlass_backend.spec import (
    Arch,
    Broadcast,
    Call,
    DType,
    Epilogue,
    Family,
    GemmSpec,
    Gpu,
    Problem,
    SpecialType,
    WeightFormat,
    WeightType,
    Zeros,
)
from cutlass_backend.spec.functions import FUNCTIONS
from cutlass_backend.spec.ops import OPS, usual_spec
from cutlass_backend.spec.tensors import output_of, stores_in, tensors_of

ACC = Epilogue.acc()
RAGGED, ALIGNED = Problem(77, 200, 1001), Problem(77, 224, 1152)


def fitted(spec, problem):
    """The nearest problem that suits the spec's parts, batches and groups, and any prologue."""
    problem = problem._replace(k=problem.k + -problem.k % 8) if spec.prologue else problem
    batches = 3 if spec.batched else 5 if spec.has_offsets else 1
    return problem._replace(n=problem.n + -problem.n % sum(spec.parts or [1]), batches=batches)


def written_values(spec, problem):
    return sum(prod(size_of(x)) for x in [output_of(spec, problem), *stores_in(spec, tensors_of(spec, problem))])


def _top_kernels(specs, archs=(Arch.SM90,), family=Family.LEAN, problem=RAGGED):
    kernels = []
    for spec, arch in product(specs, archs):
        with suppress(UnsupportedError):
            kernels.append(registry.candidates(spec, fitted(spec, problem), Gpu.typical(arch), family=family)[0])
    return kernels


def _op_specs(arch, family):
    for op, activations in product(OPS, [None, *WeightType]):
        with suppress(UnsupportedError):
            yield usual_spec(op, DType.BF16, bias=True, activations=activations, target=(arch, family))


def op_kernels(family, problem):
    """One for each op and arch that the family has."""
    return [kernel for arch in Arch for kernel in _top_kernels(_op_specs(arch, family), [arch], family, problem)]


def _weight_formats():
    kinds = zip(product(WeightType, Zeros, [None, 32]), cycle(DType), strict=False)
    for (codes, zeros, group_size), scale_dtype in kinds:
        with suppress(SpecError):
            yield WeightFormat(codes, scale_dtype=scale_dtype, group_size=group_size, zeros=zeros)


def _epilogues():
    """Each function, and each broadcast and type of input. Some hide the accumulator, so it is added again."""
    inputs = zip(cycle(Broadcast), cycle([*DType, SpecialType.BOOL, DType.BF16]), strict=False)
    for function, (arity, *_) in FUNCTIONS.items():
        operands = [Epilogue.input(index, *next(inputs)) for index in range(arity)]
        yield Call(function, (ACC * 0.125 + operands[0], *operands[1:])) + ACC * 2**-5


def _forms():
    """Each type of operand and result, and each way to have more matrices with each kind of weight."""
    yield GemmSpec("fp32", tf32=True)
    yield GemmSpec("fp32", operands="int8", out_dtype=SpecialType.INT32)
    yield from (GemmSpec("fp16", out_dtype=dtype) for dtype in DType)
    yield from (GemmSpec("fp32", operands="fp8", e5m2=name) for name in "ab")
    biased = ACC + Epilogue.input(0, "row", "fp32")
    stored = [biased.store(0, dtype).apply("relu") for dtype in DType]
    forms = [{"epilogue": biased * Epilogue.acc(1)}, {"parts": (2, 1, 1)}, {"batched": True}]
    for op, epilogue in zip(["dense", "int4", "sparse"], stored, strict=True):
        for form in [*forms, {"epilogue": epilogue}]:
            with suppress(SpecError):
                yield usual_spec(op, DType.BF16, bias=False).replace(**{"epilogue": biased, **form})


OP_KERNELS = _top_kernels([usual_spec(op, DType.BF16, bias=True) for op in OPS], Arch)
SUPPORTED = [
    *OP_KERNELS,
    *_top_kernels(GemmSpec("fp16", weights=weights) for weights in _weight_formats()),
    *(Kernel(GemmSpec("bf16", epilogue=epilogue), LeanConfig(64, 64, 64, 4)) for epilogue in _epilogues()),
    *_top_kernels(GemmSpec("bf16", sparse=sparse, operands=each) for each in WeightType for sparse in (False, True)),
    *_top_kernels(_forms()),
]
