"""Finding the adapter for a class or a tag, and importing it only then."""

import importlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

from quantkeep.adapters.libraries import LIBRARIES, class_libraries, qualified
from quantkeep.adapters.protocol import Adapter, ModuleType
from quantkeep.adapters.upstream import Name, unavailable
from quantkeep.adapters.wrapped import Supply
from quantkeep.errors import UnsupportedError, UntrustedError, UsageError, listing
from quantkeep.tensors.native import QUANTIZED
from quantkeep.tensors.types import TensorType, Trusted, ValueType, is_class, natural_value_type
from quantkeep.versions import installed_version, release

_Type = TypeVar("_Type", TensorType, ValueType, ModuleType)
_BY_NAME = "class:"
"""Begins the tag of a class that no adapter knows. Only ``trusted`` gives it a meaning."""

_registered: dict[str, Adapter] = {}


def register_adapter(name: str, adapter: Adapter) -> None:
    """Let saves and loads in this process use an adapter. Each of its tags begins with ``name.``.

    Registering a name again replaces its adapter.
    """
    if (
        not name.isidentifier()
        or name == "torch"
        or (name in LIBRARIES and LIBRARIES[name].adapter)
    ):
        raise UsageError(f"{name!r} is taken or is no identifier. Choose another adapter name.")
    tags = [item.tag for item in adapter.types]
    if wrong := [tag for tag in tags if not tag.startswith(f"{name}.") or tags.count(tag) > 1]:
        raise UsageError(f"Tags must be distinct and begin with '{name}.': {listing(wrong)}.")
    _registered[name] = adapter


class Registry:
    """The types in force for one save or one load."""

    def __init__(
        self, trusted: Iterable[Trusted] = (), saved: Mapping[str, str] | None = None
    ) -> None:
        """``saved`` holds the package versions that the checkpoint being loaded was made with."""
        items = list(trusted) if isinstance(trusted, Iterable) else None
        if items is None or not all(map(callable, items)):
            raise UsageError(
                "trusted must be a list of class objects and functions, as in trusted=[MyTensor]."
            )
        self.trusted, self.functions = items, Supply(items)
        self._trusted = {_class_tag(cls): cls for cls in items if isinstance(cls, type)}
        self._saved = saved or {}
        self._packages: dict[str, str] = {}
        wrapped = self.functions.value_type
        self._by_tag: dict[str, Any] = {QUANTIZED.tag: QUANTIZED, wrapped.tag: wrapped}
        self._by_class: dict[type, Any] = {}
        self._class_types: list[TensorType | ValueType] = [wrapped]
        self.module_types: list[ModuleType] = []
        self._used = {"torch"}
        for name, adapter in _registered.items():
            self._add(name, adapter)

    def activate(self, name: str) -> None:
        """Import a library's adapter, if it has one."""
        library = LIBRARIES.get(name)
        if name in self._packages or library is None or library.adapter is None:
            return
        try:
            if not library.optional:
                importlib.import_module(library.modules[0])
        except (ImportError, AttributeError) as error:
            raise unavailable(library.modules[0], library.package, error, self._saved) from error
        self._add(name, importlib.import_module(f"quantkeep.adapters.{library.adapter}").ADAPTER)

    def _add(self, name: str, adapter: Adapter) -> None:
        self._packages[name] = adapter.package
        for item in adapter.types:
            self._by_tag[item.tag] = item
            if isinstance(item, ModuleType):
                self.module_types.append(item)
            else:
                self._class_types.append(item)

    # Saving

    def note(self, tag: str) -> None:
        """Record that the checkpoint depends on this tag's package."""
        self._used.add(self._packages.get(tag.partition(".")[0], "torch"))

    def versions(self) -> dict[str, str]:
        return {name: installed_version(name) or "unknown" for name in sorted(self._used)}

    def _known(self, cls: type, kind: type[_Type]) -> _Type | None:
        for name in sorted(class_libraries(cls)):
            self.activate(name)
        # Only hits are remembered, as an adapter that is activated later may know the class.
        rows = (item for item in self._class_types if is_class(cls, item.cls))
        found = self._by_class[cls] = self._by_class.get(cls) or next(rows, None)
        if not isinstance(found, kind):
            return None
        self.note(found.tag)
        return found

    def for_tensor(self, cls: type) -> TensorType | None:
        if known := self._known(cls, TensorType):
            return known
        return TensorType(_class_tag(cls), cls) if hasattr(cls, "__tensor_unflatten__") else None

    def for_value(self, cls: type) -> ValueType | None:
        return self._known(cls, ValueType) or natural_value_type(_class_tag(cls), cls)

    # Loading

    def drift(self, tag: str | None = None) -> str:
        """Say how the installed packages, or a tag's, differ from those that saved, if they do."""
        return " ".join(
            f"The checkpoint was saved with {name} {saved}, and {installed} is installed: "
            f"run `pip install {name}=={release(saved)}`."
            for name, saved in self._saved.items()
            if tag is None or name == self._packages.get(tag.partition(".")[0])
            if (installed := installed_version(name)) and release(installed) != release(saved)
        )

    def _find(self, tag: str, kind: type[_Type]) -> _Type | None:
        self.activate(tag.partition(".")[0])
        found = self._by_tag.get(tag)
        if isinstance(row := getattr(found, "cls", None), Name):
            row.resolve(self._saved)  # So the audit refuses a missing class before any change.
        if cls := self._trusted.get(tag.replace(":__mp_main__.", ":__main__.")):
            flattens = hasattr(cls, "__tensor_unflatten__")
            found = TensorType(tag, cls) if flattens else natural_value_type(tag, cls)
        return found if isinstance(found, kind) else None

    def _require(self, tag: str, kind: type[_Type]) -> _Type:
        found = self._find(tag, kind)
        if found is None:
            raise UnsupportedError(f"No adapter knows the tag {tag!r}. {self.drift()}".strip())
        return found

    def tensor_type(self, tag: str) -> TensorType:
        return self._require(tag, TensorType)

    def value_type(self, tag: str) -> ValueType:
        return self._require(tag, ValueType)

    def module_type(self, tag: str) -> ModuleType:
        return self._require(tag, ModuleType)

    def audit(
        self,
        where: object,
        tensor_tags: Collection[str],
        value_tags: Collection[str],
        module_tags: Collection[str],
    ) -> None:
        """Refuse, all in one error, the tags that no table has."""
        unknown = sorted(
            {tag for tag in tensor_tags if not self._find(tag, TensorType)}
            | {tag for tag in value_tags if not self._find(tag, ValueType)}
            | {tag for tag in module_tags if not self._find(tag, ModuleType)}
        )
        classes = [repr(tag.removeprefix(_BY_NAME)) for tag in unknown if tag.startswith(_BY_NAME)]
        others = [repr(tag) for tag in unknown if not tag.startswith(_BY_NAME)]
        causes = []
        if classes:
            causes.append(
                f"it names classes that no adapter knows: {listing(classes, 50)}. If you trust "
                "them, import them and pass them as trusted=[...]."
            )
        if others:
            causes.append(
                f"it has tags that no adapter knows: {listing(others)}. Register their adapter, "
                f"or upgrade quantkeep. {self.drift()}".strip()
            )
        if causes:
            raise UntrustedError(f"{where}: " + " Also, ".join(causes))


def _class_tag(cls: type) -> str:
    return _BY_NAME + qualified(cls)
