"""How a converted module quantizes its input."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from quantkeep.formats.activation import OTHER, Activation, input_attributes

_FLOAT_BITS = {(4, 3): 8, (2, 1): 4}
"""ModelOpt names a float by its exponent and mantissa bits."""


def rotates(quantizer: Any) -> bool:
    """Where a rotation has no settings, the attribute is just a switch."""
    return bool(getattr(quantizer, "rotate_is_enabled", quantizer._rotate))


def only_rounds(quantizer: Any) -> bool:
    """Whether it has none of the features that change what a scale means."""
    has_own_code = getattr(quantizer, "backend", None) is not None or quantizer.bias is not None
    return not (has_own_code or rotates(quantizer) or _is_constant(quantizer))


def _is_constant(quantizer: Any) -> bool:
    return getattr(quantizer, "_use_constant_amax", False)


def is_static(quantizer: Any) -> bool:
    fixed = hasattr(quantizer, "_amax") or _is_constant(quantizer)
    return bool(fixed and not quantizer.is_mx_format)


def describe(
    module: nn.Module, active: list[Any]
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """Return a layer's attributes and parts, given the activation quantizers that are on."""
    entry: Any = module._modules.get("input_quantizer")
    if active == [entry] and (described := _describe(entry, isinstance(module, nn.Linear))):
        parts = {"activation_amax": entry._amax} if is_static(entry) else {}
        return input_attributes(described), parts
    return input_attributes(None if all(map(is_static, active)) else OTHER), {}


def _describe(quantizer: Any, linear: bool) -> Activation | None:
    bits = quantizer._num_bits
    integer = isinstance(bits, int)
    if (
        not only_rounds(quantizer)
        or (integer and (quantizer._unsigned or quantizer._narrow_range))
        or not (integer or tuple(bits) in _FLOAT_BITS)
        or (is_static(quantizer) and quantizer._amax.numel() != 1)
    ):
        return None
    kind, bits = ("int", bits) if integer else ("float", _FLOAT_BITS[tuple(bits)])
    found = _grouped(quantizer, Activation(kind, bits))
    return found if found and (linear or found.strategy == "tensor") else None


def _grouped(quantizer: Any, found: Activation) -> Activation | None:
    settings, axis, static = quantizer._block_sizes or {}, quantizer._axis, is_static(quantizer)
    sizes = {k: size for k, size in settings.items() if isinstance(k, int)}
    if not sizes and axis is None:
        return replace(found, dynamic=not static)
    # The first forward turns a block of the whole last dimension into a tuple of the other axes.
    leading = not sizes and isinstance(axis, tuple) and axis == tuple(range(len(axis)))
    if leading or sizes == {-1: None}:
        return None if static else replace(found, strategy="token")
    if set(sizes) != {-1}:
        return None
    group = replace(found, strategy="group", group_size=sizes[-1])
    if quantizer.is_mx_format:
        return replace(group, exponents=True)
    if settings.get("scale_bits") is None:
        return None if static else group
    nvfp4 = settings.get("type") == "dynamic" and settings["scale_bits"] == (4, 3)
    return group if nvfp4 and static and quantizer._num_bits == (2, 1) else None
