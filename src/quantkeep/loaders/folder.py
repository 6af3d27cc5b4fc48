"""Restoring a model together with what the files beside its weights say."""

from contextlib import nullcontext
from typing import Any

from torch import nn

from quantkeep.container.layout import is_inside
from quantkeep.container.reader import Checkpoint
from quantkeep.container.remote import is_remote
from quantkeep.container.side_files import ADAPTER_CONFIG
from quantkeep.errors import (
    LibraryError,
    UnsupportedError,
    UntrustedError,
    listing,
    warn,
)
from quantkeep.loaders.edits import changed_adapter_files, edited_config, with_edits
from quantkeep.loaders.model import restore_model
from quantkeep.models.attachments import unwrap
from quantkeep.models.confine import confined
from quantkeep.models.rollback import rolled_back_on_error
from quantkeep.models.same_config import differences


def restore_folder(checkpoint: Checkpoint, model: nn.Module | None, **options: Any) -> nn.Module:
    """Do the work of ``load``. A skeleton that has the saved config overrules any edits."""
    manifest, path = checkpoint.manifest, checkpoint.path
    if not manifest.under_adapter and (changed := changed_adapter_files(checkpoint)):
        warn(
            f"{listing(changed)} in {path} changed after the save. This is the model as it was "
            "saved, without that change."
        )
    edited = None
    if model is None or differences(unwrap(model), manifest.model_config, path, checkpoint):
        edited = edited_config(checkpoint)
    if edited is manifest.model_config or (
        edited and model is not None and differences(unwrap(model), edited, path, checkpoint)
    ):
        edited = None
    if not (edited or manifest.under_adapter):
        return restore_model(checkpoint, model, **options)
    with nullcontext() if model is None else rolled_back_on_error(model):
        restored = restore_model(checkpoint, model, same_config=not edited, **options)
        if edited:
            restored = with_edits(restored, checkpoint, edited, options["strict"])
        return with_adapters(restored, checkpoint) if manifest.under_adapter else restored


def with_adapters(base: Any, checkpoint: Checkpoint) -> Any:
    """Have PEFT put its own files on the base that was saved beside them."""
    try:
        from peft import PeftModel
    except ImportError as error:
        raise LibraryError(f"{checkpoint.path} needs PEFT. Run `pip install peft`.") from error
    if is_remote(checkpoint.path):
        raise UnsupportedError(f"PEFT reads only local files. Download {checkpoint.path} first.")
    configs = [n for n in checkpoint.manifest.files if n.rpartition("/")[2] == ADAPTER_CONFIG]
    model = None
    for name in sorted(filter(is_inside, configs), key=lambda name: name.count("/")):
        if checkpoint.side_json(name).get("megatron_config"):
            raise UntrustedError(f"{checkpoint.path / name} would have PEFT import a module.")
        folder, adapter = str((checkpoint.path / name).parent), name.rpartition("/")[0] or "default"
        with confined(checkpoint.path / name, checkpoint):
            if model is None:
                model = PeftModel.from_pretrained(base, folder, adapter)
            else:
                model.load_adapter(folder, adapter)
    if model is None:
        raise checkpoint.corrupt("it is the base of an adapter, whose files it does not have")
    return model
