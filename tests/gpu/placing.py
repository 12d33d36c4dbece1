"""Puts tensors at chosen strides and offsets in memory whose other bits are all set, which is NaN in any float type."""

from contextlib import contextmanager
from unittest import mock

import torch

from cutlass_backend.runtime.launcher import Launcher
from cutlass_backend.weights import cached_launch

_BAND_BYTES = 4096
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def blank(like, strides, offset=0):
    """`offset` counts elements from a well aligned address."""
    band = _BAND_BYTES // like.element_size()
    span = 1 + sum(max(extent - 1, 0) * stride for extent, stride in zip(like.shape, strides, strict=True))
    memory = torch.full((offset + span + 2 * band,), -1, dtype=_BITS[like.element_size()], device=like.device)
    return memory.view(like.dtype).as_strided(like.shape, strides, band + offset)


def placed(x, strides, offset=0):
    return blank(x, strides, offset).copy_(x)


def random_place(x, chance, *, unit=1, is_row_major=True, steps=(1,)):
    """Strides and an offset. Each line starts on a multiple of `unit` elements, and its own are a step apart."""

    def padded(extent):
        return extent + -extent % unit + unit * chance.choice([0, 0, 1, 2, 3, 37])

    lines, width = x.shape[-2:] if is_row_major else reversed(x.shape[-2:])
    step = chance.choice(steps)
    pitch = padded(width * step)
    between = [padded(lines * pitch)] * (x.dim() - 2)
    return (*between, *((pitch, step) if is_row_major else (step, pitch))), padded(0)


def is_blank(x):
    """Whether all of the memory that `x` lies in still is."""
    return bool((x.new_empty(0, dtype=torch.int8).set_(x.untyped_storage()) == -1).all())


def assert_nothing_written_around(x, where=""):
    """Erases `x`."""
    x.view(_BITS[x.element_size()]).fill_(-1)
    assert is_blank(x), f"{where}it wrote outside the output"


@contextmanager
def guarded_launches():
    """Has our kernels write to blank memory between guard bands, whoever allocated their output. Lists their names."""
    launch, names = Launcher.__call__, []

    def guarded(launcher, *operands, out):
        twin = blank(out, out.stride(), out.data_ptr() % 256 // out.element_size())
        launch(launcher, *operands, out=twin)
        names.append(launcher.kernel.name)
        out.copy_(twin)
        assert_nothing_written_around(twin)

    # A layer's cached launch makes its own output, and is tested against the general path instead.
    with (
        mock.patch.object(Launcher, "__call__", guarded),
        mock.patch.object(cached_launch, "applies", return_value=False),
    ):
        yield names
