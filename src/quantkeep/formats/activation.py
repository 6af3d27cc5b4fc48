"""How a layer quantizes its input, whatever the library and the encoding of its weight.

A layer records this in its attribute ``activation``, and the calibrated numbers in its parts:

- A static input has ``activation_scale``, which multiplies codes, or ``activation_amax``, the value
  of the largest code. An asymmetric one adds ``activation_zero_point``, for signed codes.
- NVFP4 is a dynamic group with a static global scale. That is given in one of the same two ways, or
  as ``activation_divisor``.

The attribute is left out where it would not account for all of the module's calibrated scales.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final, Literal

import msgspec

OTHER: Final = "other"
"""Stands for activations that are quantized dynamically, in a way that no record expresses."""


@dataclass(frozen=True)
class Activation:
    """Its fields are stored under these names, in this order, except those that are ``None``."""

    type: str
    """``"int"`` or ``"float"``."""
    bits: int
    symmetric: bool = True
    dynamic: bool = True
    """Whether scales are computed from each input, and not calibrated."""
    strategy: str = "tensor"
    """What shares a scale: the ``"tensor"``, a ``"token"`` or a ``"group"``."""
    group_size: int | None = None
    exponents: bool | None = None
    """Whether scales are powers of two, as in the MX formats."""


InputKind = Activation | Literal["other"] | None
"""All that can be said of an input. ``None`` says nothing."""

STATIC_FP8 = Activation("float", 8, dynamic=False)
FP8_TOKENS = Activation("float", 8, strategy="token")
INT8_TOKENS = Activation("int", 8, symmetric=False, strategy="token")


def in_groups(bits: int, size: int, *, exponents: bool | None = None) -> Activation:
    """Floats with a dynamic scale for each group."""
    return Activation("float", bits, strategy="group", group_size=size, exponents=exponents)


def input_attributes(kind: InputKind) -> dict[str, Any]:
    """The attributes that record this, to be merged into a layer's."""
    if isinstance(kind, Activation):
        return {"activation": {k: v for k, v in vars(kind).items() if v is not None}}
    return {"activation": kind} if kind else {}


def recorded_input(attributes: Mapping[str, Any]) -> InputKind:
    """Reverse ``input_attributes``. Raise ``ValueError`` for a record that is not valid."""
    if not isinstance(stored := attributes.get("activation"), dict):
        return OTHER if stored else None
    found = msgspec.convert(stored, Activation)
    # The defaults are for writing. A stored record that lacks a field says nothing about it.
    if not 1 <= found.bits <= 32 or not stored.keys() >= {"symmetric", "dynamic", "strategy"}:
        raise ValueError(f"its inputs cannot be {stored!r}")
    return found
