"""Loads kernels and launches them on torch tensors."""
