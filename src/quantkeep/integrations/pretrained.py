"""``save_pretrained`` and ``from_pretrained``, for transformers, diffusers and PEFT."""

import copy
import itertools
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quantkeep.api import sources
from quantkeep.api.dequantizing import saves_floats
from quantkeep.api.exporting import plan_export
from quantkeep.api.plans import write_plan
from quantkeep.api.restoring import restore_model
from quantkeep.api.saving import plan_save
from quantkeep.container import hub
from quantkeep.container.layout import as_path, parse_size
from quantkeep.container.manifest import Blueprint
from quantkeep.container.reader import open_checkpoint
from quantkeep.container.references import check_references
from quantkeep.errors import ModelMismatchError, QuantkeepError, UnsupportedError
from quantkeep.formats.store import read_json
from quantkeep.integrations.call import Call, holds_model, is_quantized, refuse_options
from quantkeep.models import blueprint
from quantkeep.tensors.memory import dtype_name
from quantkeep.tensors.storage import leaves, storage_id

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
        if saves_floats(model):
            plan = plan_export(sources.from_model(model).admit(strict=False), None)
        else:
            plan = plan_save(model)
        write_plan(plan, folder, limit, variant=variant)
        if (
            getattr(model, "_auto_class", None)
            and blueprint.library_of_model(model) == "transformers"
        ):
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(model, folder)
    return None


def _save_floats(call: Call) -> Any:
    """The libraries leave a single file beside their new shards, and then load that instead."""
    options = call.options()
    names = blueprint.file_names(blueprint.library_of_model(call.receiver), options.get("variant"))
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
    folder = Path(options["save_directory"])
    write_plan(plan_save(model), folder, limit, variant=options.get("variant"))
    return call.proceed()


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

    revision, variant = options.pop("revision", None), options.pop("variant", None)
    folder = hub.locate(
        source,
        revision if hub.is_hub_id(source) else None,
        subfolder=options.pop("subfolder", None),
        variant=variant,
        **{key: options.pop(key) for key in _HUB_OPTIONS if key in options},
    )
    if names[0] not in (None, source):
        options["a separate PEFT adapter"] = names[0]
    for key in _MET_ANYWAY:
        options.pop(key, None)
    if options.pop("use_safetensors", None) is False:
        options["use_safetensors=False"] = True
    dtypes = [options.pop(key, None) for key in ("dtype", "torch_dtype")]
    device_map, max_memory = options.pop("device_map", None), options.pop("max_memory", None)
    with_info = options.pop("output_loading_info", False)

    checkpoint = open_checkpoint(folder, variant, spare=device_map is not None)
    check_references(checkpoint)
    saved = checkpoint.manifest.blueprint
    if saved is None:
        raise UnsupportedError(f"{folder} was saved without a config. Use quantkeep.load.")
    skeleton = _skeleton(call.receiver, saved, options, folder, bool(checkpoint.manifest.state))
    refuse_options(options, "from_pretrained")
    model = restore_model(
        checkpoint,
        skeleton,
        device_map=device_map,
        max_memory=max_memory,
        trusted=call.trusted,
        needs_code=False,
    ).eval()
    _require_dtype(model, dtypes, folder)
    if saved.library == "diffusers":
        skeleton.register_to_config(_name_or_path=str(source))
    else:
        skeleton.name_or_path = skeleton.config.name_or_path = str(source)
        if type(skeleton) is not call.receiver and type(skeleton.base_model) is call.receiver:
            model = skeleton.base_model
    return (model, {key: [] for key in _LOADING_INFO}) if with_info else model


def _is_ours(source: Any, options: dict[str, Any]) -> bool:
    subfolder = options.get("subfolder") or None
    if not hub.is_hub_id(source):
        folder = hub.locate(source, subfolder=subfolder)
        if not folder.is_dir():
            return False
        try:
            return open_checkpoint(folder, options.get("variant")).manifest.quantized
        except QuantkeepError:
            # Where the files are damaged, the config tells whose error it should be.
            return _declares_quantkeep(folder / "config.json")
    where = {key: options[key] for key in _HUB_OPTIONS if key in options}
    try:
        config = hub.fetch(
            source, "config.json", options.get("revision"), subfolder=subfolder, **where
        )
    except QuantkeepError:
        return False  # The library meets the same failure, and reports it in its own words.
    return config is not None and _declares_quantkeep(config)


def _declares_quantkeep(config: Path) -> bool:
    try:
        method = json.loads(config.read_bytes())["quantization_config"]["quant_method"]
    except (OSError, ValueError, KeyError, TypeError):
        return False
    return bool(method == blueprint.QUANT_METHOD)


def _skeleton(
    cls: Any, saved: Blueprint, options: dict[str, Any], folder: Path, buffers: bool
) -> Any:
    """Build the float model, taking from ``options`` those that set its config."""
    if saved.library == "diffusers":
        with blueprint.without_weights(buffers):
            return cls.from_config(saved.config)
    from transformers import GenerationConfig, PreTrainedConfig

    chosen = blueprint.implementations(saved)
    chosen |= {key: options.pop(key) for key in blueprint.IMPLEMENTATIONS if options.get(key)}
    generation = options.pop("generation_config", None)
    if isinstance(options.get("config"), PreTrainedConfig):
        config = copy.deepcopy(options.pop("config"))
        vars(config).pop("quantization_config", None)
        chosen |= {k: v for k in blueprint.IMPLEMENTATIONS if (v := getattr(config, f"_{k}", None))}
    else:
        config = cls.config_class.from_dict(blueprint.safe_config(saved))
        for key in [
            key for key in options if key != "quantization_config" and hasattr(config, key)
        ]:
            setattr(config, key, options.pop(key))

    architecture = cls
    if cls.__name__ != saved.class_name:
        # AutoModel asks for the body of a model that was saved with a head.
        architecture = type(blueprint.build_skeleton(saved, folder))
    with blueprint.without_weights(buffers):
        model = architecture._from_config(config, **chosen)
    if cls not in (type(model), type(model.base_model)):
        raise ModelMismatchError(
            f"{folder} holds a quantized {saved.class_name}, and cannot make a {cls.__name__} "
            "without random weights. Load it as it was saved, and then change its head."
        )
    if generation is None and model.can_generate() and (folder / "generation_config.json").exists():
        generation = GenerationConfig.from_dict(read_json(folder / "generation_config.json"))
    if generation is not None:
        model.generation_config = generation
    return model


def _require_dtype(model: nn.Module, asked: list[Any], folder: Path) -> None:
    found = blueprint.float_dtype(model)
    for dtype in asked:
        if found and dtype not in (None, "auto", found, dtype_name(found)):
            raise UnsupportedError(
                f"from_pretrained cannot honour dtype={dtype} for {folder}, which was saved in "
                f"{found}: a cast would change its scales. Leave dtype out."
            )
