"""Several variants of a model in one folder, which share its ``config.json``."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from quantkeep.container.swap import read_json
from quantkeep.errors import UsageError, listing
from quantkeep.formats.detect import foreign_config
from quantkeep.integrations.skeletons import declares_quantkeep
from quantkeep.models.config import config_files
from quantkeep.models.same_config import differences
from quantkeep.writers.plan import Plan

_HEAD = re.compile(
    r"(?:(?:diffusion_)?pytorch_)?model"
    r"(?:(?:\.([^.]+))?(?<!\d{5})\.(?:safetensors|bin)|\.(?:safetensors|bin)\.index(?:\.(.+))?\.json)"
)


def others(names: Iterable[str], variant: str | None) -> list[str]:
    """Pick the files that head the weights of another variant."""
    heads = filter(None, map(_HEAD.fullmatch, names))
    return [head[0] for head in heads if (head[1] or head[2]) != variant]


def sharing_config(plan: Plan, model: nn.Module, folder: Path, variant: str | None) -> Plan:
    """Keep the shared config true of the other variants. Guard tensors still stop other loaders."""
    beside = others((file.name for file in folder.iterdir()) if folder.is_dir() else (), variant)
    if plan.manifest.model_config is None or not (variant or beside):
        return plan
    files = plan.side_files | config_files(plan.manifest.model_config, quantized=False)
    config = read_json(folder / "config.json") if variant and beside else {}
    if not config:
        return replace(plan, side_files=files)
    if found := differences(model, foreign_config(config), folder):
        raise UsageError(
            f"The variant {variant!r} would share {folder / 'config.json'} with {beside[0]}, but "
            f"its config has {listing(found)}. Save it to another folder."
        )
    files = {name: data for name, data in files.items() if not (folder / name).exists()}
    if declares_quantkeep(config) and not plan.manifest.quantized:
        del config["quantization_config"]
        files["config.json"] = json.dumps(config, indent=2, sort_keys=True).encode() + b"\n"
    return replace(plan, side_files=files)


def may_replace_config(model: Any, folder: Path, variant: str | None) -> bool:
    """Whether the library's config, which describes its quantization, suits the other variants."""
    if not others((file.name for file in folder.iterdir()) if folder.is_dir() else (), variant):
        return True
    quantizer = vars(model).get("hf_quantizer")
    own = json.loads(quantizer.quantization_config.to_json_string(False)) if quantizer else None
    config = read_json(folder / "config.json")
    return not (variant and config) or config.get("quantization_config") == own
