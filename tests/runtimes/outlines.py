"""Checkpoints with the config and the tensors of real ones, and random values."""

import copy
import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from quantkeep.tensors.memory import CODE_BY_DTYPE

_DTYPES = {code: dtype for dtype, code in CODE_BY_DTYPE.items()}


def _read(name):
    lines = Path(__file__).with_name("fixtures").joinpath(f"{name}.jsonl").read_text().splitlines()
    return {outline["name"]: outline for outline in map(json.loads, lines)}


RELEASE = _read("release")
"""What quantkeep 0.1.0 exported."""
RECIPES = _read("recipes")
"""What llm-compressor writes."""
STANDARD = [name for name in RECIPES if not name.startswith("paligemma")]
"""That one was built from a config, so its tower has names that vLLM does not know."""


def edited(name, change):
    """Return another outline. ``change`` takes its ``quantization_config`` and its tensors."""
    outline = copy.deepcopy((RELEASE | RECIPES)[name])
    change(outline["config"]["quantization_config"], outline["tensors"])
    return outline


def write(outline, folder):
    (folder := Path(folder)).mkdir()
    (folder / "config.json").write_text(json.dumps(outline["config"]))
    torch.manual_seed(0)
    tensors = {key: _tensor(key, *entry) for key, entry in outline["tensors"].items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _tensor(key, code, shape, values):
    dtype = _DTYPES[code]
    if torch.Size(shape).numel() == len(values):
        return torch.tensor(values).reshape(shape).to(dtype)
    if "scale" in key and code == "U8":  # Exponents.
        return (values[0] - torch.randint(2, shape)).to(dtype)
    if dtype.is_floating_point:
        low = 0.5 if "scale" in key or len(shape) == 1 else -1
        return (torch.empty(shape).uniform_(low, 1) * values[0]).to(dtype)
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype)
