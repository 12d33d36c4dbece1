"""`demo`."""

import click

from cutlass_backend import settings
from cutlass_backend.bench.shapes import DEMO_LINEARS, DEMO_TOKENS, DEMO_WIDTH
from cutlass_backend.cli.display import progress, show_table
from cutlass_backend.cli.gpu import require_gpu
from cutlass_backend.errors import LaunchError, UnsupportedError
from cutlass_backend.kernels import Kernel, registry
from cutlass_backend.spec import DType, Epilogue, GemmSpec, Gpu

_STORED = Epilogue.acc().apply("to_bf16")
_EPILOGUES = {
    "qkv": Epilogue.acc(),
    "out": Epilogue.acc(),  # Inductor folds its residual into the next norm
    "up": _STORED.apply("gelu"),
    "down": _STORED + Epilogue.input(0, "full", DType.BF16),
}


@click.command()
def demo() -> None:
    """Compile a transformer block, and show each GEMM's race.

    Without a GPU, build the kernels for Hopper and run nothing.
    """
    click.echo(f"A transformer block of width {DEMO_WIDTH}, on {DEMO_TOKENS} tokens, in bf16.")
    try:
        click.echo(f"GPU: {require_gpu()}")
    except UnsupportedError as reason:
        _build_only()
        click.echo(f"\nNothing was run: {reason}.")
    else:
        _run()


def block_kernels(gpu: Gpu) -> dict[str, list[Kernel]]:
    specs = {name: GemmSpec(DType.BF16, epilogue=epilogue) for name, epilogue in _EPILOGUES.items()}
    return {name: registry.candidates(specs[name], problem, gpu) for name, problem in DEMO_LINEARS.items()}


def _build(gpu: Gpu) -> dict[str, list[Kernel]]:
    layers = block_kernels(gpu)
    builds = registry.start_builds(kernel for kernels in layers.values() for kernel in kernels)
    with progress() as announce:
        for done, (kernel, library) in enumerate(builds.items()):
            announce(f"building {done + 1} of {len(builds)}: {kernel.name}")
            library.result()
    return layers


def _build_only() -> None:
    for name, kernels in _build(Gpu()).items():
        rows = [[kernel.name, registry.build(kernel).parent.name] for kernel in kernels]
        show_table(f"{name}, {DEMO_LINEARS[name]}", ["candidate", "cache entry"], rows)
    click.echo(f"\nEvery candidate was rendered and built; sources and libraries are under {settings.cache_dir()}.")


def _is_cublas(choice: str) -> bool:
    """Ours are the fused kernels, and "plugin_unfused"."""
    return "plugin_" not in choice


def _run() -> None:
    from cutlass_backend.bench import block, harness
    from cutlass_backend.runtime.device import gpu_of

    _build(gpu_of(harness.DEVICE))
    with progress() as announce:
        announce("compiling the block, and timing the candidates")
        outcome = block.compile_and_check()

    for name, problem in DEMO_LINEARS.items():
        if problem not in outcome.races:
            raise LaunchError(f"our kernels did not compete for {name}; CUTLASS_BACKEND_VERBOSE=1 shows why")
        race = sorted(outcome.races[problem].items(), key=lambda row: row[1])
        cublas_us = min(us for choice, us in race if _is_cublas(choice))
        rows = [
            [f"{choice} (cuBLAS)" if _is_cublas(choice) else choice, f"{us:.2f}", f"{cublas_us / us:.2f}x"]
            for choice, us in race
        ]
        show_table(f"{name}, {problem}", ["candidate", "us", "speed-up"], rows)
        click.echo(f" Winner: {rows[0][0]}, at {rows[0][2]} the speed of cuBLAS")
    click.echo(
        f"\nThe block matches eager: its error against float64 is {outcome.our_error:.1e}, "
        f"and eager's is {outcome.eager_error:.1e}.\n"
        f"The profiler saw our kernels on {len(outcome.launches)} of its {len(DEMO_LINEARS)} GEMMs."
    )
