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
