"""Fitting a model's records to the same model in another version of transformers.

Versions rename classes, move layers, and add or drop modules that hold no weights. Transformers'
own tables say where each weight goes, and the records are grafted onto the skeleton's tree by that.
Whatever would not be the same model stays as it was saved, for the restore to refuse.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Any

from msgspec.structs import replace as changed
from torch import nn

from quantkeep.adapters.libraries import class_libraries
from quantkeep.container.layers import geometry_of
from quantkeep.container.manifest import (
    Manifest,
    ModuleRecord,
    Place,
    join,
    model_state,
    named_values,
    persistent_tensors,
    places,
)
from quantkeep.container.reader import Checkpoint
from quantkeep.errors import LibraryError, listing
from quantkeep.models.config import build_skeleton, library_of_model
from quantkeep.models.moves import loading_moves
from quantkeep.models.torch_modules import STANDARD
from quantkeep.versions import installed_version

_INERT = ("Dropout", "Identity", "ModuleList", "ModuleDict", "Sequential")


def other_version(checkpoint: Checkpoint) -> str | None:
    """Return the version of transformers that saved a model, if it is not the installed one."""
    recorded = checkpoint.manifest.model_config
    saved = recorded.config.get("transformers_version") if recorded else None
    return None if saved in (None, installed_version("transformers")) else str(saved)


def upgraded(checkpoint: Checkpoint, skeleton: Any) -> Checkpoint:
    """Return the checkpoint with its modules and layers where the skeleton has them."""
    manifest, recorded = checkpoint.manifest, checkpoint.manifest.model_config
    if (
        not (manifest.modules and recorded and other_version(checkpoint))
        or library_of_model(skeleton) != "transformers"
        or any(class_libraries(type(module)) for module in skeleton.modules())
    ):
        return checkpoint
    keys = _new_keys(checkpoint, skeleton)
    graft = _Graft(manifest, skeleton, keys)
    if lost := list(graft.lost()):
        raise _rearranged(checkpoint, lost)
    fitted = changed(
        manifest,
        modules=graft.records,
        layers={keys.get(key, key): layer for key, layer in manifest.layers.items()},
        floats=manifest.floats and {keys[key]: name for key, name in manifest.floats.items()},
    )
    return replace(checkpoint, manifest=fitted)


def add_buffers(skeleton: Any, checkpoint: Checkpoint, hidden: Collection[str]) -> None:
    """Compute the buffers that only this version has, which a skeleton on ``meta`` lacks."""
    recorded, manifest = checkpoint.manifest.model_config, checkpoint.manifest
    saved = {join(x.float_path, k) for x in places(manifest.modules) for k in x.record.buffers}
    saved.update(hidden)
    wanted = [key for key, x in skeleton.named_buffers() if x.is_meta and key not in saved]
    if wanted and recorded:
        built = dict(build_skeleton(recorded, checkpoint.path, True, checkpoint).named_buffers())
        for key in built.keys() & wanted:
            path, _, name = key.rpartition(".")
            if name in (owner := skeleton.get_submodule(path))._non_persistent_buffers_set:
                owner._buffers[name] = built[key].to(owner._buffers[name].dtype)


def _rearranged(checkpoint: Checkpoint, names: list[str]) -> LibraryError:
    saved = other_version(checkpoint)
    return LibraryError(
        f"{checkpoint.path} was saved with transformers {saved}, and "
        f"{installed_version('transformers')} is installed, whose model no longer has "
        f"{listing(map(repr, names), 3)} in that form. Run `pip install transformers=={saved}`."
    )


def _new_keys(checkpoint: Checkpoint, skeleton: Any) -> dict[str, str]:
    manifest, own = checkpoint.manifest, skeleton.state_dict()
    names = manifest.floats or {k: v.get("tensor") for k, v in _entries(manifest).items()}
    shapes = {
        key: tuple(manifest.layers[key].shape) if name is None else geometry_of(checkpoint, name)[1]
        for key, name in names.items()
        if key not in own and (name is not None or key in manifest.layers)
    }
    moves = loading_moves(skeleton, shapes) if shapes else {}
    if recut := [key for move in moves.values() if move.compute for key in move.sources]:
        raise _rearranged(checkpoint, recut)
    return {key: key for key in names} | {move.sources[0]: key for key, move in moves.items()}


def _entries(manifest: Manifest) -> dict[str, Any]:
    return {k: v for k, v in model_state(manifest).entries().items() if isinstance(v, dict)}


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def _ancestor(paths: list[str]) -> str:
    levels = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def _kind(class_name: str) -> str:
    """Transformers has given some of torch's activations classes of its own."""
    return class_name.removesuffix("Activation")


