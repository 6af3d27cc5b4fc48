"""The record in which an adapter describes one quantized weight."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch


@dataclass(frozen=True)
class Layer:
    """A quantized or fake-quantized weight: what ``inspect`` shows, and what dequantizes it."""

    scheme: str
    """A short label such as ``"int4 g32"``."""
    shape: Sequence[int]
    """The shape of the float weight that it replaced."""
    dtype: torch.dtype | None
    """The dtype of the float weight that it replaced, or ``None`` for that of the model."""
    parts: Mapping[str, torch.Tensor]
    """The live tensors that encode it, by role. They are stored once, however often named.

    An encoding gets a tensor subclass in pieces: the role ``weight`` becomes ``weight.qdata``, ...
    """
    encoding: str | None = None
    """Which of quantkeep's own decoders reads the parts. With one, no library is needed."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """JSON data for the decoder."""
    dequantize: Callable[[], torch.Tensor] | None = None
    """Computes the float weight of a live model, where there is no encoding."""
    activations: bool = False
    """Whether the weight carries calibrated activation scales, which floats cannot hold."""


@dataclass(frozen=True)
class Rewrite:
    """New values for a quantized weight. Both tensors lie as the float model's weight does."""

    layer: Layer
    values: torch.Tensor
    before: torch.Tensor
    """The values that the weight has now."""
    growth: int | None = None
    """For NVFP4, the factor by which the global scale must grow, since other layers share it."""

    def turned(self) -> "Rewrite":
        return replace(self, values=self.values.T.contiguous(), before=self.before.T)

    def moved(self, latent: torch.Tensor, smoothing: torch.Tensor | None = None) -> torch.Tensor:
        """Add the change to a float weight that each forward rounds, and keep its finer digits."""
        wide = torch.promote_types(latent.dtype, torch.float32)
        change = self.values.to(wide) - self.before
        return (latent + (change if smoothing is None else change / smoothing)).to(latent.dtype)
