"""``save_pretrained``, for transformers, diffusers and PEFT."""

import itertools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quantkeep.api.dequantizing import saves_floats
from quantkeep.container import background, remote
from quantkeep.container.draft import indexed_files
from quantkeep.container.layout import BESIDE_ADAPTER, Names, as_path, parse_size
from quantkeep.container.reader import find_head, open_checkpoint
from quantkeep.container.side_files import GENERATION_CONFIG
from quantkeep.container.swap import CONFIG
from quantkeep.errors import QuantkeepError, UnsupportedError, warn
from quantkeep.integrations import layouts, variants, writing
from quantkeep.integrations.call import Call, holds_model, is_quantized, refuse_options
from quantkeep.integrations.uploads import files_of_save, uploading
from quantkeep.models.config import file_names, library_of_model
from quantkeep.models.parallel import is_sharded
from quantkeep.models.tuners import model_inside, without_adapters
from quantkeep.tensors.storage import leaves, storage_id
from quantkeep.writers.floats import plan_floats
from quantkeep.writers.plan import Plan
from quantkeep.writers.quantkeep import plan_save
from quantkeep.writers.sealed import plan_bare, plan_exact

_SHARD_SIZE = "5GB"
_CARD = "README.md"
_FOR_THE_LIBRARY = ("distributed_checkpoint", "use_flashpack")
"""Formats that only the library's own save writes."""


def save(call: Call) -> Any:
    model, options = call.receiver, call.options()
    if not is_quantized(model) or call.is_from_a_tool():
        return _leave_to_library(call)
    if layouts.is_auto_rounds_own(model) and not saves_floats(model):
        return _leave_to_library(call)
    if _has_transformers_adapter(model) and not saves_floats(model):
        return save_with_adapter(call)
    held = not saves_floats(model) and layouts.library_can_write(model)
    is_ignored = held and "hf_quantizer" in vars(model)  # A quantizer takes the model's own.
    if not (is_ignored or is_own_state(model, options.get("state_dict"))):
        return _leave_to_library(call)
    pickles = library_of_model(model) == "diffusers" and not options.get("safe_serialization", True)
    if held and (pickles or is_sharded(model) or any(map(options.get, _FOR_THE_LIBRARY))):
        return _leave_to_library(call)
    refuse_options({name: options.get(name) for name in _FOR_THE_LIBRARY}, "save_pretrained")
    if _writes_here(model, options):
        folder, variant = as_path(options["save_directory"]), options.get("variant")
        with uploading(model, folder, options) as written:
            held = held and variants.may_replace_config(model, folder, variant)
            others = _save_sealed(call, folder) if held else None
            written.update(_save_own(model, folder, options) if others is None else others)
            written.update(files_of_save(folder, variant) if options.get("push_to_hub") else ())
    return None


def _writes_here(model: Any, options: dict[str, Any]) -> bool:
    writes = options.get("is_main_process", True)
    return bool(writes and getattr(model, "should_save_on_this_rank", bool)(writes))


def _leave_to_library(call: Call) -> Any:
    """The libraries leave a single file beside their new shards, and then load that instead."""
    options = call.options()
    names = file_names(library_of_model(call.receiver), options.get("variant"))
    single = Path(options["save_directory"], names.single)
    result = call.proceed()
    if options.get("is_main_process", True) and single.with_name(names.index).exists():
        with suppress(QuantkeepError):
            if holds_model(single):
                single.unlink()
    return result


def _save_own(model: Any, folder: Path, options: dict[str, Any]) -> list[str]:
    """Write quantkeep's layout, and name the files that went beside the commit."""
    limit, variant = _shard_size(options), options.get("variant")
    plan = plan_floats(model) if saves_floats(model) else plan_save(model)
    writing.write_weights(
        variants.sharing_config(plan, model, folder, variant), folder, limit, variant
    )
    if getattr(model, "_auto_class", None) and library_of_model(model) == "transformers":
        from transformers.dynamic_module_utils import custom_object_save

        return [Path(file).name for file in custom_object_save(model, folder) or ()]
    return []


def _shard_size(options: dict[str, Any], default: int | str | None = None) -> int:
    return parse_size(options.get("max_shard_size") or default or _SHARD_SIZE)


def _save_sealed(call: Call, folder: Path) -> list[str] | None:
    """Commit what the library's own save writes. ``None`` means that it would lose something."""
    model, options = call.receiver, call.options()
    limit, variant = _shard_size(options, call.default("max_shard_size")), options.get("variant")
    is_known = _exact_plan(model) is not None
    if is_known and not layouts.library_can_read(model):
        return None
    with writing.staging(folder) as stage:
        try:
            with remote.reporting("save", folder):
                call.again(save_directory=str(stage), push_to_hub=False)
        except QuantkeepError:
            raise
        except Exception:  # A quantizer may make tensors that its own save does not know.
            if not is_known:
                raise
            return None
        layouts.describe_compression(model, stage)
        staged = open_checkpoint(stage, variant)
        plan = plan_bare(staged)
        # Planned only now, since a library may repack its weights to save them.
        if exact := _exact_plan(model):
            plan = plan_exact(plan, exact) or plan
        weights = {find_head(stage, variant).name, *(shard.path.name for shard in staged.shards)}
        names = [name for name in writing.staged_names(stage) if name not in weights]
        configs = {n: (stage / n).read_bytes() for n in names if n in (CONFIG, GENERATION_CONFIG)}
        writing.write_weights(replace(plan, side_files={**configs}), folder, limit, variant)
        writing.move_in(stage, others := [n for n in names if n not in configs], folder)
    return others


