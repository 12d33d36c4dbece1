"""Finds a row of the autotuner's table in the tuning records, which `tuning.records` writes."""

import json
from contextlib import suppress
from typing import NamedTuple

from cutlass_backend.jit import cache
from cutlass_backend.jit.driver import Machine
from cutlass_backend.jit.inventory import TUNING
from cutlass_backend.kernels import Plan
from cutlass_backend.spec import Problem

FORMAT_VERSION = 2
_READABLE_VERSIONS = (1, FORMAT_VERSION)


class Sighting(NamedTuple):
    problem: Problem
    us: float
    has_won: bool
    machine: Machine
    plan: Plan | None  # records need not describe their rows


def sightings(name: str) -> list[Sighting]:
    """The races that a name won, then the others, each from the latest. Damaged records are passed over."""
    found = []
    for text in cache.read_files(TUNING, "*.json"):
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            if name.encode(errors="replace") in text and (record := json.loads(text))["version"] in _READABLE_VERSIONS:
                us, plan = float(record["us"][name]), record.get("plans", {}).get(name)
                problem = Problem(*map(int, record["problem"].split("x")))
                machine = Machine(str(record["gpu"]), record.get("driver"))
                has_won = record["winner"] == name if "winner" in record else us == min(record["us"].values())
                found.append(Sighting(problem, us, has_won, machine, plan and Plan.from_json(plan)))
    return sorted(found, key=lambda sighting: not sighting.has_won)
