"""Reading the weights that accelerate or diffusers keeps off a model, one tensor at a time."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from xxhash import xxh3_64

from quantkeep.errors import UnsupportedError
from quantkeep.models.attachments import all_tensors, offloading_hooks, tensor_tables
from quantkeep.models.config import declared_ties
from quantkeep.models.groups import real_values
from quantkeep.models.mapped import require_files_unchanged
from quantkeep.tensors.memory import pieces
from quantkeep.tensors.saver import PLAIN, Deferred
from quantkeep.tensors.storage import leaves


def find_deferred(model: nn.Module) -> Deferred:
    """Pair each meta tensor with the store that holds its values. Nothing on the model changes."""
    require_files_unchanged(model)
    deferred = Deferred()
    for path, module in model.named_modules():
        for hook in offloading_hooks(module):
            if hook.weights_map is None:
                continue
            for below, owner in module.named_modules() if hook.place_submodules else [("", module)]:
                for local, tensor in all_tensors(owner).items():
                    if tensor.is_meta:
                        name = f"{below}.{local}".removeprefix(".")
                        _add(deferred, tensor, hook.weights_map, name, f"{path}.{name}".lstrip("."))
    # Our own offloading, which is the kind that releases, keeps ties by itself.
    for module in model.modules() if deferred.readers and not deferred.releases else ():
        _restore_ties(module, deferred)
    # These outlast a forward, which empties the model's own tensors again.
    for tensor, value in real_values(model):
        is_parameter = isinstance(tensor, nn.Parameter)
        if type(tensor) in PLAIN:
            deferred.substitutes[id(tensor)] = (
                nn.Parameter(value, tensor.requires_grad) if is_parameter else value
            )
    return deferred


def _add(
    deferred: Deferred, tensor: torch.Tensor, store: Mapping[str, Any], name: str, key: str
) -> None:
    if release := getattr(store, "release", None):
        deferred.releases.add(release)
    if type(tensor) in PLAIN:
        deferred.fetchers[id(tensor)] = fetch = partial(_fetch, store, name, tensor, key)
        deferred.readers[id(tensor)] = partial(_read, fetch, store)
        return
    # Only a real wrapper can be taken apart. Its bytes are in memory or mapped, and not read yet.
    real = _fetch(store, name, tensor, key)
    if isinstance(tensor, nn.Parameter) and not isinstance(real, nn.Parameter):
        real = nn.Parameter(real, tensor.requires_grad)
    deferred.substitutes[id(tensor)] = real
    for placeholder, leaf in zip(leaves(tensor), leaves(real), strict=True):
        deferred.substitutes.setdefault(id(placeholder), leaf)
        deferred.readers[id(leaf)] = partial(_read, leaf.detach, store)


def _fetch(store: Mapping[str, Any], name: str, like: torch.Tensor, key: str) -> torch.Tensor:
    try:
        value = store[name]
    except (KeyError, OSError) as error:
        raise UnsupportedError(
            f"{key!r} is offloaded, but its store cannot give it ({error!r})."
        ) from error
    same_kind = type(value) in PLAIN if type(like) in PLAIN else type(value) is type(like)
    if not same_kind or value.shape != like.shape or value.is_meta:
        raise UnsupportedError(
            f"{key!r} is a {type(like).__name__}, but its offload store holds a different "
            f"{type(value).__name__}. Quantize a model before offloading it."
        )
    return value.to(like.dtype) if type(like) in PLAIN else value  # As accelerate does.


def _read(fetch: Callable[[], torch.Tensor], store: object) -> Iterator[memoryview]:
    for piece in pieces(fetch()):
        # A copy, so that the writer does not hold this tensor while the next one is fetched.
        yield memoryview(bytes(piece))
        if release := getattr(store, "release", None):
            release()


def _restore_ties(model: nn.Module, deferred: Deferred) -> None:
    """Offloading gives each holder of a tied weight a placeholder of its own."""

    def digest(tensor: torch.Tensor) -> object:
        hasher = xxh3_64()
        for piece in deferred.readers.get(id(tensor), partial(pieces, tensor))():
            hasher.update(piece)
        return tensor.dtype, tensor.shape, hasher.digest()

    ties = list(declared_ties(model))
    named = dict(model.named_parameters(remove_duplicate=False)) if ties else {}
    for keys in ties:
        pair = [named[key] for key in keys if type(named.get(key)) is nn.Parameter]
        readable = [not t.is_meta or id(t) in deferred.readers for t in pair]
        if readable == [True, True] and any(t.is_meta for t in pair):
            target, source = pair
            if target is not source and digest(target) == digest(source):
                deferred.substitutes[id(target)] = source


def fetch_weight(layer: nn.Module, deferred: Deferred, path: str) -> torch.Tensor:
    weight = deferred.substitutes.get(id(layer.weight), layer._parameters["weight"])
    if weight is None or (weight.is_meta and id(weight) not in deferred.fetchers):
        raise UnsupportedError(f"The weight of {path!r} is a meta tensor. Load the model first.")
    return deferred.fetchers[id(weight)]() if weight.is_meta else weight


def bring_back(layer: nn.Module, weight: torch.Tensor, deferred: Deferred, path: str) -> None:
    """Give a layer a new weight. If it was offloaded it stays in memory, as no store has that."""
    if layer.weight.is_meta:
        hook = next(iter(offloading_hooks(layer)), None)
        if hook is None:
            raise UnsupportedError(
                f"{path!r} is offloaded as part of a larger module. Load the model whole first."
            )
        from accelerate.hooks import AlignDevicesHook

        device = hook.execution_device or "cpu"
        for table in tensor_tables(layer):
            for name, old in table.items():
                if name != "weight" and old is not None and old.is_meta:
                    value = deferred.fetchers[id(old)]().detach().to(device, copy=True)
                    is_parameter = isinstance(old, nn.Parameter)
                    table[name] = nn.Parameter(value, old.requires_grad) if is_parameter else value
        weight = nn.Parameter(weight.to(device), requires_grad=False)
        vars(layer)["_hf_hook"] = AlignDevicesHook(device, io_same_device=hook.io_same_device)
    layer._parameters["weight"] = weight  # type: ignore[assignment]
