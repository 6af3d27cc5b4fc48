"""Finding a checkpoint on the Hugging Face hub, where no local path has its name."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantkeep.container.layout import as_path, known_heads, read_index
from quantkeep.errors import CheckpointNotFoundError, StorageError, UsageError

_CONFIGS = ("config.json", "generation_config.json")
_TOKENIZERS = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "spiece.model", "added_tokens.json"),
    *("chat_template.jinja", "preprocessor_config.json", "processor_config.json"),
)


def is_hub_id(path: object) -> bool:
    """Only a string of the form ``owner/name`` can be one, and a local folder always wins."""
    return (
        isinstance(path, str)
        and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path) is not None
        and not path.endswith((".safetensors", ".json"))
        and not os.path.exists(path)
    )


def locate(
    path: str | os.PathLike[str],
    revision: str | None = None,
    *,
    subfolder: str | None = None,
    variant: str | None = None,
    everything: bool = False,
    **options: Any,
) -> Path:
    """Return a local path, after downloading the weights and the config if it is a hub id.

    ``everything`` brings the tokenizer and other small files too.
    """
    if not is_hub_id(path):
        if revision is not None:
            raise UsageError(f"{path} is not a hub id, so it has no revision {revision!r}.")
        return as_path(path) / subfolder if subfolder else as_path(path)
    where = {"subfolder": subfolder, **options}
    for name in known_heads(variant):
        if head := fetch(str(path), name, revision, **where):
            break
    else:
        raise CheckpointNotFoundError(
            f"{path} is not a local path, and the hub has no safetensors checkpoint of that name, "
            "or is out of reach."
        )
    # The cache names each snapshot after its commit. Keeping to it rules out a mix of two uploads.
    commit = head.parents[len(Path(subfolder or "").parts)].name
    if head.suffix == ".json":
        for shard in sorted(set(read_index(head).weight_map.values())):
            fetch(str(path), shard, commit, **where)
    for name in _CONFIGS + _TOKENIZERS * everything:
        fetch(str(path), name, commit, **where)
    return head.parent


def fetch(repository: str, name: str, revision: str | None, **options: Any) -> Path | None:
    """Download one file, or return ``None`` if the repository lacks it."""
    missing = f"{repository} is not a local path"
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise CheckpointNotFoundError(
            f"{missing}. To read it from the hub, run `pip install huggingface_hub`."
        ) from None
    try:
        with suppress(errors.EntryNotFoundError):
            return Path(hf_hub_download(repository, name, revision=revision, **options))
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise CheckpointNotFoundError(
            f"{missing}, and the hub has no such model or revision that you may read ({cause})."
        ) from error
    except Exception as error:  # Each HTTP client has a family of its own.
        raise StorageError(f"{missing}, and downloading {name} failed ({error}).") from error
    return None
