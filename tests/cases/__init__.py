"""Model states that must restore exactly. Each module of this package lists some as ``CASES``."""

import importlib
import os
import pkgutil
from collections.abc import Callable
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


def all_cases():
    """Return every case, or those of the modules that the CASES variable lists."""
    modules = [module.name for module in pkgutil.iter_modules(__path__)]
    wanted = os.environ.get("CASES", ",".join(modules)).split(",")
    return {
        f"{module}-{case.name}": case
        for module in wanted
        for case in importlib.import_module(f"{__name__}.{module}").CASES
    }
