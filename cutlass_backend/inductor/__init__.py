"""Puts our kernels into Inductor's autotuner. Nothing here acts on a compile that did not select us."""
