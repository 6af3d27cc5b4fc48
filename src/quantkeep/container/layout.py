"""The Hugging Face folder layout: file names, the index, and dividing tensors among shards."""

import codecs
import io
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, TypeVar, cast

import msgspec

from quantkeep.container import remote
from quantkeep.container.header import DAMAGE_REMEDY
from quantkeep.container.limits import MAX_TENSORS
from quantkeep.container.small_files import read_small
from quantkeep.errors import CorruptCheckpointError, UsageError

SUFFIX = ".safetensors"
GGUF_SUFFIX = ".gguf"
BESIDE_ADAPTER = "_quantized_model"
"""No other loader takes this for a model, and the Trainer uploads no name that begins so."""
STEMS = ("model", "diffusion_pytorch_model", BESIDE_ADAPTER)
TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_BESIDE_GGUF = re.compile(r"mmproj|^imatrix|imatrix\.gguf$")
_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _UNITS |= {f"{_prefix}b": 1000**_power, f"{_prefix}ib": 1024**_power}


@dataclass(frozen=True)
class Names:
    """The names of one checkpoint's files. Several checkpoints may share a folder."""

    stem: str = "model"
    variant: str | None = None

    @property
    def _tag(self) -> str:
        return f".{self.variant}" if self.variant else ""

    @property
    def single(self) -> str:
        return f"{self.stem}{self._tag}{SUFFIX}"

    @property
    def index(self) -> str:
        return f"{self.stem}{SUFFIX}.index{self._tag}.json"

    def shards(self, count: int, skipped: int = 0, total: int | None = None) -> list[str]:
        """Skipping numbers gives names that differ from the usual ones.

        Nothing else may vary: diffusers downloads only ``STEM-NNNNN-of-NNNNN.safetensors``.
        """
        stem, total = self.stem + self._tag, total or skipped + count
        return [f"{stem}-{skipped + n:05d}-of-{total:05d}{SUFFIX}" for n in range(1, count + 1)]


def known_heads(variant: str | None = None) -> list[str]:
    """The files that can head a folder's checkpoint, best first."""
    known = [Names(stem, variant) for stem in STEMS]
    return [name for names in known for name in (names.single, names.index)]


def other_heads(names: Iterable[str]) -> list[str]:
    """The files that could head a checkpoint where none has a usual name."""
    # Hidden files are no checkpoints: macOS keeps each file's attributes in a `._` twin.
    visible = sorted(name for name in names if not name.startswith("."))
    index = re.compile(rf"{re.escape(SUFFIX)}\.index(\.\w+)?\.json$", re.IGNORECASE)
    return [name for name in visible if index.search(name)] or [
        name
        for name in visible
        if name.lower().endswith(SUFFIX) and not re.search(r"-\d+-of-\d+\.", name)
    ]


def gguf_parts(name: str) -> list[str]:
    """The files of the GGUF model that has a file of this name."""
    if not (match := re.fullmatch(r"(.*-)\d{5}(-of-(\d{5})\.gguf)", name, re.IGNORECASE)):
        return [name]
    return [f"{match[1]}{number:05}{match[2]}" for number in range(1, int(match[3]) + 1)] or [name]


def gguf_heads(names: Iterable[str]) -> list[str]:
    """The first file of each GGUF model. A projector or a matrix of importances is none."""
    files = (name for name in names if name.lower().endswith(".gguf") and name[0] != ".")
    heads = sorted({re.sub(r"-\d{5}(?=-of-\d{5}\.\w+$)", "-00001", name) for name in files})
    return [name for name in heads if not _BESIDE_GGUF.search(name.lower())] or heads


class _Stamped(msgspec.Struct, kw_only=True):
    metadata: dict[str, Any] | None = None

    @property
    def stamp(self) -> object:
        """The header checksum of the first shard, if quantkeep wrote it."""
        return (self.metadata or {}).get("quantkeep_stamp")


class Index(_Stamped, kw_only=True):
    weight_map: dict[str, str]


_Parsed = TypeVar("_Parsed", bound=_Stamped)


def encode_index(weight_map: dict[str, str], total_size: int, stamp: str) -> bytes:
    metadata = {"total_size": total_size, "quantkeep_stamp": stamp}
    encode, out = msgspec.json.encode, io.BytesIO()
    empty = msgspec.json.format(encode(Index(metadata=metadata, weight_map={})), indent=2)
    out.write(empty.removesuffix(b"}\n}"))
    # Formatting all of it would hold its text twice, at the peak of a large plan's memory.
    for at, key in enumerate(sorted(weight_map)):
        out.write(b"%s\n    %s: %s" % (b"," * (at > 0), encode(key), encode(weight_map[key])))
    out.write(b"\n  }\n}\n")
    return out.getvalue()


def _parse_index(path: Path, kind: type[_Parsed]) -> _Parsed:
    data = read_small(path)
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=kind)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise CorruptCheckpointError(
            f"{path} is not a valid index ({error}). {DAMAGE_REMEDY}."
        ) from None


def index_stamp(path: Path) -> object:
    """Skip the names, which take four times the memory of the file."""
    return _parse_index(path, _Stamped).stamp


def read_index(path: Path) -> Index:
    """Parse an index, and refuse shard names that lead out of its folder."""
    index = _parse_index(path, Index)
    if not 0 < len(index.weight_map) <= MAX_TENSORS:
        raise CorruptCheckpointError(f"{path} must list from 1 to {MAX_TENSORS:,} tensors.")
    for name in set(index.weight_map.values()):
        if not is_inside(name):
            raise CorruptCheckpointError(
                f"{path} names the shard {name!r}, which is not a file inside its folder."
            )
    return index


def as_path(path: object) -> Path:
    if remote.is_remote(path):
        return cast(Path, path)
    if remote.is_url(path):
        return remote.from_url(str(path))
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"Expected a path, but got a {type(path).__name__}.")
    return Path(os.path.expanduser(path))


def anchored(path: Path) -> Path:
    """The same place, whatever the working directory is later."""
    return path if remote.is_remote(path) else path.absolute()


def is_single_file(path: Path) -> bool:
    return path.suffix.lower() in (SUFFIX, GGUF_SUFFIX) and not path.is_dir()


def names_gguf(path: Path) -> bool:
    return path.suffix.lower() == GGUF_SUFFIX and not path.is_dir()


def require_writable_format(path: Path) -> None:
    if names_gguf(path):
        raise UsageError(
            f"{path} names a GGUF file, which only a conversion to gguf writes. Give a folder or a "
            f"{SUFFIX} file. `quantkeep convert` then makes a GGUF of that."
        )


def is_inside(name: str) -> bool:
    """Judge the name alone: the hub's cache links files to places outside their folder."""
    return (
        name.isprintable()
        and bool(PurePosixPath(name).name)
        and not (path := PureWindowsPath(name)).anchor
        and ".." not in path.parts
    )


def parse_size(size: int | str) -> int:
    """Turn ``5_000``, ``"5GB"`` or ``"1.5 GiB"`` into a number of bytes."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", str(size).lower())
    if match and match[2] in _UNITS and (count := int(Fraction(match[1]) * _UNITS[match[2]])):
        return count
    raise UsageError(
        f"{size!r} is not a size. Give a positive number of bytes, or text such as '5GB', "
        "'200KB' or '1.5 GiB'."
    )


def assign_shards(sizes: Iterable[int], limit: int) -> list[int]:
    """Give each item a shard, in order. An item above the limit gets one to itself."""
    shards, current, filled = [], 0, 0
    for size in sizes:
        if size and filled and filled + size > limit:
            current, filled = current + 1, 0
        filled += size
        shards.append(current)
    return shards
