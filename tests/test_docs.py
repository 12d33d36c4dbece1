"""The table of hazards in docs/testing.md names tests that exist."""

import re
from pathlib import Path

TESTS = Path(__file__).parent


def test_every_hazard_has_tests_and_each_of_them_exists():
    table = (TESTS.parent / "docs/testing.md").read_text().partition("| Hazard |")[2]
    rows = [re.findall(r"`([\w/]+\.py)::(\w+)`", row) for row in table.splitlines()[2:]]
    assert rows and all(rows)
    missing = [(path, name) for row in rows for path, name in row if f"def {name}(" not in (TESTS / path).read_text()]
    assert not missing
