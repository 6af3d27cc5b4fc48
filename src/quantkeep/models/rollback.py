"""Undoing a restore that fails halfway."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from quantkeep.models.attachments import tensor_tables
from quantkeep.models.patches import references_to


@contextmanager
def rolled_back_on_error(model: nn.Module) -> Iterator[None]:
    """Put every module and parameter back as it was if the block raises.

    No weights are copied. This relies on restores replacing tensors and never writing into them.
    """
    modules = [(module, type(module), dict(vars(module))) for module in model.modules()]
    # Containers are refilled rather than replaced, because hook handles refer to them.
    containers = [
        (value, _contents(value))
        for _, _, attributes in modules
        for value in attributes.values()
        if isinstance(value, dict | set | list)
    ]
    containers += [(table, _contents(table)) for table in _behind_caches(model)]
    configs = {id(config): config for *_, found in modules for config in [found.get("config")]}
    containers += [
        (vars(c), _contents(vars(c))) for c in configs.values() if hasattr(c, "__dict__")
    ]
    parameters = [
        (parameter, parameter.data, parameter.requires_grad, parameter.grad)
        for parameter in model.parameters()
        if type(parameter) is nn.Parameter and not parameter.is_meta
    ]
    references = [found for module, *_ in modules for found in references_to(module)]
    try:
        yield
    except BaseException:
        for module, cls, attributes in modules:
            object.__setattr__(module, "__class__", cls)
            vars(module).clear()
            vars(module).update(attributes)
        for container, contents in containers:
            _refill(container, contents)
        for parameter, data, requires_grad, grad in parameters:
            parameter.data, parameter.requires_grad, parameter.grad = data, requires_grad, grad
        for value, point_at in references:
            point_at(value)
        raise


def _behind_caches(model: nn.Module) -> list[dict[str, Any]]:
    return [
        t
        for m in model.modules()
        if not isinstance(m._parameters, dict)
        for t in tensor_tables(m)
        if isinstance(t, dict)
    ]


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return list((OrderedDict if isinstance(container, OrderedDict) else dict).items(container))
    return list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    """Go by the built-in classes, since a subclass may be frozen, as diffusers' configs are."""
    if isinstance(container, list):
        list.__setitem__(container, slice(None), contents)
    elif isinstance(container, set):
        set.clear(container)
        set.update(container, contents)
    else:
        base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
        base.clear(container)
        for key, value in contents:
            base.__setitem__(container, key, value)
