"""How transformers turns the tensors of a file into those of a model, and back.

Its conversion tables rename keys, and stack, cut or reorder tensors. They run here on stand-ins,
never on weights: once without data for the shapes, and once on row numbers. Most conversions then
prove to move only whole rows, which packed weights can follow without being decoded.
"""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from quantkeep.adapters.upstream import Upstream
from quantkeep.errors import UnsupportedError, listing
from quantkeep.models.experts import conversions, stacking_converters

_loading = Upstream("transformers.core_model_loading")

Shapes = Mapping[str, tuple[int, ...]]
_Convert = Callable[[Mapping[str, torch.Tensor]], dict[str, torch.Tensor]]


class Run(NamedTuple):
    """Rows of a tensor, counted over all its dimensions but the last."""

    key: str
    start: int
    stop: int


class Move(NamedTuple):
    """Where one tensor comes from."""

    shape: tuple[int, ...]
    sources: tuple[str, ...]
    compute: Callable[[Mapping[str, torch.Tensor]], torch.Tensor] | None = None
    """``None`` for one that is only renamed."""
    runs: tuple[Run, ...] = ()
    """Its rows in order, if it is made of few runs of them."""


def loading_moves(model: Any, shapes: Shapes) -> dict[str, Move]:
    """By the model's keys, as ``from_pretrained`` would fill them from a file of these tensors."""
    own, prefix = model.state_dict(), model.base_model_prefix
    if not (transforms := conversions(model)) and shapes.keys() <= own.keys():
        return _unmoved(shapes)
    renamings, converters = _by_kind([*transforms, *stacking_converters(model)])

    def route(key: str) -> tuple[str, str | None]:
        name, pattern = _loading.rename_source_key(key, renamings, converters, prefix, own)
        if name in own:
            return name, pattern
        return (key, None) if key in own or pattern else (name, None)

    return _moves(model, shapes, converters, route, lambda name: name)


def saving_moves(model: Any, shapes: Shapes) -> dict[str, Move]:
    """By the keys that ``save_pretrained`` would write for these tensors of the model."""
    if not (forward := conversions(model, add_legacy=False)):
        return _unmoved(shapes)
    prefixes = _loading["PrefixChange"].find() or ()
    renamings, converters = _by_kind(
        [x.reverse_transform() for x in forward[::-1] if not isinstance(x, prefixes)]
    )

    def rename(key: str) -> str:
        return _loading.rename_source_key(key, renamings, [])[0]

    def route(key: str) -> tuple[str, str | None]:
        name, pattern = _loading.rename_source_key(key, [], converters)
        return (name, pattern) if pattern else (rename(key), None)

    return _moves(model, shapes, converters, route, rename)


def _unmoved(shapes: Shapes) -> dict[str, Move]:
    return {key: Move(shape, (key,)) for key, shape in shapes.items()}


def keeps_names(config: Mapping[str, Any]) -> bool:
    """Whether transformers is known to rename nothing in a model, without building it."""
    try:
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    except ImportError:
        return False
    names = [config.get("model_type"), *(config.get("architectures") or ())]
    inner = [item for item in config.values() if isinstance(item, dict) and "model_type" in item]
    is_listed = any(get_checkpoint_conversion_mapping(str(name)) for name in names)
    # It applies no table to a model that brings its own code.
    return "auto_map" in config or (not is_listed and all(map(keeps_names, inner)))


def splits_weights(model: Any) -> bool:
    return any(
        len(x.target_patterns) > 1 and [p.endswith(".weight") for p in x.source_patterns] == [True]
        for x in _by_kind(conversions(model))[1]
    )


def _by_kind(transforms: list[Any]) -> tuple[list[Any], list[Any]]:
    converters = [x for x in transforms if isinstance(x, _loading.WeightConverter)]
    return [x for x in transforms if not isinstance(x, _loading.WeightConverter)], converters


