"""Fitting a published checkpoint's tensors to a transformers model, as ``from_pretrained`` does."""

from collections.abc import Callable
from typing import Any

import torch

from quantkeep.container.layers import geometry_of
from quantkeep.container.manifest import StateRecord
from quantkeep.container.reader import Checkpoint
from quantkeep.formats.protocol import StoredFiles
from quantkeep.models.config import library_of_model
from quantkeep.models.moves import Move, loading_moves
from quantkeep.models.published import is_version_1
from quantkeep.models.restore import Placement
from quantkeep.quant.packed import QuantizedTensor
from quantkeep.quant.packing import joined_rows
from quantkeep.tensors.loader import TensorLoader


def in_model_names(
    model: Any,
    state: StateRecord,
    new_loader: Callable[[], TensorLoader],
    placement: Placement,
    live: bool,
) -> tuple[StateRecord, dict[str, torch.Tensor]]:
    """Return the state under the model's keys, and by name the tensors that had to be made.

    A ``live`` model's state is in the form of the version that saved it, so only the keys that this
    version lacks are converted.
    """
    checkpoint, entries = new_loader().checkpoint, state.entries()
    names = {
        key: value["tensor"]
        for key, value in entries.items()
        if isinstance(value, dict) and "tensor" in value
    }
    own = model.state_dict().keys()
    if library_of_model(model) != "transformers" or (
        names.keys() <= own and (live or not _is_published(checkpoint))
    ):
        return state, {}
    names = {key: name for key, name in names.items() if not (live and key in own)}
    values, made = {key: entries[key] for key in entries if key not in names}, {}
    shapes = {key: geometry_of(checkpoint, name)[1] for key, name in names.items()}
    for key, move in loading_moves(model, shapes).items():
        name = names[move.sources[0]] if move.compute is None else f"{key} (converted)"
        values[key] = {"tensor": name}
        if move.compute:
            # A loader keeps what it has built, and these are only needed for a moment.
            with (loader := new_loader()).blame(repr(key)):
                sources = {k: loader.tensor(names[k], placement(key)) for k in move.sources}
                made[name] = _made(move, sources)
    return StateRecord(list(values), values, state.metadata), made


def _is_published(checkpoint: Checkpoint) -> bool:
    """A few conversions keep a key and reorder its rows, so the keys alone cannot tell."""
    if checkpoint.sealed:
        return checkpoint.manifest.model_config is not None and not is_version_1(checkpoint)
    return bool(StoredFiles(checkpoint).config)


def _made(move: Move, sources: dict[str, torch.Tensor]) -> torch.Tensor:
    assert move.compute is not None
    packed = {key: x for key, x in sources.items() if isinstance(x, QuantizedTensor)}
    if move.runs and len(packed) == len(sources):
        return joined_rows(
            [(packed[key], start, stop) for key, start, stop in move.runs], move.shape
        )
    return move.compute(sources | {key: x.dequantize() for key, x in packed.items()}).detach()
