"""Safetensors headers, and the seal that quantkeep keeps in their metadata."""

import io
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, BinaryIO

import msgspec
from xxhash import xxh3_64_hexdigest

from quantkeep.container.dtypes import DTYPES
from quantkeep.container.limits import MAX_HEADER_BYTES, MAX_NESTING, MAX_TENSORS
from quantkeep.errors import CorruptCheckpointError, LibraryError, UnsupportedError

FORMAT_VERSION = 2
METADATA_KEY = "__metadata__"
DIGEST_CHARS = 16
ALIGNMENT = 64
"""Torch aligns its own memory so, and matmul kernels may round differently on less."""

_LENGTH_BYTES = 8
_ENTRIES_AT_ONCE = 1024
"""As objects, entries take twice the memory of their text."""
# The header's own checksum comes first, at a fixed place, and covers every byte after it.
_OPENING = b'{"__metadata__":{"quantkeep.checksum":"'
_SEALED_FROM = len(_OPENING) + DIGEST_CHARS
_LIKE_NUMBERS = tuple(f"quantkeep.{key}" for key in ("checksum", "version", "tensors", "others"))
_OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer, not the weights. Run `git lfs pull`",
    b"PK\x03\x04": "a zip archive, as torch.save writes, not a safetensors file",
    b"GGUF": "a GGUF file, not a safetensors file",
}
DAMAGE_REMEDY = "Copy or download the checkpoint again"

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Shape = Annotated[tuple[Count, ...], msgspec.Meta(max_length=MAX_NESTING)]


class Entry(msgspec.Struct, frozen=True, gc=False):
    """One stored tensor. Its offsets count from the end of the header."""

    dtype: str
    shape: Shape
    data_offsets: tuple[Count, Count]

    @property
    def nbytes(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]


@dataclass(frozen=True)
class Seal:
    """What ties a file to one save, and its tensors to their checksums."""

    stamp: str | None
    """Version 1 wrote the same one into all the files of a save."""
    number: int
    count: int
    checksums: str
    """One digest for each tensor, end to end in the header's order."""
    manifest: str | None
    deflated: str | None = None
    """This file's piece of a manifest that is too long to store as it is."""
    others: str = ""
    """In the first file, the header checksum of each of the others, end to end.

    They do not depend on it in turn, so each is complete as soon as it is written.
    """
    version: int = FORMAT_VERSION


@dataclass(frozen=True)
class Header:
    size: int
    """Bytes before the first tensor."""
    entries: dict[str, Entry]
    metadata: dict[str, str]
    seal: Seal | None
    """``None`` in a file that another tool wrote."""

    @property
    def checksum(self) -> str | None:
        return self.metadata.get("quantkeep.checksum")

    @cached_property
    def digests(self) -> dict[str, str]:
        """Each tensor's checksum, if the file has them."""
        if self.seal is None:
            return {}
        return dict(zip(self.entries, split_digests(self.seal.checksums), strict=True))


def split_digests(text: str) -> list[str]:
    return [text[at : at + DIGEST_CHARS] for at in range(0, len(text), DIGEST_CHARS)]


def checksum_of(opening: bytes) -> str:
    """Take a header's own checksum from the first ``ALIGNMENT`` bytes of its file."""
    return opening[_LENGTH_BYTES + len(_OPENING) : _LENGTH_BYTES + _SEALED_FROM].decode("latin-1")


def is_torchaos(metadata: Mapping[str, str] | None) -> bool:
    """Its loaders want that metadata in each file, and fail on any value that reads as a number."""
    return "tensor_names" in (metadata or {})


def encode_header(
    entries: Iterable[tuple[str, Entry]], seal: Seal, carried: Mapping[str, str] | None = None
) -> bytes:
    """Return the bytes that open a file. Their length does not depend on any digest's value."""
    metadata = {
        "quantkeep.checksum": "0" * DIGEST_CHARS,
        "format": "pt",
        "quantkeep.version": str(FORMAT_VERSION),
        "quantkeep.shard": f"{seal.number}/{seal.count}",
        "quantkeep.tensors": seal.checksums,
    }
    optional = {"others": seal.others, "manifest": seal.manifest, "deflated": seal.deflated}
    metadata |= {f"quantkeep.{key}": value for key, value in optional.items() if value}
    if is_torchaos(carried):
        metadata |= {key: f"{metadata[key]}." for key in _LIKE_NUMBERS if key in metadata}
    metadata |= carried or {}
    out, pending = io.BytesIO(), iter(entries)
    out.write(bytes(_LENGTH_BYTES) + msgspec.json.encode({METADATA_KEY: metadata})[:-1])
    while some := dict(itertools.islice(pending, _ENTRIES_AT_ONCE)):
        out.write(b"," + msgspec.json.encode(some)[1:-1])
    out.write(b"}" + b" " * (-(out.tell() + 1) % ALIGNMENT))
    if (length := out.tell() - _LENGTH_BYTES) > MAX_HEADER_BYTES:
        raise UnsupportedError(
            f"The header of shard {seal.number} would take {length:,} bytes, past the limit of "
            f"{MAX_HEADER_BYTES:,}. Save to a folder, and keep large values in tensors."
        )
    checksum = xxh3_64_hexdigest(out.getbuffer()[_LENGTH_BYTES + _SEALED_FROM :])
    out.seek(0)
    out.write(length.to_bytes(_LENGTH_BYTES, "little") + _OPENING + checksum.encode())
    return out.getvalue()


