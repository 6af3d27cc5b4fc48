"""Any weight as a ``QuantizedTensor`` presents it: merged with its updates, turned and cast."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from quantkeep.tensors.memory import DTYPE_BY_NAME
from quantkeep.weights.description import Affine, Description, unscaled
from quantkeep.weights.encodings import Encoded, Encoding
from quantkeep.weights.weight import Weight, describe, materialize

COMPOSED = "quantkeep.composed"


def composed(encoded: Encoded) -> Description:
    """Another weight, after its ``updates``, transposed if ``turned``, and cast to this dtype.

    ``base`` and each update have an ``encoding``, its ``attributes``, a ``shape`` and a ``dtype``.
    A base without an encoding is the part ``weight``. Update ``i`` has the parts named ``+i.role``.
    """
    found = encoded.attributes
    base = base_of(encoded)
    updates = [_inner(item, encoded.parts, f"+{at}.") for at, item in enumerate(found["updates"])]
    turned = bool(found["turned"])
    if encoded.shape != (base.shape[::-1] if turned else base.shape):
        raise ValueError(f"its base has the shape {list(base.shape)}")
    values = base if base.encoding else lambda: base.parts["weight"]
    weight = Weight("a composed weight", base.shape, base.dtype, values, None, tuple(updates))
    if base.encoding and not updates:
        inner = describe(weight)
        return replace(inner, transposed=inner.transposed != turned, through=base.dtype)
    # An update may round by how many rows it gets, so all are made at once, and read in one step.
    count, columns = (base.shape or (1,))[0], math.prod(base.shape[1:])
    whole = cache(lambda: materialize(weight).reshape(count, columns))

    def read(start: int, stop: int) -> Affine:
        return unscaled(whole()[start:stop], base.dtype)

    return Description(count, columns, read, step=count, transposed=turned)


def base_of(encoded: Encoded) -> Encoded:
    return _inner(encoded.attributes["base"], encoded.parts, "")


def _inner(fields: Mapping[str, Any], parts: Mapping[str, torch.Tensor], prefix: str) -> Encoded:
    if fields["encoding"] == COMPOSED:
        raise ValueError("a composed weight cannot hold another")
    roles = [role for role in parts if role.startswith(prefix) and (prefix or role[:1] != "+")]
    own = {role.removeprefix(prefix): parts[role] for role in roles}
    shape, dtype = tuple(fields["shape"]), DTYPE_BY_NAME[fields["dtype"]]
    return Encoded(fields["encoding"] or "", own, fields["attributes"], shape, dtype)


ENCODINGS: dict[str, Encoding] = {COMPOSED: composed}
