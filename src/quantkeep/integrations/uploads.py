"""``save_pretrained(push_to_hub=True)``, with each library's own card and upload."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from quantkeep.container.reader import find_head, open_checkpoint
from quantkeep.container.remote import is_remote
from quantkeep.errors import UsageError
from quantkeep.models.config import library_of_model

_CARD = "README.md"
_OF_THE_REPOSITORY = ("private", "visibility", "resource_group_id", "repo_type", "token")


@contextmanager
def uploading(model: Any, folder: Path, options: dict[str, Any]) -> Iterator[set[str]]:
    """Yield a set for the names of the files that the save wrote, and upload them afterwards."""
    written: set[str] = set()
    if not options.get("push_to_hub"):
        yield written
        return
    if is_remote(folder):
        raise UsageError(f"push_to_hub uploads from a local folder, which {folder} is not.")
    from huggingface_hub import create_repo

    settings = {key: options[key] for key in _OF_THE_REPOSITORY if key in options}
    repository = create_repo(options.get("repo_id", folder.name), exist_ok=True, **settings).repo_id
    yield written
    token = options.get("token")
    commit = {key: options[key] for key in ("commit_message", "create_pr") if key in options}
    if library_of_model(model) == "diffusers":
        from diffusers.utils.hub_utils import load_or_create_model_card, populate_model_card

        populate_model_card(load_or_create_model_card(repository, token)).save(folder / _CARD)
        model._upload_folder(str(folder), repository, token=token, **commit)
        return
    from transformers.utils.hub import create_and_tag_model_card

    create_and_tag_model_card(repository, model.model_tags, token=token).save(folder / _CARD)
    # It uploads what is newer than these times, and a save leaves an unchanged config alone.
    older = {name: math.inf for name in os.listdir(folder) if name not in {*written, _CARD}}
    model._upload_modified_files(str(folder), repository, older, token=token, **commit)


def files_of_save(folder: Path, variant: str | None) -> set[str]:
    checkpoint = open_checkpoint(folder, variant)
    weights = [find_head(folder, variant), *(shard.path for shard in checkpoint.shards)]
    return {*(path.name for path in weights), *checkpoint.manifest.files}
