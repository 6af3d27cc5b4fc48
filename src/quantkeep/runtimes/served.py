"""A checkpoint as a runtime sees it, a runtime's rules, and what comes of applying them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from quantkeep.formats.architecture import Architecture
from quantkeep.formats.loose import Stored
from quantkeep.formats.protocol import quantization_of


@dataclass(frozen=True, eq=False)
class Served:
    """The files need not exist yet, so a writer can ask about its plan."""

    config: Mapping[str, Any]
    """``config.json``, with its ``quantization_config``."""
    tensors: Mapping[str, Stored]
    read: Callable[[str], bytes]
    """Gives a stored tensor's bytes. Rules ask only for those of one value, such as a scale."""
    architecture: Architecture
    """Under the names in ``tensors``."""

    @cached_property
    def quantization(self) -> Mapping[str, Any]:
        return quantization_of(self.config)

    @cached_property
    def format(self) -> str:
        return str(self.quantization.get("quant_method", "float"))


@dataclass(frozen=True)
class Objection:
    """One reason why a runtime would not compute what a checkpoint says."""

    runtime: str
    layers: tuple[str, ...]
    """Under their names in the files. None are named where the cause is in the whole."""
    cause: str
    remedy: str
    silent: bool
    """Whether the runtime gives wrong outputs with no error. Otherwise it raises."""


class Fault(NamedTuple):
    """An objection without its runtime and layers."""

    cause: str
    remedy: str
    silent: bool = False


Finding = tuple[Fault, Iterable[str]]
Rule = Callable[[Served], Iterable[Finding]]


@dataclass(frozen=True)
class Runtime:
    name: str
    version: str
    """The release whose source the rules were read from."""
    formats: Mapping[str, Sequence[Rule]]
    """The rules for each format that it has a loader for."""

    def takes(self, served: Served) -> bool:
        return served.format in self.formats

    def objections(self, served: Served) -> list[Objection]:
        layers: dict[Fault, dict[str, None]] = {}
        for rule in self.formats.get(served.format, ()):
            for fault, paths in rule(served):
                layers.setdefault(fault, {}).update(dict.fromkeys(paths))
        found = [Objection(self.name, tuple(paths), *fault) for fault, paths in layers.items()]
        return sorted(found, key=lambda objection: not objection.silent)
