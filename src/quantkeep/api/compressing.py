"""Planning a checkpoint in the format of compressed-tensors."""

from typing import NamedTuple

import torch

from quantkeep.api.plans import Plan
from quantkeep.api.sources import Source


class Compressed(NamedTuple):
    plan: Plan
    converted: dict[str, str]
    """The scheme of each weight that is written packed."""
    dropped: tuple[str, ...]
    errors: dict[str, float]


def plan_compressed_tensors(
    source: Source, dtype: torch.dtype | None, allow_lossy: bool
) -> Compressed:
    raise NotImplementedError
