"""Weights made of the rows of others, as a stack of experts is made of each expert's matrices.

Rows are counted over all dimensions but the last. Each member is given by its ``encoding``, its
``attributes``, ``shape`` and ``dtype``, and the ``roles`` of its parts.
"""

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import torch

from quantkeep.formats.checks import positive
from quantkeep.tensors.memory import DTYPE_BY_NAME, dtype_name
from quantkeep.weights.description import Affine, Description, unscaled
from quantkeep.weights.encodings import Encoded, Encoding, FetchedParts
from quantkeep.weights.weight import Weight, chunks, describe, materialize

STACK, WINDOW, TURNED = "joined.stack", "joined.window", "joined.turned"
WOVEN = "joined.woven"


def stack_of(members: Sequence[Encoded], shape: tuple[int, ...]) -> Encoded:
    if len(members) == 1 and members[0].shape == shape:
        return members[0]
    parts = {
        f"{at}/{role}": partial(member.parts.__getitem__, role)
        for at, member in enumerate(members)
        for role in member.parts
    }
    attributes = _inputs(members[0]) | {"members": list(map(_fields, members))}
    return Encoded(STACK, FetchedParts(parts), attributes, shape, members[0].dtype)


def window_of(base: Encoded, start: int, shape: tuple[int, ...]) -> Encoded:
    """The rows from ``start`` that fill this shape. A stack gives way to the member with them."""
    if base.encoding == STACK:
        starts = _starts(base)
        at = bisect.bisect_right(starts, start) - 1
        if start + math.prod(shape[:-1]) <= starts[at + 1]:
            return window_of(member_of(base, at), start - starts[at], shape)
    if shape == base.shape:
        return base
    return Encoded(WINDOW, base.parts, _around(base) | {"start": start}, shape, base.dtype)


def turned(base: Encoded) -> Encoded:
    return Encoded(TURNED, base.parts, _around(base), base.shape[::-1], base.dtype)


def _around(base: Encoded) -> dict[str, Any]:
    return _inputs(base) | {"base": _fields(base)}


def _inputs(member: Encoded) -> dict[str, Any]:
    return {key: value for key, value in member.attributes.items() if key == "activation"}


def transpose(encoded: Encoded) -> Description:
    """The transpose of its ``base``, or of each matrix in it."""
    base = _weight(base_of(encoded))
    if len(base.shape) < 2 or encoded.shape != (*base.shape[:-2], *base.shape[:-3:-1]):
        raise ValueError(f"its base has the shape {list(base.shape)}")
    inner = describe(base)
    return replace(inner, transposed=not inner.transposed)


def stack(encoded: Encoded) -> Description:
    """The rows of its ``members`` in turn. Member ``i`` has the parts named ``i/role``."""
    starts, columns = _starts(encoded), encoded.shape[-1]
    if starts[-1] != math.prod(encoded.shape[:-1]):
        raise ValueError(f"its members have {starts[-1]} rows")

    # Members may differ in their packing, so they meet as values.
    @lru_cache(maxsize=2)
    def values(at: int) -> torch.Tensor:
        return materialize(_weight(member_of(encoded, at))).view(-1, columns)

    def read(start: int, stop: int) -> Affine:
        at = bisect.bisect_right(starts, start) - 1
        return unscaled(values(at)[start - starts[at] : stop - starts[at]], encoded.dtype)

    return Description(starts[-1], columns, read, breaks=tuple(starts[1:-1]))


def woven(encoded: Encoded) -> Description:
    """As a stack, but its members take turns. ``runs`` has the rows that each gives in a turn."""
    runs = [positive(run, "a run") for run in encoded.attributes["runs"]]
    members = [member_of(encoded, at) for at in range(len(encoded.attributes["members"]))]
    columns, period = members[0].shape[-1], sum(runs)
    turns = math.prod(encoded.shape) // (period * columns)
    if [math.prod(member.shape) for member in members] != [turns * run * columns for run in runs]:
        raise ValueError(f"its members do not fill {turns} turns of {runs} rows")

    def read(start: int, stop: int) -> Affine:
        first, count = start // period, (stop - start) // period
        windows = (
            window_of(member, first * run, (count * run, columns))
            for member, run in zip(members, runs, strict=True)
        )
        pieces = [materialize(_weight(x), encoded.dtype).view(count, -1, columns) for x in windows]
        return unscaled(torch.cat(pieces, 1).flatten(0, 1), encoded.dtype)

    return Description(turns * period, columns, read, step=period)


def window(encoded: Encoded) -> Description:
    """The rows of its ``base`` from ``start`` on, with its own codes if they can part there."""
    base = _weight(base_of(encoded))
    first, count = encoded.attributes["start"], math.prod(encoded.shape[:-1])
    columns, inner = encoded.shape[-1], describe(base)
    if base.shape[-1] != columns or not 0 <= first <= math.prod(base.shape[:-1]) - count:
        raise ValueError(f"it reaches outside its base, of the shape {list(base.shape)}")
    if inner.columns == columns and not (inner.transposed or first % inner.step):

        def shifted(read: Any) -> Any:
            return read and (lambda start, stop: read(first + start, first + stop))

        return replace(
            inner,
            rows=count,
            read=shifted(inner.read),
            skim=shifted(inner.skim),
            reordered=shifted(inner.reordered),
            breaks=tuple(at - first for at in inner.breaks if first < at < first + count),
        )

    @cache
    def values() -> torch.Tensor:
        each = math.prod(base.shape[1:-1])
        firsts, runs = zip(
            *chunks(base, range(first // each, -(-(first + count) // each))), strict=True
        )
        return torch.cat(runs).reshape(-1, columns)[first - firsts[0] * each :]

    return Description(
        count, columns, lambda start, stop: unscaled(values()[start:stop], base.dtype)
    )


def _fields(member: Encoded) -> dict[str, Any]:
    found = {"encoding": member.encoding, "attributes": dict(member.attributes)}
    return found | {
        "shape": member.shape,
        "dtype": dtype_name(member.dtype),
        "roles": [*member.parts],
    }


def _starts(encoded: Encoded) -> list[int]:
    """Each expert of a stack asks in turn, so the answer stays with the stack."""
    if "starts" not in encoded.derived:
        counts = (math.prod(member["shape"][:-1]) for member in encoded.attributes["members"])
        encoded.derived["starts"] = list(itertools.accumulate(counts, initial=0))
    starts: list[int] = encoded.derived["starts"]
    return starts


def member_of(encoded: Encoded, at: int) -> Encoded:
    return _encoded(encoded.attributes["members"][at], encoded.parts, f"{at}/")


def base_of(encoded: Encoded) -> Encoded:
    return _encoded(encoded.attributes["base"], encoded.parts, "")


def _encoded(fields: Mapping[str, Any], parts: Mapping[str, torch.Tensor], prefix: str) -> Encoded:
    own = {role: partial(parts.__getitem__, prefix + role) for role in fields["roles"]}
    shape, dtype = tuple(fields["shape"]), DTYPE_BY_NAME[fields["dtype"]]
    return Encoded(fields["encoding"], FetchedParts(own), fields["attributes"], shape, dtype)


def _weight(member: Encoded) -> Weight:
    return Weight("a member of a joined weight", member.shape, member.dtype, member, None)


ENCODINGS: dict[str, Encoding] = {STACK: stack, WINDOW: window, TURNED: transpose, WOVEN: woven}
