"""Loading a bare state dict into a model, by describing the model as if it had been saved."""

import re
from collections.abc import Mapping

import torch
from torch import nn

from quantkeep.adapters.libraries import own_class
from quantkeep.container.manifest import ModuleRecord, StateRecord, join
from quantkeep.errors import ModelMismatchError
from quantkeep.models.capture import own_tensors
from quantkeep.models.library_state import describe, find_library_state
from quantkeep.models.restore import Placement
from quantkeep.models.walk import children, walk
from quantkeep.tensors.loader import TensorLoader
from quantkeep.tensors.memory import is_wide_float
from quantkeep.tensors.storage import leaves, storage_id


def records_for(
    model: nn.Module,
    state: StateRecord,
    loader: TensorLoader,
    placement: Placement,
    hidden: Mapping[str, str],
) -> tuple[list[ModuleRecord], list[str]]:
    """Return records that give the model these entries, and the keys that have no place in it.

    ``hidden`` names the tensors for non-persistent buffers.
    """
    entries = state.entries()
    modules = list(walk(model))
    # The state dict of a wrapped model has the wrappers' names in front of every key.
    prefix = next(path for path, module in model.named_modules() if module is modules[0][1]) + "."
    if all(key.startswith(prefix) for key in entries):
        entries = {key.removeprefix(prefix): value for key, value in entries.items()}
    # Transformers' older files hold the base model alone, beside which the head is tied.
    base = getattr(modules[0][1], "base_model_prefix", "")
    if base in modules[0][1]._modules and not any(key.startswith(f"{base}.") for key in entries):
        own = modules[0][1].state_dict().keys()
        entries = {k if k in own else f"{base}.{k}": value for k, value in entries.items()}
    # Diffusers' older files, as of Stable Diffusion's VAE, have other names for attention.
    if rename := getattr(modules[0][1], "_fix_state_dict_keys_on_load", None):
        rename(entries)
    where = loader.checkpoint.path

    # Savers store a tied weight once, under any one of its keys.
    found: dict[str, str] = {}
    tied: dict[int, str] = {}
    slots: dict[tuple[int, str], str] = {}
    for path, module in modules:
        if left := find_library_state(module):
            raise ModelMismatchError(
                f"{where} is a state dict, and {describe(path)} has state of {left[0].library} "
                "that a state dict does not describe. Save the model itself, or pass "
                "load_state_dict(path) to the model's own load_state_dict."
            )
        for local, old in own_tensors(module).items():
            key = join(path, local)
            match entries.get(key):
                case {"tensor": str(name)}:
                    del entries[key]
                    new = loader.tensor(name, placement(path))
                    if is_wide_float(old.dtype) != is_wide_float(new.dtype):
                        raise ModelMismatchError(
                            f"{where}: {key!r} holds {new.dtype} where the model has {old.dtype}. "
                            "Quantized codes cannot stand in for a float weight."
                        )
                    first = tied.setdefault(id(old), name)
                    same = _identity(loader.tensor(first)) == _identity(new)
                    found[key] = first if same else name
                    earlier = slots.setdefault((id(module), local), name)
                    if not same and not _equal(loader.tensor(earlier), new):
                        raise ModelMismatchError(
                            f"{where}: {key!r} differs from {earlier!r}, and this model has one "
                            "module for both."
                        )

    distinct = {id(module): (path, module) for path, module in reversed(modules)}
    order = list(dict.fromkeys(id(module) for _, module in modules))
    positions = {identity: at for at, identity in enumerate(order)}
    records = []
    for path, module in map(distinct.__getitem__, order):
        names = {
            local: chosen
            for local, old in own_tensors(module).items()
            if (chosen := found.get(join(path, local), tied.get(id(old)))) is not None
        }
        unlisted = sorted(module._non_persistent_buffers_set)
        names |= {k: hidden[join(path, k)] for k in unlisted if join(path, k) in hidden}
        for local in unlisted:  # Older versions of a class may have stored it.
            entries.pop(join(path, local), None)
        extra = entries.pop(join(path, "_extra_state"), None)
        records.append(
            ModuleRecord(
                own_class(type(module)).__name__,
                module.training,
                parameters={k: name for k, name in names.items() if k in module._parameters},
                buffers={k: name for k, name in names.items() if k in module._buffers},
                non_persistent=[local for local in unlisted if local in names],
                children={
                    k: positions[id(c)] for k, c in children(module).items() if c is not None
                },
                custom_state=None if extra is None else {"dict": ["_extra_state", extra]},
            )
        )
    obsolete = getattr(modules[0][1], "_keys_to_ignore_on_load_unexpected", None) or ()
    return records, [key for key in entries if not any(re.search(old, key) for old in obsolete)]


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return all(map(torch.equal, leaves(first), leaves(second)))


def _identity(tensor: torch.Tensor) -> object:
    return storage_id(tensor), tensor.shape, tensor.stride(), tensor.storage_offset()
