"""Kernels for Ampere and Ada, which use `mma.sync`. The decode kernel also runs on Hopper."""
