"""Picks the few configs to build: those that the cost model likes, and that differ from each other."""

from functools import lru_cache

from cutlass_backend.kernels.kernel import Config
from cutlass_backend.kernels.stock.sm90 import cost, space
from cutlass_backend.kernels.stock_sm90_config import StockSm90Config
from cutlass_backend.spec import GemmSpec, Gpu, Problem


def candidates(spec: GemmSpec, problem: Problem, gpu: Gpu, count: int) -> list[Config]:
    times = {x: cost.estimate_us(spec, x, problem, gpu) for x in _space(spec) if _is_useful(x, problem, gpu)}
    chosen: list[StockSm90Config] = []
    for _ in range(min(count, len(times))):
        chosen.append(min(times, key=times.__getitem__))
        times = {x: time * _handicap(x, chosen[-1]) for x, time in times.items() if x != chosen[-1]}
    return list(chosen)


def suits(spec: GemmSpec, config: Config, _problem: Problem, _gpu: Gpu) -> bool:
    """Every config takes every size that `check_problem` does."""
    return isinstance(config, StockSm90Config) and not space.config_obstacle(spec, config)


@lru_cache(maxsize=64)
def _space(spec: GemmSpec) -> tuple[StockSm90Config, ...]:
    return tuple(space.configs(spec))


def _is_useful(config: StockSm90Config, problem: Problem, gpu: Gpu) -> bool:
    """Rules out features that would have nothing to work on."""
    (rows, cols), along_m = config.output_tile, config.cluster_n if config.swap else config.cluster_m
    along_n = config.cluster_size // along_m
    return not (
        (along_m > 1 and problem.m <= rows)
        or (along_n > 1 and problem.n <= cols)
        # TMA is slow to pad a tile that is mostly past M. A swapped one can be as narrow as M, unless CTAs share it.
        or (problem.m < rows and (along_n > 1 or not config.swap))
        or (config.stream_k and not cost.work(config, problem, gpu).is_streamed)
    )


def _handicap(one: StockSm90Config, other: StockSm90Config) -> float:
    """For resembling a config that was already chosen, since the model errs alike on both."""
    if (one.pingpong, one.stream_k) != (other.pingpong, other.stream_k):
        return 1
    return 1.3 if sorted(one.output_tile) == sorted(other.output_tile) else 1.05
