"""Rules that need only a config's settings, or the names of the stored tensors."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from quantkeep.formats.checks import FLOATS
from quantkeep.runtimes.served import Fault, Finding, Served

CONVERT = "Run `quantkeep convert --to compressed-tensors`, or `quantkeep dequantize`."
_PROJECTION = re.compile(r".*\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj")


@dataclass(frozen=True)
class Setting:
    """A runtime raises unless this key of the ``quantization_config`` has one of these values."""

    name: str
    """With a dot for each level. One inside a missing level is not checked."""
    allowed: tuple[Any, ...]
    """``None`` stands for a missing one."""
    unless: tuple[str, Any] | None = None
    """Another setting, and the value of it that lifts the rule."""

    def __call__(self, served: Served) -> Iterator[Finding]:
        holder: Any = served.quantization
        if self.unless and holder.get(self.unless[0]) == self.unless[1]:
            return
        *levels, name = self.name.split(".")
        for level in levels:
            holder = holder.get(level)
        if not isinstance(holder, Mapping):
            return
        value = holder.get(name)
        if (value.lower() if isinstance(value, str) else value) not in self.allowed:
            stated = "is not given" if value is None else f"is {repr(value)[:80]}"
            taken = " or ".join(repr(x) for x in self.allowed if x is not None) or "none"
            cause = f"The config's {self.name} {stated}, and here it takes only {taken}."
            yield Fault(cause, CONVERT), ()


@dataclass(frozen=True)
class NoKey:
    """No stored key may match this pattern."""

    pattern: str
    fault: Fault
    model_type: str = ".*"

    def __call__(self, served: Served) -> Iterator[Finding]:
        if re.fullmatch(self.model_type, served.model_type):
            keys = list(filter(re.compile(self.pattern).search, served.tensors))
            yield from [(self.fault, [key.rpartition(".")[0] for key in keys])] * bool(keys)


def fp8_scales(served: Served) -> Iterator[Finding]:
    """A server's ``fp8`` method has one scale for a tensor, or an inverse-named one for a block."""
    by_block = bool(served.quantization.get("weight_block_size"))
    stated = served.quantization.get("ignored_layers") or []
    stated = stated or served.quantization.get("modules_to_not_convert") or []
    # Servers and their models differ in how much of a name an entry must give, so any part will do.
    entries = {str(entry).removeprefix("model.") for entry in stated}
    for path, parts in served.layers.items():
        if "weight" not in parts:
            continue
        scale = parts.get("weight_scale_inv") or parts.get("weight_scale")
        if scale and not by_block and any(size > 1 for size in scale.shape):
            cause = "Without weight_block_size it takes one scale for a layer, and these have more."
            yield Fault(cause, CONVERT), [path]
        elif parts["weight"].dtype in FLOATS and _PROJECTION.fullmatch(path):
            words = path.split(".")
            runs = (".".join(words[a:b]) for b in range(len(words) + 1) for a in range(b))
            if path not in served.architecture.vision and entries.isdisjoint(runs):
                cause = "These are floats, which it reads as FP8 codes with no scale."
                yield Fault(cause, "Name them in modules_to_not_convert.", True), [path]
