import re

import pytest

from tests.support import ROOT

PAGES = {
    page.name: samples
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (samples := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("page", PAGES)
def test_the_samples_run(page):
    """A sample that raises, or fails one of its own assertions, fails this."""
    exec("\n".join(PAGES[page]), {"__name__": "sample"})


def test_each_guarantee_names_a_test_that_exists():
    table = (ROOT / "docs" / "guarantees.md").read_text().partition("## ")[0]
    code = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    rows = [line.split(" | ")[1] for line in table.splitlines() if line.startswith("| ")][1:]
    assert rows
    for names in (re.findall(r"`(\w+)`", row) for row in rows):
        assert names
        assert [name for name in names if f"def {name}(" not in code] == []


def test_the_internals_name_files_that_exist():
    named = re.findall(r"`(\w+/[a-z_/]*(?:\.py)?)`", (ROOT / "docs" / "internals.md").read_text())
    homes = [ROOT, ROOT / "tests", ROOT / "src" / "quantkeep", ROOT / "src/quantkeep/weights"]
    assert len(named) > 40
    assert [name for name in named if not any((home / name).exists() for home in homes)] == []
