"""The window of versions that quantkeep works with, and how the installed ones stand to it."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from typing import NamedTuple

from quantkeep.errors import LibraryError, QuantkeepError, UnsupportedError, listing


class Window(NamedTuple):
    module: str
    floor: str
    """The oldest version in ``tests/stacks`` whose live models are exact."""
    pinned: str
    """The version in ``constraints.txt``."""


WINDOWS = {
    "torch": Window("torch", "2.10", "2.13.0"),
    "transformers": Window("transformers", "5.3", "5.27.1"),
    "accelerate": Window("accelerate", "1.13", "1.16.0"),
    "diffusers": Window("diffusers", "0.37", "0.43.0"),
    "peft": Window("peft", "0.18.1", "0.22.0"),
    "torchao": Window("torchao", "0.16", "0.18.0"),
    "bitsandbytes": Window("bitsandbytes", "0.49.2", "0.50.2"),
    "compressed-tensors": Window("compressed_tensors", "0.15", "0.21.0"),
    "nvidia-modelopt": Window("modelopt", "0.42", "0.49.0"),
    "optimum-quanto": Window("optimum.quanto", "0.2.7", "0.2.7"),
    "hqq": Window("hqq", "0.2.8.post1", "0.2.8.post1"),
    "llmcompressor": Window("llmcompressor", "0.15.0", "0.15.0"),
    "auto-round": Window("auto_round", "0.16.1", "0.16.1"),
    "gguf": Window("gguf", "0.17.1", "0.19.0"),
}
TORCH_FOR_FILES = "2.7"


@cache
def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def release(version: str) -> str:
    """A suffix such as +cpu names a build, which pip cannot be asked for."""
    return version.partition("+")[0]


def _numbers(version: str) -> list[int]:
    numbers = re.match(r"[\d.]*", version)[0].split(".")  # type: ignore[index]
    return [int(number or 0) for number in (*numbers, "", "")][:3]


def is_older(first: str, second: str) -> bool:
    """Only messages go by this. Whether something works is asked of the library itself."""
    return first[:1].isdigit() and _numbers(first) < _numbers(second)


def is_too_old(package: str) -> bool:
    return is_older(installed_version(package) or "", WINDOWS[package].floor)


def supported(package: str) -> str:
    _, floor, pinned = WINDOWS[package]
    return pinned if floor == pinned else f"{floor} to {pinned}"


def standing(package: str) -> str:
    if (found := installed_version(package)) is None:
        return "not installed"
    if is_too_old(package):
        for_files = package == "torch" and not is_older(found, TORCH_FOR_FILES)
        return "supported for files only" if for_files else "too old"
    is_newer = is_older(WINDOWS[package].pinned, found)
    return "supported, newer than tested" if is_newer else "supported"


@contextmanager
def blaming_old_libraries(refusals: bool = False) -> Iterator[None]:
    """Where libraries in use are older than the window, say so for what they may have caused.

    That is what no check foresaw, and with ``refusals`` also state that no adapter knows.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, QuantkeepError):
            suspect = type(error) is QuantkeepError or (
                refusals and type(error) is UnsupportedError
            )
        else:
            suspect = isinstance(error, AttributeError | ImportError | LookupError | TypeError)
        old = [name for name, x in WINDOWS.items() if x.module in sys.modules and is_too_old(name)]
        if not (suspect and old):
            raise
        found = (f"{x} {installed_version(x)} (supported: {supported(x)})" for x in old)
        raise LibraryError(
            f"These libraries are older than quantkeep supports: {listing(found, len(old))}. "
            f"Upgrade those that the model uses. What failed: {error}"
        ) from error
