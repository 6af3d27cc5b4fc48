"""Code that a model runs and that only a skeleton can supply. It is recorded by name."""

import inspect
import sys
import types
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from xxhash import xxh3_64_hexdigest

from quantkeep.adapters.diffusers_switches import HOOKS, UNFUSED
from quantkeep.adapters.libraries import SCALARS, class_libraries, libraries_in
from quantkeep.adapters.mentions import mentioned_by, mentioned_by_framework
from quantkeep.container.limits import MAX_NESTING
from quantkeep.container.manifest import ModuleRecord, places
from quantkeep.errors import listing, warn
from quantkeep.models.attachments import own_attributes
from quantkeep.models.functions import is_function, name_of, only_watches, package_of
from quantkeep.models.library_state import describe
from quantkeep.models.walk import Node, unclaimed

Code = dict[str, list[str]]
"""Names by slot. A slot is an attribute's name, or some words for any other place."""

_KERNELS = {"apex", "causal_conv1d", "fla", "flash_attn", "kernels", "liger_kernel", "mamba_ssm"}
"""Faster forms of the same functions, which are chosen by what a machine has installed."""
_LIBRARIES = _KERNELS | {"diffusers", "transformers"}
_RUNTIMES = _LIBRARIES | {"accelerate", "deepspeed", "quantkeep", "torch", "trl", "wandb"}
"""Their hooks and wrappers place, cast, record or speed up what a model computes anyway."""

_ADAPTED = {"auto_round", "compressed_tensors"}
"""Their attention and experts functions come back with the modules that those call."""

_HOOKS = {"forward pre-hook": "_forward_pre_hooks", "forward hook": "_forward_hooks"}
_PLACING_HOOKS = ("group_offloading", "context_parallel", "tensor_parallel")
_INTERFACES = {
    "attention function": ("modeling_utils", "ALL_ATTENTION_FUNCTIONS", "_attn_implementation"),
    "experts function": ("integrations.moe", "ALL_EXPERTS_FUNCTIONS", "_experts_implementation"),
}
_NOT_IN_FORWARD = {*dir(nn.Module), "_gradient_checkpointing_func", "_original_forward"}
_OWN = "self."
_TENSOR = "a tensor that cannot be stored"


def code_of(module: nn.Module, attributes: Mapping[str, Any], mentioned: Collection[str]) -> Code:
    """Name the code in a module's hooks and ``attributes``, where the model may call it."""
    code = {
        name: [_name(item, module) for item in _callables(value, name, module)]
        for name, value in attributes.items()
        if type(value) not in SCALARS and name in mentioned and is_code(module, name, value)
    }
    # A patch may lie over accelerate's hook as well as under it.
    forward = (vars(module) if "_old_forward" in vars(module) else attributes).get("forward")
    # One under it that is not among the attributes is an adapter's, and comes back with it.
    claimed = None if "forward" in attributes else vars(module).get("_old_forward")
    if forward is not None and (patch := _patch(module, forward)) not in (
        None,
        _patch(module, claimed),
    ):
        code["forward"] = [_name(patch, module)]
    for slot, table in _HOOKS.items():
        held = vars(module)[table]
        if held and (hooks := list(filter(_may_change_output, held.values()))):
            code[slot] = [_name(hook, module) for hook in hooks]
    if "_diffusers_hook" in attributes and (hooks := diffusers_hooks(module)):
        code[HOOKS] = hooks
    if "generation_config" in attributes or "name_or_path" in attributes:
        code |= _registered_functions(module)
    return code


def is_code(module: nn.Module, name: str, value: Any) -> bool:
    """Whether an attribute holds a choice of code that neither a library nor a machine made."""
    cls = type(module)
    found = _callables(value, name, module)
    if not found or name in _NOT_IN_FORWARD:
        return False
    packages = set(map(package_of, found))
    if hasattr(cls, name) and callable(getattr(cls, name)):
        outside = name in ("save_pretrained", "push_to_hub")
        return not outside and _patch(module, value, name) is not None
    if name.startswith("_") and name in mentioned_by_framework(cls):
        return False
    if packages <= _LIBRARIES and all(map(is_function, found)):
        # A quantizer may have derived the class from the one whose constructor chose these.
        own = next(base for base in cls.__mro__ if not class_libraries(base))
        return own.__module__.partition(".")[0] not in _LIBRARIES
    return True


def _callables(value: Any, name: str, module: nn.Module) -> list[Any]:
    if type(value) is dict:
        value = list(value.values())
    items = value if type(value) in (list, tuple) else [value]
    return [item for item in items if is_function(item) or _is_called(item, name, module)]


def _is_called(item: Any, name: str, module: nn.Module) -> bool:
    """Whether this is an object, such as an attention processor, that the module itself uses."""
    if isinstance(item, torch.Tensor):
        return not item.is_meta and (item.layout != torch.strided or item.dtype == torch.complex128)
    return (
        callable(item)
        and not isinstance(item, type | nn.Module | weakref.ref | torch.ScriptObject)
        and package_of(item) != "transformers"  # A tokenizer.
        and name in mentioned_by(type(module))
    )


