"""The record in which an adapter describes one quantized weight."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Layer:
    """A quantized or fake-quantized weight, as ``inspect`` shows it."""

    scheme: str
    """A short label such as ``"int4 g32"``."""
    shape: Sequence[int]
    """The shape of the float weight that it replaced."""
    dtype: torch.dtype
    """The dtype of the float weight that it replaced."""
    parts: Mapping[str, torch.Tensor]
    """The live tensors that encode it, by role. They are stored once, however often named."""
