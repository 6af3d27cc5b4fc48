"""The one exception family. Each member also derives from the built-in that fits it."""

import re
import sys
import warnings
from collections.abc import Iterable

# A password may hold any character, so it runs to the last @. Digits before a slash are a port.
_PASSWORD = re.compile(r"(://[^\s/:@]*:)(?!\d+/)\S*@")
_TOKEN = re.compile(r"(https?://)[^\s/:@]+@")
_QUERY = re.compile(r"(://[^\s?]*\?)\S*[^\s.,:'\")]")
_PASSED_OVER = ("quantkeep", "contextlib", "functools")


def masked(text: object) -> str:
    """Hide the passwords, tokens and signatures of the URLs in a text."""
    hidden = _TOKEN.sub(r"\1***@", _PASSWORD.sub(r"\1***@", str(text)))
    return _QUERY.sub(r"\1***", hidden)


class _Masking(Exception):
    def __init__(self, *args: object) -> None:
        super().__init__(*(masked(arg) if isinstance(arg, str) else arg for arg in args))


class QuantkeepError(_Masking):
    """Base of every failure that quantkeep expects."""


class CheckpointNotFoundError(QuantkeepError, FileNotFoundError):
    """A checkpoint, or one of its files, is not there."""


class CorruptCheckpointError(QuantkeepError, ValueError):
    """A file is damaged, contradicts itself or breaks a limit of the format."""


class StorageError(QuantkeepError, OSError):
    """The operating system refused a read or a write, as on a full disk."""


class ModelMismatchError(QuantkeepError, ValueError):
    """The model to load into is not the architecture that was saved."""


class UnsupportedError(QuantkeepError, ValueError):
    """A module, tensor, value or option cannot be handled exactly."""


class FailedCheckError(UnsupportedError):
    """A weight that is in memory fails a check. A caller that read it from a file blames that."""


class UntrustedError(QuantkeepError, ValueError):
    """A checkpoint names something outside the adapters' tables and ``trusted``."""


class LibraryError(QuantkeepError, ImportError):
    """A library that the job needs is missing, or too different from the one that saved."""


class UsageError(QuantkeepError, ValueError):
    """An argument is wrong."""


class QuantkeepWarning(_Masking, UserWarning):
    """Something that the caller allowed was left out."""


def warn(message: str) -> None:
    """Point the warning at the caller's own line, however deep in this package it arises."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _PASSED_OVER:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, QuantkeepWarning, stacklevel=level)


def unforeseen(failure: str, error: Exception) -> QuantkeepError:
    """For what no check raised, and so proves nothing against a file. A check raises ValueError."""
    return QuantkeepError(
        f"{failure} ({type(error).__name__}: {error}). No check foresaw this, so it may be a bug "
        "in quantkeep. Please report it, with the traceback."
    )


def listing(names: Iterable[object], most: int = 8) -> str:
    """Join names for a message, and count those that would make it too long."""
    items = [str(name) for name in names]
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest
