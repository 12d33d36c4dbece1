"""What an epilogue adds to an sm90 kernel, beyond the bias that the fitted models include. Mostly counted."""

from functools import lru_cache
from typing import NamedTuple

from cutlass_backend.kernels.config import MAX_HELD_FLOATS, LeanConfig
from cutlass_backend.spec import Broadcast, Call, GemmSpec

_CYCLES_PER_US = 1100  # that a lone warp gets to use, in code that runs once
_LEAK = 0.35  # the share of an overlapped epilogue that still shows, since it takes power and issue slots
# For a warp to finish one value in each lane. The special function unit takes eight for each instruction.
_CYCLES = {"gelu": 13, "gelu_tanh": 16, "silu": 16, "sigmoid": 16, "tanh": 20, "erf": 26, "exp": 10, "log": 22}
_CYCLES |= {"div": 10, "sqrt": 8, "rsqrt": 8}
_CYCLES_PER_BYTE = 3  # of a full input, or of a result beyond the usual two
_TURNING_CYCLES = 4  # for a swapped tile to transpose a full input of 16 bits
_MOST_REGISTERS = 144  # so that some tiles always remain


class EpilogueCost(NamedTuple):
    cycles_per_accumulator: float
    turning_cycles: float  # which a swapped tile adds to those
    registers: int  # for about two slabs of each full input, and one of each further result

    @staticmethod
    @lru_cache(maxsize=256)
    def of(spec: GemmSpec, delivers: bool = False) -> "EpilogueCost":
        """An input that the ring `delivers` costs half the cycles, fewer registers, and no turning."""
        epilogue = spec.epilogue
        calls = sum(_CYCLES.get(node.function, 1) for node in set(epilogue.nodes()) if isinstance(node, Call))
        widths = [x.dtype.bytes for x in epilogue.inputs if x.broadcast is Broadcast.FULL]
        read = sum(widths)
        written = spec.out_dtype.bytes - 2 + sum(x.dtype.bytes for x in epilogue.stores)
        cycles = max(calls - 1, 0) + _CYCLES_PER_BYTE * (read - delivers + written)
        sums, registers = 1 + spec.gated, min(16 * read - 8 * delivers + 8 * written, _MOST_REGISTERS)
        return EpilogueCost(cycles / sums, _TURNING_CYCLES * (widths.count(2) - delivers) / sums, registers)

    def fits(self, config: LeanConfig) -> bool:
        is_short = config.consumers == 2 and config.threads < 384  # no producer warpgroup gives it registers
        room = (64 if config.ctas_per_sm == 2 else 136) if is_short else MAX_HELD_FLOATS
        return config.accumulators + self.registers <= room

    def extra_us(self, config: LeanConfig, waves: int, plain_us: float) -> float:
        """With ping-pong, all but the last tile's runs under the other warpgroup's MMAs, for as long as those last."""
        cycles = self.cycles_per_accumulator + config.swap * self.turning_cycles
        tile_us = cycles * config.accumulators / _CYCLES_PER_US
        if config.pingpong:
            return tile_us + (waves - 1) * max(tile_us - plain_us / waves, _LEAK * tile_us)
        return waves * tile_us * config.consumers
