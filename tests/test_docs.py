"""The docs' links resolve, and the table of hazards in docs/testing.md names tests that exist."""

import re
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
ROOT = TESTS.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose(page):
    """The page without its fenced code, where a `#` starts a comment and not a heading."""
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    assert not [link for link in links if "://" not in link and not resolves(page, link)]


def test_the_readme_links_to_every_page():
    readme = prose(ROOT / "README.md")
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme]


def test_every_hazard_has_tests_and_each_of_them_exists():
    table = (ROOT / "docs/testing.md").read_text().partition("| Hazard |")[2]
    rows = [re.findall(r"`([\w/]+\.py)::(\w+)`", row) for row in table.splitlines()[2:]]
    assert rows and all(rows)
    missing = [(path, name) for row in rows for path, name in row if f"def {name}(" not in (TESTS / path).read_text()]
    assert not missing
