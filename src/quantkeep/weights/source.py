"""The float weights of a live model, a state dict or a checkpoint, in one lazy form."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from quantkeep.container.manifest import LayerRecord, ModelConfig
from quantkeep.container.reader import Checkpoint
from quantkeep.errors import UnsupportedError, listing, warn
from quantkeep.formats.architecture import Architecture
from quantkeep.formats.detect import all_readers
from quantkeep.formats.loose import Stored, find_loose
from quantkeep.tensors.layer import Layer
from quantkeep.tensors.memory import CODE_BY_DTYPE, is_wide_float
from quantkeep.weights.scales import check_scales
from quantkeep.weights.weight import Weight, check


@dataclass(frozen=True)
class Source:
    """All of a model's weights, live or stored. It is all that a writer gets."""

    find_weights: Callable[[], dict[str, Weight]]
    """Not called until ``weights`` is read, since a plain copy needs no float meaning."""
    calibrated: list[str]
    """The modules with activation scales."""
    model_config: ModelConfig | None = None
    release: Callable[[], None] = lambda: None
    """Gives back the memory that reading has mapped."""
    patched: tuple[str, ...] = ()
    """The modules whose forward was replaced from outside."""

    # What is stored, for a source that is files.
    path: Path = Path()
    files: Sequence[Path] = ()
    checkpoint: Checkpoint | None = None
    stored_layers: Callable[[], Iterable[Weight]] = tuple
    """The quantized weights that have a decoder, each without what is merged into it."""
    whole: Callable[[], "Source"] | None = None
    """Opens all of a trainer's file, where this is the state dict in it."""

    find_architecture: Callable[[], Architecture] | None = None
    """There is one once ``published`` has given the weights their names on disk."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """Where ``published`` has put the modules, by their paths in the live model."""

    @cached_property
    def architecture(self) -> Architecture:
        return (self.find_architecture or Architecture)()

    @cached_property
    def weights(self) -> dict[str, Weight]:
        """By their keys in the float model."""
        return self.find_weights()

    @property
    def is_quantized(self) -> bool:
        if self.checkpoint is None:
            return not all(weight.is_plain for weight in self.weights.values())
        manifest = self.checkpoint.manifest
        # A GGUF's updates only undo the converter's row order and raised norms.
        updates = (x.encoding or "" for records in manifest.updates.values() for x in records)
        is_adapted = not all(encoding.startswith("gguf.") for encoding in updates)
        return bool(manifest.layers or is_adapted or manifest.quantized)

    @cached_property
    def _shared_dtype(self) -> torch.dtype | None:
        if self.checkpoint is None or self.checkpoint.manifest.modules:
            return None
        plain = [w for w in self.weights.values() if w.is_plain and is_wide_float(w.dtype)]
        return max(plain, key=lambda w: math.prod(w.shape)).dtype if plain else None

    def running_dtype(self, key: str) -> torch.dtype:
        """The dtype that a weight needs to run beside the others.

        Other tools decode to their scales' dtype, and leave it to their kernels to meet that of the
        model's own tensors. A bias goes with its layer.
        """
        weight = self.weights[key]
        layer = self.weights.get(f"{key.removesuffix('bias')}weight", weight)
        return weight.dtype if layer.is_plain else self._shared_dtype or weight.dtype

    def check(self, weight: Weight) -> None:
        """Refuse a weight that cannot be decoded, or would not be finite."""
        check(weight)
        check_scales(weight, self.release)
        self.release()

    def check_floats(self, strict: bool) -> "Source":
        """Check every weight, and report what floats cannot hold."""
        for weight in self.weights.values():
            self.check(weight)
        if self.calibrated:
            layers = listing([path or "the root module" for path in self.calibrated], 1000)
            message = f"Floats cannot hold the calibrated activation scales of {layers}."
            if strict:
                remedy = "To leave them out, drop strict, or give a conversion --allow-lossy."
                raise UnsupportedError(f"{message} {remedy}")
            warn(f"{message} They are left out.")
        return self


def refuse_loose(
    state: Mapping[str, Any], where: object, remedy: str, quantized: bool = False
) -> None:
    """Refuse codes and scales among plain tensors, or among the weights that stand for such."""
    tensors = {
        key: Stored(CODE_BY_DTYPE.get(value.dtype, ""), tuple(value.shape))
        for key, value in state.items()
        if isinstance(value, torch.Tensor | Weight)
    }
    for key, cause in find_loose(tensors, all_readers(), quantized):
        raise UnsupportedError(
            f"{where} has loose codes or scales: tensor {key!r} {cause}. {remedy}."
        )


def no_float_meaning(
    key: str, what: str, remedy: str = "Convert it to a plain tensor first"
) -> Exception:
    return UnsupportedError(
        f"Cannot dequantize {key!r}: quantkeep has no float meaning for {what}. {remedy}."
    )


def require_mergeable(key: str, updates: Sequence[Layer | LayerRecord]) -> None:
    for update in updates:
        if update.encoding is None:
            raise UnsupportedError(f"Cannot dequantize {key!r}: it has {update.scheme}.")
