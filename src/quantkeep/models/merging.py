"""Giving a layer its merged weight, in its own scheme, and measuring what the rounding lost."""

import math
from dataclasses import dataclass, replace

import torch
from torch import nn

from quantkeep.adapters.protocol import replace_tensor
from quantkeep.adapters.registry import Registry
from quantkeep.errors import UnsupportedError
from quantkeep.formats.architecture import fused_groups
from quantkeep.models import attachments
from quantkeep.models.capture import layers_of
from quantkeep.models.floats import oriented
from quantkeep.models.source import from_nodes
from quantkeep.models.unwrapping import Target, naming
from quantkeep.models.walk import Node, claim_modules, walk
from quantkeep.quant.repacking import REMEDY
from quantkeep.tensors.layer import Layer, Rewrite
from quantkeep.tensors.memory import is_wide_float
from quantkeep.tensors.saver import PLAIN, TensorSaver
from quantkeep.weights.encodings import Encoded
from quantkeep.weights.schemes import NVFP4_RANGE
from quantkeep.weights.source import refuse_loose
from quantkeep.weights.weight import Weight, describe, materialize


@dataclass(frozen=True)
class Outcome:
    """What became of one update. Each number is a sum over the weight's values."""

    scheme: str
    update: float
    """Of the update's squares."""
    error: float
    """Of the squares of what the new values differ by from the exact sum."""
    along: float
    """Of the products of the update and the change that was really made."""
    calibrated: bool


class Merger:
    def __init__(self) -> None:
        self.registry = Registry()

    def _read(self, target: Target) -> tuple[Node, Weight, bool]:
        module = target.module
        for update in target.updates:
            if update.encoding is None:
                raise UnsupportedError(f"it has {update.scheme}")
        if any(tensor.is_meta for tensor in attachments.all_tensors(module).values()):
            raise UnsupportedError("it is offloaded. Load the model whole, and offload it later")
        nodes = claim_modules(module, self.registry)
        source = from_nodes(nodes, self.registry)
        return nodes[0], source.weights[target.name], bool(source.calibrated)

    def with_fused_layers(self, model: nn.Module, targets: list[Target]) -> list[Target]:
        """Keep an NVFP4 global scale shared among the layers that servers load as one.

        Where it has to grow, it does so by a power of two, so that layers without an adapter can
        follow with the values that they have.
        """
        modules, found = dict(walk(model)), {target.key: target for target in targets}
        for group in fused_groups(modules):
            members = [Target(path, modules[path], "weight") for path in group]
            changed = [found[member.key] for member in members if member.key in found]
            # A layer without an adapter may be of any kind, so the others are asked first.
            if not changed or (divisor := self._divisor(changed[0])) is None:
                continue
            members = [member for member in members if self._divisor(member) == divisor]
            changed = [found[member.key] for member in members if member.key in found]
            if len(members) < 2:
                continue
            excess = max(map(self._largest, changed)) * divisor / NVFP4_RANGE
            # The largest value has been rounded, and may lie that little past the range.
            growth = 2 ** math.ceil(math.log2(excess)) if excess > 1.01 else 1
            for member in members if growth > 1 else changed:
                found[member.key] = replace(found.get(member.key, member), growth=growth)
        return list(found.values())

    def _divisor(self, target: Target) -> float | None:
        with naming(target.path):
            weight = self._read(target)[1]
            divisor = None if weight.is_plain else describe(weight).divisor
        return None if divisor is None or divisor.numel() != 1 else float(divisor)

    def _largest(self, target: Target) -> float:
        with naming(target.path):
            weight = self._read(target)[1]
            values = _summed(weight, materialize(weight), target.updates)
            smoothing = describe(weight).input_scale
        return float((values if smoothing is None else values / smoothing).abs().amax())

    def merge(self, target: Target) -> Outcome:
        with naming(target.path):
            node, weight, calibrated = self._read(target)
            before = materialize(weight)
            wide = before.to(torch.float64 if before.dtype == torch.float64 else torch.float32)
            exact = _summed(weight, wide, target.updates)
            # Rounding an untouched weight again would only move it.
            if exact.equal(wide) and (target.growth or 1) == 1:
                return Outcome(weight.scheme, 0.0, 0.0, 0.0, False)
            is_wide = is_wide_float(before.dtype)
            values = _summed(weight, before, target.updates) if is_wide else exact
            self._write(target, node, values, before)
            weight = self._read(target)[1]
            after = _finite(materialize(weight).to(wide.dtype))
        update = exact - wide
        pairs = (update, update), (error := after - exact, error), (after - wide, update)
        squares, errors, along = (float((a * b).sum(dtype=a.dtype)) for a, b in pairs)
        return Outcome(weight.scheme, squares, errors, along, calibrated)

    def _write(
        self, target: Target, node: Node, values: torch.Tensor, before: torch.Tensor
    ) -> None:
        module, name, saver = target.module, target.name, TensorSaver(self.registry)
        held = attachments.all_tensors(module)
        if (layer := layers_of(node, saver).get(name)) is None:
            refuse_loose(held, "it", "Convert its checkpoint instead")
            limit = torch.finfo(before.dtype).max  # A plain FP8 weight would turn NaN past it.
            return replace_tensor(module, name, values.clamp(-limit, limit).to(before.dtype))
        new, old = Rewrite(layer, values, before, target.growth), held.get(name)
        kinds = map(self.registry.module_type, node.claims)
        if requantize := next((kind.requantize for kind in kinds if kind.requantize), None):
            return requantize(module, name, new)
        if old is not None and (kind := saver.tensor_type(old)) and kind.requantize:
            return replace_tensor(module, name, kind.requantize(old, new))
        if old is not None and type(old) in PLAIN and (old.dtype, old.shape) == _form(values):
            return replace_tensor(module, name, new.moved(old))  # Its forward does the rounding.
        raise UnsupportedError(f"quantkeep cannot round new values to {layer.scheme}. {REMEDY}")


def _form(tensor: torch.Tensor) -> tuple[torch.dtype, torch.Size]:
    return tensor.dtype, tensor.shape


def _summed(weight: Weight, base: torch.Tensor, updates: tuple[Layer, ...]) -> torch.Tensor:
    """Add the updates in the dtype of ``base``, by the same steps as a float export."""
    found = (oriented(update, weight.scheme) for update in updates)
    encoded = tuple(
        Encoded(x.encoding or "", x.parts, x.attributes, tuple(x.shape), base.dtype) for x in found
    )
    return _finite(
        materialize(replace(weight, base=lambda: base, dtype=base.dtype, updates=encoded))
    )


def _finite(values: torch.Tensor) -> torch.Tensor:
    if not values.isfinite().all():
        raise UnsupportedError("the merged weight would hold NaN or infinite values")
    return values
