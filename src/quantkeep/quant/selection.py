"""Choosing the layers that the built-in quantizer takes."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from quantkeep.errors import UsageError, listing

Patterns = str | Iterable[str] | None


def select(paths: Collection[str], exclude: Patterns, heads: Collection[str]) -> list[str]:
    """A pattern may match a layer's path, its end, or a module that it is inside."""
    left_out = set(heads)
    for pattern in [exclude] if isinstance(exclude, str) else exclude or ():
        stem = str(pattern).removesuffix(".weight")
        # A number alone is a child of the root, as in a Sequential, and not every such index.
        glob = f".{stem}.*" if stem[:1].isdigit() else f"*.{stem}.*"
        found = {path for path in paths if fnmatchcase(f".{path}.", glob)}
        if not found:
            raise UsageError(
                f"The pattern {pattern!r} matches no layer. The layers are {listing(paths, 5)}."
            )
        left_out |= found
    if not (chosen := [path for path in paths if path not in left_out]):
        raise UsageError("There is no linear layer or convolution to quantize, the head aside.")
    return chosen
