"""Our kernels for quantised weights against cuBLAS on a dense one, beside what PyTorch offers for the same format."""

from collections import defaultdict
from functools import partial
from statistics import geometric_mean

import torch

from cutlass_backend.bench import kernels
from cutlass_backend.bench.harness import DEVICE, Case, compiled, median_us
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.runtime.quantized import unpack_int4
from cutlass_backend.spec import DType, GemmSpec, WeightFormat, WeightType
from cutlass_backend.spec.weights import INT4_GROUP_SIZE, usual_format
from cutlass_backend.tuning import timer

_COPY_BYTES = 2**30


def _run(codes: WeightType, options: Options) -> Report:
    weights, copy_rate = usual_format(codes, options.dtype), _copy_bytes_per_us(options)
    peer = "int4pack" if codes is WeightType.INT4 else "Inductor"
    columns = [*kernels.VARIANTS, peer, "of copy"]
    report = Report(f"{weights} against cuBLAS", ["M x N x K", "kernel", "cuBLAS us", "ours us", *columns])
    by_m: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    for problem, kernel in kernels.winners(GemmSpec(options.dtype, weights=weights), options):
        case = Case(problem, options, weights)
        entrants = kernels.with_cublas(kernel, case, Case(problem, options))
        us = median_us(entrants | (_peer(weights, case) if options.peers else {}), options)
        moved = sum(x.nbytes for x in (case.a, *case.weight)) + problem.m * problem.n * options.dtype.bytes
        ratios = kernels.speedups_in(us) | ({peer: us["cuBLAS"] / us["peer"]} if "peer" in us else {})
        ratios["of copy"] = moved / us["ours"] / copy_rate
        for name, ratio in ratios.items():
            by_m[problem.m][name].append(ratio)
        cells = (f"{ratios[name]:.3f}" if name in ratios else "" for name in columns)
        report.rows.append([str(problem), str(kernel.config), f"{us['cuBLAS']:.1f}", f"{us['ours']:.1f}", *cells])
        del entrants  # and their copies of the weights, before the tuner makes its own

    for m, each in by_m.items():
        means = ", ".join(f"{name} {geometric_mean(values):.3f}" for name, values in each.items())
        report.summary.append(f"Geometric means at M = {m}: {means}")
    report.summary.append(f"A copy reads and writes {copy_rate / 1e3:.0f} GB/s")
    return report


int4, int8, fp8 = (partial(_run, codes) for codes in (WeightType.INT4, WeightType.INT8, WeightType.FP8))


def _peer(weights: WeightFormat, case: Case) -> dict[str, timer.Entrant]:
    if weights.dtype is not WeightType.INT4:
        return case.enter({"peer": compiled(_cast_and_scale, "ATEN,TRITON")})
    (codes, scales, points), k = case.weight, case.a.shape[1]
    if weights.scale_dtype is not DType.BF16 or k % INT4_GROUP_SIZE or codes.shape[1] % 8:
        return {}  # `_weight_int4pack_mm` takes nothing else
    nibbles = (unpack_int4(codes.t(), k) + 8).to(torch.uint8)
    packed = torch._convert_weight_to_int4pack(nibbles[:, ::2] << 4 | nibbles[:, 1::2], 8)
    repacked = packed, torch.stack([scales, -points * scales], -1)
    return case.enter({"peer": lambda a, b, sides: torch._weight_int4pack_mm(a, b, INT4_GROUP_SIZE, sides)}, repacked)


def _cast_and_scale(a: torch.Tensor, b: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (a @ b.to(a.dtype)) * scales


def _copy_bytes_per_us(options: Options) -> float:
    """The faster of a memcpy and a pointwise kernel."""
    source = torch.randn(_COPY_BYTES // 4, device=DEVICE)
    out = torch.empty_like(source)
    us = median_us({"memcpy": (out.copy_, [[source]]), "kernel": (partial(torch.neg, out=out), [[source]])}, options)
    return 2 * _COPY_BYTES / min(us.values())
