"""compressed-tensors' config: its groups, which modules they take, and what they do to inputs."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from quantkeep.errors import UnsupportedError
from quantkeep.formats.activation import OTHER, Activation, input_attributes
from quantkeep.formats.architecture import is_embedding
from quantkeep.formats.checks import positive
from quantkeep.formats.patterns import Patterns

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp6-pack-quantized"),
    *("dense", "fakequant", "mixed-precision"),
)
_SPARSE = ("dense", "sparse-bitmask", "sparse-24-bitmask")


def word(value: Any) -> str:
    """A config's word, or the value of the library's enum, in lower case."""
    return str(getattr(value, "value", value)).strip().lower()


@dataclass(frozen=True)
class Args:
    """How one tensor is quantized: the library's ``QuantizationArgs``."""

    type: str
    bits: int
    symmetric: bool
    strategy: str
    group_size: int | None
    block: tuple[int, int] | None
    dynamic: bool
    exponents: bool
    """Whether scales are powers of two, as in the MX formats."""

    @property
    def label(self) -> str:
        if self.block:
            return f"{self.type}{self.bits} block {self.block[0]}x{self.block[1]}"
        grouping = f"g{self.group_size}" if self.group_size else f"per-{self.strategy}"
        return f"{self.type}{self.bits} {grouping}"


def parse_args(fields: Mapping[str, Any] | None) -> Args | None:
    """Fill in the library's defaults."""
    if fields is None:
        return None
    size, block = fields.get("group_size"), None
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy = word(fields.get("strategy") or implied)
    if strategy == "block":
        sides: Any = fields.get("block_structure")
        tall, wide = map(int, sides.lower().split("x")) if isinstance(sides, str) else sides
        block = positive(tall, "a block's height"), positive(wide, "a block's width")
    return Args(
        word(fields.get("type", "int")),
        positive(fields.get("num_bits", 8), "num_bits"),
        word(fields.get("symmetric", True)) == "true",
        strategy,
        positive(size, "group_size") if strategy in ("group", "tensor_group") else None,
        block,
        word(fields.get("dynamic")) in ("true", "local"),
        word(fields.get("scale_dtype")).removeprefix("torch.") == "uint8",
    )


def activation(
    inputs: Args | None, outputs: Args | None, names: Collection[str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return a layer's attributes for its input, and which of the module's tensors has each role.

    ``names`` are the tensors that the module has.
    """
    if outputs is not None:
        dynamic = outputs.dynamic or (inputs is not None and inputs.dynamic)
        return input_attributes(OTHER if dynamic else None), {}
    if inputs is None:
        return {}, {}
    roles = {} if inputs.dynamic else {"activation_scale": "input_scale"}
    if not inputs.dynamic and not inputs.symmetric:
        roles["activation_zero_point"] = "input_zero_point"
    if inputs.strategy == "tensor_group":
        roles["activation_divisor"] = "input_global_scale"
    known = ("tensor", "token", "group", "tensor_group") if inputs.dynamic else ("tensor",)
    if inputs.strategy not in known or not all(name in names for name in roles.values()):
        return input_attributes(OTHER if inputs.dynamic else None), {}
    grouping = inputs.strategy.removeprefix("tensor_"), inputs.group_size, inputs.exponents or None
    found = Activation(inputs.type, inputs.bits, inputs.symmetric, inputs.dynamic, *grouping)
    return input_attributes(found), roles


@dataclass(frozen=True)
class Group:
    name: str
    format: str
    weights: Args | None
    inputs: Args | None
    outputs: Args | None


class Groups:
    """Finds a module's group as the library does: by name, then by pattern, then by class."""

    def __init__(self, config: Mapping[str, Any], where: object) -> None:
        _require_plain(config, where)
        self.all: list[Group] = []
        self._targets: dict[str, Group] = {}
        for name, fields in (config.get("config_groups") or {}).items():
            self.all.append(group := _group(name, fields, config, where))
            self._targets |= dict.fromkeys(_strings(fields["targets"]), group)
        self._ignored = set(_strings(config.get("ignore") or []))
        rules: list[tuple[str, Group | None]] = [(name, None) for name in sorted(self._ignored)]
        rules += [(name, self._targets[name]) for name in sorted(self._targets)]
        rules = [rule for rule in rules if rule[0].startswith("re:")]
        self._patterns = Patterns(name.removeprefix("re:") for name, _ in rules)
        self._matched = [group for _, group in rules]
        classes = sorted(t for t in self._targets if t.isidentifier() and t[0].isupper())
        self._by_class = {
            likely: [*dict.fromkeys(self._targets[t] for t in sorted(classes, key=likely.__ne__))]
            for likely in ("Embedding", "Linear")
        }

    def candidates(self, module: str) -> list[Group]:
        """A file does not record classes, so there may be several. The likeliest is first."""
        if module in self._ignored:
            return []
        at = self._patterns.first(module)
        if at is not None and self._matched[at] is None:
            return []
        # MoEExpertPacker puts the name of a stack in the place of its experts' names.
        stack = re.sub(r"experts\.\d+\.", "experts.", module)
        names = (module, stack, re.sub(r"(?<=experts\.)(gate|up)_proj$", "gate_up_proj", stack))
        named = next(filter(None, map(self._targets.get, names)), None)
        if group := named or (None if at is None else self._matched[at]):
            return [group]
        return self._by_class["Embedding" if is_embedding(module) else "Linear"]


def _strings(values: Any) -> list[str]:
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise ValueError(f"{values!r} is not a list of module names")
    return values


def _group(name: str, fields: Any, config: Mapping[str, Any], where: object) -> Group:
    if isinstance(fields, list):
        raise UnsupportedError(
            f"{where}: the group {name!r} only names a preset, whose meaning depends on the "
            "version of compressed-tensors. Save the model again, which spells it out."
        )
    sides = ("weights", "input_activations", "output_activations")
    weights, inputs, outputs = (parse_args(fields.get(side)) for side in sides)
    form = word(fields.get("format") or config.get("format") or "fakequant").replace("_", "-")
    if form not in _FORMATS:
        what = f"the format {form!r}"
    elif weights and weights.type not in ("int", "float"):
        what = f"weights of the type {weights.type!r}"
    elif weights and weights.dynamic:
        what = "weights without stored scales"
    else:
        return Group(name, form, weights, inputs, outputs)
    raise _unsupported(where, f"the group {name!r} has {what}")


def _require_plain(config: Mapping[str, Any], where: object) -> None:
    if (form := word((config.get("sparsity_config") or {}).get("format", "dense"))) not in _SPARSE:
        raise _unsupported(where, f"its weights have the sparse format {form!r}")
    for name, scheme in ((config.get("transform_config") or {}).get("config_groups") or {}).items():
        # A transform of weights alone is already part of them.
        if not all(word(use["location"]).startswith("weight") for use in scheme.get("apply", [])):
            raise UnsupportedError(
                f"{where}: the transform {name!r} rotates activations as the model runs, so the "
                "weights mean nothing without it. Quantize the model without online transforms."
            )


def _unsupported(where: object, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{where}: {what}, which quantkeep cannot read. Decompress it with compressed-tensors."
    )
