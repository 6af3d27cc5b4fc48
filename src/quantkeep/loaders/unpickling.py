"""Reading what ``torch.save`` wrote, only through ``weights_only``, and the same in any process.

Libraries add their classes to torch's list of allowed names when they are imported. So that this
makes no difference, each class that a reader knows of gets a stand-in which only keeps its data,
and any other is refused before torch sees the file.
"""

import errno
import pickle
import pickletools
import re
import struct
import threading
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import serialization

from quantkeep.container.limits import MAX_HEADER_BYTES, MAX_NESTING, MAX_TENSORS
from quantkeep.errors import (
    CorruptCheckpointError,
    UnsupportedError,
    UntrustedError,
    listing,
    unforeseen,
)
from quantkeep.quant import packed
from quantkeep.tensors.memory import dtype_name

_STOOD_IN_FOR = re.compile(r"(torchao|modelopt)\.[\w.]+|builtins\.slice")
_LEFT_TO_TORCH = re.compile(
    r"torch\.(\w+|_utils\.\w+|_tensor\.\w+|(cuda|storage|serialization|nn\.parameter)\.\w+)"
    r"|collections\.(OrderedDict|Counter)|_codecs\.encode|builtins\.(set|complex|bytearray)"
)
_OURS = "quantkeep.quant.packed._rebuild"
_MOST_CLASSES = 1000
_MOST_ITEMS = 20 * MAX_TENSORS
_DAMAGE = re.compile(r"PytorchStreamReader|enforce fail|[Cc]orrupt|wrong byte|EOF|unpack requires")
"""Torch's own checks of a file have no class of error, so only their words tell them."""
_allowing = threading.Lock()


class Record:
    """What a file says of an object that is no tensor: its class, its arguments and its state."""

    kind = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class StandIn(torch.Tensor):
    """Takes a library's class's place. Torch makes tensors of it without calling it."""

    kind = ""
    state: Any = None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, *arguments: Any) -> Any:
        record = Record()
        record.kind, record.arguments = cls.kind, arguments
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    @classmethod
    def __torch_dispatch__(cls, func: Any, *rest: Any, **named: Any) -> Any:  # type: ignore[override]
        raise pickle.UnpicklingError(f"Unsupported use of a {cls.kind} in {func}")


@lru_cache(maxsize=_MOST_CLASSES)
def _stand_in(name: str) -> type:
    return type("StandIn", (StandIn,), {"kind": name.rpartition(".")[2]})


class Loaded(NamedTuple):
    contents: Any
    places: dict[int, int]
    """By its address, where in the file each storage starts that is mapped from there."""


def load(file: Path, where: Path) -> Loaded:
    """Read a local file, which errors call ``where``. An archive's tensors are only mapped."""
    with _explaining(where):
        names, records = _survey(file)
    with _allowed(names, where), _explaining(where):
        if records is not None:
            contents = torch.load(file, "cpu", weights_only=True, mmap=True)
            # Torch takes a mapped record's size on trust, and checks it when it reads one.
            if (places := _places(tensors_in(contents, where), records)) is not None:
                return Loaded(contents, places)
        contents = torch.load(file, "cpu", weights_only=True, mmap=False)
    tensors_in(contents, where)
    return Loaded(contents, {})


def _survey(file: Path) -> tuple[set[str], dict[int, int] | None]:
    """Return the names in the pickle, and the size at each offset if storages can be mapped."""
    names: set[str] = set()

    def scan(source: Any) -> None:
        steps = pickletools.genops(source)
        found = (str(text).replace(" ", ".") for op, text, _ in steps if op.name == "GLOBAL")
        names.update(re.sub(r"^__builtin__\.", "builtins.", name) for name in found)

    # What is wrong with a file that cannot be surveyed is for torch to say.
    with file.open("rb") as stream, suppress(zipfile.BadZipFile, ValueError, struct.error):
        if stream.read(2) != b"PK":
            stream.seek(0)
            for _ in range(4):  # Three pickles of settings come before that of the contents.
                scan(stream)
            return names, None
        records, mappable = {}, True
        with zipfile.ZipFile(stream) as archive:
            for member in archive.infolist():
                inside = member.filename.partition("/")[2]
                if inside in ("data.pkl", "byteorder"):
                    with archive.open(member) as opened:
                        data = opened.read(MAX_HEADER_BYTES)
                    if inside == "data.pkl":
                        scan(data)
                    mappable &= data != b"big"
                elif inside.startswith("data/") and member.file_size:
                    mappable &= member.compress_type == zipfile.ZIP_STORED
                    # A local header has 30 bytes, which end with the lengths of two more fields.
                    stream.seek(member.header_offset + 26)
                    start = member.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
                    records[start] = member.file_size
        return names, records if mappable else None
    return names, None


def _places(tensors: list[torch.Tensor], records: dict[int, int]) -> dict[int, int] | None:
    """Find the address of torch's mapping: the one at which every record is some storage."""
    storages = (t.untyped_storage() for t in tensors if t.layout is torch.strided and t.is_cpu)
    sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
    for address in sorted(sizes) if records else ():
        base = address - next(iter(records))
        if all(sizes.get(base + start) == size for start, size in records.items()):
            return {base + start: start for start in records}
    return None


