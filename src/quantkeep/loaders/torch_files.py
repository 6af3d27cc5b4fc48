"""Presenting the files of ``torch.save`` as a checkpoint, which the usual readers then describe.

A tensor that lies in its file in row-major order is read from there, as one in safetensors is. Any
other is first copied to a temporary file. Either way nothing that torch loaded stays in memory.
"""

import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.registry import Registry
from quantkeep.container.files import File, Opener, changed_error
from quantkeep.container.header import ALIGNMENT, DAMAGE_REMEDY, Entry, Header
from quantkeep.container.limits import MAX_TENSORS
from quantkeep.container.manifest import Dense, Manifest, StateRecord, View
from quantkeep.container.reader import Checkpoint, Shard
from quantkeep.container.remote import is_remote
from quantkeep.container.side_files import MODELOPT_STATE
from quantkeep.errors import (
    CheckpointNotFoundError,
    CorruptCheckpointError,
    UnsupportedError,
    listing,
)
from quantkeep.formats.detect import foreign_config
from quantkeep.formats.protocol import StoredFiles
from quantkeep.loaders import torch_ao_state, trainer_files, unpickling
from quantkeep.tensors.layer import Layer
from quantkeep.tensors.memory import dtype_name, is_wide_float, lies_in_order, pieces
from quantkeep.tensors.native import QUANTIZED, QUANTIZED_IN_PLACE
from quantkeep.tensors.saver import PLAIN, TensorSaver, to_blob
from quantkeep.tensors.types import TensorType
from quantkeep.weights.source import refuse_loose

_MOST_EXPANDED = 64 << 20
"""A tensor with strides of zero can claim any size."""


def open_torch_files(path: Path, files: list[Path], inner: bool = False) -> Checkpoint:
    """With ``inner``, the state dict in a trainer's file stands for all of it."""
    state, opener = StateRecord([]), Opener()
    manifest, pickled = Manifest(state=state), dict[str, Any]()
    shards, homes = list[Shard](), dict[str, Shard]()
    floats, is_torch_ao, within = dict[str, str | None](), False, ""
    for name in files:
        file, local = _local(name, opener)
        own = _Contents(file, _load(file, local), manifest, pickled, inner and len(files) == 1)
        if repeated := (homes.keys() | state.keys) & {*own.keys, *own.saver.dense}:
            raise CorruptCheckpointError(f"{name} repeats {listing(sorted(repeated))}.")
        for shard in own.shards(opener):
            shards.append(shard)
            homes |= dict.fromkeys(shard.header.entries, shard)
        state.keys += own.keys
        floats |= own.floats
        is_torch_ao |= own.is_torch_ao
        within = own.within
        del own
    if len(homes) > MAX_TENSORS:
        raise CorruptCheckpointError(f"{path} is past the limit of {MAX_TENSORS:,} tensors.")
    checkpoint = Checkpoint(path, shards, homes, manifest, pickled=pickled, within=within)
    manifest.floats = floats if is_torch_ao else None
    manifest.model_config = foreign_config(StoredFiles(checkpoint).config)
    return checkpoint


def read_settings(path: Path) -> Any:
    """Read a side file as plain data."""
    return _as_settings(_load(*_local(path, Opener())).contents)


def _as_settings(contents: Any) -> Any:
    return unpickling.as_data(contents, "", lambda tensor, name: None)


def _local(path: Path, opener: Opener) -> tuple[File, Path]:
    """Open a file, and say where torch can map it."""
    if not path.exists():
        raise CheckpointNotFoundError(f"{path} is missing. Check the path.")
    if not is_remote(path):
        return opener(path), path
    folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    with path.open("rb") as source, Path(folder.name, "copy").open("wb") as copy:
        shutil.copyfileobj(source, copy)
    return _standing_for(path, folder, opener), Path(folder.name, "copy")


def _standing_for(path: Path, folder: tempfile.TemporaryDirectory[str], opener: Opener) -> File:
    file = opener(Path(folder.name, "copy"))
    file.path = path
    weakref.finalize(file, folder.cleanup)
    return file


def _load(file: File, local: Path) -> unpickling.Loaded:
    with file.stream() as stream:
        if stream.read(23) == b"version https://git-lfs":
            raise CorruptCheckpointError(
                f"{file.path} is a Git LFS pointer, not the weights. Run `git lfs pull`."
            )
    loaded = unpickling.load(local, file.path)
    if Opener()(local).first_status.contents != file.first_status.contents:
        raise changed_error(file.path)
    return loaded


class _Saver(TensorSaver):
    def tensor_type(self, tensor: torch.Tensor) -> TensorType | None:
        found = super().tensor_type(tensor)
        return QUANTIZED_IN_PLACE if found is QUANTIZED else found


