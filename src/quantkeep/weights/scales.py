"""Refusing a weight whose scales are not finite, without decoding it."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from quantkeep.errors import QuantkeepError
from quantkeep.weights.composed import COMPOSED
from quantkeep.weights.encodings import Encoded
from quantkeep.weights.encodings.gguf import block_scales
from quantkeep.weights.weight import Weight, blame, failed_check

_GRID = re.compile(r"scale|max\b|amin|SCB|divisor|zero|shift|offset|quant_map")
_OF_ACTIVATIONS = re.compile(r"activation_|weight\.act_(quant|per_tensor)")
_DIVISORS = ("weight_global_scale", "divisor")
_DIVIDING = ("fp8.divided", "modelopt.int4")
_RUN_BYTES = 1 << 24


def is_activation_role(role: str) -> bool:
    return bool(_OF_ACTIVATIONS.match(role))


def check_scales(weight: Weight, release: Callable[[], None] = lambda: None) -> None:
    """Read each scale, zero point and offset once. One that is NaN would spoil its whole block."""
    if not isinstance(weight.base, Encoded):
        return
    with blame(weight), torch.no_grad():
        encoded = weight.base
        if encoded.encoding == COMPOSED:
            base = encoded.attributes["base"]
            encoded = replace(encoded, encoding=base["encoding"], attributes=base["attributes"])
        for role, values in _grids(encoded, release):
            if fault := _fault(values, role, encoded.encoding):
                raise bad_scale(weight, role, fault)


def bad_scale(weight: Weight, role: str, fault: str) -> QuantkeepError:
    part = f"tensor {weight.names[role]!r}" if role in weight.names else f"the part {role!r}"
    cause = f"{part} holds a scale that is {fault}, which would spoil {weight.key!r}"
    return failed_check(weight, f"{cause}. Quantize the original model again, or get a sound copy.")


def _grids(encoded: Encoded, release: Callable[[], None]) -> Iterator[tuple[str, torch.Tensor]]:
    if encoded.encoding == "diffusers.gguf":
        encoded = replace(encoded, parts={"blocks": encoded.part("weight.data")})
    if encoded.encoding in ("gguf.blocks", "diffusers.gguf"):
        for scales in block_scales(encoded, _RUN_BYTES):
            yield "blocks", scales
            release()
    for role in encoded.parts:
        if _GRID.search(role) and not is_activation_role(role):
            part = encoded.parts[role]
            # Bytes are E8M0 as scales, and otherwise codes.
            if part.dtype == torch.uint8 and "scale" in role:
                yield role, part.view(torch.float8_e8m0fnu)
            elif part.is_floating_point():
                yield role, part


def _fault(values: torch.Tensor, role: str, encoding: str) -> str | None:
    if values.is_meta or not values.numel():
        return None
    if values.itemsize == 1:  # Torch cannot reduce these, but few of their 256 values occur.
        counts = values.view(torch.uint8).flatten().bincount()
        values = counts.nonzero().to(torch.uint8).view(values.dtype).float()
    low, high = (bound.item() for bound in values.aminmax())
    if math.isnan(low) or math.isnan(high):
        return "NaN"
    divides = role in _DIVISORS or (role == "scale" and encoding in _DIVIDING)
    if divides and low <= 0 and not values.all():
        return "a divisor of zero"
    # ModelOpt divides a block of zeros by infinity.
    if math.isinf(low) or math.isinf(high):
        return None if divides and encoding == "modelopt.int4" else "infinite"
    return None
