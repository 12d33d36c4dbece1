"""Source in, shared library out: finds the compilers, runs them, and caches what they build."""
