"""Prints the kernels and the bits of a few products. It runs as `python -m tests.gpu.repeating`, and times nothing."""

import hashlib
import json

import torch
from torch import nn

import cutlass_backend
from cutlass_backend.autotune import timer
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.spec import Problem
from tests.gpu.checks import assert_close_in_norm, bits

INT4_PROBLEM = Problem(16, 512, 3584)


def seeded_layer(problem):
    """A layer and its input, which are the same in every process."""
    torch.manual_seed(0)
    layer, x = nn.Linear(problem.k, problem.n).requires_grad_(False), torch.randn(problem.m, problem.k)
    return layer.to("cuda", torch.bfloat16), x.to("cuda", torch.bfloat16)


def int4_layer():
    layer, x = seeded_layer(INT4_PROBLEM)
    cutlass_backend.quantize_(layer, "int4")
    return layer, x


def outcome(function, x):
    function(x)
    out, ours = our_launches(lambda: function(x))
    return [ours, hashlib.sha256(str(bits(out).tolist()).encode()).hexdigest()]


def outcomes():
    found = {"pinned": outcome(*int4_layer())}
    torch.use_deterministic_algorithms(True)
    layer, x = seeded_layer(Problem(16, 384, 2048))
    symbolic = x.clone()
    torch._dynamo.mark_dynamic(symbolic, 0, min=2, max=16)
    ways = {
        "eager": (lambda x: cutlass_backend.linear(x, layer.weight, layer.bias), x),
        "static": (torch.compile(lambda x: layer(x), backend="cutlass"), x),
        "symbolic": (torch.compile(lambda x: layer(x), backend="cutlass"), symbolic),
    }
    for way, (function, given) in ways.items():
        found[way] = outcome(function, given)
        assert_close_in_norm(function(given), x.double() @ layer.weight.double().T + layer.bias.double())
    return found


if __name__ == "__main__":
    del timer.time_rounds
    print(json.dumps(outcomes()))
