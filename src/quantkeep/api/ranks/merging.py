"""Making one manifest of what each rank wrote, and checking that the ranks agree."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from quantkeep.api.ranks.attributes import join_attributes
from quantkeep.container.manifest import Manifest, StateRecord, decode_manifest
from quantkeep.errors import UnsupportedError, listing


class Witness(NamedTuple):
    """What one rank holds of a tensor that only one rank writes."""

    digest: str
    binding: bool
    """False where ranks may differ, and the first one's value is kept with a warning."""


def check_replicas(witnesses: Sequence[Mapping[str, Witness]]) -> list[str]:
    """Refuse replicas that must agree and do not, and return the others that differ."""
    first: dict[str, Witness] = {}
    differing = {
        key: own.binding
        for found in witnesses
        for key, own in found.items()
        if first.setdefault(key, own) != own
    }
    if broken := [repr(key) for key, binding in differing.items() if binding]:
        raise UnsupportedError(
            f"{listing(broken)} should be the same on every rank, and differ. Calibrate on the "
            "same data everywhere, or all-reduce or broadcast them before saving."
        )
    return list(differing)


def merge_manifests(texts: Sequence[str]) -> tuple[Manifest, list[str]]:
    """Ranks may add keys of their own. Also return the other values that they differ in."""
    decoded = {text: decode_manifest(text, "A rank's plan") for text in dict.fromkeys(texts)}
    join_attributes([decoded[text] for text in texts])
    merged, *others = decoded.values()
    differing: list[str] = []
    for other in others:
        if (other.modules, other.floats) != (merged.modules, merged.floats):
            raise UnsupportedError(
                "The ranks hold different models. Save their state dicts instead, which are joined."
            )
        clashes = _join(merged.tensors, other.tensors) + _join(merged.layers, other.layers)
        if clashes:
            raise UnsupportedError(
                f"The ranks disagree on the shape or the scheme of {listing(map(repr, clashes))}."
            )
        merged.libraries |= other.libraries
        merged.decoys = list(dict.fromkeys(merged.decoys + other.decoys))
        merged.calibrated = list(dict.fromkeys(merged.calibrated + other.calibrated))
        if merged.state and other.state:
            differing += _join(values := dict(merged.state.values), other.state.values)
            keys = list(dict.fromkeys(merged.state.keys + other.state.keys))
            merged.state = StateRecord(keys, values, merged.state.metadata)
        if other.extra is not None:
            pairs = _pairs(merged.extra)
            differing += [f"extra {key.decode()}" for key in _join(pairs, _pairs(other.extra))]
            merged.extra = {"dict": [half for pair in pairs.values() for half in pair]}
    return merged, differing


def _pairs(extra: Any) -> dict[bytes, tuple[Any, Any]]:
    items = extra["dict"] if extra else []
    return {msgspec.json.encode(k): (k, v) for k, v in zip(items[::2], items[1::2], strict=True)}


def _join(into: dict[Any, Any], more: Mapping[Any, Any]) -> list[Any]:
    return [key for key, value in more.items() if into.setdefault(key, value) != value]
