"""``save_pretrained`` and ``from_pretrained``, for transformers, diffusers and PEFT."""

import itertools
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quantkeep.api.dequantizing import saves_floats
from quantkeep.container import hub
from quantkeep.container.layout import as_path, parse_size
from quantkeep.container.reader import open_checkpoint
from quantkeep.container.references import check_references
from quantkeep.container.swap import read_json
from quantkeep.errors import QuantkeepError, UnsupportedError
from quantkeep.integrations import variants
from quantkeep.integrations.call import (
    Call,
    holds_model,
    is_quantized,
    needs_quantkeep,
    refuse_options,
)
from quantkeep.integrations.skeletons import declares_quantkeep, make_skeleton
from quantkeep.integrations.writing import write_weights
from quantkeep.loaders.model import restore_model
from quantkeep.models.config import build_skeleton, file_names, float_dtype, library_of_model
from quantkeep.tensors.memory import dtype_name
from quantkeep.tensors.storage import leaves, storage_id
from quantkeep.writers.floats import plan_floats
from quantkeep.writers.quantkeep import plan_save

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "token")
_MET_ANYWAY = (
    # Where the call came from.
    *("_commit_hash", "_from_auto", "_from_pipeline", "name_or_path", "adapter_kwargs"),
    # Ways to be frugal or safe, which every load is.
    *("low_cpu_mem_usage", "offload_folder", "offload_state_dict", "weights_only"),
    # The class is imported by now.
    "trust_remote_code",
)
_LOADING_INFO = ("missing_keys", "unexpected_keys", "mismatched_keys", "error_msgs")


def save(call: Call) -> Any:
    model = call.receiver
    if not is_quantized(model):
        return _save_floats(call)
    options = call.options()
    folder = as_path(options.pop("save_directory"))
    limit = parse_size(options.pop("max_shard_size", None) or "5GB")
    variant, writes = options.pop("variant", None), options.pop("is_main_process", True)
    require_own_state(model, options.pop("state_dict", None))
    for name in ("safe_serialization", "token", "save_peft_format"):
        options.pop(name, None)  # Files are always safetensors, and hold the whole model.
    refuse_options(options, "save_pretrained")
    if writes and getattr(model, "should_save_on_this_rank", bool)(writes):
        plan = plan_floats(model) if saves_floats(model) else plan_save(model)
        plan = variants.sharing_config(plan, model, folder, variant)
        write_weights(plan, folder, limit, variant)
        if getattr(model, "_auto_class", None) and library_of_model(model) == "transformers":
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(model, folder)
    return None


def _save_floats(call: Call) -> Any:
    """The libraries leave a single file beside their new shards, and then load that instead."""
    options = call.options()
    names = file_names(library_of_model(call.receiver), options.get("variant"))
    result = call.proceed()
    single = Path(options["save_directory"], names.single)
    if options.get("is_main_process", True) and single.with_name(names.index).exists():
        with suppress(QuantkeepError):
            if holds_model(single):
                single.unlink()
    return result


def save_with_adapter(call: Call) -> Any:
    """PEFT's own files name the base model and not its quantization, so add the whole model."""
    model, options = call.receiver, call.options()
    if not (is_quantized(model) and options.get("is_main_process", True)):
        return call.proceed()
    limit = parse_size(options.get("max_shard_size") or "5GB")
    require_own_state(model, options.get("state_dict"))
    folder, variant = Path(options["save_directory"]), options.get("variant")
    plan = variants.sharing_config(plan_save(model), model, folder, variant)
    write_weights(plan, folder, limit, variant)
    return call.proceed()


def load_with_adapter(call: Call) -> Any:
    """A restored model does not know its base's local path. Its folder holds that base instead."""
    options = call.options()
    source = options.pop("pretrained_model_name_or_path")
    if not _is_ours(source, options):
        return call.proceed()
    if _side_json(source, "adapter_config.json", options).get("base_model_name_or_path"):
        return call.proceed()
    trains = options.pop("is_trainable", False)
    options.pop("import_allowlist", None)
    if options.get("adapter_name") == "default":
        del options["adapter_name"]
    model = _restore(source, None, options, call.trusted)
    loaded = model[0] if isinstance(model, tuple) else model
    loaded.train(trains).set_requires_grad(loaded.active_adapters, trains)
    return model


def require_own_state(model: nn.Module, state: Mapping[str, Any] | None) -> None:
    """Trainers pass a model its own state dict. Any other cannot be squared with its modules."""

    def same(ours: Any, theirs: Any) -> bool:
        if not (isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor)):
            return bool(ours == theirs)
        pairs = itertools.zip_longest(leaves(ours), leaves(theirs), fillvalue=torch.empty(0))
        return storage_id(ours) == storage_id(theirs) or all(
            torch.equal(first.cpu(), second.cpu()) for first, second in pairs
        )

    if state is not None:
        own = model.state_dict()
        if own.keys() != state.keys() or not all(same(own[key], state[key]) for key in own):
            raise UnsupportedError(
                "A quantized model cannot be saved with another state_dict than its own. "
                "Load that into the model first, and leave the argument out."
            )


