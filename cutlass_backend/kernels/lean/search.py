"""Picks the few configs to build: those that the cost model likes, and that differ from each other."""

from functools import lru_cache
from math import ceil

from cutlass_backend.kernels.ampere_config import AmpereConfig
from cutlass_backend.kernels.config import LeanConfig
from cutlass_backend.kernels.decode_config import DecodeConfig
from cutlass_backend.kernels.kernel import Config, config_kind, takes_decode_configs
from cutlass_backend.kernels.lean import (
    ampere_cost,
    ampere_space,
    cost,
    mixed_cost,
    mixed_space,
    space,
    sparse_cost,
    sparse_space,
    support,
)
from cutlass_backend.kernels.lean.epilogue_cost import EpilogueCost
from cutlass_backend.kernels.lean.waves import grid
from cutlass_backend.kernels.mixed_config import MixedConfig
from cutlass_backend.kernels.sparse_config import SparseConfig
from cutlass_backend.spec import Arch, GemmSpec, Gpu, Problem

_SHORTLIST = 8  # times the number wanted
_MMA_TOKENS = 8  # the columns of one mma.sync
_MEMORY_BOUND_TOKENS = 64
_RIVAL_MARGIN = 1.5  # how far the cost models of two kinds of kernel may disagree, where neither was fitted


def candidates(spec: GemmSpec, problem: Problem, gpu: Gpu, count: int) -> list[Config]:
    return list(_search(spec, problem, gpu, count))


def estimate_us(spec: GemmSpec, config: Config, problem: Problem, gpu: Gpu) -> float:
    if isinstance(config, DecodeConfig):
        both = problem._replace(k=problem.k * (1 + spec.gated))  # its warps divide a second weight as they divide K
        if spec.weights:
            return mixed_cost.decode_us(config, spec.weights, both, gpu)
        return cost.decode_us(config, both, gpu)
    if isinstance(config, AmpereConfig):
        return ampere_cost.async_us(spec, config, problem, gpu)
    assert isinstance(config, LeanConfig)
    return _wgmma_us(config, _side_by_side(spec, problem), gpu, _epilogue_cost(spec, config))


def _epilogue_cost(spec: GemmSpec, config: LeanConfig) -> EpilogueCost:
    return EpilogueCost.of(spec, support.delivered_input(spec, config) is not None)


def _wgmma_us(config: LeanConfig, problem: Problem, gpu: Gpu, epilogue: EpilogueCost) -> float:
    if isinstance(config, MixedConfig):
        plain_us = mixed_cost.wgmma_us(config, problem, gpu)
    elif isinstance(config, SparseConfig):
        plain_us = sparse_cost.sparse_us(config, problem, gpu)
    else:
        plain_us = cost.dense_us(config, problem, gpu)
    return plain_us + epilogue.extra_us(config, grid(config, problem, gpu).waves, plain_us)


def _side_by_side(spec: GemmSpec, problem: Problem) -> Problem:
    """A gated GEMM has the tiles of one whose weights are joined along N."""
    return problem._replace(n=2 * problem.n) if spec.gated else problem


@lru_cache(maxsize=1024)
def _search(spec: GemmSpec, problem: Problem, gpu: Gpu, count: int) -> tuple[Config, ...]:
    ranked = sorted(
        (
            (estimate_us(spec, config, problem, gpu), config)
            for config in _space(spec, gpu)
            if _suits(spec, config, problem, gpu)
        ),
        key=lambda pair: pair[0],
    )
    scores: dict[Config, float] = {}
    for estimate, config in ranked:
        if len(scores) < _SHORTLIST * count and not support.config_obstacle(spec, config, gpu.arch):
            scores[config] = estimate

    chosen: list[Config] = []
    is_fitted = not EpilogueCost.of(spec).cycles_per_accumulator
    while scores and len(chosen) < count:
        chosen.append(min(scores, key=scores.__getitem__))
        del scores[chosen[-1]]
        scores = {config: score * (1 + _likeness(config, chosen[-1], is_fitted)) for config, score in scores.items()}
    if gpu.arch is Arch.SM80 and len(chosen) > 1 and (rival := _missing_kind(ranked, chosen)):
        chosen[-1] = rival
    return tuple(chosen)


