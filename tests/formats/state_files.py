"""Writing a library's state dict as files, and checking what quantkeep reads from them."""

import json
import warnings
from pathlib import Path

import pytest
from safetensors.torch import save_file

import quantkeep as qk
from quantkeep.container.reader import open_checkpoint
from quantkeep.formats.detect import described
from tests.support import digest


def write(state, config=None, metadata=None, *, shards=1):
    """Deal the tensors out in turn, so that with several shards no layer is whole in one."""
    folder, homes = Path("source"), {}
    folder.mkdir(exist_ok=True)
    for number in range(shards):
        name = f"model-{number + 1:05}-of-{shards:05}" if shards > 1 else "model"
        part = {key: state[key].detach().contiguous().clone() for key in [*state][number::shards]}
        save_file(part, folder / f"{name}.safetensors", metadata)
        homes |= dict.fromkeys(part, f"{name}.safetensors")
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def edited(state, changes):
    """``None`` removes a key."""
    return {key: value for key, value in (state | changes).items() if value is not None}


def digests(state):
    return {key: digest(value.detach().contiguous()) for key, value in state.items()}


def floats_of(source, **options):
    with warnings.catch_warnings():
        if options.get("allow_lossy"):
            warnings.simplefilter("ignore", qk.QuantkeepWarning)
        qk.convert(source, "floats", to="float", **options)
    return qk.load_state_dict("floats")


def assert_reads(source, expected, **options):
    """The float checkpoint has these keys alone, and their every bit."""
    assert digests(floats_of(source, **options)) == digests(expected)


def assert_refused(source, message):
    with pytest.raises(qk.QuantkeepError, match=message):
        qk.convert(source, "refused", to="float")
    assert not Path("refused").exists()


def schemes(source):
    layers = qk.inspect(source).layers
    return {layer.name: (layer.scheme, layer.shape) for layer in layers if layer.quantized}


def live_schemes(model):
    """What the library's adapter calls each layer."""
    qk.save(model, "live")
    return schemes("live")


def manifest_of(source):
    return described(open_checkpoint(Path(source))).manifest