class _Graft:
    def __init__(self, manifest: Manifest, skeleton: nn.Module, keys: dict[str, str]) -> None:
        self.saved = manifest.modules
        self.custom = manifest.model_config.custom_classes if manifest.model_config else []
        self.modules = dict(skeleton.named_modules(remove_duplicate=False))
        self.chains: dict[str, list[Place]] = defaultdict(list)
        """By float path, a saved module after the wrappers around it."""
        for place in places(self.saved):
            self.chains[place.float_path].append(place)
        classes = {type(module) for module in self.modules.values()}
        self.kinds = {_kind(cls.__name__) for cls in classes}
        self.families = tuple(
            cls.__name__[:3] for cls in classes if cls.__module__.startswith("transformers.models.")
        )
        self.homes = self._homes(keys)
        """For each saved module of the float model, the path of the skeleton's in its place."""
        self.sources = {}
        for path in sorted(self.homes, key=self._claim_to_home):
            self.sources[self.homes[path]] = path
        self.records, self._made = list(self.saved), dict[object, int]()
        self.records[0] = self.records[self._graft("")]

    def _record(self, path: str) -> ModuleRecord:
        return self.chains[path][-1].record

    def _homes(self, keys: dict[str, str]) -> dict[str, str]:
        """A module goes where its weights go, and one without any goes with its parent."""
        below: dict[str, list[str]] = defaultdict(list)
        for old, new in keys.items():
            path, home = _parent(old), _parent(new)
            below[path].append(home)
            while path:
                below[path := _parent(path)].append(_parent(home))
        homes = {"": ""}
        for path in list(self.chains)[1:]:
            if (parent := _parent(path)) not in homes:
                continue
            beside = join(homes[parent], path.rpartition(".")[2])
            if beside not in self.modules and self._is_rebuilt_layer(parent, homes[parent]):
                continue
            if path in below:
                common = _ancestor(below[path])
                # With one child, a module's weights do not show how far up it is.
                above = beside in self.modules and f"{common}.".startswith(f"{beside}.")
                homes[path] = beside if above else self._level(path, common)
            elif beside in self.modules or not self._is_added(path):
                homes[path] = beside if beside in self.modules else self._renamed(path, beside)
        return homes

    def _renamed(self, path: str, beside: str) -> str:
        """The tables say nothing of an activation, but its parent may have one child like it."""
        name, parent = self._record(path).class_name, _parent(beside)
        known = self._record(_parent(path)).children
        children = self.modules[parent].named_children() if parent in self.modules else ()
        alike = [
            k for k, x in children if _kind(type(x).__name__) == _kind(name) and k not in known
        ]
        return join(parent, alike[0]) if len(alike) == 1 and name not in _INERT else beside

    def _level(self, path: str, home: str) -> str:
        name, found = self._record(path).class_name, home
        while found and type(self.modules.get(found)).__name__ != name:
            found = _parent(found)
        return found or home

    def _claim_to_home(self, path: str) -> tuple[bool, ...]:
        """Of several that became one module, the one that has most to say of it speaks."""
        name = type(self.modules.get(self.homes[path])).__name__
        return not path, self._has_state(path), self._record(path).class_name == name

    def _has_state(self, path: str) -> bool:
        records = (place.record for place in self.chains[path])
        return any(x.adapters or x.code or x.custom_state or persistent_tensors(x) for x in records)

    def _is_added(self, path: str) -> bool:
        """Whether a library put it there, as it does an observer or a LoRA's matrices."""
        return any(
            x.record.adapters for x in (*self.chains[path], *self.chains[_parent(path)][:-1])
        )

    def _is_rebuilt_layer(self, path: str, home: str) -> bool:
        """A library's layer in the place of one of torch's brings its own children."""
        is_standard = type(self.modules.get(home)).__name__ in STANDARD
        return is_standard and bool(self._record(path).adapters)

    def _is_own(self, class_name: str) -> bool:
        """Whether transformers, and not the user, had put a module of this class in the model."""
        is_others = class_name in STANDARD or class_name in self.custom
        return class_name.startswith(self.families) and not is_others

    def lost(self) -> Iterator[str]:
        """Name the saved modules that have no place, and that the model may compute with."""
        for path, home in self.homes.items():
            name = self._record(path).class_name
            placed = home in self.modules and self.sources[home] == path
            inert = name in _INERT or self._is_own(name) or _kind(name) in self.kinds
            if not placed and (self._has_state(path) or not inert):
                yield path

    def _graft(self, home: str) -> int:
        module, path = self.modules[home], self.sources.get(home)
        chain = [] if path is None else self.chains[path]
        if (identity := (id(module), *(x.position for x in chain))) not in self._made:
            record = self._fitted(home, path)
            for wrapper in reversed(chain[:-1]):
                self.records.append(record)
                inner = dict.fromkeys(wrapper.record.transparent, len(self.records) - 1)
                record = changed(wrapper.record, children=wrapper.record.children | inner)
            self._made[identity] = len(self.records)
            self.records.append(record)
        return self._made[identity]

    def _fitted(self, home: str, path: str | None) -> ModuleRecord:
        module = self.modules[home]
        name = type(module).__name__
        children: dict[str, int | None] = {
            key: None if child is None else self._graft(join(home, key))
            for key, child in module._modules.items()
        }
        if path is None:
            return ModuleRecord(name, self.saved[0].training, children=children)
        record = self._record(path)
        added = {k: at for k, at in record.children.items() if join(path, k) not in self.homes}
        order = [key for key in record.children if key in children or added.get(key) is not None]
        record = changed(record, children=dict.fromkeys(order) | added | children)
        if not type(module).__module__.startswith("transformers."):
            return record
        # This version may no longer have, or have reshaped, a buffer that it computes itself.
        stale = {key for key in record.non_persistent if module._buffers.get(key) is None}
        record = changed(
            record,
            buffers={key: at for key, at in record.buffers.items() if key not in stale},
            non_persistent=[key for key in record.non_persistent if key not in stale],
        )
        is_renamed = self._is_own(record.class_name) or _kind(record.class_name) == _kind(name)
        if record.class_name == name or not (home and is_renamed):
            return record
        # An attribute of another class may mean something else, so the config's value stands.
        kept = (x for x in named_values(record.attributes).items() if x[0] not in vars(module))
        attributes = {"dict": [item for pair in kept for item in pair]}
        return changed(record, class_name=name, settings=None, attributes=attributes)
