"""Our kernels for quantised weights, beside what PyTorch offers for the same format."""

from functools import partial

import torch

from cutlass_backend.autotune import timer
from cutlass_backend.bench.compressed import against_dense
from cutlass_backend.bench.harness import Case, compiled
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.runtime.compressed import unpack_int4
from cutlass_backend.spec import GemmSpec, WeightType
from cutlass_backend.spec.formats import INT4_GROUP_SIZE, usual_format


def _run(codes: WeightType, options: Options) -> Report:
    spec = GemmSpec(options.dtype, weights=usual_format(codes, options.dtype))
    name, peer = ("int4pack", _int4pack) if codes is WeightType.INT4 else ("Inductor", _inductor)
    return against_dense(f"{codes} weights", f"{spec.weights} against cuBLAS", spec, options, {name: peer})


int4, int8, fp8 = (partial(_run, codes) for codes in (WeightType.INT4, WeightType.INT8, WeightType.FP8))


def _int4pack(case: Case) -> dict[str, timer.Entrant]:
    (codes, scales, points), (_, n, k, _) = case.weight, case.problem
    if scales.dtype != torch.bfloat16 or k % INT4_GROUP_SIZE or n % 8:
        return {}
    nibbles = (unpack_int4(codes.t(), k) + 8).to(torch.uint8)
    packed = torch._convert_weight_to_int4pack(nibbles[:, ::2] << 4 | nibbles[:, 1::2], 8)
    repacked = packed, torch.stack([scales, -points * scales], -1)
    return case.enter(
        {"int4pack": lambda a, b, sides: torch._weight_int4pack_mm(a, b, INT4_GROUP_SIZE, sides)}, repacked
    )


def _inductor(case: Case) -> dict[str, timer.Entrant]:
    return case.enter({"max-autotune": compiled(_cast_and_scale, "ATEN,TRITON")})


def _cast_and_scale(a: torch.Tensor, b: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (a @ b.to(a.dtype)) * scales
