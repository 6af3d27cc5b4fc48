"""Files on an object store: their paths, their errors, and changing one by its exact name."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from quantkeep.container import system
from quantkeep.container.threads import Pool
from quantkeep.errors import LibraryError, QuantkeepError, StorageError, UsageError, masked

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_CONNECTIONS = 32
_PART_BYTES = 16 << 20
_MOST_PARTS = 10_000
_VERSION_KEYS = (
    *("size", "ETag", "etag", "VersionId", "version_id", "generation", "blob_id"),
    *("LastModified", "Last-Modified", "last_modified", "mtime", "modify", "created"),
)
"""What fsspec's drivers call the facts that change when a file is replaced."""


def is_url(path: object) -> bool:
    return isinstance(path, str) and re.match(r"(\w+::)*[A-Za-z][\w+.-]+://", path) is not None


def is_remote(path: object) -> bool:
    # Asking the instance would connect.
    return not isinstance(path, Path) and hasattr(type(path), "fs")


def from_url(url: str) -> Path:
    """Return an object with the methods of a path. Credentials come from fsspec's own sources."""
    import fsspec
    from upath import UPath

    protocol = url.partition("://")[0]
    if protocol in ("file", "local"):
        return Path(fsspec.core.url_to_fs(url)[1])
    if "::" in protocol or re.search(r"::[\w+.-]+://", url):
        raise UsageError(
            f"{url} is a chain of file systems, which could hide one save behind another. Give "
            "the store's own URL."
        )
    try:
        driver, options = fsspec.get_filesystem_class(protocol), dict[str, Any]()
        if protocol in ("s3", "s3a"):  # Its client keeps to ten connections unless it is told.
            own = fsspec.config.apply_config(driver, {}).get("config_kwargs") or {}
            options["config_kwargs"] = {"max_pool_connections": _CONNECTIONS} | own
        # A cached listing would hide another process's save.
        return cast(Path, UPath(url, use_listings_cache=False, **options))
    except ImportError as error:
        remedy = "Run `pip install quantkeep[s3]`." if protocol.startswith("s3") else f"{error}."
        raise LibraryError(f"{url} needs a driver for {protocol}. {remedy}") from None
    except ValueError:
        raise UsageError(f"{url} has a protocol or a form that fsspec does not know.") from None


def file_name(path: Path) -> str:
    """The last part of a path, to show. A signed URL's ``name`` would be its signature."""
    return masked(path).rpartition("/")[2] if is_remote(path) else path.name


@contextmanager
def reporting(action: str, path: Path) -> Iterator[None]:
    """Like ``system.reporting``. Each store's client has a family of errors of its own."""
    try:
        with system.reporting(f"{action} {path}"):
            yield
    except Exception as error:
        if not is_remote(path):
            raise
        failure = error
        if not isinstance(error, QuantkeepError):
            failure = StorageError(f"Could not {action} {path}: {type(error).__name__}: {error}")
        # A traceback would print the client's own message, with the whole URL in it.
        cause = error.__cause__ if failure is error else error
        raise failure from (cause if masked(path) == str(path) else None)


def each(work: Callable[[_Item], _Result], items: Sequence[_Item], where: Any) -> list[_Result]:
    """Make requests side by side, as far as the driver of the store at ``where`` allows."""
    if len(items) < 2 or not is_remote(where) or where.protocol in ("ftp", "sftp", "ssh"):
        return list(map(work, items))
    with Pool(_CONNECTIONS if where.fs.async_impl else 4, "request") as pool:
        return list(pool.map(work, items))


def version_of(path: Any) -> dict[str, Any]:
    info = path.fs.info(path.path)
    return {key: info[key] for key in _VERSION_KEYS if key in info}


def can_hold_back(path: Any) -> bool:
    """Whether an upload stays hidden until its ``commit``. Other drivers ignore the request."""
    return is_remote(path) and path.protocol in ("s3", "s3a", "gs", "gcs")


def part_size(size: int) -> int:
    """Stores take only so many parts, and some need equal ones."""
    return max(1, -(-size // (_MOST_PARTS * _PART_BYTES))) * _PART_BYTES


def upload(path: Any, pieces: Iterable[bytes | memoryview], size: int) -> Any:
    """Send an object, and return the file whose ``commit`` or ``discard`` ends the upload."""
    part = part_size(size)
    file = path.fs.open(path.path, "wb", block_size=part, autocommit=False)
    try:
        with file:
            for piece in pieces:
                # A driver sends all that it holds once that is a part.
                while len(piece):
                    room = part - file.tell() % part
                    file.write(piece[:room])
                    piece = piece[room:]
    except BaseException:
        with suppress(Exception):
            file.discard()
        raise
    return file


def copy(source: Any, path: Any) -> bool:
    """Have the store copy an object. Return False if it cannot, for whatever reason."""
    stores = [(p.protocol, p.storage_options) if is_remote(p) else None for p in (source, path)]
    if stores[0] and stores[0] == stores[1]:
        with suppress(Exception):
            path.fs.cp_file(source.path, path.path)
            return True
    return False


def remove(path: Any) -> None:
    """Delete one file, if it is there. A store's ``unlink`` would take brackets for a pattern."""
    with suppress(FileNotFoundError):
        if is_remote(path):
            path.fs.rm_file(path.path)
        else:
            path.unlink()


def place(staged: Any, path: Any) -> None:
    """Make a whole file appear under another name, in one step. The staged one may remain."""
    if not is_remote(path):
        staged.replace(path)
        return
    try:
        path.fs.cp_file(staged.path, path.path)
    except NotImplementedError:  # FTP and SFTP cannot copy, but can rename.
        path.fs.mv(staged.path, path.path)
