"""What a user changed in the files beside the weights since the save."""

from contextlib import suppress
from typing import Any

import msgspec
from torch import nn

from quantkeep.container.layout import is_inside
from quantkeep.container.manifest import ModelConfig
from quantkeep.container.reader import Checkpoint
from quantkeep.container.side_files import GENERATION_CONFIG
from quantkeep.container.swap import CONFIG, digest_file
from quantkeep.errors import ModelMismatchError, QuantkeepError, listing
from quantkeep.models.config import build_skeleton, plain_config, safe_config
from quantkeep.models.refit import Refit

_OF_THE_SAVE = (
    "architectures",
    "dtype",
    "torch_dtype",
    "transformers_version",
    "_diffusers_version",
)
_KIND = ("model_type", "_class_name")


def edited_config(checkpoint: Checkpoint) -> ModelConfig | None:
    """Return the manifest's very config, unless its files say something else by now."""
    saved = checkpoint.manifest.model_config
    if saved is None or not checkpoint.sealed or not checkpoint.path.is_dir():
        return saved
    changes: dict[str, Any] = {}
    found = _edited(checkpoint, CONFIG)
    if found and all(found.get(key) == saved.config.get(key) for key in _KIND):
        found = {k: v for k, v in found.items() if k not in _OF_THE_SAVE}
        found |= {key: saved.config[key] for key in _OF_THE_SAVE if key in saved.config}
        if safe_config(msgspec.structs.replace(saved, config=found)) != safe_config(saved):
            changes["config"] = found
    found = _edited(checkpoint, GENERATION_CONFIG)
    if found and saved.generation_config not in (None, found):
        changes["generation_config"] = found
    return msgspec.structs.replace(saved, **changes) if changes else saved


def _edited(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    # A file that is damaged, or that a later save has replaced, is no edit of this one.
    with suppress(QuantkeepError, OSError):
        if _may_be_edited(checkpoint, name):
            return plain_config(checkpoint.side_json(name))
    return {}


def _may_be_edited(checkpoint: Checkpoint, name: str) -> bool:
    manifest, seal = checkpoint.manifest, checkpoint.shards[0].header.seal
    if name in manifest.files:
        is_copy = manifest.converted and bool(manifest.modules)  # It brings earlier edits along.
        return is_copy or digest_file(checkpoint.path / name) != manifest.files[name]
    # Version 1 has no digests. The config beside a variant is another's as much as its own.
    is_first = seal is not None and seal.version == 1
    return is_first and bool(manifest.modules) and not checkpoint.variant


def with_edits(
    model: nn.Module, checkpoint: Checkpoint, edited: ModelConfig, strict: bool
) -> nn.Module:
    """Bring a model that was restored as it was saved in line with the files."""
    saved = checkpoint.manifest.model_config
    assert saved is not None
    old, new = (build_skeleton(c, checkpoint.path, True, checkpoint) for c in (saved, edited))
    refit = Refit(old, new)
    if strict and (refit.mismatched or refit.missing):
        raise ModelMismatchError(
            f"{checkpoint.path / CONFIG} was edited, and asks for "
            f"{refit.misfits() or listing(map(repr, refit.missing))}, which the weights lack. Undo "
            "that, or pass strict=False to initialize those anew."
        )
    return refit.apply(model)


def changed_adapter_files(checkpoint: Checkpoint) -> list[str]:
    """Name those of PEFT's files that were saved with these weights, and are others by now."""
    files = checkpoint.manifest.files.items()
    return [
        name
        for name, digest in files
        if name.rpartition("/")[2].startswith("adapter_") and is_inside(name)
        if (path := checkpoint.path / name).is_file() and digest_file(path) != digest
    ]
