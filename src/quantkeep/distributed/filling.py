"""Filling the boxes that one rank holds from a checkpoint, however that was cut."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.distributed.checkpoint import ChunkStorageMetadata, TensorStorageMetadata
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from quantkeep.adapters.registry import Registry
from quantkeep.container.checksums import Watch
from quantkeep.container.chunks import Chunk
from quantkeep.container.manifest import Chunked, Dense, Wrapper
from quantkeep.container.reader import Checkpoint
from quantkeep.container.references import Dependencies
from quantkeep.container.writer import BATCH_BYTES
from quantkeep.errors import ModelMismatchError
from quantkeep.quant import products
from quantkeep.tensors.loader import TensorLoader
from quantkeep.tensors.memory import as_integers, dtype_name
from quantkeep.tensors.pieces import Piece, window
from quantkeep.tensors.saver import PLAIN, TensorSaver

Box = tuple[tuple[int, ...], tuple[int, ...]]
_META = torch.device("meta")


class Copy(NamedTuple):
    source: str
    """A chunk's key, or the name of a tensor that is in one piece."""
    start: tuple[int, ...]
    target: torch.Tensor


class Filler:
    """Plans copies first, so that all can be checked before anything changes."""

    def __init__(self, checkpoint: Checkpoint, registry: Registry) -> None:
        self.checkpoint, self._registry = checkpoint, registry
        self._copies: list[Copy] = []
        self._overlaps: dict[object, list[tuple[int, Box, tuple[int, ...]]]] = {}

    def geometry(self, name: str) -> tuple[str, tuple[int, ...]]:
        record = self.checkpoint.manifest.tensors.get(name)
        if record is None or isinstance(record, Dense):
            like = TensorLoader(self.checkpoint, self._registry).stored(name, _META)
            return dtype_name(like.dtype), tuple(like.shape)
        return record.dtype, record.shape

    def chunks(self, name: str) -> list[Chunk]:
        if isinstance(self.checkpoint.manifest.tensors.get(name), Chunked):
            return self.checkpoint.chunks[name]
        shape = self.geometry(name)[1]
        return [Chunk(name, (0,) * len(shape), shape)]

    def add(self, name: str, piece: Piece) -> None:
        """Plan to fill a rank's box, which must have the saved tensor's shape, dtype and scheme."""
        record, local = self.checkpoint.manifest.tensors.get(name), piece.local
        if local.is_meta:
            raise self._mismatch(name, "is on the meta device, and has no memory to fill")
        found, saved = (dtype_name(local.dtype), piece.shape), self.geometry(name)
        if found != saved:
            raise self._mismatch(name, f"is {found[0]} {[*found[1]]}, not {saved[0]} {[*saved[1]]}")
        if isinstance(record, Wrapper) or type(local) not in PLAIN:
            for part, inner in self._parts(name, piece):
                self.add(part, inner)
        elif local.numel():
            chunks, box = self.chunks(name), (piece.offsets, tuple(local.shape))
            for at, (offsets, sizes), start in self._overlapping(chunks, box, piece.shape):
                self.copy(chunks[at].key, start, window(local.detach(), offsets, sizes))

    def copy(self, source: str, start: tuple[int, ...], target: torch.Tensor) -> None:
        self._copies.append(Copy(source, start, target))

    def _parts(self, name: str, piece: Piece) -> Iterator[tuple[str, Piece]]:
        """Take the live shard apart as a save would, and pair its parts with the saved ones."""
        saver, saved = TensorSaver(self._registry), self.checkpoint.manifest.tensors.get(name)
        saver.pieces[id(piece.local)] = piece
        live = saver.records[saver.add(piece.local, name)]
        if not (isinstance(live, Wrapper) and isinstance(saved, Wrapper)) or (
            (live.type, live.context, live.parts.keys())
            != (saved.type, saved.context, saved.parts.keys())
        ):
            raise self._mismatch(
                name,
                "is not quantized as it was saved. Load before sharding, which may be done with "
                "device='meta' and followed by to_empty and a second load",
            )
        inner = self._registry.tensor_type(live.type).take_apart(piece.local)[0]
        products.forget(inner.values())
        return ((saved.parts[role], saver.pieces[id(part)]) for role, part in inner.items())

    def _overlapping(
        self, chunks: list[Chunk], box: Box, shape: tuple[int, ...]
    ) -> list[tuple[int, Box, tuple[int, ...]]]:
        """Ask DCP how to reshard, once for all the tensors that are cut alike."""
        if (pattern := (box, *((c.offsets, c.shape) for c in chunks))) not in self._overlaps:
            wanted = [ChunkStorageMetadata(*map(torch.Size, box))]
            items = create_read_items_for_chunk_list("", metadata_of(chunks, shape), wanted)
            self._overlaps[pattern] = [
                (
                    i.storage_index.index or 0,
                    ((*i.dest_offsets,), (*i.lengths,)),
                    (*i.storage_offsets,),
                )
                for i in items
            ]
        return self._overlaps[pattern]

    def _mismatch(self, name: str, cause: str) -> ModelMismatchError:
        return ModelMismatchError(f"{self.checkpoint.path} does not fit: {name!r} {cause}.")

    def keys(self) -> set[str]:
        """The stored tensors that the copies read."""
        return Dependencies(self.checkpoint).add_tensors(copy.source for copy in self._copies).keys

    @torch.no_grad()
    def run(self) -> None:
        files, keys = self.checkpoint.mapping(), self.keys()
        files.fetch(keys)
        records, mapped = files.manifest.tensors, 0
        loader = TensorLoader(files, self._registry)
        for source, start, target in self._copies:
            plain = source not in records or isinstance(records[source], Dense)
            stored = loader.stored(source) if plain else loader.tensor(source).detach()
            pair = target, window(stored, start, target.shape)
            if target.dtype == stored.dtype and target.itemsize == 1:
                pair = as_integers(pair[0]), as_integers(pair[1])
            rows = (
                max(1, BATCH_BYTES * len(target) // target.nbytes)
                if target.nbytes > BATCH_BYTES
                else 0
            )
            for to, band in (
                zip(pair[0].split(rows), pair[1].split(rows), strict=True) if rows else [pair]
            ):
                to.copy_(band)
                if (mapped := mapped + band.nbytes) > 2 * BATCH_BYTES:
                    mapped = 0
                    files.release()
        Watch(files, keys).require_unchanged()


def metadata_of(
    chunks: list[Chunk], shape: tuple[int, ...], dtype: torch.dtype = torch.uint8
) -> TensorStorageMetadata:
    boxes = [ChunkStorageMetadata(torch.Size(c.offsets), torch.Size(c.shape)) for c in chunks]
    return TensorStorageMetadata(TensorProperties(dtype), torch.Size(shape), boxes)
