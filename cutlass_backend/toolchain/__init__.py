"""Source in, shared library out."""
