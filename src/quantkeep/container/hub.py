"""Finding a checkpoint on the Hugging Face hub, where no local path has its name."""

import glob
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

from quantkeep.container import belongings, pipelines
from quantkeep.container.layout import (
    SUFFIX,
    TORCH_SUFFIXES,
    as_path,
    gguf_heads,
    gguf_parts,
    is_inside,
    known_heads,
    other_heads,
    read_index,
)
from quantkeep.container.side_files import FOUND_BY_LOADERS, MODELOPT_STATE, matches
from quantkeep.errors import (
    CheckpointNotFoundError,
    QuantkeepError,
    StorageError,
    UsageError,
    listing,
)

_SETTINGS = ("config.json", "generation_config.json", "*quant*.json", MODELOPT_STATE)
"""The side files that a reader opens."""
_HEADS = (SUFFIX, ".gguf", ".index.json", *TORCH_SUFFIXES)


def is_hub_id(path: object) -> bool:
    """Only a string of the form ``owner/name`` can be one, and a local folder always wins."""
    return (
        isinstance(path, str)
        and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path) is not None
        and not path.endswith((".safetensors", ".json", *TORCH_SUFFIXES))
        and not os.path.exists(path)
    )


def _names_a_file(path: object) -> re.Match[str] | None:
    """Match ``owner/name/folder/file``, where the file is one that can head a checkpoint."""
    if not isinstance(path, str) or not path.lower().endswith(_HEADS) or not is_inside(path):
        return None
    match = re.fullmatch(r"([^/]+/[^/]+)/(?:(.+)/)?([^/]+)", path)
    return match if match and is_hub_id(match[1]) else None


def locate(
    path: str | os.PathLike[str],
    revision: str | None = None,
    *,
    subfolder: str | None = None,
    variant: str | None = None,
    everything: bool = False,
    tokenizer: bool = False,
    download: bool = True,
    pickled: bool = True,
    pipeline: Literal["whole", "denoiser"] | None = None,
    **options: Any,
) -> Path:
    """Return a path to read, after downloading the weights and their settings if it is a hub id.

    ``everything`` brings all that belongs to the model too, and ``tokenizer`` that alone. Without
    ``download``, weights that are not in the cache stay on the hub, and are read by ranges. Without
    ``pickled``, files of ``torch.save`` and GGUF are passed over. The id may go on to name a file.
    ``pipeline`` says what the caller takes of one.
    """
    named = None if subfolder else _names_a_file(path)
    if not (named or is_hub_id(path)):
        if revision is not None:
            raise UsageError(f"{path} is not a hub id, so it has no revision {revision!r}.")
        return as_path(path) / subfolder if subfolder else as_path(path)
    repository, subfolder, head = named.groups() if named else (str(path), subfolder, "")
    with _reporting(str(path), options):
        snapshot = _find_snapshot(repository, revision, subfolder, everything, options)
        if named and head not in snapshot.names:
            raise _no_such_file(str(path), snapshot)
        if pipeline and not named and pipelines.is_pipeline(snapshot.names):
            wanted, weights = pipelines.files_to_fetch(
                snapshot.tree, lambda x: snapshot.fetch([x]) / x, everything, pipeline == "whole"
            )
            return snapshot.opened(wanted, weights, download)
        weights = [head := head or _choose_head(snapshot, variant, pickled)]
        patterns = (*_SETTINGS, *(FOUND_BY_LOADERS if tokenizer else ()))
        wanted = [name for name in snapshot.names if matches(name, patterns)]
        wanted += belongings.among(snapshot.tree) if everything and not named else []
        if is_gguf := head.lower().endswith(".gguf"):  # It has all that it needs inside.
            wanted, weights = [], [x for x in gguf_parts(head) if x in snapshot.names] or weights
        elif head.endswith(".json"):
            weights += set(read_index(snapshot.fetch([head]) / head).weight_map.values())
        folder = snapshot.opened(wanted, weights, download)
        return folder / head if named or is_gguf else folder


def side_file(
    repository: str, name: str, revision: str | None, subfolder: str | None, **options: Any
) -> Path:
    """Download one small file."""
    with _reporting(repository, options):
        from huggingface_hub import hf_hub_download

        where: dict[str, Any] = {"revision": revision, "subfolder": subfolder}
        return Path(hf_hub_download(repository, name, **where, **options))


