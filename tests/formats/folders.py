"""Writing tensors as a Hugging Face folder, and reading a checkpoint back as floats."""

import json
import tempfile
from pathlib import Path

from safetensors.torch import save_file

import quantkeep as qk
from tests.support import digest


def write_folder(tensors, config=None, *, sharded=False):
    """With ``sharded`` each tensor has a file of its own, so that every layer is split."""
    folder = Path(tempfile.mkdtemp(dir="."))
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    homes = {
        key: f"model-{at:05}-of-{len(tensors):05}.safetensors" if sharded else "model.safetensors"
        for at, key in enumerate(tensors, 1)
    }
    for home in set(homes.values()):
        held = {key: tensors[key].contiguous().clone() for key in tensors if homes[key] == home}
        save_file(held, folder / home, {"format": "pt"})
    if sharded:
        index = {"metadata": {}, "weight_map": homes}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def floats_of(source, **options):
    folder = Path(tempfile.mkdtemp(dir=".")) / "floats"
    qk.convert(source, folder, to="float", **options)
    return qk.load_state_dict(folder)


def digests(state):
    return {key: digest(tensor.detach()) for key, tensor in state.items()}


def schemes(source):
    return {layer.name: layer.scheme for layer in qk.inspect(source).layers if layer.quantized}