def _moves(
    model: Any,
    shapes: Shapes,
    converters: list[Any],
    route: Callable[[str], tuple[str, str | None]],
    rename: Callable[[str], str],
) -> dict[str, Move]:
    by_pattern = {pattern: x for x in converters for pattern in x.source_patterns}
    found: list[tuple[str, Move]] = []
    groups: dict[str, dict[str, str]] = {}
    for key in sorted(shapes, key=_loading.dot_natural_key):  # Experts are stacked in this order.
        name, pattern = route(key)
        if pattern is None:
            found.append((name, Move(shapes[key], (key,))))
        else:
            groups.setdefault(name, {})[key] = pattern

    for name, members in groups.items():

        def convert(
            tensors: Mapping[str, torch.Tensor], name: str = name, members: dict[str, str] = members
        ) -> dict[str, torch.Tensor]:
            converter = copy.deepcopy(by_pattern[next(iter(members.values()))])
            for key, pattern in members.items():
                converter.add_tensor(name, key, pattern, tensors[key])
            made = converter.convert(name, model=model, config=model.config)
            return {rename(key): x[0] if isinstance(x, list) else x for key, x in made.items()}

        found += _traced(convert, {key: shapes[key] for key in members})
    order = {key: at for at, key in enumerate(shapes)}
    moves = dict(sorted(found, key=lambda item: order[item[1].sources[0]]))
    if lost := shapes.keys() - {key for move in moves.values() for key in move.sources}:
        raise UnsupportedError(
            f"Transformers gives {listing(sorted(lost))} the name of another tensor, so one of the "
            "two would be lost. Remove the one that is out of date."
        )
    return moves


def _traced(convert: _Convert, shapes: Shapes) -> Iterator[tuple[str, Move]]:
    blanks = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    try:
        made = convert(blanks)
    except Exception as error:
        raise UnsupportedError(
            f"Transformers cannot convert {listing(shapes, 3)} between the layouts of its files "
            f"and its models ({type(error).__name__}: {error})."
        ) from error
    unchanged = {id(blank): key for key, blank in blanks.items()}
    runs = _rows_of(convert, shapes, {key: tuple(x.shape) for key, x in made.items()})
    for name, tensor in made.items():
        shape = tuple(tensor.shape)
        if id(tensor) in unchanged:
            yield name, Move(shape, (unchanged[id(tensor)],))
        else:
            yield name, Move(shape, tuple(shapes), partial(_one, convert, name), runs.get(name, ()))


def _one(convert: _Convert, name: str, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
    return convert(tensors)[name]


def _rows_of(convert: _Convert, shapes: Shapes, wanted: Shapes) -> dict[str, tuple[Run, ...]]:
    """Convert tensors of one column, in which each row holds its own number."""
    widths = {shape[-1] if len(shape) > 1 else None for shape in shapes.values()}
    if len(widths) > 1 or None in widths:
        return {}
    keys = list(shapes)
    # The gaps keep a run from going on into the next tensor.
    firsts = list(itertools.accumulate((math.prod(shapes[k][:-1]) + 1 for k in keys), initial=0))
    numbered = {
        key: torch.arange(first, after - 1, device="cpu").view(*shapes[key][:-1], 1)
        for key, (first, after) in zip(keys, itertools.pairwise(firsts), strict=True)
    }
    made = {}
    with suppress(Exception):  # It works along the last dimension, or on values.
        made = convert(numbered)
    found = {}
    for name, shape in wanted.items():
        rows = made.get(name)
        if rows is None or rows.shape != (*shape[:-1], 1) or {shape[-1]} != widths:
            continue
        rows = rows.flatten()
        cuts = [0, *((rows.diff() != 1).nonzero().flatten() + 1).tolist(), len(rows)]
        if rows.dtype == torch.int64 and len(cuts) <= 2 * len(keys) + 1:
            owners = torch.bucketize(rows[cuts[:-1]], torch.tensor(firsts), right=True) - 1
            found[name] = tuple(
                Run(keys[at], (start := int(rows[a]) - firsts[at]), start + b - a)
                for at, (a, b) in zip(owners.tolist(), itertools.pairwise(cuts), strict=True)
            )
    return found
