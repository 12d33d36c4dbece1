"""Picks a race's winner so that noise does not: a near-tie goes to whichever was listed first."""

from collections.abc import Mapping
from typing import TypeVar

MARGIN = 0.01
Key = TypeVar("Key")


def winner(times: Mapping[Key, float]) -> Key:
    limit = min(times.values()) * (1 + MARGIN)
    return next(key for key, time in times.items() if time <= limit)
