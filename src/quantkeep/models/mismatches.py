"""Comparing a skeleton's module with the one that was saved."""

from collections.abc import Container, Iterator, Mapping

import torch
from torch import nn

from quantkeep.container.manifest import LayerRecord, ModuleRecord
from quantkeep.models.attachments import all_tensors, own_attributes
from quantkeep.models.capture import own_tensors
from quantkeep.models.library_state import find_library_state


def structure_problems(
    module: nn.Module, record: ModuleRecord, layers: Mapping[str, LayerRecord]
) -> Iterator[str]:
    """Compare names, for a module that stays. A library may have added or removed some."""
    saved = {name for name, at in (record.parameters | record.buffers).items() if at is not None}
    library_state = find_library_state(module)
    for name in [] if library_state else own_tensors(module):
        if name not in saved and name not in layers:
            yield f"has the tensor {name!r}, which the checkpoint lacks"
    if not record.adapters:
        for name in sorted(saved - set(record.non_persistent)):
            if name not in module._parameters and name not in module._buffers:
                yield f"lacks the saved tensor {name!r}"
        if library_state:
            yield f"is quantized with {library_state[0].library}, and was saved without that"
    yield from child_problems(module, record)


def child_problems(
    module: nn.Module, record: ModuleRecord, spared: Container[str] = ()
) -> Iterator[str]:
    for name, child in module._modules.items():
        if child is not None and record.children.get(name) is None and name not in spared:
            yield f"has the child {name!r}, which the checkpoint lacks"


def option_problems(module: nn.Module, record: ModuleRecord) -> Iterator[str]:
    """Compare the parameters that a class may leave as None, such as a bias."""
    for name, saved in record.parameters.items():
        if name in module._parameters and (module._parameters[name] is None) != (saved is None):
            yield (
                f"lacks the saved tensor {name!r}" if saved else f"has a {name}, and none was saved"
            )


def shape_problems(
    module: nn.Module, tensors: Mapping[str, torch.Tensor], layers: Mapping[str, LayerRecord]
) -> Iterator[str]:
    """Compare the float shapes of a skeleton's tensors with those that take their places."""
    # A skeleton that is quantized already holds packed shapes, and observers resize themselves.
    if any(left.key != "qconfig" for left in find_library_state(module)):
        return
    for name, old in own_tensors(module).items():
        saved = layers[name] if name in layers else tensors.get(name)
        if saved is None or nn.parameter.is_lazy(old):
            continue
        # Libraries put a Linear in the place of GPT-2's Conv1D, whose weight is transposed.
        turned = name in layers and type(module).__name__ == "Conv1D"
        if turned and tuple(saved.shape) == tuple(old.shape)[::-1]:
            continue
        if tuple(saved.shape) != tuple(old.shape) and old.numel():
            yield f"has {name} of shape {list(old.shape)} where {list(saved.shape)} was saved"


def dataless_tensors(module: nn.Module) -> Iterator[str]:
    """Name the meta tensors that a restored module is left with."""
    for name, value in (all_tensors(module) | own_attributes(module)).items():
        # What has a grad_fn or an original is a cache that the next forward computes again.
        dataless = isinstance(value, torch.Tensor) and value.is_meta and value.grad_fn is None
        if dataless and f"{name}_orig" not in module._parameters:
            yield name
