"""Seeded random pointwise epilogues after a linear layer, written as a model would write them."""

import random

import torch
from torch.nn import functional

B, T, N, K = 2, 36, 80, 64
UNARY = [
    *(torch.relu, torch.sigmoid, torch.tanh, torch.erf, torch.exp, torch.neg, torch.abs, torch.square),
    *(functional.gelu, functional.silu, functional.leaky_relu, functional.hardswish, functional.relu6),
    lambda x: functional.gelu(x, approximate="tanh"),
    lambda x: x.clamp(-0.75, 1.5),
    lambda x: 1 - x,
    lambda x: x / 4 + 0.5,
    lambda x: x**3,
    lambda x: 2 / (x.abs() + 1),
    lambda x: (x.abs() + 0.5).rsqrt(),
    lambda x: (x * x + 1).log(),
    lambda x: x.abs() ** 0.5,
    lambda x: x * torch.sigmoid(1.702 * x),
    lambda x: (x.to(torch.promote_types(x.dtype, torch.float32)) * 1.25).to(x.dtype),
    lambda x: x.flatten(0, 1).neg().unflatten(0, (B, T)),
    lambda x: torch.where(x.isnan(), 0.25, x),
]
BINARY = [
    *(torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum),
    lambda x, y: torch.add(y, x, alpha=-0.5),
    lambda x, y: x / (1 + y.abs()),
    lambda x, y: x * (1 + y),
    lambda x, y: torch.where(x > y, x, y * 2),
    lambda x, y: torch.where((x >= 0.5) | (y < -0.5), y, x),
    lambda x, y: x * ((x <= 1.5) & ~(y == 0)),
    lambda x, y: torch.addcmul(y, x, y, value=0.5),
]
MASKED = [lambda x, mask: x.masked_fill(mask, -torch.inf), lambda x, mask: x * mask]


def random_epilogue(seed):
    """A function of `operands`. It returns its result, and for some seeds an intermediate too."""
    chance = random.Random(seed)
    kinds = chance.choices([UNARY, BINARY, MASKED], [5, 5, 1], k=chance.randint(2, 4))
    steps = [(kind, chance.choice(kind), chance.randrange(5)) for kind in kinds]
    kept = chance.randrange(3 * len(steps))

    def layer_and_epilogue(x, weight, bias, mask, *others):
        values = [functional.linear(x, weight, bias)]
        for kind, step, which in steps:
            extra = [] if kind is UNARY else [mask] if kind is MASKED else [[*others, values[0]][which]]
            values.append(step(values[-1], *extra))
        return values[-1], *values[:-1][kept : kept + 1]

    return layer_and_epilogue


def operands(device, dtype=torch.bfloat16):
    """The product is exact in `dtype`, so that no comparison hangs on a rounding. Some values are not finite."""
    generator = torch.Generator().manual_seed(0)

    def eighths(*size, most=16):
        return torch.randint(-most, most + 1, size, generator=generator) / 8

    x, weight, bias = eighths(B, T, K, most=1) * 2, eighths(N, K, most=1) * 8, eighths(N)
    scalar, row, column, full = torch.tensor(0.75), eighths(N), eighths(B, T, 1), eighths(B, T, N)
    bias[:3] = full[0, 0, 3:6] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    tensors = [x, weight, bias, eighths(B, T, N) > 1, scalar, row, column, full]
    return [each.to(device, dtype if each.is_floating_point() else None) for each in tensors]


def assert_like_float64(found, function, inputs, least_tolerance=0):
    exact = function(*(x.double() if x.is_floating_point() else x for x in inputs))
    for ours, theirs in zip(found, exact, strict=True):
        tolerance = max(torch.finfo(ours.dtype).eps, least_tolerance)
        torch.testing.assert_close(ours, theirs.to(ours.dtype), rtol=2 * tolerance, atol=tolerance / 8, equal_nan=True)


# These round nothing, so that eager and Inductor agree to the bit. `t` holds values that tie with the GEMM's.
EXACT = [
    lambda x, t: torch.nan_to_num(x),
    lambda x, t: x * 0.5,
    lambda x, t: torch.where(x.isinf(), 1.0, x),
    lambda x, t: x.masked_fill(x < t, -torch.inf),
    lambda x, t: torch.where(x == t, x, -x),
    lambda x, t: torch.where(x != t, 0.0, x),
    lambda x, t: torch.where(x > t, 2.0, x),
    lambda x, t: torch.where(x <= t, x, 3.0),
    lambda x, t: torch.where(x >= 2048, x, t),
]


def random_comparisons(seed):
    """A function of `tying_operands`, whose result shows whether its steps saw the GEMM's result as stored."""
    chance = random.Random(seed)
    steps = [(chance.choice(EXACT), chance.randrange(2)) for _ in range(chance.randint(1, 3))]
    steps += [(torch.sub, 0)] * chance.randrange(2)

    def layer_and_epilogue(x, weight, *ties):
        y = functional.linear(x, weight)
        for step, which in steps:
            y = step(y, ties[which])
        return y

    return layer_and_epilogue


def tying_operands(device, dtype):
    """Sums are exact in fp32 but not in `dtype`, and some overflow fp16. Then come the result and its row maxima."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randint(-40, 41, size, generator=generator).double() for size in ((B, T, K), (N, K)))
    x[0, 0], weight[0], weight[1] = 40, 40, -40
    stored = functional.linear(x, weight).to(dtype)
    return [each.to(device, dtype) for each in (x, weight, stored, stored.amax(-1, keepdim=True))]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def overflowing_layer(convert, device):
    """An fp16 layer in the format that `convert` gives it, and an input whose first row overflows."""
    layer = torch.nn.Linear(256, 128, dtype=torch.float16, device=device).requires_grad_(False)
    x = torch.randn(16, 256, dtype=torch.float16, device=device)
    layer.weight.uniform_(30, 40)
    x[0] = 40
    convert(layer)
    return layer, x


def widened(layer):
    return lambda x: torch.nan_to_num(layer(x)).float()


def assert_saw_fp16(out):
    """For the result of `widened`."""
    assert (out[0] == 65504).all()
    assert torch.equal(out, out.half().float())