@contextmanager
def _allowed(names: set[str], where: Path) -> Iterator[None]:
    known = {name for name in names if _STOOD_IN_FOR.fullmatch(name)}
    if "torch.ScriptObject" in names:
        raise UnsupportedError(
            f"{where} holds objects that only torch's kernels read, as those of a quantized LSTM "
            "or GRU are. Load it into its model, and pass that to quantkeep.save or "
            "quantkeep.dequantize."
        )
    unknown = [name for name in names - known - {_OURS} if not _LEFT_TO_TORCH.fullmatch(name)]
    if unknown or len(known) > _MOST_CLASSES:
        raise untrusted(where, f"It names {listing(sorted(unknown or known))}.")
    ours: list[Any] = [(_stand_in(name), name) for name in known]
    ours += [Record] * bool(known) + [(packed._rebuild, _OURS)] * (_OURS in names)
    with ExitStack() as stack:
        if ours:
            stack.enter_context(_allowing)
            # Of two entries with one name, torch would take either.
            rivals = [item for item in serialization.get_safe_globals() if _name(item) in names]
            stack.callback(serialization.add_safe_globals, rivals)
            with serialization.safe_globals(rivals):
                """Leaving this block is torch's only way to take single entries off its list."""
            stack.enter_context(serialization.safe_globals(ours))
        yield


def _name(allowed: Any) -> str:
    if isinstance(allowed, tuple):
        return allowed[1]
    return f"{allowed.__module__}.{allowed.__qualname__}"


def untrusted(where: Path, found: str) -> UntrustedError:
    return UntrustedError(
        f"{where} holds more than tensors and plain data, and is never fully unpickled. "
        f"{found[:400]} If you trust it, load it yourself and save it with quantkeep."
    )


@contextmanager
def _explaining(where: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        found = [line.strip() for line in str(error).splitlines() if "Unsupported" in line]
        raise untrusted(where, " ".join(found)[:200]) from None
    except CorruptCheckpointError:
        raise
    except Exception as error:
        if "TorchScript archive" in str(error):
            raise untrusted(where, "It is a TorchScript program.") from None
        # Looking for the directory of a cut archive, torch may seek to before the file's start.
        cut = isinstance(error, EOFError) or getattr(error, "errno", None) == errno.EINVAL
        if cut or _DAMAGE.search(str(error)) or re.search("record size|resiz", str(error)):
            raise CorruptCheckpointError(
                f"{where} is not a readable state dict ({error})."
            ) from error
        if isinstance(error, OSError):
            raise
        raise unforeseen(f"{where} cannot be read as a state dict", error) from error


def _inside(item: Any) -> list[Any]:
    if isinstance(item, dict):
        return [*item, *item.values()]
    if isinstance(item, list | tuple | set):
        return list(item)
    if isinstance(item, StandIn | Record):
        return [item.state, getattr(item, "arguments", ())]
    if isinstance(item, packed.QuantizedTensor):
        return packed.parts_of(item)
    by_channel = isinstance(item, torch.Tensor) and item.is_quantized
    if by_channel and item.qscheme() != torch.per_tensor_affine:
        return [item.q_per_channel_scales(), item.q_per_channel_zero_points()]
    return []


def tensors_in(contents: Any, where: Path) -> list[torch.Tensor]:
    """List the plain tensors, within limits: a pickle can hold itself, or unfold to any size."""
    found, level, count = [], [contents], 0
    for _ in range(MAX_NESTING):
        found += [item for item in level if type(item) in (torch.Tensor, torch.nn.Parameter)]
        below: list[Any] = []
        for item in level:
            below += _inside(item)
            if count + len(below) > _MOST_ITEMS:
                raise CorruptCheckpointError(f"{where} is past the limit of {_MOST_ITEMS:,} items.")
        level, count = below, count + len(below)
    if level:
        raise CorruptCheckpointError(f"{where} is nested past the limit of {MAX_NESTING}.")
    return found


def as_data(item: Any, name: str, keep: Callable[[torch.Tensor, str], str | None]) -> Any:
    """Turn what was loaded into the plain data that ``formats.pickled`` specifies.

    ``keep`` gets each plain tensor and a name for it, and returns its stored key.
    """
    if isinstance(item, StandIn | Record):
        state = as_data(item.state, name, keep)
        found = (state if isinstance(state, dict) else {}) | {"_type": item.kind}
        if isinstance(item, Record):
            return found | {"_arguments": as_data(item.arguments, name, keep)}
        found |= {"_shape": tuple(item.shape), "_dtype": dtype_name(item.dtype)}
        return found | {"_contiguous": item.is_contiguous()}
    if isinstance(item, torch.Tensor):
        return {"_key": keep(item, name), "_contiguous": item.is_contiguous()}
    if isinstance(item, dict):
        return {key: as_data(inner, f"{name}_{key}", keep) for key, inner in item.items()}
    if isinstance(item, list | tuple):
        return [as_data(inner, f"{name}_{at}", keep) for at, inner in enumerate(item)]
    if isinstance(item, type) and issubclass(item, StandIn):
        return {"_type": item.kind}
    return dtype_name(item) if isinstance(item, torch.dtype) else item


def first_stand_in(item: Any) -> str | None:
    """Return the class of some library's object in there, if there is one."""
    if isinstance(item, StandIn | Record) or (isinstance(item, type) and issubclass(item, StandIn)):
        return item.kind
    return next(filter(None, map(first_stand_in, _inside(item))), None)
