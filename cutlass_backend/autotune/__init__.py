"""Chooses the kernel for a GEMM: from a pin, a tuning record, the cost model or timing."""
