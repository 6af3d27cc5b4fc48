"""A checkpoint as a runtime sees it, a runtime's rules, and what comes of applying them."""

import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from quantkeep.formats.architecture import Architecture, with_roles
from quantkeep.formats.detect import all_readers
from quantkeep.formats.gguf_header import Contents
from quantkeep.formats.loose import Stored, find_loose
from quantkeep.formats.protocol import quantization_of

T = TypeVar("T")

BARE = "tensors without a model's config"
UNLABELLED = "codes without a quant_method"


@dataclass(frozen=True, eq=False)
class Served:
    """The files need not exist yet, so a writer can ask about its plan."""

    config: Mapping[str, Any]
    """``config.json``, with its ``quantization_config``, or a GGUF's metadata."""
    tensors: Mapping[str, Stored]
    read: Callable[[str], bytes]
    """Gives a stored tensor's bytes. Rules ask only for those of one value, such as a scale."""
    architecture: Architecture
    """Under the names in ``tensors``."""
    container: str = "safetensors"
    side_json: Callable[[str], Mapping[str, Any]] = lambda name: {}
    _derived: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of_gguf(cls, contents: Contents) -> "Served":
        tensors = {key: Stored(x.type, x.shape) for key, x in contents.tensors.items()}
        return cls(contents.metadata, tensors, lambda key: b"", Architecture(), "gguf")

    def derived(self, make: Callable[["Served"], T]) -> T:
        """Work something out once, for all the rules that need it."""
        if make not in self._derived:
            self._derived[make] = make(self)
        return self._derived[make]

    @cached_property
    def quantization(self) -> Mapping[str, Any]:
        stated: Mapping[str, Any] = quantization_of(self.config)
        if not stated and self.loose and (side := self.side_json("hf_quant_config.json")):
            stated = {"quant_method": "modelopt", **side}
        nested = stated.get("quantization")  # As ModelOpt has it.
        return {**stated, **nested} if isinstance(nested, dict) else stated

    @cached_property
    def format(self) -> str:
        """What selects a loader: the container, or else the ``quant_method``."""
        if self.container != "safetensors":
            return self.container
        if "model_type" not in self.config:
            return BARE
        if self.quantization.get("load_in_4bit") or self.quantization.get("load_in_8bit"):
            return "bitsandbytes"
        if method := self.quantization.get("quant_method"):
            return str(method).lower()
        if "bits" in (self.config.get("quantization") or ()):
            return "mlx"
        return UNLABELLED if self.loose else "float"

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type"))

    @cached_property
    def loose(self) -> list[str]:
        """The keys of the codes and scales, as far as their names and dtypes give them away."""
        return [key for key, _ in find_loose(self.tensors, all_readers(), quantized=False)]

    @cached_property
    def layers(self) -> dict[str, dict[str, Stored]]:
        """The tensors of each module that holds a matrix, by their names in it."""
        modules: dict[str, dict[str, Stored]] = {}
        for key, tensor in self.tensors.items():
            path, _, name = key.rpartition(".")
            modules.setdefault(path, {})[sys.intern(name)] = tensor
        return {
            path: parts
            for path, parts in modules.items()
            if "weight_packed" in parts or ("weight" in parts and len(parts["weight"].shape) > 1)
        }

    @cached_property
    def routers(self) -> frozenset[str]:
        """With those that are no linear layer to transformers, as they are one to a server."""
        return with_roles({"linears": self.layers}, self.tensors).routers


@dataclass(frozen=True)
class Objection:
    """One reason why a runtime would not compute what a checkpoint says."""

    runtime: str | None
    """``None`` where no runtime takes the format."""
    layers: tuple[str, ...]
    """Under their names in the files. Empty where the cause is in the whole."""
    cause: str
    remedy: str
    silent: bool
    """Whether the runtime gives wrong outputs with no error. Otherwise it raises."""


class Fault(NamedTuple):
    """An objection without its runtime and layers."""

    cause: str
    remedy: str
    silent: bool = False

    def silent_if(self, silent: object) -> "Fault":
        return self._replace(silent=bool(silent))


Finding = tuple[Fault, Iterable[str]]
Rule = Callable[[Served], Iterable[Finding]]


@dataclass(frozen=True)
class Runtime:
    name: str
    version: str
    """The release whose source the rules were read from."""
    formats: Mapping[str, Sequence[Rule]]
    """The rules for each format that it has a loader for."""
    overlooks: str = ""
    """A pattern for the other formats that it loads all the same, as if they held floats."""
    needs_tokens: bool = False
    """Whether it runs only models that take text."""
    on_request: Sequence[str] = ()
    """The formats for which it is asked only by name, since few users take them there."""

    def takes(self, served: Served) -> bool:
        return served.format in self.formats and not self._is_other_kind(served)

    def _is_other_kind(self, served: Served) -> bool:
        layers = served.architecture
        return self.needs_tokens and bool(layers.layers) and not layers.embeddings

    def objections(self, served: Served) -> list[Objection]:
        layers: dict[Fault, dict[str, None]] = {}
        for rule in self.formats[served.format] if self.takes(served) else [self._not_taken]:
            for fault, paths in rule(served):
                layers.setdefault(fault, {}).update(dict.fromkeys(paths))
        found = [Objection(self.name, tuple(paths), *fault) for fault, paths in layers.items()]
        return sorted(found, key=lambda objection: not objection.silent)

    def _not_taken(self, served: Served) -> Iterable[Finding]:
        if served.format in self.formats:
            yield Fault("It runs only models that take text.", "Use transformers."), ()
        else:
            fault, paths = no_loader(served)
            yield fault.silent_if(re.fullmatch(self.overlooks, served.format)), paths


def no_loader(served: Served) -> Finding:
    convert = "`quantkeep convert --to compressed-tensors`, or `quantkeep dequantize`"
    if served.format == BARE:
        cause = "No config.json names a model of transformers, so there is none to load into."
        return Fault(cause, "Save the model itself, or open the folder that has its config."), ()
    if served.format == UNLABELLED:
        cause = "These are codes or scales, and config.json has no quant_method to decode them by."
        return Fault(cause, f"Restore its quantization_config, or run {convert}."), served.loose
    return Fault(f"There is no loader for the format {served.format!r}.", f"Run {convert}."), ()
