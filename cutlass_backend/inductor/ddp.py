"""Keeps DDPOptimizer from running a compiled piece of a graph on fake tensors."""

import gc

from torch._guards import TracingContext


def release_frames() -> None:
    """Call it after a compile.

    DDPOptimizer sets `fakify_first_call` for each piece, and a local variable's finaliser clears it. If any traceback
    from the compile is left in a reference cycle, it keeps that variable until the next piece is half compiled. That
    piece is then really run, and our kernels get the null pointers of fake tensors.
    """
    context = TracingContext.try_get()
    if context and context.fakify_first_call:
        gc.collect()
