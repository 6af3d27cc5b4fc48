"""The one place that reads a ``scheme`` label. Labels are for people, so add nothing to this."""

import re
from functools import lru_cache
from typing import NamedTuple


class Facts(NamedTuple):
    """What checkpoints record nowhere but in a layer's label."""

    bits: int | None
    """The width of integers that torchao or compressed-tensors keep one to a byte."""
    per_tensor: bool
    """Whether a ``QuantizedTensor``'s rows share one scale. A shard of one row cannot show it."""
    transposed: bool
    """Whether a layer stands in for a ``Conv1D``. One without an encoding has no attributes."""
    fake: bool
    """Whether each forward rounds a float weight. Some such layers have no encoding either."""


@lru_cache(maxsize=256)
def facts_of(label: str) -> Facts:
    width = re.search(r"int([1-8])(?!\d)", label)
    bits = int(width[1]) if width else None
    return Facts(bits, "per-tensor" in label, "transposed" in label, label.startswith("fake"))
