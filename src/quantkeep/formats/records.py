"""Records that take stored tensors apart, and that join layers, without touching a byte.

The encodings are those of ``weights/joined.py``.
"""

import math
from collections.abc import Sequence
from typing import Any

from quantkeep.container.dtypes import DTYPES
from quantkeep.container.header import Entry
from quantkeep.container.manifest import LayerRecord, View

_FLOATS = "compressed_tensors.dense"
_FLOAT_ROLES = ({"weight"}, {"compressed", "bitmask"})
_JOINED = ("joined.woven", "joined.turned")


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[at + 1 :]) for at in range(len(shape)))


def whole_view(key: str, entry: Entry, code: str | None = None) -> View:
    """All of a stored tensor, with each row's bytes read as the dtype of this ``code``."""
    dtype, shape = DTYPES[code or entry.dtype], entry.shape
    if shape:
        shape = (*shape[:-1], shape[-1] * DTYPES[entry.dtype].bits // dtype.bits)
    return View(key, dtype.name, shape, row_major(shape))


def name_of(view: View) -> str:
    """A name that no other view of a reader's has."""
    return f"{view.base}:{view.dtype}:{view.offset}:{'x'.join(map(str, view.strides))}"


def item_of(view: View, at: int) -> View:
    """``view[at]``."""
    offset = view.offset + at * view.strides[0]
    return View(view.base, view.dtype, view.shape[1:], view.strides[1:], offset)


def permuted(view: View, order: Sequence[int]) -> View:
    shape, strides = (tuple(sizes[at] for at in order) for sizes in (view.shape, view.strides))
    return View(view.base, view.dtype, shape, strides, view.offset)


def unsqueezed(view: View) -> View:
    """``view[..., None]``."""
    return View(view.base, view.dtype, (*view.shape, 1), (*view.strides, 1), view.offset)


def float_layer(name: str, view: View) -> LayerRecord:
    """Floats, to be joined with other layers."""
    parts = {"weight": name}
    return LayerRecord(view.dtype, view.dtype, view.shape, parts, _FLOATS)


def stacked(members: Sequence[LayerRecord], shape: tuple[int, ...]) -> LayerRecord:
    """All the rows of each member in turn."""
    parts = {f"{at}/{role}": name for at, x in enumerate(members) for role, name in x.parts.items()}
    attributes = {"members": list(map(_fields, members))}
    return LayerRecord(
        members[0].scheme, members[0].dtype, shape, parts, "joined.stack", attributes
    )


def woven(members: Sequence[LayerRecord], runs: list[int], shape: tuple[int, ...]) -> LayerRecord:
    """So many rows of each member in turn, again and again."""
    layer = stacked(members, shape)
    layer.encoding, layer.attributes["runs"] = "joined.woven", runs
    return layer


def turned(base: LayerRecord) -> LayerRecord:
    """The transpose of each of its matrices."""
    *stack, rows, columns = base.shape
    attributes = {"base": _fields(base)}
    return LayerRecord(
        base.scheme, base.dtype, (*stack, columns, rows), base.parts, "joined.turned", attributes
    )


def only_moves_floats(layer: LayerRecord) -> bool:
    """Whether it has no codes, and is only pruned, or is joined from floats."""

    def is_plain(fields: dict[str, Any]) -> bool:
        own = fields["attributes"]
        if fields["encoding"] in _JOINED:
            return all(map(is_plain, own.get("members") or [own["base"]]))
        return fields["encoding"] == _FLOATS and set(fields["roles"]) in _FLOAT_ROLES

    try:
        return layer.encoding in (_FLOATS, *_JOINED) and is_plain(_fields(layer))
    except (AttributeError, LookupError, TypeError):  # Its decoder says what is wrong.
        return False


def _fields(member: LayerRecord) -> dict[str, Any]:
    fields = {name: getattr(member, name) for name in ("encoding", "attributes", "shape", "dtype")}
    return fields | {"roles": [*member.parts]}
