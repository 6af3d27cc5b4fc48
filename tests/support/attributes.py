"""Describing all that modules hold outside their tables of tensors and children."""

import enum
import functools
import types
import weakref

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from tests.support import digest

_IN_FINGERPRINT = ("_parameters", "_buffers", "_modules", "training")
_EMPTY = vars(nn.Module())
_MADE_FROM_SETS = ("linear_tags", "modules_to_not_convert")


def plain_attributes(model):
    """Map the path of each attribute, and of all that is inside it, to a text for its value."""
    paths = {id(module): path for path, module in model.named_modules()}
    found = {}

    def visit(where, value, above):
        if id(value) in paths or id(value) in above:
            found[where] = f"module {paths[id(value)]!r}" if id(value) in paths else "cycle"
            return
        found[where], inside = _opened(value)
        for name, item in inside.items():
            unordered = name in _MADE_FROM_SETS and type(item) is list
            visit(f"{where}/{name}", set(item) if unordered else item, {*above, id(value)})

    for path, module in model.named_modules():
        for name, value in _own(module).items():
            visit(f"{path}/{name}", set(value) if name in _MADE_FROM_SETS else value, set())
    return found


def differences(saved, restored):
    return {
        where: [saved.get(where), restored.get(where)]
        for where in sorted(saved.keys() | restored.keys())
        if saved.get(where) != restored.get(where)
    }


def _own(module):
    own = {name: value for name, value in vars(module).items() if name not in _IN_FINGERPRINT}
    for name in own.keys() & _EMPTY.keys():
        if not own[name]:
            del own[name]
        elif isinstance(own[name], dict):  # Hooks are keyed by a counter of the process.
            own[name] = list(own[name].values())
    # accelerate's hook belongs to the process, and leaves the class's own method bound.
    if own.pop("_hf_hook", None):
        original = own.pop("_old_forward")
        if not isinstance(module, torch.fx.GraphModule):  # There it replaces the class's forward.
            own["forward"] = original
    if getattr(own.get("forward"), "__func__", None) is type(module).forward:
        del own["forward"]
    return own


def _opened(value):
    """Return a text for a value, and what it holds by name."""
    kind = type(value).__name__
    match value:
        case torch.Tensor():
            return digest(value), {}
        case torch.ScriptObject():
            # Packing keeps the very Parameter that it was given as a bias, and never trains it.
            state = tree_map_only(nn.Parameter, torch.detach, value.__getstate__()[0])
            return value._type().name(), {"state": state}
        case torch.fx.Graph():
            return str(value), {}
        case torch.utils.hooks.RemovableHandle():
            return f"handle, live={value.id in value.hooks_dict_ref()}", {}
        case enum.Enum():
            return repr(value), {}
        case type() | types.FunctionType() | types.BuiltinFunctionType() | types.ModuleType():
            return getattr(value, "__qualname__", value.__name__), {}
        case types.MethodType():
            return kind, {"function": value.__func__, "self": value.__self__}
        case functools.partial():
            return kind, {"function": value.func, "arguments": value.args, **value.keywords}
        case weakref.ref():
            return kind, {"target": value()}
        case dict():
            return kind, {k if type(k) is str else _opened(k)[0]: v for k, v in value.items()}
        case list() | tuple():
            return kind, dict(enumerate(value))
        case set() | frozenset():
            return str(sorted(map(repr, value))), {}
    return (kind, vars(value)) if hasattr(value, "__dict__") else (repr(value), {})
