"""The float model's keys for the state dict of a model that torch.ao has converted.

A linear layer ``m`` holds its weight and bias as a pair in ``m._packed_params._packed_params``, and
an embedding its weight in ``m._packed_params._packed_weight``. Both have a ``dtype`` there too.
A convolution has a quantized ``m.weight``. ``m.scale`` and ``m.zero_point`` are the output's.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch

from quantkeep.container.manifest import join
from quantkeep.tensors.native import native_layer

_PACKED = re.compile(r"(?:(.+)\.)?_packed_params\.(dtype|_packed_params|_packed_weight)")
_SCALE = re.compile(r"(?:(.+)\.)?(\w*_)?scale(_\d+)?")
"""FX gives those between modules such names as ``fc_input_scale_0``."""


def float_view(state: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]] | None:
    """Return tensors and layers by float key, and the calibrated modules. ``None`` for another."""
    if not any(_PACKED.fullmatch(key) or _is_weight(key, value) for key, value in state.items()):
        return None
    used, calibrated = set(), []
    for key, scale in state.items():
        if match := _SCALE.fullmatch(key):
            partner = join(match[1] or "", f"{match[2] or ''}zero_point{match[3] or ''}")
            if _is_number(scale) and _is_number(state.get(partner)):
                used |= {key, partner}
                # A dynamic layer leaves the pair as it was made.
                calibrated += [match[1] or ""] * (scale.item() != 1 or state[partner].item() != 0)
    entries: dict[str, Any] = {}
    for key, value in state.items():
        packed = _PACKED.fullmatch(key)
        module, kind = (packed[1] or "", packed[2]) if packed else ("", None)
        match kind, value:
            case "dtype", torch.dtype():
                pass
            case "_packed_params", (torch.Tensor() as weight, torch.Tensor() | None as bias):
                entries[join(module, "weight")] = native_layer(weight)
                entries |= {} if bias is None else {join(module, "bias"): bias}
            case "_packed_weight", torch.Tensor():
                entries[join(module, "weight")] = native_layer(value)
            case _ if key not in used and value is not None:
                entries[key] = value
    if not all(isinstance(value, torch.Tensor) for key, value in entries.items() if key in state):
        return None  # It is more than a model's state, and has no float meaning as a whole.
    return entries, list(dict.fromkeys(calibrated))


def _is_weight(key: str, value: Any) -> bool:
    is_quantized = isinstance(value, torch.Tensor) and value.is_quantized
    return is_quantized and key.rpartition(".")[2] == "weight"


def _is_number(value: Any) -> bool:
    return type(value) is torch.Tensor and value.numel() == 1 and not value.is_quantized