def _missing_kind(ranked: list[tuple[float, Config]], chosen: list[Config]) -> Config | None:
    """The best config of a kind of kernel that was not chosen, if it might still win."""
    kinds, limit = {type(config) for config in chosen}, ranked[0][0] * _RIVAL_MARGIN
    return next((config for estimate, config in ranked if estimate <= limit and type(config) not in kinds), None)


def _space(spec: GemmSpec, gpu: Gpu) -> tuple[Config, ...]:
    if gpu.arch is Arch.SM80:
        decoders = mixed_space.decode_configs(spec.weights) if spec.weights else ()
        return *ampere_space.configs(spec, gpu.shared_bytes), *decoders
    if spec.weights:
        return mixed_space.configs(spec.weights)
    _, fixed = config_kind(spec)
    if spec.sparse:
        return sparse_space.configs(**fixed)
    return space.configs(**fixed) + (space.DECODE_CONFIGS if takes_decode_configs(spec) else ())


def _suits(spec: GemmSpec, config: Config, problem: Problem, gpu: Gpu) -> bool:
    """Rules out features that would have nothing to work on."""
    if isinstance(config, AmpereConfig):
        return not _is_too_wide(config, ceil(problem.m / config.tile_n), problem.m)
    if not isinstance(config, LeanConfig):
        is_one_snug_tile = 0 <= config.tile_n - problem.m < _MMA_TOKENS
        return spec.weights is not None or is_one_snug_tile
    rows, cols, _, across, waves = grid(config, _side_by_side(spec, problem), gpu)
    shares_activations = (config.cluster_m if config.swap else config.cluster_n) > 1
    is_weight_on_left = config.swap and (spec.weights or spec.sparse or spec.gated)
    return not (
        (config.pingpong and waves == 1)
        or not _epilogue_cost(spec, config).fits(config)
        or (config.cluster_m > 1 and rows <= config.tile_m)
        or (config.cluster_n > 1 and cols <= config.tile_n)
        or (config.split_k - 1) * config.tile_k >= problem.k
        or (is_weight_on_left and spec.a_is_k_major and _is_too_wide(config, across, cols))
        # Dense gated weights interleave by many small loads, which only a wait for memory hides.
        or (spec.gated and config.swap and not spec.weights and problem.m > _MEMORY_BOUND_TOKENS)
        # The launcher cannot trim a shared tile to M, and TMA is slow to pad it.
        or (shares_activations and problem.m < config.output_tile[0])
    )


def _is_too_wide(config: Config, across: int, tokens: int) -> bool:
    """With a compressed weight, tiles that are wider than they need be cost so little that they would fill the list."""
    return (config.tile_n - 16) * across >= tokens


def _likeness(one: Config, other: Config, is_fitted: bool) -> float:
    """A handicap for resembling a config that was already chosen, since the model errs alike on both."""
    if isinstance(one, AmpereConfig) and isinstance(other, AmpereConfig):
        same_tile = one.output_tile == other.output_tile
        return 0.02 + 0.04 * same_tile + 0.04 * (same_tile and one.warp_tile == other.warp_tile)
    if not isinstance(one, LeanConfig) or not isinstance(other, LeanConfig):
        return 0.02 * (type(one) is type(other))
    same_split = one.split_k == other.split_k
    same_tile = same_split and one.output_tile == other.output_tile
    same_mmas = same_split and (one.tile_m, one.tile_n) == (other.tile_m, other.tile_n)
    doubt = 0.025 * (same_mmas and not is_fitted)
    return 0.01 * same_split + 0.01 * same_tile + 0.02 * (_schedule(one) == _schedule(other)) + doubt


def _schedule(config: LeanConfig) -> tuple[int, int, int, bool]:
    return config.cluster_m, config.cluster_n, config.ctas_per_sm, config.pingpong
