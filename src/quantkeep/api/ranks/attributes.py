"""Keeping each rank's own plain attributes, such as its counters, in the first rank's records."""

from collections.abc import Iterator, Sequence

from quantkeep.container.manifest import Inline, Manifest, Value, View, named_values

_REFERENCES = ("tensor", "array", "scalar")


def attribute_tensors(manifest: Manifest) -> set[str]:
    values = (record.attributes for record in manifest.modules if record.attributes)
    return {name for value in values for holder in _holders(value) for name in holder.values()}


def join_attributes(manifests: Sequence[Manifest]) -> None:
    """Change the manifests, one for each rank, so that none differs from the first in these.

    Ranks with equal manifests may share one object. Code is the first rank's: a rank often has
    hooks of its own, for logging.
    """
    first = manifests[0]
    distinct = {id(m): (rank, m) for rank, m in reversed([*enumerate(manifests)]) if m is not first}
    if not distinct or any(len(m.modules) != len(first.modules) for m in manifests):
        return
    known = attribute_tensors(first)
    for rank, other in sorted(distinct.values(), key=lambda pair: pair[0]):
        _set_tensors_apart(first, known, other, rank)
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


def _set_tensors_apart(first: Manifest, known: set[str], other: Manifest, rank: int) -> None:
    """Rename what lies in a manifest. Under a stored key, only one rank's tensor was written."""
    renamed = {}
    for name in sorted(attribute_tensors(other)):
        ours, theirs = first.tensors.get(name), other.tensors.get(name)
        if name not in known and not isinstance(theirs, Inline):
            known.add(name)
            first.tensors |= {name: theirs} if theirs else {}
        elif ours != theirs:
            other.tensors.pop(name, None)
            if isinstance(theirs, Inline | View):
                renamed[name] = f"{name} (rank {rank})"
                other.tensors[renamed[name]] = theirs
            elif isinstance(ours, Inline | View):
                other.decoys.append(name)
    for record in other.modules if renamed else ():
        for holder in _holders(record.attributes):
            holder.update({kind: renamed.get(name, name) for kind, name in holder.items()})


def _holders(value: Value) -> Iterator[dict[str, str]]:
    if isinstance(value, dict) and any(kind in value for kind in _REFERENCES):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _holders(item)
