"""The ``Trainer``'s checkpoints, and ``Accelerator.save_state`` and ``load_state``."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.registry import Registry
from quantkeep.api.loading import load
from quantkeep.api.saving import save as save_model
from quantkeep.container import background
from quantkeep.container.layout import known_heads, parse_size
from quantkeep.container.reader import open_checkpoint
from quantkeep.errors import UnsupportedError
from quantkeep.integrations.call import Call, holds_model, is_quantized
from quantkeep.integrations.saving import is_own_state
from quantkeep.integrations.writing import note_saved, write_weights, writing
from quantkeep.loaders.edits import changed_adapter_files
from quantkeep.models.attachments import adopt, unwrap
from quantkeep.models.parallel import spans_ranks
from quantkeep.models.tuners import has_adapters
from quantkeep.models.walk import claim_modules
from quantkeep.tensors.types import Trusted
from quantkeep.writers.quantkeep import plan_save


def checkpoint(call: Call) -> Any:
    from transformers.trainer_utils import get_last_checkpoint

    arguments, (in_background, reuses) = call.receiver.args, call.checkpointing
    earlier = None
    if in_background:
        _finish_saving()
    if (reuses or has_adapters(call.receiver.model)) and Path(arguments.output_dir).is_dir():
        last = get_last_checkpoint(arguments.output_dir)
        if last and any(Path(last, name).exists() for name in known_heads()):
            earlier = Path(last)
    # The Trainer goes straight on to upload this checkpoint, or to delete the one before.
    # The best one so far takes a place too, and may be long past.
    places = 1 + (arguments.metric_for_best_model is not None)
    needed_at_once = arguments.push_to_hub or 0 < (arguments.save_total_limit or 0) <= places
    with writing(in_background and not needed_at_once, earlier):
        return call.proceed()


def train(call: Call) -> Any:
    result = call.proceed()
    if call.checkpointing.background:
        _finish_saving()
    return result


def _finish_saving() -> None:
    background.wait()
    background.raise_unasked()


def save(call: Call) -> Any:
    """The Trainer calls ``save_pretrained`` where there is one, and else writes a state dict."""
    trainer, options = call.receiver, call.options()
    model = unwrap(trainer.model)
    if hasattr(model, "save_pretrained") or not is_quantized(model):
        return call.proceed()
    if call.is_from_a_tool() or not is_own_state(model, options.get("state_dict")):
        return call.proceed()
    if trainer.args.should_save:
        folder = Path(options.get("output_dir") or trainer.args.output_dir)
        if spans_ranks(model):
            save_model(model, folder)
        else:
            write_weights(plan_save(model), folder, parse_size("5GB"))
        if trainer.processing_class is not None:
            trainer.processing_class.save_pretrained(folder)
        torch.save(trainer.args, folder / "training_args.bin")
    return None


def resume(call: Call) -> Any:
    options = call.options()
    model = options.get("model")
    model = call.receiver.model if model is None else model
    return _load_or_proceed(call, Path(options["resume_from_checkpoint"]), model)


def load_best(call: Call) -> Any:
    trainer = call.receiver
    if call.checkpointing.background:
        _finish_saving()
        trainer.accelerator.wait_for_everyone()  # One rank writes, and all read.
    return _load_or_proceed(call, Path(trainer.state.best_model_checkpoint), trainer.model)


def _load_or_proceed(call: Call, path: Path, model: nn.Module) -> Any:
    background.wait()
    if not holds_model(path):
        return call.proceed()
    note_saved(unwrap(model), path)
    checkpoint = open_checkpoint(path)
    if checkpoint.manifest.under_adapter or changed_adapter_files(checkpoint):
        return call.proceed()  # The base is frozen, and PEFT's files have all that was trained.
    return _load_in_place(path, model, call.trusted, filter(None, [call.receiver.optimizer]))


def _load_in_place(
    path: Path, model: nn.Module, trusted: tuple[Trusted, ...], optimizers: Iterable[Any]
) -> None:
    """Load so that the trainer's references, to the model and to its parameters, stay good."""
    root = unwrap(model)
    before = dict(root.named_parameters())
    restored = unwrap(load(path, model, trusted=trusted))
    if type(restored).__mro__[1:] != type(root).__mro__[1:]:
        raise UnsupportedError(
            f"{path} holds a {type(restored).__name__}, which cannot take the place of this "
            f"{type(root).__name__} in a trainer. Restore it with quantkeep.load, and train that."
        )
    adopt(root, restored)
    moved = {id(before[name]): new for name, new in root.named_parameters() if name in before}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for at, old in enumerate(group["params"]):
                if (new := moved.get(id(old), old)) is not old:
                    group["params"][at] = new
                    if old in optimizer.state:
                        optimizer.state[new] = optimizer.state.pop(old)


def _model_file(folder: str, number: int) -> Path:
    return Path(folder, f"model_{number}.safetensors" if number else "model.safetensors")


# Accelerate numbers the files by position, so these hooks take all the models or none.


def _is_left_to_accelerate(model: nn.Module) -> bool:
    """A state dict has all that trains in a method of PEFT or a quantizer that no adapter knows."""
    if has_adapters(model) or hasattr(unwrap(model), "hf_quantizer"):
        try:
            claim_modules(model, Registry())
        except UnsupportedError:
            return True
    return False


def save_state(call: Call) -> Any:
    accelerator = call.receiver

    def hook(models: list[nn.Module], weights: list[Any], folder: str) -> None:
        if len(weights) == len(models) and any(map(is_quantized, models)):
            if any(map(_is_left_to_accelerate, models)):
                return
            each_node = accelerator.project_configuration.save_on_each_node
            if accelerator.is_local_main_process if each_node else accelerator.is_main_process:
                for number, model in enumerate(models):
                    save_model(model, _model_file(folder, number))
            weights.clear()

    with accelerator.register_save_state_pre_hook(hook):
        return call.proceed()


def load_state(call: Call) -> Any:
    def hook(models: list[nn.Module], folder: str) -> None:
        files = [_model_file(folder, number) for number in range(len(models))]
        if any(map(holds_model, files)):
            for file, model in zip(files, models, strict=True):
                _load_in_place(file, model, call.trusted, call.receiver._optimizers)
            models.clear()

    with call.receiver.register_load_state_pre_hook(hook):
        return call.proceed()
