"""Small questions that several readers ask alike."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeGuard

from quantkeep.errors import UnsupportedError, listing
from quantkeep.formats.protocol import StoredFiles

FLOATS: tuple[str, ...] = ("F32", "BF16", "F16")
ANY_FLOAT = (*FLOATS, "F64")
FLOAT8 = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2"}
FLOAT8 |= {"F8_E4M3FNUZ": "e4m3fnuz", "F8_E5M2FNUZ": "e5m2fnuz"}


def is_count(value: object) -> TypeGuard[int]:
    """Whether a value from a file is a positive integer. ``True`` and ``1.0`` are not."""
    return type(value) is int and value > 0


def positive(value: Any, what: str) -> int:
    if not is_count(value):
        raise ValueError(f"{what} is {value!r}, not a positive integer")
    return value


def require_conventions(
    files: StoredFiles,
    settings: Mapping[str, Any],
    known: Mapping[str, tuple[str, ...]],
    suspect: re.Pattern[str],
) -> None:
    """Refuse a setting that may change what a scale means, unless it and its value are known."""
    for name, value in settings.items():
        if name in known:
            if value is None or str(value).strip().lower() in known[name]:
                continue
            rest = f"The known values are {listing(known[name])}. "
        elif value and suspect.search(name.lower()):
            rest = ""
        else:
            continue
        raise UnsupportedError(
            f"{files.checkpoint.path}: its config sets {name} to {repr(value)[:200]}, and "
            f"quantkeep does not know what that makes of the scales. {rest}Dequantize the model "
            "with the tool that wrote it, or upgrade quantkeep."
        )


def float_dtype(files: StoredFiles, otherwise: str) -> str:
    """The model's dtype: its config's, or else the one that most of its float values have."""
    return files.dtype or usual_dtype(files, otherwise)


def usual_dtype(files: StoredFiles, otherwise: str) -> str:
    counts: Counter[str] = Counter()
    for key in files.checkpoint.homes:
        is_plain = key.endswith(("weight", "bias")) and "scale" not in key.rpartition(".")[2]
        if is_plain and (entry := files.entry(key)).dtype in FLOATS:
            counts[files.dtype_of(key)] += math.prod(entry.shape)
    return max(counts, key=counts.__getitem__, default=otherwise)


def is_one(files: StoredFiles, key: str) -> bool:
    if files.entry(key).dtype == "BF16":
        return files.data(key) == b"\x80\x3f"
    return files.numbers(key) == [1]


def require_grid(files: StoredFiles, key: str, shape: tuple[int, ...], *codes: str) -> str:
    """Writers differ in whether a grid of scales keeps its dimensions of one."""
    stored = files.entry(key, None, *codes).shape
    if [size for size in stored if size != 1] != [size for size in shape if size != 1]:
        files.entry(key, shape)
    return key


def parse_json(text: str | bytes) -> Any:
    """Return ``None`` for what is not JSON, so that the caller can say what it expected."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def unsupported(files: StoredFiles, key: str, cause: str) -> UnsupportedError:
    """Refuse a tensor that is sound, but cannot be decoded."""
    return UnsupportedError(f"{files.checkpoint.path}: tensor {key!r} {cause}.")
