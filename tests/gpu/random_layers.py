"""Seeded random products through `linear`, compressed layers and torch.compile. Each check takes any device."""

import random
import warnings

import torch
from torch import nn
from torch.nn import functional

import cutlass_backend
from cutlass_backend import CutlassBackendWarning
from cutlass_backend.runtime.device import our_launches
from cutlass_backend.weights.packed import PackedWeight
from tests.gpu.checks import ours_alone
from tests.gpu.placing import guarded_launches, placed, random_place
from tests.gpu.random_problems import random_extent

COMPRESSED_OPS = ["int4", "int8", "fp8", "sparse"]
_VECTOR, _GROUP = 8, 128


def assert_is_linear(out, x, weight, bias, where=""):
    """Each value may be rounded, and so may each term of its sum, as a dequantised weight is."""
    x, weight, bias = x.double(), weight.double(), bias.double()
    exact, size = functional.linear(x, weight, bias), functional.linear(x**2, weight**2, bias**2).sqrt()
    assert out.shape == exact.shape, where
    wrong = ~((out - exact).abs() <= torch.finfo(out.dtype).eps * (exact.abs() + 2 * size))
    assert not wrong.any(), f"{where}{int(wrong.sum())} wrong values, the first at {wrong.nonzero()[0].tolist()}"


def check_call(run, x, weight, bias, *, must_be_ours=True, seed=0):
    """`run` takes no arguments. Its first call may tune."""
    places = ", ".join(f"{list(t.shape)} by {t.stride()} from {t.storage_offset()}" for t in (x, weight, bias))
    where = f"seed {seed}, which is {places}: "
    with warnings.catch_warnings():
        if not must_be_ours:
            warnings.filterwarnings("ignore", ".*(computed by torch|ATen runs)", CutlassBackendWarning)
        run()
        with guarded_launches() as ours:
            out, profiled = our_launches(run) if x.is_cuda else (run(), ours)
    assert profiled == ours
    assert_is_linear(out, x, weight, bias, where)
    assert len(ours) == 1 or not must_be_ours, f"{where}our launches were {ours}"


def random_view(chance, *size, device, is_readable):
    """One that is not `is_readable` may have any offset, pitch and step, and may repeat one row."""
    x = torch.randn(size, dtype=torch.bfloat16, device=device)
    how = {"unit": _VECTOR} if is_readable else {"unit": chance.choice([1, 2, 4]), "steps": (1, 1, 1, 2)}
    view = placed(x, *random_place(x, chance, is_row_major=chance.random() < 0.6, **how))
    return view if is_readable or chance.random() < 0.9 else view[:1].expand(size)


def random_dense(seed, device, most):
    """An input, a weight and a bias, and whether every arch has a kernel that reads them where they are."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    m, n, k = (random_extent(chance, most) for _ in "mnk")
    odd = chance.choice([None, None, "x", "weight"])
    x, weight = (
        random_view(chance, rows, k, device=device, is_readable=name != odd) for name, rows in [("x", m), ("weight", n)]
    )
    return x, weight, random_view(chance, 1, n, device=device, is_readable=False)[0], odd is None


def check_eager_linear(seed, device="cuda", most=2048):
    *operands, is_readable = random_dense(seed, device, most)
    check_call(lambda: cutlass_backend.linear(*operands), *operands, must_be_ours=is_readable, seed=seed)


def check_compiled_linear(seed, device="cuda", most=2048):
    """Odd seeds take their views inside the graph."""
    *operands, is_readable = random_dense(seed, device, most)
    places = [(x.shape, x.stride(), x.storage_offset()) for x in operands]

    def linear(*inputs):
        if seed % 2:
            inputs = [memory.as_strided(*place) for memory, place in zip(inputs, places, strict=True)]
        return functional.linear(*inputs)

    inputs = [x.new_empty(0).set_(x.untyped_storage()) for x in operands] if seed % 2 else operands
    torch.compiler.reset()
    compiled = ours_alone(linear, dynamic=False)
    is_product = min(*operands[0].shape, *operands[1].shape) > 1  # or Inductor may make it pointwise
    check_call(lambda: compiled(*inputs), *operands, must_be_ours=is_readable and is_product, seed=seed)


def check_compressed_layer(op, seed, device="cuda", most=2048, *, is_compiled=False):
    """Activations that no kernel can read are copied, so every call is ours."""
    chance = random.Random(f"{op} {seed}")
    torch.manual_seed(seed)
    m, n, k = (random_extent(chance, most) for _ in "mnk")
    k += -k % chance.choice([1, _GROUP])
    layer = compressed(nn.Linear(k, n, dtype=torch.bfloat16, device=device), op)
    x = random_view(chance, m, k, device=device, is_readable=chance.random() < 0.3)
    if is_compiled:
        torch.compiler.reset()
    run = ours_alone(layer, dynamic=False) if is_compiled else layer
    check_call(lambda: run(x), x, exact_weight(layer), layer.bias, seed=seed)


def compressed(layer, op):
    if op == "sparse":
        cutlass_backend.sparsify_(layer, prune=True)
    elif op != "dense":
        cutlass_backend.quantize_(layer, op, -1 if layer.in_features % _GROUP else None)
    return layer.requires_grad_(False)


def exact_weight(layer):
    weight = layer.weight
    return weight.dequantize(torch.float64) if isinstance(weight, PackedWeight) else weight.to_dense().double()