def _exact_plan(model: nn.Module) -> Plan | None:
    with suppress(UnsupportedError):
        return plan_save(model)
    return None


# Adapters.


def _has_transformers_adapter(model: Any) -> bool:
    """Transformers then writes only the adapter, as PEFT does, and only if just one is active."""
    is_loaded = library_of_model(model) == "transformers" and model._hf_peft_config_loaded
    return bool(is_loaded and len(model.active_adapters()) == 1)


def save_with_adapter(call: Call) -> Any:
    """PEFT's own files name the base model and not its quantization, so add the model."""
    model, options = call.receiver, call.options()
    if not (is_quantized(model) and _writes_here(model, options)) or call.is_from_a_tool():
        return call.proceed()
    folder, variant = as_path(options["save_directory"]), options.get("variant")
    is_peft = library_of_model(model) is None
    pushes = writing.pushing.get() or (not is_peft and options.get("push_to_hub"))
    with uploading(model, folder, {} if is_peft else options) as written:
        with writing.staging(folder) as stage:
            if (folder / _CARD).is_file() and is_peft:  # PEFT updates the card that it finds.
                (stage / _CARD).write_bytes((folder / _CARD).read_bytes())
            _stage_adapter(call, stage)
            written.update(names := writing.staged_names(stage))
            # Whoever downloads the adapter can have the base that it names quantized again.
            is_named = "hf_quantizer" in vars(model_inside(model))
            plan = None if writing.pushing.get() and is_named else _plan_beside(model, options)
            background.wait()
            writing.move_in(stage, names, folder)
        if plan is None:
            _remove_beside(folder, variant)
            return None
        files = {name: folder / name for name in names if name != _CARD}
        if _has_own_layout(folder, variant):  # It would hide what lies beside the adapter.
            plan = variants.sharing_config(plan, model, folder, variant)
            plan = replace(plan, side_files=plan.side_files | files)
        else:
            plan = replace(plan, side_files={**files}, beside_adapter=True)
        earlier = writing.last_saved(model, folder, variant)
        writing.write_weights(plan, folder, _shard_size(options), variant, earlier)
        if pushes and not is_named and not writing.pushing.get():
            written.update(files_of_save(folder, variant))
        elif not pushes:
            writing.note_saved(model, folder)
    return None


def _stage_adapter(call: Call, stage: Path) -> None:
    """Transformers has its quantizer flatten the base too, which not every torchao can."""
    held = vars(call.receiver)
    try:
        call.again(save_directory=str(stage), push_to_hub=False)
    except ValueError:
        if (quantizer := held.get("hf_quantizer")) is None:
            raise
        held["hf_quantizer"] = None
        try:
            call.again(save_directory=str(stage), push_to_hub=False)
        finally:
            held["hf_quantizer"] = quantizer


def _plan_beside(model: Any, options: dict[str, Any]) -> Plan | None:
    """Plan the whole model if it is what PEFT's files hold, or else its base."""
    state, chosen = options.get("state_dict"), options.get("selected_adapters")
    if is_sharded(model) or options.get("path_initial_model_for_weight_conversion"):
        return None
    is_all = chosen is None or set(chosen) == model.peft_config.keys()
    if is_all and _is_same_state(model, state) and (plan := _exact_plan(model)):
        return plan
    try:
        with without_adapters(model) as base:
            plan = plan_save(base)
    except UnsupportedError as error:
        if "hf_quantizer" not in vars(model_inside(model)):
            message = f"Only the adapter is saved, and not its quantized base. {error}"
            warn(message)
        return None
    plan.manifest.under_adapter = True
    return plan


def _has_own_layout(folder: Path, variant: str | None) -> bool:
    with suppress(QuantkeepError):
        head = find_head(folder, variant)
        is_usual = not head.name.startswith(BESIDE_ADAPTER) and holds_model(folder)
        return is_usual and not open_checkpoint(head).manifest.by_library
    return False


def _remove_beside(folder: Path, variant: str | None) -> None:
    """An earlier save's model does not go with this adapter."""
    names = Names(BESIDE_ADAPTER, variant)
    for name in (names.single, *indexed_files(folder, names.index)):
        if name.startswith(BESIDE_ADAPTER) and "/" not in name:
            remote.remove(folder / name)


# State dicts.


def is_own_state(model: nn.Module, state: Mapping[str, Any] | None) -> bool:
    """Trainers pass a model its own state dict, and exporters pass one with other tensors."""
    if _is_same_state(model, state):
        return True
    assert state is not None
    if _forms(state) == _forms(model.state_dict()):
        raise UnsupportedError(
            "A quantized model cannot be saved with other values in its state_dict than its own. "
            "Load that into the model first, and leave the argument out."
        )
    return False


def _forms(state: Mapping[str, Any]) -> dict[str, object]:
    return {k: (v.shape, v.dtype) if isinstance(v, torch.Tensor) else () for k, v in state.items()}


def _is_same_state(model: nn.Module, state: Mapping[str, Any] | None) -> bool:
    def same(ours: Any, theirs: Any) -> bool:
        if not (isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor)):
            return bool(ours == theirs)
        pairs = itertools.zip_longest(leaves(ours), leaves(theirs), fillvalue=torch.empty(0))
        return storage_id(ours) == storage_id(theirs) or all(
            first.dtype == second.dtype and torch.equal(first.cpu(), second.cpu())
            for first, second in pairs
        )

    if state is None:
        return True
    own = model.state_dict()
    return own.keys() == state.keys() and all(same(own[key], state[key]) for key in own)
