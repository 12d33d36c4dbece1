"""Our kernels for 2:4 weights, beside cuSPARSELt; and with FP8 operands, against dense FP8."""

from functools import partial

import torch
from torch.nn import functional

from cutlass_backend.autotune import timer
from cutlass_backend.bench.compressed import against_dense
from cutlass_backend.bench.harness import DEVICE, Case, Matmul
from cutlass_backend.bench.report import Options, Report
from cutlass_backend.runtime.compressed import to_dense
from cutlass_backend.runtime.operands import TORCH_DTYPES
from cutlass_backend.spec import Epilogue, GemmSpec

_CUSPARSELT_UNIT = 16  # what it wants M, N and K to be multiples of


def run(options: Options) -> Report:
    spec = GemmSpec(options.dtype, sparse=True)
    return against_dense("2:4 weights", "2:4 against dense cuBLAS", spec, options, {"cuSPARSELt": _cusparselt})


def _run_fp8(is_fast: bool, options: Options) -> Report:
    scaled = Epilogue.acc() * Epilogue.input(0, "scalar", "fp32")
    spec = GemmSpec(options.dtype, epilogue=scaled, sparse=True, operands="fp8", fast_accumulation=is_fast)
    one, dtype = torch.ones(1, 1, device=DEVICE), TORCH_DTYPES[options.dtype]

    def cublas(a: torch.Tensor, b: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return torch._scaled_mm(a, b, one, scale, out_dtype=dtype, use_fast_accum=is_fast)

    title = f"FP8 2:4 against dense FP8 cuBLASLt, both with{'' if is_fast else 'out'} fast accumulation"
    return against_dense("FP8 2:4" + ", fast" * is_fast, title, spec, options, {}, cublas)


fp8, fp8_fast = partial(_run_fp8, False), partial(_run_fp8, True)


def _cusparselt(case: Case) -> dict[str, timer.Entrant]:
    """After its own search, for each layout of the output. A small M is padded beforehand, at no cost to it."""
    m, n, k, _ = case.problem
    if not torch.backends.cusparselt.is_available() or n % _CUSPARSELT_UNIT or k % _CUSPARSELT_UNIT:
        return {}
    compressed = torch._cslt_compress(to_dense(k, *case.weight).t().contiguous())
    padded = functional.pad(case.a, (0, 0, 0, -m % _CUSPARSELT_UNIT)).t()

    def searched(is_row_major: bool) -> Matmul:
        algorithm, split_k, mode, _ = torch._C._cusparselt.mm_search(compressed, padded, None, None, None, is_row_major)  # type: ignore[attr-defined, unused-ignore]

        def matmul(_a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
            out = torch._cslt_sparse_mm(
                b, padded, transpose_result=is_row_major, alg_id=algorithm, split_k=split_k, split_k_mode=mode
            )
            return (out if is_row_major else out.t())[:m]

        return matmul

    return case.enter({"row-major": searched(True), "column-major": searched(False)}, [compressed])
