"""Which memory a tensor uses, for plain tensors and wrapper subclasses alike."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from quantkeep.container.layout import Names, assign_shards, parse_size
from quantkeep.errors import UnsupportedError


@dataclass(frozen=True)
class ShardSplit:
    """Which file each tensor goes in. The fields are those of huggingface_hub's split."""

    filename_to_tensors: dict[str, list[str]]
    tensor_to_filename: dict[str, str]
    metadata: dict[str, int]
    is_sharded: bool


def storage_id(tensor: torch.Tensor) -> Hashable:
    """Return a value that is equal for two live tensors exactly when they use the same storages.

    A wrapper subclass takes its identity from its inner tensors, at any depth. Meta and empty
    tensors have no address, and are still told apart.

    >>> weight = torch.empty(4, 4, device="meta")
    >>> storage_id(weight) == storage_id(weight[1:]) != storage_id(torch.empty_like(weight))
    True
    """
    return tuple(_storages(tensor))


def storage_size(tensor: torch.Tensor) -> int:
    """Return the bytes of the storages behind a tensor, each counted once.

    >>> storage_size(torch.zeros(4, 4)[0])
    64
    """
    return sum(_storages(tensor).values())


def split_into_shards(
    state_dict: Mapping[str, Any], *, max_shard_size: int | str = "5GB"
) -> ShardSplit:
    """Divide a state dict among files, in order, leaving out values that are not tensors.

    Tensors that share any storage go in one shard and count once. Only such a group or a single
    tensor can take a shard past ``max_shard_size``.

    >>> state = {"a": torch.zeros(200), "b": torch.zeros(200)}
    >>> split_into_shards(state, max_shard_size="1KB").tensor_to_filename["b"]
    'model-00002-of-00002.safetensors'
    """
    limit = parse_size(max_shard_size)
    uses = {k: _storages(v) for k, v in state_dict.items() if isinstance(v, torch.Tensor)}

    # Wrappers can share one part and not another, so sharing is closed by union-find.
    leaders: dict[Hashable, Hashable] = {}

    def leader(item: Hashable) -> Hashable:
        while (above := leaders.setdefault(item, item)) != item:
            leaders[item] = leaders[above]
            item = above
        return item

    for key, storages in uses.items():
        for storage in storages:
            leaders[leader(storage)] = leader(key)
    groups: dict[Hashable, dict[Hashable, int]] = {}
    for key, storages in uses.items():
        groups.setdefault(leader(key), {}).update(storages)

    sizes = [sum(storages.values()) for storages in groups.values()]
    numbers = dict(zip(groups, assign_shards(sizes, limit), strict=True))
    count = max(numbers.values(), default=0) + 1
    files = Names().shards(count) if count > 1 else [Names().single]
    tensor_to_filename = {key: files[numbers[leader(key)]] for key in uses}
    filename_to_tensors: dict[str, list[str]] = {name: [] for name in files}
    for key, name in tensor_to_filename.items():
        filename_to_tensors[name].append(key)
    metadata = {"total_size": sum(sizes)}
    return ShardSplit(filename_to_tensors, tensor_to_filename, metadata, count > 1)


def inner_tensors(tensor: torch.Tensor) -> dict[str, torch.Tensor] | None:
    """Return what a wrapper subclass is made of, or ``None`` for any other tensor."""
    flatten = getattr(tensor, "__tensor_flatten__", None)
    if flatten is None:
        return None
    parts = {name: getattr(tensor, name) for name in flatten()[0]}
    return {name: part for name, part in parts.items() if isinstance(part, torch.Tensor)}


def leaves(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    parts = inner_tensors(tensor)
    if parts is None:
        yield tensor
    else:
        for part in parts.values():
            yield from leaves(part)


def _storages(tensor: torch.Tensor) -> dict[Hashable, int]:
    found: dict[Hashable, int] = {}
    for leaf in leaves(tensor):
        try:
            storage = leaf.untyped_storage()
            address = storage.data_ptr()
        except RuntimeError as error:
            raise UnsupportedError(
                f"A {type(leaf).__name__} with layout {leaf.layout} has no storage of its own and "
                "no __tensor_flatten__. Make it dense, or give its class that method."
            ) from error
        # With no address, the storage object that views share is the identity.
        place = address if storage.nbytes() and address else -storage._cdata
        found[str(leaf.device), place] = storage.nbytes()
    return found
