"""What running a model attaches to it: wrappers and hooks that belong to no checkpoint."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.libraries import libraries_in

HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
HOOK_OPTIONS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
PICKLING_METHODS = ("__reduce_ex__", "__deepcopy__")
MODULE_BASICS = frozenset(vars(nn.Module())) | {"_compiled_call_impl", *PICKLING_METHODS}

# Known by class, so that a real child called `module` keeps its name. Known by the class's name,
# so that saving does not import the compiler.
_WRAPPERS = {
    "torch._dynamo.eval_frame.OptimizedModule": "_orig_mod",
    "torch.nn.parallel.data_parallel.DataParallel": "module",
    "torch.nn.parallel.distributed.DistributedDataParallel": "module",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper": (
        "_checkpoint_wrapped_module"
    ),
}


def wrapped_child(module: nn.Module) -> str | None:
    """Name the child that holds the real module, if this is a runtime wrapper."""
    for cls in type(module).__mro__:
        if child := _WRAPPERS.get(f"{cls.__module__}.{cls.__qualname__}"):
            return child
    return None


def unwrap(module: Any) -> nn.Module:
    while child := wrapped_child(module):
        module = module._modules[child]
    return module


def rewrap(outer: Any, inner: nn.Module) -> nn.Module:
    """Put ``inner`` inside the wrappers that ``outer`` has around its own module."""
    child = wrapped_child(outer)
    if child is None:
        return inner
    below = rewrap(outer._modules[child], inner)
    if below is not outer._modules[child]:
        outer._modules[child] = below
        if child == "_orig_mod":
            outer._initialize()  # Its compiled forward is bound to the module that it was given.
    return outer


def hooks(module: nn.Module) -> Iterator[tuple[str, int, Callable[..., Any]]]:
    """Yield each hook with its table and its id."""
    attributes = vars(module)
    for table in HOOK_TABLES:
        for key, hook in attributes.get(table, {}).items():
            yield table, key, hook


def user_hooks(module: nn.Module, table: str) -> list[Callable[..., Any]]:
    """Return the hooks in one table that neither a quantization library nor quantkeep put there."""
    return [
        hook
        for hook in vars(module).get(table, {}).values()
        if not (libraries_in(hook) or getattr(hook, "__module__", "").startswith("quantkeep."))
    ]


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """Return a module's instance attributes as they would be without offloading hooks."""
    attributes = {name: value for name, value in vars(module).items() if name not in MODULE_BASICS}
    attributes.pop("_hf_hook", None)
    if "_old_forward" in attributes:
        attributes["forward"] = attributes.pop("_old_forward")
        # On a GraphModule, the hook takes the place of the class's own forward.
        if isinstance(module, torch.fx.GraphModule):
            del attributes["forward"]
    if "_original_forward_func" in attributes:
        attributes["forward"] = attributes.pop("_original_forward_func").__get__(module)
        attributes.pop("is_staged", None)
    if _is_class_forward(module, attributes.get("forward")):
        del attributes["forward"]
    return attributes


def without_autocast(module: nn.Module) -> dict[str, Any]:
    """Like ``own_attributes``, and also without the mixed precision that accelerate prepared."""
    attributes = own_attributes(module)
    original = attributes.pop("_original_forward", None)
    if original is not None and "_old_forward" not in vars(module):
        attributes["forward"] = original
        if _is_class_forward(module, original):
            del attributes["forward"]
    return attributes


def _is_class_forward(module: nn.Module, forward: Any) -> bool:
    """Accelerate leaves the class's own method bound on the instance, even once it is removed."""
    function = getattr(forward, "__func__", None)
    return getattr(forward, "__self__", None) is module and any(
        vars(cls).get("forward") is function for cls in type(module).__mro__
    )


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return parameters and buffers, from behind any cache of compressed-tensors."""
    parameters, buffers = module._parameters, module._buffers
    return (
        getattr(parameters, "offloaded_values", parameters),
        getattr(buffers, "offloaded_values", buffers),
    )


def all_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return the parameters and buffers that a module holds itself."""
    return {k: t for table in tensor_tables(module) for k, t in table.items() if t is not None}


def detach_hooks(module: nn.Module) -> Any:
    """Take offloading hooks off a module without running them, and return accelerate's."""
    attributes = vars(module)
    hook = attributes.get("_hf_hook")
    if hook is not None and _is_covered(attributes.get("forward")):
        del attributes["_hf_hook"]  # The patch calls accelerate's wrapper, which has to stay.
    elif hook is not None or "_original_forward_func" in attributes:
        own = own_attributes(module)
        for name in attributes.keys() - MODULE_BASICS - own.keys():
            del attributes[name]
        attributes.update(own)
        attributes["_parameters"], attributes["_buffers"] = map(dict, tensor_tables(module))
    return hook


def _is_covered(forward: Any) -> bool:
    """Whether a hooked module's forward is a patch or a hook of diffusers, over accelerate's."""
    function = forward.func if isinstance(forward, functools.partial) else forward
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return forward is not None and not home.startswith(("accelerate.", "torch."))


def attach_accelerate(module: nn.Module, hook: Any) -> None:
    """Put back a hook that is initialized already. Doing that again would move the weights."""
    from accelerate.hooks import ModelHook, add_hook_to_module

    if "_old_forward" not in vars(module):
        add_hook_to_module(module, ModelHook())
    vars(module)["_hf_hook"] = hook


def accelerate_hooks(module: nn.Module) -> list[Any]:
    pending, found = [vars(module).get("_hf_hook")], []
    while pending:
        if (hook := pending.pop()) is not None:
            found.append(hook)
            pending.extend(getattr(hook, "hooks", ()))
    return found


def offloading_hooks(module: nn.Module) -> list[Any]:
    return [hook for hook in accelerate_hooks(module) if getattr(hook, "offload", False)]


def copy_user_hooks(old: nn.Module, new: nn.Module) -> None:
    for table, key, hook in hooks(old):
        if not libraries_in(hook):
            vars(new)[table][key] = hook
            for option in HOOK_OPTIONS:
                if key in vars(old)[option]:
                    vars(new)[option][key] = True
    if new._backward_hooks:
        new._is_full_backward_hook = old._is_full_backward_hook


def adopt(old: nn.Module, new: nn.Module) -> None:
    """Make ``old`` into ``new``, for those who keep a reference to it."""
    if old is not new:
        hook = detach_hooks(new)
        object.__setattr__(old, "__class__", type(new))
        vars(old).clear()
        vars(old).update(vars(new))
        if hook is not None:
            attach_accelerate(old, hook)
