"""Keeping the paths of one machine out of configs, which travel."""

import os
import re
from typing import Any

_ROOTED = re.compile(r"/[^/\s]+/|~\w*[/\\]|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\\w|file://")
_PLACE_KEYS = re.compile(r"(^|_)(path|dir|directory|folder|file|filename|checkpoint)s?$")
_TEXT_KEYS = re.compile(r"label|(^|_)(tokens?|vocab|strings|template|prefix|prompt|pattern)(_|$)")
"""Their text may look like a path, as AudioSet's label /m/09x0r does."""


def without_local_paths(value: Any, key: str = "") -> Any:
    """Copy plain data without its local paths. Hub ids and the names of side files stay.

    A dict loses the key, and anything else has ``None`` in the path's place.
    """
    if type(value) is dict:
        if _TEXT_KEYS.search(key):
            return value
        return {
            name: without_local_paths(item, str(name))
            for name, item in value.items()
            if not _is_local(item, str(name))
        }
    if type(value) in (list, tuple):
        return type(value)(without_local_paths(item, key) for item in value)
    return None if _is_local(value, key) else value


def _is_local(value: object, key: str) -> bool:
    if not isinstance(value, str):
        return isinstance(value, os.PathLike)
    if _PLACE_KEYS.search(key):
        could_be_id = re.fullmatch(r"(\w[\w.-]*(/\w[\w.-]*)?)?|https?://.*", value)
        return not could_be_id or os.path.isdir(value) or ("/" in value and os.path.exists(value))
    if _TEXT_KEYS.search(key):
        return False
    return bool(_ROOTED.match(value) or (re.search(r"\w[/\\]\w", value) and os.path.exists(value)))