def _name(item: Any, module: nn.Module) -> str:
    if isinstance(item, torch.Tensor):
        return f"{_TENSOR} ({_digest(item.detach().cpu())})"
    if isinstance(item, types.MethodType) and item.__self__ is module:
        # Quantizing may change the class.
        own = any(item.__func__ in vars(cls).values() for cls in type(module).__mro__)
        return _OWN * own + name_of(item.__func__)
    return name_of(item)


def _digest(tensor: torch.Tensor) -> str:
    """Values are rounded, since machines differ in the last bits of a table that they compute."""
    if tensor.layout == torch.strided:
        parts = [tensor.resolve_conj()]
    else:
        tensor = tensor.to_sparse().coalesce()
        parts = [tensor.indices(), tensor.values()]
    rounded = ((torch.view_as_real(p) if p.is_complex() else p).double() for p in parts)
    return xxh3_64_hexdigest(b"".join((p * 1024).round().long().numpy().tobytes() for p in rounded))


def patch_of(module: nn.Module) -> Any:
    """Return what took the place of a module's forward from outside, or ``None``."""
    return _patch(module, vars(module)["forward"]) if "forward" in vars(module) else None


def _patch(module: nn.Module, method: Any, name: str = "forward") -> Any:
    """Return what took a method's place, from inside the wrappers of autocast and the like."""
    originals = [vars(cls).get(name) for cls in type(module).__mro__]
    for _ in range(MAX_NESTING):
        function = getattr(method, "__func__", method)
        mine = getattr(method, "__self__", module) is module
        if method is None or (mine and any(function is original for original in originals)):
            break
        if libraries_in(method) and mine:
            break
        # A torch function or another module's forward is a patch too, though it wraps nothing.
        wrapped = getattr(method, "__wrapped__", None)
        package = package_of(method)
        if package not in _RUNTIMES or (wrapped is None and (package == "torch" or not mine)):
            return method
        method = wrapped
    return None


def _may_change_output(hook: Any) -> bool:
    return not (package_of(hook) in _RUNTIMES or libraries_in(hook) or only_watches(hook))


def diffusers_hooks(module: nn.Module) -> list[str]:
    return [
        name_of(hook)
        for hook in getattr(vars(module).get("_diffusers_hook"), "hooks", {}).values()
        if not type(hook).__module__.endswith(_PLACING_HOOKS)
    ]


def _registered_functions(module: nn.Module) -> Code:
    """Find the user's own among the functions that a transformers config selects by a key."""
    code, config = {}, vars(module).get("config")
    for slot, (home, table, setting) in _INTERFACES.items():
        functions = getattr(sys.modules.get(f"transformers.{home}"), table, {})
        key = getattr(config, setting, None)
        function = functions.get(key) if isinstance(key, str) else None
        if function is None or package_of(inspect.unwrap(function)) in _ADAPTED:
            continue
        if package_of(function) not in _LIBRARIES:
            # A key may be the path of a kernel.
            code[slot] = [f"{key}: " * str(key).isidentifier() + name_of(function)]
    return code


def missing_code(module: nn.Module, saved: Code) -> Iterator[str]:
    """Compare with what was saved. Hooks and patches that only a skeleton has are its own."""
    found = code_of(module, own_attributes(module), saved)
    for slot, names in saved.items():
        if slot == UNFUSED:
            continue  # No forward calls these.
        here = found.get(slot, [])
        if slot.endswith("hook"):
            remaining = iter(here)
            if all(name in remaining for name in names):
                continue
        # A tensor that the skeleton lacks is one that a forward fills in.
        elif here == names or (not here and all(name.startswith(_TENSOR) for name in names)):
            continue
        what = f"the {slot}" if " " in slot else repr(slot)
        saved_names = listing(name[:200] for name in names)
        if here:
            yield f"has {listing(here)} as {what} where {saved_names} was saved"
        else:
            yield f"lacks {what} ({saved_names})"


def patched_nodes(nodes: Iterable[Node]) -> tuple[str, ...]:
    """List the paths of the modules whose forward was replaced from outside."""
    return tuple(
        node.path
        for node in nodes
        if "forward" in vars(node.module) and _is_patched(code_of(node.module, unclaimed(node), ()))
    )


def patched_records(records: list[ModuleRecord]) -> tuple[str, ...]:
    return tuple(place.path for place in places(records) if _is_patched(place.record.code))


def _is_patched(code: Code) -> bool:
    return any(not name.startswith(_OWN) for name in code.get("forward", ()))


def warn_of_patches(paths: Collection[str]) -> None:
    if paths:
        warn(
            f"The forward of {listing(map(describe, paths))} is patched. An export gives the "
            "base's floats, without what the patch adds. Merge that into the weights first."
        )
