"""Keeping a model that is on an accelerator from being there twice while it is loaded into."""

import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from quantkeep.container.manifest import Manifest, model_state
from quantkeep.models.attachments import unwrap
from quantkeep.tensors.storage import leaves

_SMALL_BYTES = 4096


def is_scarce(tensor: torch.Tensor) -> bool:
    """Whether its memory is an accelerator's."""
    return not (tensor.is_cpu or tensor.is_meta)


@contextmanager
def making_room(
    skeleton: nn.Module, only: Manifest | None, forget: Callable[[], None]
) -> Iterator[Callable[[nn.Module], None]]:
    """Let the skeleton's values wait on the host, since a failed load must put them back.

    Its tensors keep their identity, shape and device, over one element each. Whatever else views
    the old memory keeps it.

    Args:
        only: Where a load may leave some weights as they are, what says which it replaces.
        forget: Frees what the block has loaded.

    Yields:
        A function to call with the restored model.
    """
    waiting: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []
    results: list[nn.Module] = []
    try:
        for tensor in _movable(skeleton, only):
            stub = tensor.data.new_empty(1).expand(tensor.shape)
            waiting.append((tensor, tensor.data.to("cpu", copy=True), stub))
            tensor.data = stub
        yield results.append
    except BaseException as error:
        if waiting:  # The device may have no room for the old values beside the new.
            forget()
            _clear_frames(error)
        for tensor, values, stub in waiting:
            tensor.data = values.to(stub.device)
        raise
    in_use = {id(leaf) for model in results if waiting for _, leaf in _leaves(model)}
    for tensor, values, stub in waiting:
        if tensor.data.data_ptr() == stub.data_ptr():
            # Someone may still hold a tensor that was replaced, so it gets its values too.
            stays = id(tensor) in in_use or not torch._has_compatible_shallow_copy_type(
                stub, values
            )
            tensor.data = values.to(stub.device) if stays else values


def _leaves(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for key, tensor in (*model.named_parameters(), *model.named_buffers()):
        yield from ((key, leaf) for leaf in leaves(tensor))


def _movable(skeleton: nn.Module, only: Manifest | None) -> list[torch.Tensor]:
    """Those with a storage to themselves, so that putting them back undoes no sharing."""
    skeleton = unwrap(skeleton)
    found = {id(leaf): (key, leaf) for key, leaf in _leaves(skeleton) if is_scarce(leaf)}
    plain = [
        (key, leaf)
        for key, leaf in found.values()
        if type(leaf).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        if leaf.layout is torch.strided and not (leaf.is_quantized or nn.parameter.is_lazy(leaf))
    ]
    if not plain:
        return []
    users = Counter(leaf.untyped_storage().data_ptr() for _, leaf in plain)
    unsaved = {
        id(module._buffers.get(name))
        for module in skeleton.modules()
        for name in module._non_persistent_buffers_set
    }
    keys = None if only is None else {*(only.state or model_state(only)).keys, *only.layers}
    return [
        leaf
        for key, leaf in plain
        if id(leaf) not in unsaved and (keys is None or key in keys)
        if _SMALL_BYTES <= leaf.nbytes == leaf.untyped_storage().nbytes()
        if users[leaf.untyped_storage().data_ptr()] == 1
    ]


def _clear_frames(error: BaseException | None) -> None:
    """A traceback holds its functions' variables, and with them the tensors that were loaded."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