def load(call: Call) -> Any:
    options = call.options()
    name = options.pop("pretrained_model_name_or_path", None)
    # Finding PEFT's files on the hub, the Auto classes turn to the float base model instead.
    names = [(options.get("adapter_kwargs") or {}).get("_adapter_model_path"), name]
    source = next((source for source in names if source and _is_ours(source, options)), None)
    if source is None:
        return call.proceed()
    if names[0] not in (None, source):
        options["a separate PEFT adapter"] = names[0]
    return _restore(source, call.receiver, options, call.trusted)


def _restore(source: Any, cls: Any, options: dict[str, Any], trusted: tuple[type, ...]) -> Any:
    """Without ``cls``, the model is of the class that was saved."""
    revision, variant = options.pop("revision", None), options.pop("variant", None)
    folder = hub.locate(
        source,
        revision if hub.is_hub_id(source) else None,
        subfolder=options.pop("subfolder", None),
        variant=variant,
        **{key: options.pop(key) for key in _HUB_OPTIONS if key in options},
    )
    for key in _MET_ANYWAY:
        options.pop(key, None)
    if options.pop("use_safetensors", None) is False:
        options["use_safetensors=False"] = True
    dtypes = [options.pop(key, None) for key in ("dtype", "torch_dtype")]
    device_map, max_memory = options.pop("device_map", None), options.pop("max_memory", None)
    with_info = options.pop("output_loading_info", False)

    checkpoint = open_checkpoint(folder, variant)
    check_references(checkpoint)
    saved = checkpoint.manifest.model_config
    if saved is None:
        raise UnsupportedError(f"{folder} was saved without a config. Use quantkeep.load.")
    cls = cls or type(build_skeleton(saved, folder, False, checkpoint))
    skeleton = make_skeleton(cls, saved, checkpoint, options)
    refuse_options(options, "from_pretrained")
    model = restore_model(
        checkpoint,
        skeleton,
        device_map=device_map,
        max_memory=max_memory,
        trusted=trusted,
        pretrained=True,
    ).eval()
    _require_dtype(model, dtypes, folder)
    if saved.library == "diffusers":
        skeleton.register_to_config(_name_or_path=str(source))
    else:
        skeleton.name_or_path = skeleton.config.name_or_path = str(source)
        if type(skeleton) is not cls and type(skeleton.base_model) is cls:
            model = skeleton.base_model
    for config in vars(skeleton).get("peft_config", {}).values():
        # PEFT would replace None with this folder, and so name the adapted model as its own base.
        config.base_model_name_or_path = config.base_model_name_or_path or ""
    return (model, {key: [] for key in _LOADING_INFO}) if with_info else model


def _is_ours(source: Any, options: dict[str, Any]) -> bool:
    subfolder, variant = options.get("subfolder") or None, options.get("variant")
    revision = options.get("revision")
    where = {key: options[key] for key in _HUB_OPTIONS if key in options}
    # On a failure the library meets the same one, and reports it in its own words.
    with suppress(QuantkeepError):
        if not hub.is_hub_id(source):
            folder = hub.locate(source, subfolder=subfolder)
            return folder.is_dir() and needs_quantkeep(open_checkpoint(folder, variant).manifest)
        # A config that several variants share speaks for none of them, so the headers must tell.
        if variant or variants.others(hub.file_names(source, revision, subfolder, **where), None):
            folder = hub.locate(
                source,
                revision,
                subfolder=subfolder,
                variant=variant,
                download=False,
                pickled=False,
                **where,
            )
            return needs_quantkeep(open_checkpoint(folder, variant).manifest)
    # Where the files are damaged, the config tells whose error it should be.
    return declares_quantkeep(_side_json(source, "config.json", options))


def _side_json(source: Any, name: str, options: dict[str, Any]) -> dict[str, Any]:
    subfolder = options.get("subfolder") or None
    where = {key: options[key] for key in _HUB_OPTIONS if key in options}
    with suppress(QuantkeepError):
        if not hub.is_hub_id(source):
            return read_json(hub.locate(source, subfolder=subfolder) / name)
        return read_json(hub.side_file(source, name, options.get("revision"), subfolder, **where))
    return {}


def _require_dtype(model: nn.Module, asked: list[Any], folder: Path) -> None:
    found = float_dtype(model)
    for dtype in asked:
        if found and dtype not in (None, "auto", found, dtype_name(found)):
            raise UnsupportedError(
                f"from_pretrained cannot honour dtype={dtype} for {folder}, which was saved in "
                f"{found}: a cast would change its scales. Leave dtype out."
            )
