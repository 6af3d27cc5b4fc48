"""Choosing the layers that the built-in quantizer takes."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from quantkeep.errors import UsageError, listing
from quantkeep.formats.architecture import Architecture

Patterns = str | Iterable[str] | None


class Selection(NamedTuple):
    exclude: Patterns = None
    include: Patterns = None
    include_head: bool = False

    def among(
        self, paths: Collection[str], architecture: Architecture, others: Iterable[str] = ()
    ) -> list[str]:
        """Heads, routers and towers stay floats unless asked for: servers expect them so.

        A pattern may also name ``others``, which stay floats anyway.
        """
        spared = architecture.routers | architecture.vision
        spared |= frozenset() if self.include_head else architecture.heads
        excluded = _matching([*paths, *others], self.exclude)
        left_out = (spared - _matching(paths, self.include)) | excluded
        if not (chosen := [path for path in paths if path not in left_out]):
            raise UsageError("There is no linear layer or convolution to quantize, the head aside.")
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
