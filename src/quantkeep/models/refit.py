"""Giving a restored model another config or head, by a merge of three models.

The *saved* and the *wanted* config each build a skeleton with real buffers. Whatever differs
between those two follows from the config, and goes onto the restored model. All else stays exact.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from quantkeep.adapters.registry import Registry
from quantkeep.container.manifest import join
from quantkeep.errors import ModelMismatchError, listing
from quantkeep.models.attachments import all_tensors, own_attributes
from quantkeep.models.attributes import leaves
from quantkeep.models.capture import own_tensors
from quantkeep.models.tuners import model_inside
from quantkeep.models.walk import activate_adapters, walk


class Refit:
    """What it takes to get from one skeleton to the other. It can be applied once."""

    def __init__(self, saved: nn.Module, wanted: nn.Module) -> None:
        self._saved, self._wanted = dict(walk(saved)), wanted
        same = type(saved) is type(wanted)
        self._bodies = ("", "") if same else (_body_path(wanted), _body_path(saved))
        old, new = _state(saved), _state(wanted)
        twins = {key: at for key in new if (at := self._saved_path(key)) in old}
        self.mismatched = {
            key: (old[at].shape, new[key].shape)
            for key, at in twins.items()
            if old[at].shape != new[key].shape
        }
        # A tied weight is there if it is under any of its keys.
        self._found = {id(new[key]) for key in twins if key not in self.mismatched}
        used = {id(old[at]) for at in twins.values()}
        self.missing = [k for k in new if k not in twins and id(new[k]) not in self._found]
        self.unexpected = [key for key, tensor in old.items() if id(tensor) not in used]
        if not twins:
            raise ModelMismatchError(
                f"A {type(wanted).__name__} has no weight in common with the saved "
                f"{type(saved).__name__}. Load it with its own class."
            )

    def misfits(self) -> str:
        return listing(
            f"{key!r} of shape {list(new)} where {list(old)} was saved"
            for key, (old, new) in self.mismatched.items()
        )

    def saved_places(self, device_map: Any) -> Any:
        """Turn a map of the wanted model's modules into one of the saved model's."""
        if not isinstance(device_map, Mapping) or not device_map:
            return device_map
        places = {self._saved_path(path): device for path, device in device_map.items()}
        known = {path: device for path, device in places.items() if path in self._saved}
        return {"": next(iter(device_map.values()))} | known

    def _saved_path(self, path: str) -> str | None:
        new, old = self._bodies
        if not new or path == new or path.startswith(f"{new}."):
            return join(old, path.removeprefix(new).lstrip(".")).rstrip(".")
        return path if old else None

    def apply(self, model: nn.Module) -> nn.Module:
        """A wrapper around ``model`` stays if its class does, and was made for no other."""
        root = model_inside(model)
        changed = self._apply(root)
        return model if changed is root else changed

    def _apply(self, restored: nn.Module) -> nn.Module:
        registry = Registry()
        activate_adapters(restored, registry)
        marks = [
            (kind.finish, claim.state)
            for kind in list(registry.module_types)
            if kind.finish and not kind.rebuild and (claim := kind.capture(restored))
        ]
        real = [p.device for p in restored.parameters() if not p.is_meta]
        self._device = real[-1] if real else torch.device("cpu")
        self._initialize()
        self._restored = dict(walk(restored))
        self._merged: dict[int, nn.Module] = {}
        self._successors: dict[int, Tensor] = {}
        self._lacking: list[tuple[str, dict[str, Any], str]] = []
        model = self._merge("", self._wanted)
        for key, table, name in self._lacking:
            tied = self._successors.get(id(table[name]))
            if tied is None or tied.shape != table[name].shape or tied.is_meta:
                raise ModelMismatchError(
                    f"{key!r} was saved quantized or is on disk, and this {type(model).__name__} "
                    "holds it in another kind of layer. Load it as it was saved."
                )
            table[name] = tied
        # What a library left on the root, such as its quantizer, is in the new config too.
        for finish, state in marks:
            finish(state, model)
        if device_map := getattr(restored, "hf_device_map", None):
            vars(model)["hf_device_map"] = device_map
        return model

    def _initialize(self) -> None:
        """Draw the new weights as the library does. It passes over all the rest, which is meta."""
        made: dict[int, Tensor] = {}
        modules = list(self._wanted.modules())
        for module in modules:
            for name, old in own_tensors(module).items():
                if old.is_meta and id(old) not in self._found:
                    new = torch.zeros_like(old, device=self._device)
                    setattr(module, name, made.setdefault(id(old), nn.Parameter(new)))
        if not made:
            return
        for module in modules:
            for item in (module, *all_tensors(module).values()):
                vars(item).pop("_is_hf_initialized", None)
        if hasattr(type(self._wanted), "initialize_weights"):
            self._wanted.initialize_weights()  # type: ignore[operator]
        else:
            for module in modules:
                getattr(module, "reset_parameters", lambda: None)()

    def _merge(self, path: str, wanted: nn.Module) -> nn.Module:
        if id(wanted) in self._merged:
            return self._merged[id(wanted)]
        at = self._saved_path(path)
        saved, restored = (None if at is None else t.get(at) for t in (self._saved, self._restored))
        fits = not any(join(path, name) in self.mismatched for name in own_tensors(wanted))
        if saved is not None and restored is not None and type(saved) is type(wanted) and fits:
            module = restored
            _change_attributes(restored, saved, wanted)
            for table in ("_parameters", "_buffers", "_modules"):
                for name in vars(saved)[table].keys() - vars(wanted)[table].keys():
                    vars(restored)[table].pop(name, None)
        else:
            module = wanted.train(False if restored is None else restored.training)
        self._merged[id(wanted)] = module
        self._merge_tensors(path, module, wanted, saved, restored)
        for name, child in list(wanted._modules.items()):
            # A library may have fused a child away, or put the whole layer inside one of its own.
            if module is wanted or name in module._modules or name not in vars(saved)["_modules"]:
                merged = None if child is None else self._merge(join(path, name), child)
                module._modules[name] = merged
        return module

    def _merge_tensors(
        self, path: str, module: nn.Module, wanted: nn.Module, saved: Any, restored: Any
    ) -> None:
        before, loaded = ({} if m is None else all_tensors(m) for m in (saved, restored))
        for name, new in all_tensors(wanted).items():
            table: Any = module._parameters if name in wanted._parameters else module._buffers
            held = loaded.get(name)
            if name in wanted._non_persistent_buffers_set:
                if module is wanted or not _same(before.get(name), new):
                    table[name] = new.to(self._device if held is None else held.device)
                    module._non_persistent_buffers_set.add(name)
            elif id(new) not in self._found:
                table[name] = new
            elif held is not None and (module is restored or _stands_for(held, new)):
                self._successors[id(new)] = held
                if module is wanted:
                    table[name] = held
            elif module is wanted or name not in before:
                table[name] = new
                self._lacking.append((join(path, name), table, name))
        for name in before.keys() - all_tensors(wanted).keys():
            if name in module._parameters:  # A bias that the new config does without.
                module._parameters[name] = None


def _body_path(model: nn.Module) -> str:
    prefix = getattr(model, "base_model_prefix", "")
    return prefix if prefix in model._modules else ""


def _state(model: nn.Module) -> dict[str, Tensor]:
    return {
        join(path, k): t for path, module in walk(model) for k, t in own_tensors(module).items()
    }


def _stands_for(held: Tensor, new: Tensor) -> bool:
    return held.shape == new.shape and (held.is_floating_point() or not new.is_floating_point())


def _change_attributes(restored: nn.Module, saved: nn.Module, wanted: nn.Module) -> None:
    before = own_attributes(saved)
    for name, value in own_attributes(wanted).items():
        if getattr(value, "__self__", None) is wanted:
            value = value.__func__.__get__(restored)
        if hasattr(value, "to_dict") or name not in before or not _same(before[name], value):
            vars(restored)[name] = value


def _same(first: Any, second: Any) -> bool:
    def outline(value: Any) -> Iterator[Any]:
        for leaf in leaves(dict(value) if isinstance(value, dict) else value):
            if isinstance(leaf, Tensor):
                data = None if leaf.is_meta else leaf.detach().flatten().view(torch.uint8).numpy()
                yield leaf.shape, leaf.dtype, None if data is None else data.tobytes()
            elif callable(leaf) or repr(leaf) == object.__repr__(leaf):
                yield getattr(leaf, "__qualname__", type(leaf))
            else:
                yield repr(leaf)

    return list(outline(first)) == list(outline(second))
