"""Making a float model's layers round their inputs, as the checkpoint's records say they do."""

import math
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from quantkeep.container.manifest import places
from quantkeep.formats.architecture import path_of
from quantkeep.weights import schemes
from quantkeep.weights.activations import Input, activation_of, input_of
from quantkeep.weights.description import E2M1
from quantkeep.weights.source import Source
from quantkeep.weights.weight import describe

_LARGEST_FLOATS = {8: 448.0, 4: 6.0}


class Rounding(NamedTuple):
    applied: tuple[str, ...]
    """The layers that now round their inputs."""
    left_out: tuple[str, ...]
    """The modules whose activations the checkpoint quantizes, and that stay floats."""


def round_inputs(model: nn.Module, source: Source) -> Rounding:
    """``source`` has its published names. Experts in a stack have no module to hook."""
    modules = dict(model.named_modules(remove_duplicate=False))
    wanted = dict.fromkeys([*map(path_of, source.calibrated), *_unrecorded(source)])
    applied, hooked = dict[str, None](), set()
    for key, weight in source.weights.items():
        if not activation_of(weight):
            continue
        wanted[path := path_of(key)] = None
        found, architecture = input_of(weight), source.architecture
        module = modules.get(architecture.module_of(path))
        # A LoRA takes the input unrounded, but here it is merged.
        if found is None or module is None or weight.updates or path in architecture.recut:
            continue
        if found.args["type"] == "float" and found.args["num_bits"] not in _LARGEST_FLOATS:
            continue
        smoothing = describe(weight).input_scale
        if smoothing is not None and len(weight.shape) != 2:
            continue
        if module not in hooked:
            module.register_forward_pre_hook(partial(_hook, found, smoothing))
        hooked.add(module)
        applied[path] = None
    return Rounding((*applied,), tuple(path for path in wanted if path not in applied))


def _unrecorded(source: Source) -> Iterator[str]:
    """LLM.int8 and torch.ao's dynamic layers round inputs inside their kernels, with no record."""
    if source.checkpoint is None:
        return
    manifest = source.checkpoint.manifest
    for key, layer in manifest.layers.items():
        if layer.encoding in ("bitsandbytes.int8", "bitsandbytes.fake_int8"):
            yield path_of(key)
    for place in places(manifest.modules):
        if any(re.match(r"torch_ao\.(qat_)?dynamic\.", tag) for tag in place.record.adapters):
            yield place.float_path


def _hook(found: Input, smoothing: Any, module: nn.Module, args: tuple[Any, ...]) -> Any:
    if smoothing is None:
        return rounded(args[0], found), *args[1:]
    # The weight has these scales folded in, and the library rounds what they have scaled.
    factors = smoothing.flatten().float()
    return rounded(args[0] * factors, found) / factors.where(factors != 0, 1.0), *args[1:]


def rounded(values: torch.Tensor, found: Input) -> torch.Tensor:
    """Give the nearest values that the input's codes can stand for."""
    if not values.numel():
        return values
    args = found.args
    rows = values.float().reshape(
        -1, values.numel() if args["strategy"] == "tensor" else values.shape[-1]
    )
    groups = schemes.in_groups(rows, args["group_size"])
    scale, zero = _grid(groups, found)
    if args["type"] == "int":
        half = 2 ** (args["num_bits"] - 1)
        codes = ((groups / scale).round() + zero).clamp(-half, half - 1) - zero
    else:
        codes = _nearest_floats(groups / scale, args["num_bits"])
    return (codes * scale).flatten(1)[:, : rows.shape[1]].reshape(values.shape).to(values.dtype)


def _grid(groups: torch.Tensor, found: Input) -> tuple[torch.Tensor | float, torch.Tensor | float]:
    """Return each group's scale and zero point."""
    args, stored, tiny = found.args, found.values, torch.finfo().tiny
    if "input_scale" in stored:
        return stored["input_scale"] or tiny, stored.get("input_zero_point", 0)
    half = 2 ** (args["num_bits"] - 1)
    largest = half - 1 if args["type"] == "int" else _LARGEST_FLOATS[args["num_bits"]]
    low, high = (bound[..., None] for bound in schemes.ranges(groups, args["symmetric"]))
    if not args["symmetric"]:
        scale = ((high - low) / (2 * half - 1)).clamp(min=tiny)
        return scale, (-low / scale).round() - half
    if args.get("scale_dtype") == "torch.uint8":
        # From 7/4 of a power of two upward, the next one is taken.
        power = (high * 8 / 7).log2().floor() - math.floor(math.log2(largest))
        return power.exp2().clamp(min=tiny), 0
    if divisor := stored.get("input_global_scale"):
        return _nearest_floats(high / largest * divisor, 8).clamp(min=2.0**-9) / divisor, 0
    return (high / largest).clamp(min=tiny), 0


def _nearest_floats(values: torch.Tensor, bits: int) -> torch.Tensor:
    if bits == 4:
        return E2M1[schemes.e2m1_codes(values).long()]
    return values.clamp(-_LARGEST_FLOATS[8], _LARGEST_FLOATS[8]).to(schemes.E4M3).float()
