"""Kernels for Hopper, which use TMA and WGMMA."""
