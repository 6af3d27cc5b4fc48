"""Giving a model's weights the names and shapes that ``save_pretrained`` would write."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import torch

from quantkeep.container.reader import Checkpoint
from quantkeep.errors import UnsupportedError, listing
from quantkeep.formats.architecture import Architecture, is_one_expert, path_of
from quantkeep.models.architecture import architecture_of, model_for
from quantkeep.models.experts import keeps_stacks, layers_in
from quantkeep.models.moves import Move, Shapes, loading_moves, saving_moves
from quantkeep.weights.encodings import Encoded
from quantkeep.weights.joined import window_of
from quantkeep.weights.source import Source
from quantkeep.weights.weight import Weight, materialize


def published(source: Source, restack: bool = True) -> Source:
    """Other tools go by those names. The result also knows its architecture.

    Quantizers cut stacks of experts into layers. Without ``restack``, those stay apart.
    """
    if source.find_architecture:
        return source
    recorded = source.model_config
    if recorded and recorded.library == "transformers" and _may_be_live(source):
        source = _renamed(source)
    source = _knowing(source)
    if restack and any(map(is_one_expert, source.weights)) and source.architecture.unstacked:
        return _knowing(_restacked(source))
    return source


def _knowing(source: Source) -> Source:
    def find() -> Architecture:
        return architecture_of(source.model_config, _shapes(source.weights), source.checkpoint)

    return replace(source, find_weights=lambda: source.weights, find_architecture=find)


def _shapes(weights: Mapping[str, Weight]) -> Shapes:
    return {key: weight.float_shape for key, weight in weights.items()}


def _restacked(source: Source) -> Source:
    model, apart = model_for(source.model_config, source.checkpoint), source.architecture.unstacked
    cut = {key: weight for key, weight in source.weights.items() if path_of(key) in apart}
    moves, own = loading_moves(model, _shapes(cut)), model.state_dict()
    if lost := [repr(move.sources[0]) for key, move in moves.items() if key not in own]:
        raise UnsupportedError(
            f"{source.path} holds single experts, such as {listing(lost, 2)}, and how they lie in "
            f"the stacks of {type(model).__name__} is not known. Load it with its own tool."
        )
    stacks = {key: _moved(key, move, cut) for key, move in moves.items()}
    weights = {key: weight for key, weight in source.weights.items() if key not in cut}
    weights |= {k: _moved(k, m, stacks) for k, m in saving_moves(model, _shapes(stacks)).items()}
    return replace(source, find_weights=lambda: weights)


def _may_be_live(source: Source) -> bool:
    if source.checkpoint is None:
        return True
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
    shapes = _shapes(weights)
    apart = _single_experts(model, shapes)
    taken = {move.sources[0] for move in apart.values()}
    moves = saving_moves(model, {k: v for k, v in shapes.items() if k not in taken}) | apart
    moved = {key: _moved(key, move, weights) for key, move in moves.items()}
    names = {move.sources[0]: key for key, move in moves.items() if move.compute is None}
    ties = {names.get(a, a): names.get(b, b) for a, b in recorded.ties.items()}
    paths = {path_of(old): path_of(new) for old, new in names.items()}
    # Attention has scales but no weight, and goes where its projections go.
    paths = {old.rpartition(".")[0]: new.rpartition(".")[0] for old, new in paths.items()} | paths
    return replace(
        source,
        find_weights=lambda: moved,
        model_config=msgspec.structs.replace(recorded, ties=ties),
        calibrated=[paths.get(path, path) for path in source.calibrated],
        renamed=paths,
    )


def _single_experts(model: Any, shapes: Shapes) -> dict[str, Move]:
    """Name the layers that a quantizer cut from a stack, as the files name those rows of it."""
    stacks = {
        key: tuple(stack.shape)
        for key, stack in model.state_dict().items()
        if stack.ndim == 3 and key not in shapes
    }
    if not (stacks and any(map(is_one_expert, shapes))) or keeps_stacks(model):
        return {}
    stored = {name: move.shape for name, move in saving_moves(model, stacks).items()}
    found = {}
    for stack, move in loading_moves(model, stored).items():
        for run, layer in zip(move.runs, layers_in(stack, move.shape[0]), strict=False):
            if shapes.get(layer) == stored[run.key]:
                found[run.key] = Move(stored[run.key], (layer,))
    if unknown := [repr(name) for name in stored if name not in found and name not in shapes]:
        raise UnsupportedError(
            f"A quantizer has cut up this model's experts, and which of its layers files call "
            f"{listing(unknown, 2)} is not known. Export the model with that quantizer."
        )
    return found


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
