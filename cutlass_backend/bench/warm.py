"""`bench --warm`: compiles for several sections in parallel, so that the timed run mostly waits for the GPU.

Processes that share a GPU get wrong timings, so the children share only built kernels, and no autotuning results.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

from cutlass_backend import settings
from cutlass_backend.bench import aten, diffusion
from cutlass_backend.bench.fusion import COMPARISONS, Comparison
from cutlass_backend.bench.harness import DEVICE, Candidates
from cutlass_backend.bench.processes import output_of
from cutlass_backend.bench.report import Options
from cutlass_backend.errors import CutlassBackendError
from cutlass_backend.jit import cache
from cutlass_backend.jit.inventory import KERNELS
from cutlass_backend.kernels import registry
from cutlass_backend.runtime.device import index_of
from cutlass_backend.spec import DType, Problem

_JOBS_IN_A_CHILD = "4"
_ROWS: dict[str, Callable[[Options], Sequence[Comparison | diffusion.Batch]]] = {
    **COMPARISONS,
    "diffusion": diffusion.batches,
}
_CANDIDATES: dict[str, Callable[[Options], Candidates[Any]]] = {
    "scaled-mm": aten.scaled_mm_candidates,
    "bmm": aten.bmm_candidates,
}


def warm(sections: Sequence[str], options: Options) -> None:
    kernels, rows = [], []
    for section in dict.fromkeys(sections):
        if section in _ROWS:
            rows += [(section, index) for index in range(len(_ROWS[section](options)))]
        if section in _CANDIDATES:
            kernels += [kernel for choices in _CANDIDATES[section](options).values() for kernel in choices]
    options.announce(f"compiling {len(rows)} comparisons, and building {len(set(kernels))} more kernels")
    with ThreadPoolExecutor(settings.build_jobs()) as pool:
        children: list[Future[Any]] = [pool.submit(_in_child, *row, options) for row in rows]
        for job in [*registry.start_builds(kernels).values(), *children]:
            try:
                job.result()
            except CutlassBackendError as error:  # the timed run does without, or meets it again and reports it
                options.announce(f"not warmed: {str(error).strip().splitlines()[-1]}")


def _in_child(section: str, index: int, options: Options) -> None:
    cache.check_writable(KERNELS)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as private:
        Path(private, KERNELS).symlink_to(settings.cache_dir() / KERNELS)
        variables = {
            settings.cache_dir.variable: private,
            settings.build_jobs.variable: _JOBS_IN_A_CHILD,
            settings.worker.variable: "0",  # a child may crash, and its validation results are thrown away
            "TORCHINDUCTOR_CACHE_DIR": os.path.join(private, "inductor"),
            "TORCHINDUCTOR_COMPILE_THREADS": _JOBS_IN_A_CHILD,
            "TRITON_CACHE_DIR": triton_cache_dir(index_of(DEVICE)),
        }
        output_of(
            [sys.executable, "-m", __name__, json.dumps([section, index, options.problems, options.dtype])], variables
        )


@torch.no_grad()
def compile_row(section: str, index: int, problems: Sequence[Sequence[int]], dtype: str) -> None:
    options = Options([Problem(*sizes) for sizes in problems], DType(dtype), rounds=0, announce=print)
    for _, implementation, x, rest in _ROWS[section](options)[index].prepared(options):
        implementation.run(x, *rest)


if __name__ == "__main__":
    compile_row(*json.loads(sys.argv[1]))
