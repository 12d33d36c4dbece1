"""Turns any kernel into a C++ program that reproduces its result and its time."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent
