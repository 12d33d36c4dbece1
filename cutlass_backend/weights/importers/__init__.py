"""Weights that other libraries quantised, repacked without changing a value."""
