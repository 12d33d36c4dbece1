"""What the cost models expect of a grouped GEMM's routing, which only the device knows."""

from functools import lru_cache
from math import sqrt
from statistics import NormalDist

from cutlass_backend.spec import Problem

_SKEW = 0.1  # the deviation of a group's popularity, beyond chance, as a share of the mean
_MANY_TILES = 8  # in a group; its last one is then half full on average


def active_groups(problem: Problem) -> float:
    """How many groups have any rows."""
    return problem.batches * (1 - (1 - 1 / problem.batches) ** problem.m)


@lru_cache(maxsize=4096)
def token_tiles(problem: Problem, tokens: int) -> float:
    """How many tiles of this many rows cover every group."""
    mean = problem.m / problem.batches
    if mean > _MANY_TILES * tokens:
        return problem.batches * (mean / tokens + 0.5)
    rows = NormalDist(mean, sqrt(mean + (_SKEW * mean) ** 2))
    further = sum(
        1 - rows.cdf(count * tokens + 0.5) for count in range(1, 2 * _MANY_TILES) if count * tokens < problem.m
    )
    return active_groups(problem) + problem.batches * further


def many_rows(problem: Problem) -> float:
    """A number of rows that few groups exceed."""
    mean = problem.m / problem.batches
    return min(problem.m, 1.5 * mean + 4 * sqrt(mean))
