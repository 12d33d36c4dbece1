"""Runs kernels without Python: in a `repro` program that checks and times one, and in the validation worker."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent
