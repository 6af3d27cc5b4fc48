"""``from_pretrained``, for transformers, diffusers and PEFT."""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from quantkeep.container import hub
from quantkeep.container.checksums import verify_checksums
from quantkeep.container.files import changed_error
from quantkeep.container.reader import Checkpoint, find_head
from quantkeep.container.references import Dependencies
from quantkeep.container.remote import is_remote, is_url
from quantkeep.container.side_files import ADAPTER_CONFIG
from quantkeep.container.swap import stamp_of
from quantkeep.errors import (
    ModelMismatchError,
    QuantkeepError,
    UnsupportedError,
    UsageError,
    listing,
    warn,
)
from quantkeep.formats.protocol import quantization_of
from quantkeep.integrations.call import Call, refuse_options
from quantkeep.integrations.skeletons import declares_quantkeep, generation_settings, make_skeletons
from quantkeep.integrations.sources import WHERE, Source
from quantkeep.loaders.edits import changed_adapter_files
from quantkeep.loaders.folder import with_adapters
from quantkeep.loaders.model import restore_model
from quantkeep.loaders.state import audited
from quantkeep.models.choices import choices_of
from quantkeep.models.config import build_skeleton, float_dtype
from quantkeep.models.placement import skeleton_placement
from quantkeep.models.recast import cast_floats
from quantkeep.models.refit import Refit
from quantkeep.models.reinstate import Reinstatement
from quantkeep.models.tuners import has_adapters, model_inside
from quantkeep.quant.casts import outer_dtype
from quantkeep.tensors.loader import TensorLoader
from quantkeep.tensors.memory import DTYPE_BY_NAME, is_wide_float
from quantkeep.tensors.types import Trusted

_NAME = "pretrained_model_name_or_path"
_MET_ANYWAY = (
    # Where the call came from.
    *("_commit_hash", "_from_auto", "_from_pipeline", "name_or_path", "adapter_kwargs"),
    # Ways to be frugal, safe or quiet, which every load is.
    *("low_cpu_mem_usage", "offload_folder", "offload_state_dict", "offload_buffers", "_fast_init"),
    *("weights_only", "use_safetensors", "disable_mmap", "tqdm_class", "proxies", "mirror"),
    # The class is imported by now.
    *("trust_remote_code", "code_revision"),
)
_QUANTIZERS = ("transformers.", "diffusers.")
"""How the tags begin that record the quantizer of a ``from_pretrained``."""


def load(call: Call) -> Any:
    options = call.options()
    name = options.pop(_NAME, None)
    adapter = (options.get("adapter_kwargs") or {}).get("_adapter_model_path")
    if not name:
        return call.proceed()
    source = Source.of(name, options)
    if source.is_adapter:
        if _goes_by_its_copy(source, options):
            return _restore(source, call.receiver, options, call.trusted)
        adapter, source = name, Source.of(source.adapter.get("base_model_name_or_path"), options)
    if not source.name:
        return call.proceed()
    if not source.is_ours:
        return _checked_in_cache(call, source, adapter)
    if not _library_loads(source, options):
        return _restore(source, call.receiver, options, call.trusted, adapter)
    verify_checksums(checkpoint := source.open())
    try:
        result = call.proceed()
    except (ImportError, RuntimeError, TypeError, ValueError):
        # Its quantizers refuse some devices and maps that an exact restore can serve.
        with suppress(QuantkeepError):
            if checkpoint.manifest.modules:
                return _restore(source, call.receiver, options, call.trusted, adapter)
        raise
    return _completed(call, result, checkpoint, adapter)


def load_by_config(call: Call) -> Any:
    """The Auto classes choose a model's class by its ``config.json``, and an adapter has none."""
    options = dict(call.kwargs)  # The signatures of these copies are wrong.
    source = Source.of(call.args[1] if call.args[1:] else options.pop(_NAME, None), options)
    if not (source.name and source.is_adapter and _goes_by_its_copy(source, options)):
        return call.proceed()
    assert source.manifest is not None
    from transformers import CONFIG_MAPPING

    recorded, classes = source.manifest.model_config, call.receiver._model_mapping
    kind = recorded and recorded.config.get("model_type")
    if kind not in CONFIG_MAPPING or CONFIG_MAPPING[kind] not in classes:
        return call.proceed()  # Its code is with the base model.
    found = classes[CONFIG_MAPPING[kind]]
    cls = found[0] if isinstance(found, tuple | list) else found
    return _restore(source, cls, options, call.trusted)


def load_with_adapter(call: Call) -> Any:
    """PEFT's Auto classes load the base that the adapter names, or ours if that is lost."""
    options = call.options()
    source = Source.of(options.pop(_NAME), options)
    if not source.adapter or _has_named_base(source) or not _goes_by_its_copy(source, options):
        return call.proceed()
    trains = options.pop("is_trainable", False)
    options.pop("import_allowlist", None)
    if options.get("adapter_name") == "default":
        del options["adapter_name"]
    model = _restore(source, None, options, call.trusted)
    loaded = (model[0] if isinstance(model, tuple) else model).train(trains)
    if hasattr(loaded, "set_requires_grad") and not loaded.active_peft_config.is_prompt_learning:
        loaded.set_requires_grad(loaded.active_adapters, trains)
    return model


