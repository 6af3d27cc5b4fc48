"""Any of PEFT's methods, seen from outside: the model under the adapters."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from quantkeep.adapters.libraries import class_libraries
from quantkeep.adapters.peft import HOST
from quantkeep.errors import UnsupportedError
from quantkeep.models.attachments import unwrap

_WRAPPED = ("base_layer", "original_module", "token_adapter", "model")
"""Where a layer of PEFT's keeps the one that it adapts."""
_REWRITING = ("pissa", "olora", "corda", "loftq", "lora_ga", "osf")
"""Initializations and methods that change the base, and do so again when an adapter is loaded."""


def model_inside(model: Any) -> Any:
    """Return the model that a ``PeftModel`` wraps, or any other as it is."""
    model = unwrap(model)
    return unwrap(model.get_base_model()) if hasattr(type(model), "get_base_model") else model


def has_adapters(model: nn.Module) -> bool:
    return any("peft" in class_libraries(type(module)) for module in model.modules())


@contextmanager
def without_adapters(model: Any) -> Iterator[nn.Module]:
    """Take the adapters off for a while, and yield the base that PEFT's files can be put on."""
    _require_untouched_base(model)
    base = model_inside(model)
    with ExitStack() as stack:
        for name in vars(base).keys() & HOST:
            stack.callback(vars(base).__setitem__, name, vars(base).pop(name))
        pending = [base]
        while pending:
            children = pending.pop()._modules
            for name, child in list(children.items()):
                if (inner := _adapted(child)) is not child:
                    stack.callback(children.__setitem__, name, child)
                    children[name] = inner
                pending += [] if inner is None else [inner]
        yield base


def _adapted(module: Any) -> Any:
    if module is None or "peft" not in class_libraries(type(module)):
        return module
    held = (module._modules.get(name) for name in _WRAPPED)
    inner = next((child for child in held if child is not None), None)
    return module if inner is None else _adapted(inner)


def _require_untouched_base(model: Any) -> None:
    for name, config in model.peft_config.items():
        starts = (getattr(config, key, None) for key in ("init_lora_weights", "init_weights"))
        method = getattr(config.peft_type, "value", config.peft_type)
        if any(str(way).lower().startswith(_REWRITING) for way in (*starts, method)):
            raise UnsupportedError(f"The adapter {name!r} has changed the weights of its base.")
    if any(vars(module).get("merged_adapters") for module in model.modules()):
        raise UnsupportedError("An adapter is merged into the weights of its base.")
