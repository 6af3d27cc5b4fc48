"""Giving a model's weights the names and shapes that ``save_pretrained`` would write."""

from dataclasses import replace
from functools import partial

import msgspec
import torch

from quantkeep.container.reader import Checkpoint
from quantkeep.formats.architecture import path_of
from quantkeep.models.architecture import architecture_of, model_for
from quantkeep.models.moves import Move, saving_moves
from quantkeep.weights.encodings import Encoded
from quantkeep.weights.encodings.joined import window_of
from quantkeep.weights.source import Source
from quantkeep.weights.weight import Weight, materialize


def published(source: Source) -> Source:
    """Other tools go by those names. The result also knows its architecture."""
    recorded = source.model_config
    if recorded and recorded.library == "transformers" and _may_be_live(source):
        source = _renamed(source)

    def shapes() -> dict[str, tuple[int, ...]]:
        return {key: weight.float_shape for key, weight in source.weights.items()}

    return replace(
        source,
        find_weights=lambda: source.weights,
        find_architecture=lambda: architecture_of(recorded, shapes(), source.checkpoint),
    )


def _may_be_live(source: Source) -> bool:
    if source.checkpoint is None:
        return source.state is None
    return bool(source.checkpoint.manifest.modules) or is_version_1(source.checkpoint)


def is_version_1(checkpoint: Checkpoint) -> bool:
    """Its exports of a live model have the names that the model has in memory."""
    seal = checkpoint.shards[0].header.seal
    return seal is not None and seal.version == 1


def _renamed(source: Source) -> Source:
    recorded, weights = source.model_config, source.weights
    if recorded is None or (model := model_for(recorded, source.checkpoint)) is None:
        return source
    is_state = source.checkpoint and source.checkpoint.manifest.state
    if is_state and not weights.keys() <= model.state_dict().keys():
        return source
    moves = saving_moves(model, {key: weight.float_shape for key, weight in weights.items()})
    moved = {key: _moved(key, move, weights) for key, move in moves.items()}
    names = {move.sources[0]: key for key, move in moves.items() if move.compute is None}
    ties = {names.get(a, a): names.get(b, b) for a, b in recorded.ties.items()}
    paths = {path_of(old): path_of(new) for old, new in names.items()}
    return replace(
        source,
        find_weights=lambda: moved,
        model_config=msgspec.structs.replace(recorded, ties=ties),
        calibrated=[paths.get(path, path) for path in source.calibrated],
    )


def _moved(key: str, move: Move, weights: dict[str, Weight]) -> Weight:
    first = weights[move.runs[0].key if move.runs else move.sources[0]]
    if move.compute is None:
        return replace(first, key=key)
    made = partial(replace, first, key=key, shape=move.shape, identity=key)
    if len(move.runs) == 1 and not (first.updates or first.turned):
        _, start, stop = move.runs[0]
        if isinstance(base := first.base, Encoded):
            return made(base=window_of(base, start, move.shape))
        return made(base=lambda: base().flatten(0, -2)[start:stop].reshape(move.shape))

    def computed() -> torch.Tensor:
        assert move.compute is not None
        return move.compute({name: materialize(weights[name]) for name in move.sources})

    return made(base=computed, updates=(), turned=False, scheme="")
