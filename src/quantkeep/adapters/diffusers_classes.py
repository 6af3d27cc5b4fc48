"""diffusers: finding its classes by name. A stored name only selects among the library's own."""

import importlib
import importlib.util
import re
from functools import cache
from pathlib import Path
from typing import Any

_FOLDERS = ("models", "pipelines")


def diffusers_class(name: str, base: type) -> Any:
    """Return the subclass of ``base`` that diffusers defines under this name, or ``None``."""
    if importlib.util.find_spec("diffusers") is None:
        return None
    for home in _homes(name):
        cls = getattr(importlib.import_module(home), name, None)
        if isinstance(cls, type) and issubclass(cls, base):
            return cls
    return None


def _homes(name: str) -> list[str]:
    if name in importlib.import_module("diffusers").__all__:
        return ["diffusers"]
    return _defined().get(name, [])


@cache
def _defined() -> dict[str, list[str]]:
    """Many parts of pipelines, such as vocoders, are exported nowhere. Importing all is slow."""
    root = Path(importlib.import_module("diffusers").__path__[0])
    found: dict[str, list[str]] = {}
    for file in sorted(file for folder in _FOLDERS for file in (root / folder).rglob("*.py")):
        home = ".".join(file.relative_to(root.parent).with_suffix("").parts)
        for name in re.findall(rb"\nclass (\w+)\(", file.read_bytes()):
            found.setdefault(name.decode(), []).append(home.removesuffix(".__init__"))
    return found
