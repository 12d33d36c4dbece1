"""Seeded random epilogues, over every function, broadcast and type of input."""

import random
from math import inf

from cutlass_backend.kernels import DecodeConfig, Kernel, registry
from cutlass_backend.kernels.sm90.wgmma import WgmmaConfig
from cutlass_backend.spec import (
    Accumulator,
    Broadcast,
    Constant,
    DType,
    Epilogue,
    GemmSpec,
    Gpu,
    Problem,
    SpecialType,
    WeightFormat,
)
from cutlass_backend.spec.epilogue import MAX_STORES
from cutlass_backend.spec.functions import FUNCTIONS

_CONSTANTS = [0, 0.5, -1.5, 2, 0.1, -0.03, 7, inf, -inf]
_COMPARISONS = ["lt", "le", "eq", "ne"]
_MOST_INPUTS = 4
_INT4 = WeightFormat("int4", scale_dtype="bf16", group_size=128)
KINDS = {"dense": {}, "mixed": {"weights": _INT4}, "decode": {"weights": _INT4}, "sparse": {"sparse": True}}


def random_epilogue(seed, *, gated=False, stores=False, calls=5):
    """Seeds take turns at `FUNCTIONS`, so that as many in a row use all of them. Results may be used twice."""
    chance = random.Random(seed)
    types = [*DType, SpecialType.BOOL]
    inputs, earlier = [], [Accumulator()]

    def other():
        kind = chance.choice(["constant", "input", "input", "earlier"])
        if kind == "input" and len(inputs) < _MOST_INPUTS:
            inputs.append(Epilogue.input(len(inputs), chance.choice(list(Broadcast)), chance.choice(types)))
            return inputs[-1]
        return Constant(float(chance.choice(_CONSTANTS))) if kind == "constant" else chance.choice(earlier)

    functions = [list(FUNCTIONS)[seed % len(FUNCTIONS)], *chance.choices(list(FUNCTIONS), k=calls - 1)]
    chance.shuffle(functions)
    stored = sorted(chance.sample(range(calls), chance.randint(1, MAX_STORES))) if stores else []
    value = Accumulator() * chance.choice([1, 0.25, 0.03])
    for step, function in enumerate(functions):
        operands = [value, *(other() for _ in range(FUNCTIONS[function].arity - 1))]
        chance.shuffle(operands)
        if function == "where" and chance.random() < 0.7:
            operands[0] = operands[0].apply(chance.choice(_COMPARISONS), other())
        value = operands[0].apply(function, *operands[1:])
        if step in stored:
            value = value.store(stored.index(step), chance.choice(list(DType)))
        if function in _COMPARISONS:  # or little of the sum would be left
            value = value * chance.choice(earlier) + earlier[-1]
        earlier.append(value)
    return value * Epilogue.acc(1) if gated else value


def random_kernel(seed):
    """Seeds take turns at `KINDS` too."""
    chance, kind = random.Random(seed), list(KINDS)[seed % len(KINDS)]
    epilogue = random_epilogue(seed, gated=kind != "sparse" and chance.random() < 0.3, stores=chance.random() < 0.4)
    spec = GemmSpec("bf16", epilogue=epilogue, out_dtype=chance.choice(list(DType)), **KINDS[kind])
    if kind == "decode":
        return Kernel(spec, DecodeConfig(16, 8, 8, 2))
    ranked = registry.candidates(spec, Problem(chance.choice([48, 2048]), 2048, 1024), Gpu())
    return next(kernel for kernel in ranked if isinstance(kernel.config, WgmmaConfig))
