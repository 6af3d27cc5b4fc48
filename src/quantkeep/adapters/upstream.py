"""Naming a library's classes and functions, so that one that is missing refuses only itself.

``Upstream`` lists the modules in which some names have lived. ``home["Linear"]`` makes a row of a
table and looks nothing up. ``home.Linear`` is the class itself, for use inside a function.

Only the adapters' source spells these names. A string from a checkpoint selects a row.
"""

import importlib
import importlib.util
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from quantkeep.adapters.libraries import LIBRARIES, library_of
from quantkeep.errors import LibraryError
from quantkeep.versions import WINDOWS, installed_version, is_older, release, supported


class Upstream:
    """Nothing is cached here: ``sys.modules`` is, and a patch to a library takes effect."""

    def __init__(self, *places: str) -> None:
        self._places = places

    def __getitem__(self, name: str) -> "Name":
        _namesakes[name].add(row := Name(name, self._places))
        return row

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # copy and doctest probe for these.
            raise AttributeError(name)
        return Name(name, self._places).resolve()


@dataclass(frozen=True)
class Name:
    """A class or a function. The first place that has it wins."""

    name: str
    places: tuple[str, ...]

    def resolve(self, saved: Mapping[str, str] | None = None) -> Any:
        """Import it. ``saved`` holds the versions that made the checkpoint which needs it."""
        errors = []
        for place in self.places:
            try:
                return getattr(importlib.import_module(place), self.name)
            except (ImportError, AttributeError) as error:
                errors.append(error)
        what = f"{self.name} from {' or '.join(self.places)}"
        # A module that fails to import says more than one that merely lacks the name.
        cause = next((error for error in errors if isinstance(error, ImportError)), errors[0])
        raise unavailable(self.places[0], what, cause, saved or {}) from cause

    def find(self) -> Any:
        """Return ``None`` where the installed version lacks it."""
        try:
            return self.resolve()
        except LibraryError:
            return None

    def matches(self, live: Any) -> bool:
        """Whether this names a live class or function. Only a namesake makes it import."""
        if getattr(live, "__name__", None) != self.name or not library_of(live.__module__):
            return False
        if (root := _root(live.__module__)) != _root(self.places[0]):
            return False
        # torch.ao has five classes called Linear, and one that another row names is not this one.
        # Any other may be this very class in a new place, so not finding the row is an error.
        rivals = (row for row in _namesakes[self.name] if _root(row.places[0]) == root)
        if self.find() is None and any(row.find() is live for row in rivals):
            return False
        return self.resolve() is live

    def is_class_of(self, value: Any) -> bool:
        return self.matches(type(value))

    def keys_in(self, hooks: Mapping[int, Any]) -> list[int]:
        """Find this function in one of a module's tables of hooks, some of which torch wraps."""
        return [key for key, hook in hooks.items() if self.matches(getattr(hook, "hook", hook))]

    def is_base_of(self, value: Any) -> bool:
        return any(map(self.matches, type(value).__mro__))


_namesakes: defaultdict[str, set[Name]] = defaultdict(set)


def key_of(live: Any, table: Mapping[str, Name]) -> str | None:
    """Return the stored name under which a table has a live class."""
    return next((key for key, row in table.items() if row.matches(live)), None)


def _root(module: str) -> str:
    return module.partition(".")[0]


def unavailable(place: str, what: str, cause: Exception, saved: Mapping[str, str]) -> LibraryError:
    """Explain a failed import, and advise a version only if it is not the installed one."""
    root = _root(place)
    package = next(item.package for item in LIBRARIES.values() if root in map(_root, item.modules))
    installed = installed_version(package) if importlib.util.find_spec(root) else None
    made_with = release(saved.get(package, "unknown"))
    found = f"{package} {installed} is installed" if installed else f"{package} is not installed"
    origin = f", and the checkpoint was saved with {saved[package]}" if package in saved else ""
    if installed and is_older(made_with, installed):
        found += ", which has dropped it"
    good = (made_with, WINDOWS[package].pinned)
    wanted = next((x for x in good if x not in ("unknown", release(installed or ""))), None)
    remedy = f"Run `pip install {package}=={wanted}`" if wanted else "It may be damaged or patched"
    return LibraryError(
        f"Cannot import {what} ({cause}). {found}. quantkeep supports "
        f"{supported(package)}{origin}. {remedy}."
    )
