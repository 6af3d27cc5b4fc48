"""Finding the model's state dict in what a trainer saved around it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from quantkeep.errors import UnsupportedError, listing
from quantkeep.loaders.unpickling import StandIn

_USUAL = re.compile(r"(model_?)?(state_?dict|state|weights|params)|model|module|net(work)?")
_OF_TRAINING = re.compile(r"optim|sched|scaler|rng|random|callbacks|loops|hyper|metrics|^opt$")
_DEPTH = 3


class SeveralStatesError(UnsupportedError):
    """No name says which of a file's state dicts is the model's."""


def is_trainer_s(contents: Mapping[Any, Any]) -> bool:
    """A state dict may hold dicts too, as extra state, but it has its own weights beside them."""
    own = (str(key) for key, value in contents.items() if _is_weight(value))
    if any("." in key or key in ("weight", "bias") for key in own):
        return False
    return any(_candidates(contents, ()))


def inner_state(contents: Mapping[Any, Any], where: object) -> tuple[str, Mapping[str, Any]]:
    """Return the state dict in a trainer's file, and the keys that lead to it."""
    found = {"/".join(keys): (keys, state) for keys, state in _candidates(contents, ())}
    usual = [name for name, (keys, _) in found.items() if all(map(_is_usual, keys))]
    if len(names := usual or [*found]) > 1:
        steps = "".join(f"[{key!r}]" for key in found[names[0]][0])
        raise SeveralStatesError(
            f"{where} holds several state dicts, under {listing(map(repr, names))}. Save the one "
            f"that you want by itself, as in torch.save(torch.load(path){steps}, other)."
        )
    return names[0], found[names[0]][1]


def _is_usual(key: str) -> bool:
    return _USUAL.fullmatch(key.lower()) is not None


def _is_weight(value: Any) -> bool:
    return isinstance(value, torch.Tensor | StandIn)


def _candidates(
    holder: Mapping[Any, Any], above: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Mapping[str, Any]]]:
    for key, value in holder.items():
        if not isinstance(key, str) or not isinstance(value, Mapping):
            continue
        if _OF_TRAINING.search(key.lower()):
            continue
        inside = [*_candidates(value, (*above, key))] if len(above) + 1 < _DEPTH else []
        names = [str(name) for name, item in value.items() if _is_weight(item)]
        if any("." in name for name in names) or (names and not inside):
            inside = [((*above, key), value)] * all(isinstance(name, str) for name in value)
        yield from inside
