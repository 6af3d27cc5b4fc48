"""What the GPTQ and AWQ tests share. ``fixtures/gptq/make.py`` wrote the fixtures of both."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import quantkeep as qk
from tests.support import digest

FIXTURES = Path(__file__).parent / "fixtures"
ROLES = (".qweight", ".qzeros", ".scales", ".g_idx")
DOWN = "model.layers.0.mlp.down_proj"


def expected(name):
    """The digests of the weights that gptqmodel reads from a fixture."""
    family, case = name.split("/")
    return json.loads((FIXTURES / family / "expected.json").read_text())[case]


def stored(name):
    return load_file(FIXTURES / name / "model.safetensors")


def floats(folder):
    qk.convert(folder, "floats", to="float")
    return qk.load_state_dict("floats")


def assert_reads_as(folder, name):
    plain = {key: digest(t) for key, t in stored(name).items() if not key.endswith(ROLES)}
    assert {key: digest(t) for key, t in floats(folder).items()} == expected(name) | plain


def edited(name, settings=None, tensors=None):
    """Copy a fixture without its side files. ``None`` removes a setting or a tensor."""
    folder = Path("edited")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    config = json.loads((FIXTURES / name / "config.json").read_text())
    config["quantization_config"] = _present(config["quantization_config"] | (settings or {}))
    (folder / "config.json").write_text(json.dumps(config))
    changed = _present(stored(name) | (tensors or {}))
    save_file({key: t.contiguous() for key, t in changed.items()}, folder / "model.safetensors")
    return folder


def _present(items):
    return {key: value for key, value in items.items() if value is not None}


def without_settings(name):
    folder = edited(name)
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def scattered(name):
    """Copy a fixture so that no two parts of a layer share a shard."""
    folder, state = edited(name), stored(name)
    (folder / "model.safetensors").unlink()
    homes = {
        key: f"model-0000{1 + sorted(state).index(key) % 4}-of-00004.safetensors" for key in state
    }
    for home in set(homes.values()):
        save_file({key: state[key] for key in state if homes[key] == home}, folder / home)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def assert_refused(folder, message):
    with pytest.raises(qk.QuantkeepError, match=message):
        qk.convert(folder, "floats", to="float")
    assert not Path("floats").exists()
