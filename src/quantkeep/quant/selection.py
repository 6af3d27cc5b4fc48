"""Choosing the layers that the built-in quantizer takes."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from quantkeep.errors import UsageError, listing
from quantkeep.formats.architecture import Architecture

Patterns = str | Iterable[str] | None
NOTHING_CHOSEN = "There is no linear layer or convolution to quantize, the head aside."


class NothingChosen(UsageError):
    """In a pipeline, such a model stays as it is."""


class Selection(NamedTuple):
    exclude: Patterns = None
    include: Patterns = None
    include_head: bool = False
    excluded: frozenset[str] = frozenset()
    included: frozenset[str] = frozenset()
    """These two are whole paths, where the patterns were for all the models of a pipeline."""

    def by_model(
        self, paths: Mapping[str, Collection[str]], spared: Collection[str]
    ) -> dict[str, "Selection"]:
        """Match the patterns with each path behind its model's name. Some models may get nothing.

        A ``spared`` model stays floats, as far as it is not included.
        """
        every = [f"{model}.{path}" for model, own in paths.items() for path in own]
        excluded, included = _matching(every, self.exclude), _matching(every, self.include)
        found = {}
        for model, own in paths.items():
            wanted = frozenset(path for path in own if f"{model}.{path}" in included)
            left_out = frozenset(path for path in own if f"{model}.{path}" in excluded)
            left_out |= frozenset(own) - wanted if model in spared else frozenset()
            if not left_out.issuperset(own):
                found[model] = Selection(None, None, self.include_head, left_out, wanted)
        return found

    def among(
        self, paths: Collection[str], architecture: Architecture, others: Iterable[str] = ()
    ) -> list[str]:
        """Heads, routers and towers stay floats unless asked for: servers expect them so.

        A pattern may also name ``others``, which stay floats anyway.
        """
        spared = architecture.routers | architecture.vision
        spared |= frozenset() if self.include_head else architecture.heads
        excluded = _matching([*paths, *others], self.exclude) | self.excluded
        left_out = (spared - _matching(paths, self.include) - self.included) | excluded
        if not (chosen := [path for path in paths if path not in left_out]):
            raise NothingChosen(NOTHING_CHOSEN)
        return chosen


def _matching(paths: Collection[str], patterns: Patterns) -> set[str]:
    """A pattern may match a layer's path, its end, or a module that it is inside."""
    matched: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns or ():
        stem = str(pattern).removesuffix(".weight")
        # A number alone is a child of the root, as in a Sequential, and not every such index.
        glob = f".{stem}.*" if stem[:1].isdigit() else f"*.{stem}.*"
        if not (found := {path for path in paths if fnmatchcase(f".{path}.", glob)}):
            raise UsageError(
                f"The pattern {pattern!r} matches no layer. The layers are {listing(paths, 5)}."
            )
        matched |= found
    return matched