class _Contents:
    """One file's state dict, taken apart. Its records and objects are added to those given."""

    def __init__(
        self,
        file: File,
        loaded: unpickling.Loaded,
        manifest: Manifest,
        pickled: dict[str, Any],
        inner: bool,
    ) -> None:
        state, self._places = loaded
        match state:
            case {"modelopt_state": steps, "model_state_dict": state}:  # ModelOpt's own `save`.
                pickled[MODELOPT_STATE] = _as_settings(steps)
        self.within = ""
        if inner and isinstance(state, Mapping) and trainer_files.is_trainer_s(state):
            self.within, state = trainer_files.inner_state(state, file.path)
        if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
            kind = getattr(state, "kind", type(state).__name__)
            raise UnsupportedError(f"{file.path} holds a {kind}, not a state dict.")
        self._file, self._manifest, self._pickled = file, manifest, pickled
        self.saver, self.keys = _Saver(Registry(), state), list[str]()
        assert manifest.state is not None
        self._values = manifest.state.values
        try:
            for key, value in state.items():
                self._add(key, value)
            if (metadata := getattr(state, "_metadata", None)) is not None:
                manifest.state.metadata = self.saver.value(metadata, "_metadata")
        except UnsupportedError as error:
            raise UnsupportedError(f"{file.path}: {error}") from error
        self._describe(state)
        self._find_ties(state)
        manifest.tensors.update(self.saver.records)

    def _add(self, key: str, value: Any) -> None:
        if isinstance(value, unpickling.StandIn):
            module, _, name = key.rpartition(".")
            self._pickled[key] = unpickling.as_data(value, f"{module}._{name}", self._add_part)
            return
        self.keys.append(key)
        if not isinstance(value, torch.Tensor):
            if kind := unpickling.first_stand_in(value):
                raise UnsupportedError(
                    f"{key!r} holds a {kind}, and is not itself a weight. Save the state dict by "
                    "itself."
                )
            self._values[key] = self.saver.value(value, key)
        elif type(value) in PLAIN and not value.is_quantized:
            # Readers look a layer's tensors up by key, so each key gets a tensor of its own.
            self.saver.add_as(value.detach(), key)
            if (parameter := isinstance(value, nn.Parameter)) or value.requires_grad:
                trains = value.requires_grad
                self.saver.records[key] = Dense(parameter=parameter, requires_grad=trains)
        elif (name := self.saver.add_as(value, key)) != key:
            self._values[key] = {"tensor": name}

    def _add_part(self, tensor: torch.Tensor, name: str) -> str:
        self.keys.append(key := self.saver.add(tensor.detach(), name))
        return key

    def _describe(self, state: Mapping[str, Any]) -> None:
        """Torch's quantized tensors and ours describe themselves."""
        saver, manifest = self.saver, self._manifest
        own = {key: state[key] for key in self.keys if key in state}
        renamed = torch_ao_state.float_view(own)
        self.is_torch_ao, self.floats = renamed is not None, dict[str, str | None]()
        entries, calibrated = renamed or (own, [])
        manifest.calibrated += calibrated
        saver.learn_float_dtype(own.values())
        for key, entry in entries.items():
            layer = saver.describe(entry) if isinstance(entry, torch.Tensor) else entry
            if isinstance(layer, Layer):
                manifest.layers[key], self.floats[key] = saver.layer(layer, key), None
                manifest.calibrated += [key] * layer.activations
            else:
                self.floats[key] = key if key in own else saver.add(entry, key)
        if renamed:
            plain = {key: entries[key] for key, name in self.floats.items() if name}
            refuse_loose(plain, self._file.path, "Load it into its model, and save that")

    def _find_ties(self, state: Mapping[str, Any]) -> None:
        """Store a tied float weight once. One with a scale beside it is a part, and stays."""
        names = [key.rpartition(".") for key in self.keys]
        mixed = {module for module, _, name in names if name not in ("weight", "bias")}
        mixed |= {module.rpartition(".")[0] for module in mixed}
        dense, first = self.saver.dense, dict[object, str]()
        for key, (module, _, _) in zip(self.keys, names, strict=True):
            tensor = dense.get(key)
            if tensor is None or not (is_wide_float(tensor.dtype) and tensor.is_contiguous()):
                continue
            base = first.setdefault((tensor.data_ptr(), tensor.dtype, tensor.shape), key)
            if base != key and module not in mixed and tensor.numel() and key in state:
                flags = {"requires_grad": state[key].requires_grad}
                flags["parameter"] = isinstance(state[key], nn.Parameter)
                geometry = dtype_name(tensor.dtype), tuple(tensor.shape), tensor.stride()
                self.saver.records[key] = View(base, *geometry, 0, True, **flags)
                del dense[key]

    def shards(self, opener: Opener) -> list[Shard]:
        """The file itself, and if need be the copies that stand in for a part of it."""
        entries, apart = {}, {}
        for key, tensor in self.saver.dense.items():
            storage = tensor.untyped_storage()
            start = self._places.get(storage.data_ptr())
            if not tensor.nbytes or (start is not None and lies_in_order(tensor)):
                offset = tensor.data_ptr() - storage.data_ptr() if tensor.nbytes else 0
                entries[key] = _entry(tensor, (start or 0) + offset)
            elif tensor.nbytes > max(storage.nbytes(), _MOST_EXPANDED):
                raise CorruptCheckpointError(
                    f"{self._file.path}: tensor {key!r} declares {tensor.nbytes:,} bytes, and the "
                    f"file holds {storage.nbytes():,} for it. {DAMAGE_REMEDY}."
                )
            else:
                apart[key] = tensor
        found = [Shard(self._file, Header(0, entries, {}, None))]
        return [*found, _copies(self._file.path, apart, opener)] if apart else found


def _entry(tensor: torch.Tensor, start: int) -> Entry:
    blob = to_blob("", tensor, tuple)
    return Entry(blob.dtype, blob.shape, (start, start + blob.nbytes))


def _copies(path: Path, tensors: Mapping[str, torch.Tensor], opener: Opener) -> Shard:
    entries, folder = {}, tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    with Path(folder.name, "copy").open("wb") as copy:
        for key, tensor in tensors.items():
            copy.write(bytes(-copy.tell() % ALIGNMENT))
            entries[key] = _entry(tensor, copy.tell())
            copy.writelines(pieces(tensor))
    return Shard(_standing_for(path, folder, opener), Header(0, entries, {}, None))
