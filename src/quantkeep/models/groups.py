"""Diffusers' group offloading. On disk, it leaves uninitialized memory in a model's tensors."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from quantkeep.errors import UnsupportedError


def _groups(model: nn.Module) -> list[Any]:
    registries = filter(None, (vars(module).get("_diffusers_hook") for module in model.modules()))
    hooks = filter(None, (registry.get_hook("group_offloading") for registry in registries))
    return list({id(hook.group): hook.group for hook in hooks}.values())


def real_values(model: nn.Module) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Pair each tensor that is offloaded to disk with a mapping of what a forward would load."""
    seen: dict[int, torch.Tensor] = {}
    for group in _groups(model):
        if not group.offload_to_disk_path:
            continue
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        file = group.safetensors_file_path
        try:
            stored = load_file(file)
        except (OSError, SafetensorError) as error:
            raise _lost(file, f"cannot be read ({error})") from error
        for key, tensor in group.key_to_tensor.items():
            value = stored.get(key)
            if (
                value is None
                or value.shape != tensor.shape
                or hasattr(tensor, "__tensor_flatten__")
            ):
                raise _lost(file, f"does not hold this model's {key} of shape {list(tensor.shape)}")
            # Diffusers empties a shared tensor for its first group, before it writes the second.
            if id(tensor) in seen and not torch.equal(seen[id(tensor)], value):
                raise _lost(file, f"disagrees with another group about {key}, which they share")
            seen[id(tensor)] = value
            yield tensor, value


def _lost(file: str, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"This model's weights are offloaded to {file}, which {cause}. Load the model again, and "
        "leave out offload_to_disk_path or give an empty folder."
    )


def map_offloaded(model: nn.Module) -> None:
    """Put the real values in place of the uninitialized ones, for adapters to read.

    They take no memory, and the hooks replace them at the next forward as they did the others.
    """
    for tensor, value in real_values(model):
        if tensor.device == value.device:
            tensor.data = value


def require_own_weights(model: nn.Module, action: str) -> None:
    """With a file or a stream, the hooks keep copies of the weights, which would undo a change."""
    if any(group.offload_to_disk_path or group.stream is not None for group in _groups(model)):
        raise UnsupportedError(
            f"Cannot {action} this model in place: diffusers' group offloading keeps its own copy "
            "of the weights, and would put that back. Do this before enable_group_offload."
        )
