"""Quantised weights: the packed tensor, the op that multiplies by it, and the ways to make one."""
