"""Small questions that readers of self-describing tensors ask alike."""

from collections import Counter
from typing import TypeGuard

from quantkeep.errors import UnsupportedError
from quantkeep.formats.store import Store

FLOAT_CODES: tuple[str, ...] = ("F32", "BF16", "F16")


def is_count(value: object) -> TypeGuard[int]:
    """Whether a value from a file is a positive integer. ``True`` and ``1.0`` are not."""
    return type(value) is int and value > 0


def usual_dtype(store: Store) -> str:
    """The dtype of most plain weights and biases, or float32 if there are none."""
    keys = (key for key in store.checkpoint.homes if key.endswith(("weight", "bias")))
    counts = Counter(store.dtype_of(key) for key in keys if store.entry(key).dtype in FLOAT_CODES)
    return max(counts, key=counts.__getitem__, default="float32")


def unsupported(store: Store, key: str, cause: str) -> UnsupportedError:
    """Refuse a tensor that is sound, but cannot be decoded."""
    return UnsupportedError(f"{store.checkpoint.path}: tensor {key!r} {cause}.")
