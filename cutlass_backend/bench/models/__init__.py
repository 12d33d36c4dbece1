"""Benchmarks of whole models from transformers and timm, at full width and with random weights."""