def _has_named_base(adapter: Source) -> bool:
    base = adapter.adapter.get("base_model_name_or_path")
    if not (base and isinstance(base, str)):
        return False
    return os.path.isdir(base) or hub.is_hub_id(base) or not os.path.dirname(base)


def _goes_by_its_copy(adapter: Source, options: dict[str, Any]) -> bool:
    """Whether to load the model beside an adapter, in the place of the base that it names."""
    if adapter.manifest is None:
        return False
    is_named = _has_named_base(adapter)
    if is_named and (options.get("quantization_config") is not None or "adapter_name" in options):
        return False
    checkpoint = adapter.open(everything=True)
    if not (changed := changed_adapter_files(checkpoint)):
        return True
    fact = f"{listing(changed)} in {checkpoint.path} changed after the save"
    if is_named:
        message = f"{fact}, so the adapter goes on the base model that it names."
        warn(message)
    elif not adapter.manifest.under_adapter:
        raise ModelMismatchError(
            f"{fact}, and its base model is not to be found. Name that in {ADAPTER_CONFIG}, or use "
            "quantkeep.load for the model as it was saved."
        )
    return not is_named


# The library's own layout.


def _library_loads(source: Source, options: dict[str, Any]) -> bool:
    manifest = source.manifest
    if manifest is None or not manifest.by_library:
        return False
    if not quantization_of(source.config) or declares_quantkeep(source.config):
        return False  # The config is another variant's.
    if not manifest.modules:
        return True
    if is_url(source.name) or is_remote(source.name):
        return False
    had_quantizer = any(tag.startswith(_QUANTIZERS) for tag in manifest.modules[0].adapters)
    return had_quantizer or options.get("quantization_config") is not None


def _checked_in_cache(call: Call, source: Source, adapter: Any) -> Any:
    """On the hub, the library's layout shows who wrote it only once the weights are here."""
    result, checkpoint = call.proceed(), None
    if hub.is_hub_id(source.name) and quantization_of(source.config):
        with suppress(QuantkeepError):
            checkpoint = source.open(local_files_only=True, force_download=False)
    if checkpoint is None or not checkpoint.manifest.by_library:
        return result
    verify_checksums(checkpoint)
    return _completed(call, result, checkpoint, adapter)


def _completed(call: Call, result: Any, checkpoint: Checkpoint, adapter: Any) -> Any:
    """See that the library has read one save, and add what its layout has no place for."""
    stamp = stamp_of(find_head(checkpoint.path, checkpoint.variant))
    if stamp not in {shard.header.checksum for shard in checkpoint.shards}:
        raise changed_error(checkpoint.path)
    model, records = result[0] if isinstance(result, tuple) else result, checkpoint.manifest.modules
    if records and not adapter:
        needs = Dependencies(checkpoint).add_values(record.attributes for record in records)
        loader = TensorLoader(checkpoint, audited(needs, call.trusted), for_model=True)
        where, choices = skeleton_placement(model, None), choices_of(model, checkpoint)
        Reinstatement(records, loader, where, choices, False, False).finish(model, fits=False)
    return result


# Quantkeep's layout.


def _restore(
    source: Source,
    cls: Any,
    options: dict[str, Any],
    trusted: tuple[Trusted, ...],
    adapter: Any = None,
) -> Any:
    """Without ``cls``, the model is of the class that was saved."""
    adapter_options = {key: options[key] for key in source.hub_options}
    adapter_options |= options.get("adapter_kwargs") or {}
    for key in (*WHERE, *_MET_ANYWAY):
        options.pop(key, None)
    checkpoint = source.open(everything=source.is_adapter)
    manifest, saved = checkpoint.manifest, checkpoint.manifest.model_config
    if saved is None:
        raise UnsupportedError(f"{checkpoint.path} was saved without a config. Use quantkeep.load.")
    dtype = _wanted_dtype(options)
    _accept_quantization(options.pop("quantization_config", None), checkpoint)
    device_map, max_memory = options.pop("device_map", None), options.pop("max_memory", None)
    with_info = options.pop("output_loading_info", False)
    ignores_sizes = options.pop("ignore_mismatched_sizes", False)
    adapter_name = options.pop("adapter_name", None) if adapter else None

    cls = cls or type(build_skeleton(saved, checkpoint.path, False, checkpoint))
    shared = dict(options)  # A key such as eos_token_id is the config's and the generation's.
    skeletons = make_skeletons(cls, checkpoint, options)
    generation = None
    if saved.library == "transformers":
        generation = generation_settings(checkpoint, shared)
        options = {key: value for key, value in options.items() if key in shared}
    refuse_options(options, "from_pretrained")
    if (refit := skeletons.refit) and refit.mismatched and not ignores_sizes:
        raise ModelMismatchError(
            f"{checkpoint.path} does not fit this config, which has {refit.misfits()}. Pass "
            "ignore_mismatched_sizes=True to initialize those anew."
        )
    model: Any = restore_model(
        checkpoint,
        skeletons.saved,
        device_map=refit.saved_places(device_map) if refit else device_map,
        max_memory=max_memory if isinstance(device_map, str) else None,
        trusted=trusted,
        pretrained=True,
    )
    found = outer_dtype(model) or float_dtype(model_inside(model))
    root = model_inside(model := refit.apply(model) if refit else model)
    if dtype and found and dtype != found:
        cast_floats(root, found, dtype)
    if generation is not None and root.can_generate():
        root.generation_config = generation
    _name(root, source, saved.library)
    if manifest.under_adapter:
        model = with_adapters(model, checkpoint)
    elif adapter and adapter != source.name:
        adapter_options.pop("_adapter_model_path", None)
        _require_no_adapter(model, source, adapter)
        model.load_adapter(str(adapter), adapter_name, adapter_kwargs=adapter_options)
    info = _report(refit, root, source)
    return (model.eval(), info) if with_info else model.eval()


