"""Reading indexes and configs whole, within the limits."""

import json
from pathlib import Path
from typing import Any

from quantkeep.container.limits import MAX_HEADER_BYTES, MAX_NESTING
from quantkeep.errors import CorruptCheckpointError


def require_regular(path: Path) -> None:
    """A pipe or a device reports no size, and opening or reading one may never end."""
    if not path.is_file() and path.exists():
        raise CorruptCheckpointError(f"{path} is not a regular file. Replace it with one.")


def read_small(path: Path) -> bytes:
    require_regular(path)
    if path.stat().st_size > MAX_HEADER_BYTES:
        raise CorruptCheckpointError(f"{path} is past the limit of {MAX_HEADER_BYTES:,} bytes.")
    return path.read_bytes()


def parse_json(data: bytes, where: object) -> Any:
    too_deep = CorruptCheckpointError(f"{where} is nested past the limit of {MAX_NESTING}.")
    try:
        # Given bytes, the parser finds the encoding itself, with a byte order mark or without.
        content = json.loads(data)
    except ValueError as error:
        raise CorruptCheckpointError(f"{where} cannot be read as JSON ({error}).") from None
    except RecursionError:
        raise too_deep from None
    level = [[content]]
    for _ in range(MAX_NESTING + 1):
        inside = (holder.values() if isinstance(holder, dict) else holder for holder in level)
        level = [item for items in inside for item in items if isinstance(item, dict | list)]  # type: ignore[misc]
    if level:
        raise too_deep
    return content
