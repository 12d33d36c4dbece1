"""Quantised and 2:4 weights: their tensors, the ops that multiply by them, and the ways to make one."""
