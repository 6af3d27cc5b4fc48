"""Model states that must restore exactly. Each module of this package lists some as ``CASES``."""

import importlib
import os
import pkgutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from tests.support.architectures import LLAMA, Architecture

COMMON_ROUTES = (
    *("float_skeleton", "meta_skeleton", "into_quantized", "saved_again"),
    *("saved_with_hooks", "with_hooks", "through_disk"),
)


@dataclass(frozen=True)
class Case:
    name: str
    quantize: Callable
    """Takes the float model and a function that runs data through a model. Returns the state."""
    architecture: Architecture = LLAMA
    trusted: tuple = ()
    weight_only: bool = True
    """False where the forward quantizes activations, or computes in a narrower dtype."""
    float_keys: bool = True
    """False where fusing or tracing has changed which keys the float model has."""
    float_limit: str | None = None
    """``"file"`` if it dequantizes only while live, ``"place"`` if not in place, or ``"all"``."""
    turned: tuple = ()
    """How the keys end where a Linear stands in the place of a Conv1D."""
    quantized: bool = True
    """False where ``save_pretrained`` has only floats to write, and is left to its library."""

    @property
    def routes(self):
        """Its routes in ``support/roundtrip.py``, where ``save_case`` holds it to them."""
        if self.architecture.library is None:
            return COMMON_ROUTES
        return (*COMMON_ROUTES, "from_config", *(["pretrained"] if self.quantized else []))

    @property
    def runs_in_transformers(self):
        """Whether plain transformers must load its float export, and find every key."""
        exports = self.float_keys and self.float_limit not in ("file", "all")
        return exports and self.architecture.library == "transformers"

    def build(self):
        model = self.architecture.build(seed=0)
        return self.quantize(model, self.architecture.run)


def lazy(make):
    """Put off a recipe that not every version of its library has."""
    return lambda model, run: make()(model, run)


def located(*paths):
    """Return the first of these that the installed version of a library has."""
    for path in paths:
        with suppress(ImportError, AttributeError):
            return pkgutil.resolve_name(path)
    raise ImportError(f"There is no {' and no '.join(paths)}")


TOOLS = ("auto_round", "llmcompressor")
"""Importing these patches transformers for the whole process, so ``make test-tools`` runs them."""
MODULES = [module.name for module in pkgutil.iter_modules(__path__) if module.name not in TOOLS]


def cases_of(module, older=False):
    """A module's ``OLDER`` cases are those that the pinned versions can no longer make."""
    found = vars(importlib.import_module(f"{__name__}.{module}"))
    cases = [*found["CASES"], *(found.get("OLDER", ()) if older else ())]
    return {f"{module}-{case.name}": case for case in cases}


def all_cases():
    """Return every case, or the modules and single states that the CASES variable lists."""
    found = {}
    for name in os.environ.get("CASES", ",".join(MODULES)).split(","):
        module, _, state = name.partition("-")
        found |= {name: cases_of(module, older=True)[name]} if state else cases_of(module)
    return found