def _require_no_adapter(model: Any, source: Source, adapter: Any) -> None:
    if has_adapters(model):
        raise UnsupportedError(
            f"{adapter} names {source.name} as its base, which has an adapter already. Load that, "
            "and add this one with load_adapter."
        )


def _name(root: Any, source: Source, library: str) -> None:
    """The next adapter names this as its base, and so it must not be an adapter's folder."""
    name = source.adapter.get("base_model_name_or_path") if source.is_adapter else source.name
    if library == "diffusers":
        root.register_to_config(_name_or_path=str(name or ""))
    else:
        root.name_or_path = root.config.name_or_path = str(name or "")
    for config in vars(root).get("peft_config", {}).values():
        # PEFT would replace None with this folder, and so name the adapted model as its own base.
        base = source.adapter.get("base_model_name_or_path")
        config.base_model_name_or_path = config.base_model_name_or_path or base or ""


def _wanted_dtype(options: dict[str, Any]) -> torch.dtype | None:
    given = [options.pop(key, None) for key in ("dtype", "torch_dtype")]
    asked = next((dtype for dtype in given if dtype is not None), "auto")
    if isinstance(asked, Mapping):  # One for each sub-model, of which transformers takes one too.
        asked = asked.get("", "auto")
    dtype = DTYPE_BY_NAME.get(asked.removeprefix("torch.")) if isinstance(asked, str) else asked
    if asked != "auto" and not (isinstance(dtype, torch.dtype) and is_wide_float(dtype)):
        raise UsageError(f"dtype must be 'auto' or a float dtype, and not {asked!r}.")
    return dtype


def _accept_quantization(config: Any, checkpoint: Checkpoint) -> None:
    """As in transformers, the saved tensors overrule settings of their own method."""
    if config is None:
        return
    settings = config if isinstance(config, Mapping) else vars(config)
    method = settings.get("quant_method", "bitsandbytes")  # Its old configs name none.
    name = str(getattr(method, "value", method)).replace("_", "-")
    if not any(name in package for package in checkpoint.manifest.libraries):
        raise UnsupportedError(
            f"from_pretrained cannot honour a quantization_config of {name} for {checkpoint.path}, "
            "which is quantized in another way already. Leave that out."
        )
    warn(
        f"{checkpoint.path} is quantized already, and its own settings are used in the place of "
        "the quantization_config."
    )


def _report(refit: Refit | None, root: Any, source: Source) -> dict[str, Any]:
    """Give the loading info, and the warning about new and unused weights, as the library would."""
    mismatched = {(key, *shapes) for key, shapes in refit.mismatched.items()} if refit else set()
    missing, unexpected = map(set, (refit.missing, refit.unexpected) if refit else ((), ()))
    library = "transformers" if hasattr(root, "can_generate") else "diffusers"
    told = {
        "were not in the checkpoint, and are newly initialized": missing,
        "have other shapes than in the checkpoint, and are newly initialized": {
            key for key, *_ in mismatched
        },
        "are in the checkpoint, and are not used": unexpected,
    }
    for fate, keys in told.items():
        if keys:
            logging.getLogger(f"{library}.modeling_utils").warning(
                "%s from %s: the weights %s %s.%s",
                *(type(root).__name__, source.name, listing(sorted(keys), 20), fate),
                "" if keys is unexpected else " Consider training on your downstream task.",
            )
    found: dict[str, set[Any]] = {
        "missing_keys": missing,
        "unexpected_keys": unexpected,
        "mismatched_keys": mismatched,
    }
    kind = set if library == "transformers" else sorted
    return {name: kind(keys) for name, keys in found.items()} | {"error_msgs": []}
