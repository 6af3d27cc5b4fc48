"""Choosing the device for each restored module."""

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import nn

from quantkeep.container.manifest import join
from quantkeep.errors import UsageError
from quantkeep.models.attachments import unwrap
from quantkeep.models.capture import own_tensors
from quantkeep.models.restore import Placement
from quantkeep.models.walk import children
from quantkeep.tensors.loader import CPU

_Item = TypeVar("_Item")
Device = str | int | torch.device


def as_device(device: Device) -> torch.device:
    try:
        found = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise UsageError(f"The device {device!r} cannot be used here ({error}).") from None
    return CPU if found == CPU else found


def lookup(by_path: Mapping[str, _Item], path: str, default: _Item) -> _Item:
    """Return the entry for a module, or else for its nearest ancestor that has one."""
    while path and path not in by_path:
        path = path.rpartition(".")[0]
    return by_path.get(path, default)


def nearest(devices: Mapping[str, torch.device]) -> Placement:
    """Give each module the device of its nearest listed ancestor, or else the CPU."""

    return lambda path: lookup(devices, path, CPU)


def skeleton_placement(model: nn.Module, device: Device | None) -> Placement:
    """Use the device asked for, or else keep each module where the skeleton has it."""
    if device is not None:
        return nearest({"": as_device(device)})
    devices: dict[str, torch.device] = {}

    def visit(module: nn.Module, path: str) -> torch.device | None:
        found = [tensor.device for tensor in own_tensors(module).values() if not tensor.is_meta]
        for name, child in children(module).items():
            if child is not None and (below := visit(child, join(path, name))):
                found.append(below)
        if found:
            devices[path] = found[0]
        return devices.get(path)

    visit(unwrap(model), "")
    return nearest(devices)
