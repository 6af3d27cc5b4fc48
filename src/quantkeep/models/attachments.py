"""What running a model attaches to it: wrappers and hooks that belong to no checkpoint."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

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
MODULE_BASICS = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}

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


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """Return a module's instance attributes as they would be without accelerate's hook."""
    attributes = {name: value for name, value in vars(module).items() if name not in MODULE_BASICS}
    attributes.pop("_hf_hook", None)
    if "_old_forward" in attributes:
        attributes["forward"] = attributes.pop("_old_forward")
    if _is_class_forward(module, attributes.get("forward")):
        del attributes["forward"]
    return attributes


def _is_class_forward(module: nn.Module, forward: Any) -> bool:
    """Accelerate leaves the class's own method bound on the instance, even once it is removed."""
    function = getattr(forward, "__func__", None)
    return getattr(forward, "__self__", None) is module and any(
        vars(cls).get("forward") is function for cls in type(module).__mro__
    )


def detach_accelerate(module: nn.Module) -> Any:
    """Take accelerate's hook off a module without running it, and return it."""
    attributes = vars(module)
    if "_hf_hook" not in attributes:
        return None
    forward = own_attributes(module).get("forward")
    attributes.pop("_old_forward", None)
    attributes.pop("forward", None)
    if forward is not None:
        attributes["forward"] = forward
    return attributes.pop("_hf_hook")


def attach_accelerate(module: nn.Module, hook: Any) -> None:
    """Put back a hook that is initialized already. Doing that again would move the weights."""
    from accelerate.hooks import ModelHook, add_hook_to_module

    add_hook_to_module(module, ModelHook())
    vars(module)["_hf_hook"] = hook


def accelerate_hooks(module: nn.Module) -> list[Any]:
    pending, found = [vars(module).get("_hf_hook")], []
    while pending:
        if (hook := pending.pop()) is not None:
            found.append(hook)
            pending.extend(getattr(hook, "hooks", ()))
    return found
