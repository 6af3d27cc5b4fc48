"""Making one manifest of what each rank wrote, and checking that the ranks agree."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from quantkeep.container.manifest import (
    Manifest,
    RankRecord,
    StateRecord,
    Value,
    decode_manifest,
    named_values,
)
from quantkeep.errors import UnsupportedError, listing


class Witness(NamedTuple):
    """What one rank holds of a tensor that only one rank writes."""

    digest: str
    binding: bool
    """False where the next training step gives every rank the first one's value anyway."""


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


def merge_manifests(texts: Sequence[str]) -> Manifest:
    """Ranks may add keys of their own, and have values of their own under the same keys."""
    decoded = {text: decode_manifest(text, "A rank's plan") for text in dict.fromkeys(texts)}
    _join_attributes([decoded[text] for text in texts])
    (_, merged), *others = decoded.items()
    ranks = {text: RankRecord() for text in decoded}
    for text, other in others:
        own = ranks[text]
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
            differing = _join(values := dict(merged.state.values), other.state.values)
            own.state = {key: other.state.values[key] for key in differing}
            keys = list(dict.fromkeys(merged.state.keys + other.state.keys))
            merged.state = StateRecord(keys, values, merged.state.metadata)
        if other.extra is not None:
            pairs, theirs = _pairs(merged.extra), _pairs(other.extra)
            own.extra = [half for key in _join(pairs, theirs) for half in theirs[key]]
            merged.extra = {"dict": [half for pair in pairs.values() for half in pair]}
    if any(own.extra or own.state for own in ranks.values()):
        merged.ranks = [ranks[text] for text in texts]
    return merged


def _join_attributes(manifests: Sequence[Manifest]) -> None:
    """Change the manifests, one for each rank, so that none differs from the first in these.

    Ranks with equal manifests may share one object. Code is the first rank's: a rank often has
    hooks of its own, for logging.
    """
    first = manifests[0]
    if any(len(manifest.modules) != len(first.modules) for manifest in manifests):
        return
    for position, record in enumerate(first.modules):
        records = [manifest.modules[position] for manifest in manifests[1:]]
        if any(other.attributes != record.attributes for other in records):
            common = named_values(record.attributes)
            record.rank_attributes = [_own_part(other.attributes, common) for other in records]
        for twin in records:
            twin.attributes, twin.code = record.attributes, record.code
            twin.rank_attributes = record.rank_attributes


def _own_part(attributes: Value, common: dict[str, Value]) -> Value:
    own = [pair for pair in named_values(attributes).items() if pair not in common.items()]
    return {"dict": [half for pair in own for half in pair]} if own else None


def _pairs(extra: Any) -> dict[bytes, tuple[Any, Any]]:
    items = extra["dict"] if extra else []
    return {msgspec.json.encode(k): (k, v) for k, v in zip(items[::2], items[1::2], strict=True)}


def _join(into: dict[Any, Any], more: Mapping[Any, Any]) -> list[Any]:
    return [key for key, value in more.items() if into.setdefault(key, value) != value]
