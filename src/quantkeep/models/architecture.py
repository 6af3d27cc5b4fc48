"""Filling an ``Architecture`` from a model's own classes, live or built without weights."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from quantkeep.container.manifest import ModelConfig, join, places
from quantkeep.container.reader import Checkpoint
from quantkeep.errors import LibraryError, UnsupportedError
from quantkeep.formats.architecture import (
    PLAIN_TYPES,
    Architecture,
    from_names,
    is_one_expert,
    path_of,
    with_roles,
)
from quantkeep.models.config import build_skeleton, library_of_model
from quantkeep.models.experts import is_turned, keeps_stacks
from quantkeep.models.moves import (
    Move,
    Shapes,
    keeps_names,
    loading_moves,
    saving_moves,
    splits_weights,
)
from quantkeep.quant.fake import is_transposed

_KINDS = ("linears", "convolutions", "stacks", "transposed", "embeddings")
_ROLES = ("heads", "routers", "vision", "initialized", "wide")


def of_model(model: Any) -> Architecture:
    """Under the model's own names."""
    kinds: dict[str, list[str]] = {kind: [] for kind in _KINDS}
    modules = dict(model.named_modules(remove_duplicate=False))
    for path, module in modules.items():
        if kind := _kind_of(module):
            kinds[kind].append(path)
        elif "Expert" in type(module).__name__:
            stacks = [join(path, k) for k, p in module._parameters.items() if _is_stack(p)]
            kinds["stacks"] += stacks
            kinds["transposed"] += stacks if is_turned(module) else []
    if library_of_model(model) != "transformers":
        return with_roles(kinds, modules)
    head = model.get_output_embeddings()
    heads = frozenset(path for path, module in modules.items() if module is head)
    return with_roles(kinds, modules, heads=heads, generates=model.can_generate())


def _kind_of(module: nn.Module) -> str | None:
    # Attention reads this one's weight without calling it.
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return None
    if is_transposed(module):
        return "transposed"
    kinds = {
        nn.Linear: "linears",
        nn.modules.conv._ConvNd: "convolutions",
        nn.Embedding: "embeddings",
    }
    return next((kind for cls, kind in kinds.items() if isinstance(module, cls)), None)


def _is_stack(parameter: nn.Parameter | None) -> bool:
    return parameter is not None and parameter.ndim == 3 and min(parameter.shape[1:]) > 1


def model_for(recorded: ModelConfig | None, checkpoint: Checkpoint | None = None) -> Any:
    """Build the config's model without weights, where names are not enough and that can be done."""
    if recorded is None or recorded.config.get("model_type") in PLAIN_TYPES:
        return None
    try:
        return build_skeleton(recorded, "the config", False, checkpoint)
    except (LibraryError, UnsupportedError):
        return None


def architecture_of(
    recorded: ModelConfig | None, shapes: Shapes, checkpoint: Checkpoint | None = None
) -> Architecture:
    """Under the names on disk, for a checkpoint whose float weights have these shapes."""
    if (model := model_for(recorded, checkpoint)) is not None and (
        found := _of_files(model, shapes)
    ):
        return found
    modules = checkpoint.manifest.modules if checkpoint else []
    classes = {place.float_path: place.record.class_name for place in places(modules)}
    config = recorded.config if recorded else {}
    found = from_names(config, shapes, classes)
    return replace(found, modules={}) if found.modules is None and keeps_names(config) else found


def _of_files(model: Any, shapes: Shapes) -> Architecture | None:
    """Return ``None`` where the tensors are not this model's at all."""
    own, live = {key: tuple(x.shape) for key, x in model.state_dict().items()}, of_model(model)
    if library_of_model(model) != "transformers":
        moves = {key: Move(shape, (key,)) for key, shape in shapes.items()}
        return _on_disk(live, moves, shapes) if own.keys() & moves.keys() else None
    moves = loading_moves(model, shapes)
    if own.keys().isdisjoint(moves):
        return None
    # A tied head is not stored, and has a name all the same.
    absent = saving_moves(model, {key: own[key] for key in own if key not in moves})
    moves |= {x.sources[0]: Move(x.shape, (key,)) for key, x in absent.items() if not x.compute}
    ends = tuple(model._keep_in_fp32_modules or ())
    wide = frozenset(path for path in live.linears if path.endswith(ends))
    found = _on_disk(replace(live, initialized=_initialized(model, live), wide=wide), moves, shapes)
    if live.stacks and keeps_stacks(model):
        apart = frozenset(filter(is_one_expert, map(path_of, shapes)))
        found = replace(found, unstacked=apart, merged=frozenset())
    return replace(found, splits=splits_weights(model))


def _initialized(model: Any, live: Architecture) -> frozenset[str]:
    """Take the linear layers' weights from a model that has no data, and see who misses them."""
    paths = {model.get_submodule(path): path for path in live.linears}
    taken = {layer: layer._parameters.pop("weight", None) for layer in paths}
    missed = set()

    def visit(module: nn.Module, owner: Any) -> None:
        owner = module if library_of_model(module) else owner
        while module._modules or module in taken:
            try:
                owner._init_weights(module)
            except Exception as error:
                layer: Any = getattr(error, "obj", None)
                if isinstance(layer, nn.Module) and layer in taken and layer not in missed:
                    missed.add(layer)
                    layer._parameters["weight"] = taken[layer]
                    continue
            break
        for child in module.children():
            visit(child, owner)

    with torch.device("meta"), torch.no_grad():
        visit(model, model)
    return frozenset(paths[layer] for layer in missed)


def _on_disk(live: Architecture, moves: Mapping[str, Move], shapes: Shapes) -> Architecture:
    fields: dict[str, set[str]] = defaultdict(set)
    modules = {}
    for key, move in moves.items():
        path = path_of(key) if key not in live.stacks else key
        if path == key and key not in live.stacks:
            continue
        kinds = [k for k in (*_KINDS, *_ROLES) if path in getattr(live, k)]
        for source in move.sources:
            by_expert = key in live.stacks and len(shapes.get(source, ())) == 2
            stored = source if key in live.stacks and not by_expert else path_of(source)
            # What is not made of whole rows could not be loaded packed, so it counts as no layer.
            if move.compute and not (move.runs or by_expert):
                fields["recut"].add(stored)
                continue
            for kind in kinds:
                if by_expert and kind == "transposed":
                    continue
                fields["linears" if by_expert and kind == "stacks" else kind].add(stored)
            if by_expert:  # Its matrix keeps its number and name, below the stack's module.
                fields["merged"].add(stored)
                number = next(p for p in stored.split(".")[::-1] if p.isdigit())
                modules[stored] = (
                    f"{path.rpartition('.')[0]}.{number}.{stored.rpartition(f'.{number}.')[2]}"
                )
            else:
                modules[stored] = path
                fields["recut"].update([stored] if move.compute else [])
    known: dict[str, Any] = {kind: frozenset(paths) for kind, paths in fields.items()}
    return Architecture(**known, modules=modules)
