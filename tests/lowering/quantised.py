"""The ways in which people write a GEMM with an 8-bit weight, and the spec that each should become."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.functional import linear

from cutlass_backend import Epilogue, GemmSpec, WeightFormat

B, M, N, K, GROUP = 2, 5, 48, 128, 32
BF16, FP16, FP32, INT8, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.int8, torch.float8_e4m3fn

# An operand is its dtype, then its size.
X, X3 = (BF16, M, K), (BF16, B, M, K)
W, W_KN = (INT8, N, K), (INT8, K, N)
VECTOR = (BF16, N)
ACC, ROW = Epilogue.acc(), Epilogue.input(0, "row", "bf16")
STORED = ACC.apply("to_bf16")


class Form(NamedTuple):
    function: Callable
    operands: list[tuple]
    spec: GemmSpec
    is_whole: bool = True  # whether our kernel is all that the graph needs


def spec(codes="int8", scales=None, group=None, layout="column", bias=None, broadcast="row", dtype="bf16", **more):
    epilogue = ACC + Epilogue.input(0, broadcast, bias) if bias else ACC
    weights = WeightFormat(codes, scale_dtype=scales, group_size=group)
    return GemmSpec(dtype, b_layout=layout, weights=weights, **{"epilogue": epilogue, **more})


def gpt_fast(x, w, scales):
    return linear(x, w.to(dtype=x.dtype)) * scales


def scaled_before(x, w, scales, bias):
    return linear(x, w.to(x.dtype) * scales[:, None], bias)


def torchao_int8(x, w, scales, bias):
    y = torch.mm(x.reshape(-1, x.shape[-1]), w.t().to(x.dtype))
    y = (y * scales.to(y.dtype).flatten()).reshape(*x.shape[:-1], w.shape[0])
    y += bias
    return y.to(x.dtype)


def int8pack(x, w, scales):
    return torch._weight_int8pack_mm(x, w, scales)


def grouped(x, w, scales):
    return x @ (w.to(x.dtype).view(-1, GROUP, N) * scales[:, None]).view(K, N)


def with_its_unscaled_product(x, w, scales):
    y = linear(x, w.to(x.dtype))
    return torch.stack([y * scales, y])


FORMS = {
    "cast": Form(lambda x, w: x @ w.to(x.dtype), [X, W_KN], spec(layout="row")),
    "cast, fp8": Form(lambda x, w: linear(x, w.to(x.dtype)), [X3, (FP8, N, K)], spec("fp8")),
    "cast, fp8 stored as bytes": Form(
        lambda x, w: linear(x, w.view(FP8).to(x.dtype)), [X, (torch.uint8, N, K)], spec("fp8")
    ),
    "cast, bias": Form(lambda x, w, c: linear(x, w.to(x.dtype), c), [X3, W, VECTOR], spec(bias="bf16")),
    "cast, residual in addmm": Form(
        lambda x, w, c: torch.addmm(c, x, w.to(x.dtype)),
        [X, W_KN, (BF16, M, N)],
        spec(layout="row", bias="bf16", broadcast="full"),
    ),
    "gpt-fast": Form(gpt_fast, [X3, W, VECTOR], spec(scales="bf16")),
    "gpt-fast, one row": Form(gpt_fast, [(BF16, 1, 1, K), W, VECTOR], spec(scales="bf16")),
    "gpt-fast, last tokens": Form(lambda x, *w: gpt_fast(x[:, -1:], *w), [X3, W, VECTOR], spec(scales="bf16")),
    "gpt-fast, fp16": Form(gpt_fast, [(FP16, M, K), W, (FP16, N)], spec(scales="fp16", dtype="fp16")),
    "torchao": Form(torchao_int8, [X3, W, (FP32, N, 1), VECTOR], spec(scales="fp32", bias="bf16")),
    "after, in fp32 and back": Form(
        lambda x, w, s, c: (c + s * linear(x, w.to(x.dtype)).float()).to(x.dtype),
        [X3, W, (FP32, N), (FP32, N)],
        spec(scales="fp32", bias="fp32"),
    ),
    "after, one scale": Form(gpt_fast, [X, (FP8, N, K), (FP32,)], spec("fp8", "fp32")),
    "before": Form(scaled_before, [X3, W, VECTOR, VECTOR], spec(scales="bf16", bias="bf16")),
    "before, by promotion": Form(lambda x, w, s: x @ (s * w), [X, W_KN, VECTOR], spec(scales="bf16", layout="row")),
    "before, in fp32": Form(
        lambda x, w, s: linear(x, (w.float() * s).to(x.dtype)), [X, (FP8, N, K), (FP32, N, 1)], spec("fp8", "fp32")
    ),
    "grouped": Form(grouped, [X, W_KN, (BF16, K // GROUP, N)], spec(scales="bf16", group=GROUP, layout="row")),
    "grouped, repeated": Form(
        lambda x, w, s: linear(x, w.to(x.dtype) * s.repeat_interleave(GROUP, 0).T),
        [X, W, (BF16, K // GROUP, N)],
        spec(scales="bf16", group=GROUP),
    ),
    "int8pack": Form(int8pack, [X, W, VECTOR], spec(scales="bf16")),
    "int8pack, bias": Form(
        lambda x, w, s, c: int8pack(x, w, s) + c, [X, W, VECTOR, VECTOR], spec(scales="bf16", bias="bf16")
    ),
    "promoted to fp32": Form(
        gpt_fast, [X, W, (FP32, N)], spec(epilogue=STORED * Epilogue.input(0, "row", "fp32"), out_dtype="fp32")
    ),
    "scales cast to bool": Form(
        lambda x, w, s: gpt_fast(x, w, s.bool()), [X, W, VECTOR], spec(epilogue=STORED * ROW.apply("ne", 0))
    ),
    "scaled by token": Form(
        gpt_fast, [(BF16, N, K), W, (BF16, N, 1)], spec(epilogue=STORED * Epilogue.input(0, "column", "bf16"))
    ),
    "scaled by a number": Form(lambda x, w: gpt_fast(x, w, 0.5), [X, W], spec(epilogue=STORED * 0.5)),
    "scaled twice": Form(
        lambda x, w, s: gpt_fast(x, w, s) * s, [X, W, VECTOR], spec(scales="bf16", epilogue=STORED * ROW)
    ),
    "bias, then scale": Form(
        lambda x, w, s, c: linear(x, w.to(x.dtype), c) * s,
        [X, W, VECTOR, VECTOR],
        spec(epilogue=(ACC + ROW).apply("to_bf16") * Epilogue.input(1, "row", "bf16")),
    ),
    "bias with alpha": Form(
        lambda x, w, c: linear(x, w.to(x.dtype)).add(c, alpha=2), [X, W, VECTOR], spec(epilogue=STORED + ROW * 2)
    ),
    # In the rest, some of the work is not ours.
    "grouped, scales transposed": Form(
        lambda x, w, s: linear(x, w.to(x.dtype) * s.repeat_interleave(GROUP, 1)),
        [X, W, (BF16, N, K // GROUP)],
        spec(scales="bf16", group=GROUP),
        False,
    ),
    "scales rounded": Form(
        lambda x, w, s: gpt_fast(x, w, s.long().to(s.dtype)), [X, W, VECTOR], spec(epilogue=STORED * ROW), False
    ),
    "product used twice": Form(
        with_its_unscaled_product, [X, W, VECTOR], spec(epilogue=STORED.store(0, "bf16") * ROW), False
    ),
    "codes computed": Form(lambda x, w, s: gpt_fast(x, w >> 1, s), [X, W, VECTOR], spec(scales="bf16"), False),
    "odd K": Form(lambda x, w: x @ w.to(x.dtype), [(BF16, M, 50), (INT8, 50, N)], spec(layout="row"), False),
}
