"""The manual's table of sources against targets. ``in_gptqmodel`` has two of its columns."""

import pytest

from tests.writers import readers
from tests.writers.sources import SOURCES

READERS = {"gguf": readers.by_gguf, "mlx": readers.by_mlx, "bitsandbytes": readers.by_bitsandbytes}


@pytest.mark.parametrize("title", SOURCES)
def test_each_reader_returns_what_the_manual_says(title):
    assert readers.verdicts(title, READERS).items() <= readers.documented(title).items()