def read_header(file: BinaryIO, file_size: int, where: str) -> Header:
    """Parse a header and check it against itself and against the size of its file."""
    text = _read_text(file, file_size, where)
    opens_sealed = text.startswith(_OPENING)
    if opens_sealed:
        expected = xxh3_64_hexdigest(memoryview(text)[_SEALED_FROM:]).encode()
        if text[len(_OPENING) : _SEALED_FROM] != expected:
            raise _damaged(where, "its header does not match its checksum")
    metadata, entries = _parse(text, where)
    metadata |= {key: metadata[key].removesuffix(".") for key in _LIKE_NUMBERS if key in metadata}
    size = _LENGTH_BYTES + len(text)
    _check_entries(entries, file_size - size, where)
    if not opens_sealed and any(key.startswith("quantkeep.") for key in metadata):
        raise _damaged(where, "its header was changed after quantkeep wrote it")
    seal = _parse_seal(metadata, len(entries), where) if opens_sealed else None
    return Header(size, entries, metadata, seal)


def _damaged(where: str, cause: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"{where}: {cause}. {DAMAGE_REMEDY}.")


def _read_text(file: BinaryIO, file_size: int, where: str) -> bytes:
    opening = file.read(32)
    for magic, meaning in _OTHER_FILES.items():
        if opening.startswith(magic) and opening[_LENGTH_BYTES : _LENGTH_BYTES + 1] != b"{":
            raise CorruptCheckpointError(f"{where} is {meaning}.")
    if len(opening) < _LENGTH_BYTES:
        raise _damaged(where, f"it is truncated to {file_size} bytes")
    length = int.from_bytes(opening[:_LENGTH_BYTES], "little")
    if length > MAX_HEADER_BYTES:
        raise _damaged(
            where,
            f"it declares a header of {length:,} bytes, past the limit of {MAX_HEADER_BYTES:,}, "
            "so it is damaged or no safetensors file",
        )
    if _LENGTH_BYTES + length > file_size:
        raise _damaged(where, f"it is truncated inside its header of {length:,} bytes")
    file.seek(_LENGTH_BYTES)
    return file.read(length)


_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_metadata = msgspec.json.Decoder(dict[str, str] | None).decode
_decode_entry = msgspec.json.Decoder(Entry).decode


def _parse(text: bytes, where: str) -> tuple[dict[str, str], dict[str, Entry]]:
    # Counting is far cheaper than parsing, and each tensor has this key once.
    if text.count(b'"data_offsets"') > MAX_TENSORS:
        raise CorruptCheckpointError(f"{where} is past the limit of {MAX_TENSORS:,} tensors.")
    try:
        fields = _decode_fields(text)
        metadata = _decode_metadata(fields.pop(METADATA_KEY, b"null")) or {}
        return metadata, {name: _decode_entry(raw) for name, raw in fields.items()}
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise _damaged(where, f"its header is not valid safetensors ({error})") from None


def _check_entries(entries: dict[str, Entry], data_size: int, where: str) -> None:
    position = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        start, end = entry.data_offsets
        dtype = DTYPES.get(entry.dtype)
        if dtype is None:
            raise _damaged(where, f"tensor {name!r} has the unknown dtype {entry.dtype!r}")
        if math.prod(entry.shape) * dtype.bits != (end - start) * 8:
            raise _damaged(
                where, f"tensor {name!r} has {end - start:,} bytes, which do not fit its shape"
            )
        if start != position:
            raise _damaged(where, f"tensor {name!r} overlaps another or follows a gap")
        if end > data_size:
            raise _damaged(
                where, f"it is truncated: tensor {name!r} ends {end - data_size:,} bytes past it"
            )
        position = end
    if position != data_size:
        raise _damaged(where, f"{data_size - position:,} bytes follow its last tensor")


def _parse_seal(metadata: dict[str, str], tensor_count: int, where: str) -> Seal:
    own = {key.removeprefix("quantkeep."): value for key, value in metadata.items()}
    version = own.get("version")
    if version not in [str(known) for known in range(1, FORMAT_VERSION + 1)]:
        raise LibraryError(
            f"{where} has format version {version!r}, and this quantkeep reads up to version "
            f"{FORMAT_VERSION}. Upgrade quantkeep."
        )
    try:
        number, count = map(int, own["shard"].split("/"))
        stamp, checksums = own["stamp"] if version == "1" else None, own["tensors"]
    except (KeyError, ValueError):
        raise _damaged(where, "its quantkeep metadata is incomplete") from None
    if len(checksums) != tensor_count * DIGEST_CHARS:
        raise _damaged(where, "it does not have one checksum for each tensor")
    texts = own.get("manifest"), own.get("deflated"), own.get("others", "")
    return Seal(stamp, number, count, checksums, *texts, int(own["version"]))
