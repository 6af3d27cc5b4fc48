"""A compressed-tensors config as every runtime parses it, and the tensors that it calls for."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from quantkeep.formats.checks import FLOATS
from quantkeep.formats.compressed_tensors_config import Args, parse_args, word
from quantkeep.formats.loose import Stored
from quantkeep.runtimes.served import Fault, Finding, Rule, Served

Parts = Mapping[str, Stored]
"""A layer's tensors, by their names in the module."""

REWRITE = "`quantkeep convert --to compressed-tensors` writes a config that fits."
_PARTS = {"weight", "weight_packed", "weight_scale", "weight_zero_point", "weight_global_scale"}
_PARTS |= {"input_scale", "input_global_scale"}


@dataclass(frozen=True)
class Scheme:
    format: str
    weights: Args
    inputs: Args | None
    quantizes_outputs: bool

    @cached_property
    def words(self) -> tuple[str, str, str]:
        """Such as ``int4 group-128 asymmetric``, ``float8 dynamic token`` and the format."""
        inputs = self.inputs and _words(self.inputs, "dynamic" if self.inputs.dynamic else "static")
        return _words(self.weights), inputs or "", self.format

    def __str__(self) -> str:
        weights, inputs, form = self.words
        return f"{weights} weights with {inputs or 'unquantized'} inputs, as {form}"

    @cached_property
    def needs(self) -> frozenset[str]:
        """The tensors that a runtime makes room for."""
        wanted = {
            "weight_packed" if "pack" in self.format else "weight": True,
            "weight_scale": True,
            "weight_zero_point": not self.weights.symmetric,
            "weight_global_scale": self.weights.strategy == "tensor_group",
            "input_scale": self.inputs and not self.inputs.dynamic,
            "input_global_scale": self.inputs and self.inputs.strategy == "tensor_group",
        }
        return frozenset(name for name, is_wanted in wanted.items() if is_wanted)

    def tiles(self, parts: Parts) -> bool:
        """Whether there is a scale for each group of the codes."""
        args, codes = self.weights, parts.get("weight_packed") or parts["weight"]
        if len(codes.shape) < 2:
            return False
        (*stack, rows, words), grid = codes.shape, parts["weight_scale"].shape
        grid = grid[len(stack) :]
        if args.strategy == "tensor":
            return all(size == 1 for size in grid)
        most = least = words
        if "weight_packed" in parts:  # The last word of a row may be part padding.
            width = 32 if codes.dtype == "I32" else 8
            most, least = words * width // args.bits, (words - 1) * width // args.bits + 1
        tall, wide = args.block or (1, args.group_size or max(most, 1))
        fits = len(grid) == 2 and grid[0] == -(-rows // tall)
        return fits and -(-least // wide) <= grid[1] <= -(-most // wide)


def _words(args: Args, timing: str = "") -> str:
    size = "x".join(map(str, args.block)) if args.block else args.group_size
    words = [f"{args.type}{args.bits}", timing, f"{args.strategy}{f'-{size}' * bool(size)}"]
    words += ["e8m0"] * (args.exponents and args.bits == 8) + ["asymmetric"] * (not args.symmetric)
    return " ".join(filter(None, words))


class Config(NamedTuple):
    groups: list[tuple[Scheme, list[str]]]
    """Those that quantize weights, each with its targets."""
    ignore: list[str]
    settings: Mapping[str, Any]

    @property
    def targets(self) -> dict[str, Scheme]:
        return {target: scheme for scheme, targets in self.groups for target in targets}


def config_of(served: Served) -> Config:
    # Early versions nested one config in another.
    settings = {**served.quantization, **(served.quantization.get("quantization_config") or {})}
    groups = []
    for fields in (settings.get("config_groups") or {}).values():
        if weights := parse_args(fields.get("weights")):
            form = word(fields.get("format") or settings.get("format"))
            inputs, outputs = fields.get("input_activations"), fields.get("output_activations")
            scheme = Scheme(form, weights, parse_args(inputs), bool(outputs))
            groups.append((scheme, list(fields["targets"])))
    return Config(groups, list(settings.get("ignore") or []), settings)


def is_quantized(parts: Parts) -> bool:
    return "weight_scale" in parts or "weight_packed" in parts


def holds_codes(parts: Parts) -> bool:
    """A model that only simulates quantization has scales beside float weights."""
    return is_quantized(parts) and ("weight" not in parts or parts["weight"].dtype not in FLOATS)


def misfit(scheme: Scheme | None, parts: Parts, strict: bool) -> Fault | None:
    """Compare what a runtime makes room for with what is stored.

    None notices a tensor that is missing. A ``strict`` one raises for one that it has no place for.
    """
    stored, needed = _PARTS & parts.keys(), scheme.needs if scheme else {"weight"}
    raises = strict and not stored <= needed
    if scheme is None:
        cause = "These are quantized, but it finds no target for them under the names that it uses."
        remedy = f"Put those names in targets, and not in ignore. {REWRITE}"
        return Fault(cause, remedy, not raises) if holds_codes(parts) or raises else None
    if not is_quantized(parts):
        cause = "These are floats, but a target takes them, under the names that it uses."
        return Fault(cause, f"Put those names in ignore. {REWRITE}", not raises)
    if raises or not needed <= stored:
        names = ", ".join(sorted(needed ^ stored if strict else needed - stored))
        cause = f"It takes them for {scheme}, and they differ from that in having {names} or not."
        return Fault(cause, "Give them the group that they were written with.", not raises)
    if not scheme.tiles(parts):
        cause = f"It takes them for {scheme}, and their scales have another shape."
        return Fault(cause, "Give them the group that they were written with.")
    return None


class Kernel(NamedTuple):
    """Patterns for a scheme's words. An empty one for the inputs stands for unquantized ones."""

    weights: str
    inputs: str = ""
    format: str = ".*"
    fault: Fault | None = None
    """What goes wrong, where a runtime chooses this kernel and should not."""
    needs_outputs: bool = False


def kernel_fault(kernels: Sequence[Kernel], scheme: Scheme, what: str, remedy: str) -> Fault | None:
    """The first kernel that matches is the one that runs."""
    for kernel in kernels:
        matches = all(map(re.fullmatch, kernel[:3], scheme.words))
        if matches and (scheme.quantizes_outputs or not kernel.needs_outputs):
            return kernel.fault
    return Fault(f"It cannot run {what} of {scheme}.", remedy)


def no_sparsity(*, silent: bool) -> Rule:
    def rule(served: Served) -> Iterator[Finding]:
        if masks := [key for key in served.tensors if key.endswith(".bitmask")]:
            cause = "These are sparse, and compressed-tensors has dropped its sparse formats."
            remedy = "Run `quantkeep convert --to compressed-tensors`, or `quantkeep dequantize`."
            yield Fault(cause, remedy, silent), [key.removesuffix(".bitmask") for key in masks]

    return rule


def no_group_order(served: Served) -> Iterator[Finding]:
    """From 0.20 on, compressed-tensors raises as it parses such a config."""
    groups = (served.derived(config_of).settings.get("config_groups") or {}).values()
    orders = {word((group.get("weights") or {}).get("actorder")) for group in groups}
    if orders & {"true", "group", "dynamic"}:
        cause = "Its groups follow activation order, which compressed-tensors no longer reads."
        remedy = "Quantize it again with actorder='weight', or run `quantkeep dequantize`."
        yield Fault(cause, remedy), [k for k, x in served.layers.items() if "weight_g_idx" in x]


def cache_scales(served: Served) -> Iterator[Finding]:
    scheme = parse_args(served.derived(config_of).settings.get("kv_cache_scheme"))
    if scheme is None or scheme.dynamic:
        return
    places = ("{}_scale", "attn.{}_scale", "{0}_proj.{0}_scale", "{}_proj.output_scale")
    lacking = [
        attention
        for path in served.layers
        if path.endswith(".k_proj") and path not in served.architecture.vision
        for attention in [path.removesuffix(".k_proj")]
        for side in "kv"
        if not any(f"{attention}.{place.format(side)}" in served.tensors for place in places)
    ]
    if lacking:
        cause = "The config has a kv_cache_scheme, and these have no k_scale or no v_scale."
        yield Fault(cause, "Calibrate the cache, or remove kv_cache_scheme.", True), lacking