def file_names(
    repository: str, revision: str | None, subfolder: str | None, **options: Any
) -> list[str]:
    with _reporting(repository, options):
        return _find_snapshot(repository, revision, subfolder, False, options).names


@dataclass(frozen=True)
class _Snapshot:
    """One folder of one commit. Keeping to the commit rules out a mix of two uploads."""

    repository: str
    commit: str
    folder: str
    tree: list[str]
    """The files in it and below it."""
    options: dict[str, Any]
    is_mirrored: bool = False
    """A mirror may serve a commit's files, and list only those of a branch."""

    @property
    def names(self) -> list[str]:
        return [name for name in self.tree if "/" not in name]

    def opened(self, wanted: list[str], weights: list[str], download: bool) -> Path:
        download |= any(name.endswith(TORCH_SUFFIXES) for name in weights)  # They have no header.
        if download or self.is_mirrored or all(map(self.is_cached, weights)):
            return self.fetch([*wanted, *weights])
        return self.in_place([*wanted, weights[-1]])

    def fetch(self, names: list[str]) -> Path:
        from huggingface_hub import hf_hub_download, snapshot_download

        if self.is_mirrored:
            where = {"revision": self.commit, "subfolder": self.folder, **self.options}
            found = [Path(hf_hub_download(self.repository, name, **where)) for name in names]
            return found[-1].parents[names[-1].count("/")]
        patterns = [glob.escape(posixpath.join(self.folder, name)) for name in names]
        root = snapshot_download(
            self.repository, revision=self.commit, allow_patterns=patterns, **self.options
        )
        return Path(cast(str, root), self.folder)

    def is_cached(self, name: str) -> bool:
        from huggingface_hub import try_to_load_from_cache

        name, cache = posixpath.join(self.folder, name), self.options.get("cache_dir")
        return isinstance(try_to_load_from_cache(self.repository, name, cache, self.commit), str)

    def in_place(self, needed: list[str]) -> Path:
        """The hub's file system takes any failure for an absent file, so failures are met here."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url
        from upath import UPath

        if self.options.get("local_files_only"):
            raise errors.LocalEntryNotFoundError(f"{needed[-1]} is not in the cache")
        token = self.options.get("token")
        for name in needed:
            url = hf_hub_url(self.repository, name, subfolder=self.folder, revision=self.commit)
            get_hf_file_metadata(url, token=token)
        root: Any = UPath(f"hf://{self.repository}@{self.commit}/{self.folder}", token=token)
        root.fs.ls(root.path)  # A commit never changes, so its listing may be kept.
        return cast(Path, root)


def _find_snapshot(
    repository: str,
    revision: str | None,
    subfolder: str | None,
    complete: bool,
    options: dict[str, Any],
) -> _Snapshot:
    from huggingface_hub import HfApi, errors

    api, cache = HfApi(token=options.get("token")), options.get("cache_dir")

    def resolve(offline: bool) -> str:
        return api.resolve_revision(
            repository, revision=revision, cache_dir=cache, local_files_only=offline
        ).resolved

    try:
        commit = resolve(bool(options.get("local_files_only")))
    except errors.RevisionNotFoundError:
        raise
    except errors.HfHubHTTPError as error:  # Neither a rate limit nor a lapsed token voids a cache.
        try:
            commit = resolve(offline=True)
        except errors.RevisionResolutionError:
            raise error from None
    folder = Path(subfolder).as_posix() if subfolder and Path(subfolder).parts else ""
    start, is_mirrored = posixpath.join(folder, ""), False
    try:
        paths = _list_files(api, repository, commit, complete, options)
    except errors.HfHubHTTPError as error:
        if not _is_absent(error):
            raise
        paths, is_mirrored = api.list_repo_files(repository, revision=revision), True
    tree = sorted(path.removeprefix(start) for path in paths if path.startswith(start))
    return _Snapshot(repository, commit, folder, tree, options, is_mirrored)


def _is_absent(error: Any) -> bool:
    return getattr(getattr(error, "response", None), "status_code", None) == 404


def _list_files(
    api: Any, repository: str, commit: str, complete: bool, options: dict[str, Any]
) -> list[str]:
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

    where: dict[str, Any] = {"revision": commit, "cache_dir": options.get("cache_dir")}
    with suppress(errors.CachedRepoTreeNotFoundError):
        return [file.path for file in get_cached_repo_tree(repository, **where)]

    def cached() -> list[str]:
        """Other clients fill the cache file by file, so it cannot tell what it lacks."""
        root = Path(snapshot_download(repository, local_files_only=True, **where))
        return [file.relative_to(root).as_posix() for file in root.rglob("*") if file.is_file()]

    if options.get("local_files_only"):
        return cached()
    try:
        return api.list_repo_files(repository, revision=commit)
    except Exception as error:
        if not (complete or _is_absent(error)):
            with suppress(errors.LocalEntryNotFoundError):
                return cached()
        raise


def _choose_head(snapshot: _Snapshot, variant: str | None, pickled: bool) -> str:
    """Choose as in a folder: a usual name, or else the only checkpoint that is there."""
    if usual := [name for name in known_heads(variant) if name in snapshot.names]:
        return usual[0]
    others = belongings.torch_heads(snapshot.names) * pickled or other_heads(snapshot.names)
    others = others or gguf_heads(snapshot.names) * pickled
    if variant is None and len(others) == 1:
        return others[0]
    raise CheckpointNotFoundError(
        f"{snapshot.repository} is not a local path, and that model on the hub has neither "
        f"{' nor '.join(known_heads(variant)[:2])}.{_choices(snapshot)}"
    )


def _no_such_file(path: str, snapshot: _Snapshot) -> CheckpointNotFoundError:
    return CheckpointNotFoundError(
        f"{path} is not a local path, and {snapshot.repository} on the hub has no such file."
        f"{_choices(snapshot)}"
    )


def _choices(snapshot: _Snapshot) -> str:
    pickled = (name for name in snapshot.tree if name.endswith(TORCH_SUFFIXES))
    heads = [*other_heads(snapshot.tree), *gguf_heads(snapshot.tree)] or [*pickled]
    if not (paths := [posixpath.join(snapshot.folder, name) for name in heads]):
        return ""
    return f" Name one of {listing(paths, 30)}, as in {snapshot.repository}/{paths[0]}."


@contextmanager
def _reporting(repository: str, options: dict[str, Any]) -> Iterator[None]:
    missing = f"{repository} is not a local path"
    try:
        from huggingface_hub import constants, errors
    except ImportError:
        raise CheckpointNotFoundError(
            f"{missing}. To read it from the hub, run `pip install huggingface_hub`."
        ) from None
    absent = (errors.RepositoryNotFoundError, errors.RevisionNotFoundError)
    try:
        yield
    except QuantkeepError:
        raise
    except errors.GatedRepoError as error:
        raise StorageError(
            f"{repository} is a gated model. Ask for access at {constants.ENDPOINT}/{repository}, "
            "and log in with `hf auth login` or set HF_TOKEN."
        ) from error
    except (*absent, errors.RemoteEntryNotFoundError, errors.HFValidationError) as error:
        raise CheckpointNotFoundError(
            f"{missing}, and the hub has no such model, revision or file ({_summary(error)}). "
            "Check the name, and for a private model log in with `hf auth login`."
        ) from error
    except Exception as error:  # Each HTTP client has a family of its own.
        offline = constants.is_offline_mode() or options.get("local_files_only")
        if offline and isinstance(error, OSError | errors.RevisionResolutionError):
            raise CheckpointNotFoundError(
                f"{missing}, the hub is switched off, and its cache may lack files that this call "
                "needs. Make the call once online, or give the path of the cached folder."
            ) from error
        raise StorageError(
            f"{missing}, and reading it from the hub failed ({_summary(error)}). Try again, or "
            "give the path of a downloaded folder."
        ) from error


def _summary(error: BaseException) -> str:
    """The client puts advice around the failure."""
    while error.__cause__ is not None and not hasattr(error, "response"):
        error = error.__cause__
    text = " ".join(str(error).strip().splitlines()[:3])
    return f"{type(error).__name__}: {text}"
