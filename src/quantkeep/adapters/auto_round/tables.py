"""Reading transformers' tables of names as they were before auto-round loaded a model.

To keep a mixture's experts apart, the library takes their rows out of the table for that kind of
model, and never puts them back. An export would then name the experts as no loader does.
"""

import copy
import sys
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

from torch import nn

from quantkeep.adapters.libraries import class_libraries
from quantkeep.adapters.upstream import Upstream

_home = Upstream("transformers.conversion_mapping")


def unpatched(function: Any, model: nn.Module) -> Callable[..., list[Any]]:
    """Give a twin of ``get_model_conversion_mapping``. Nothing changes for the rest of the process.

    Where the library has also put its own classes in the model, the changed table is what fits.
    """
    if "auto_round.inference.convert_model" not in sys.modules or any(
        "auto_round" in class_libraries(type(module)) for module in model.modules()
    ):
        return function
    names = function.__globals__ | {"get_checkpoint_conversion_mapping": _table}
    return FunctionType(function.__code__, names, argdefs=function.__defaults__)


def _table(name: str) -> Any:
    return copy.deepcopy(_built_in().get(name)) or _home.get_checkpoint_conversion_mapping(name)


@cache
def _built_in() -> dict[str, Any]:
    return _home._build_checkpoint_conversion_mapping()
