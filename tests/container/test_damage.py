"""Damaged, incomplete and hostile files are refused, by name."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from torch import nn

import quantkeep as qk
from tests.support import digest, edit_manifest, fingerprint

SECOND = "model-00002-of-00002.safetensors"


def model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


@pytest.fixture
def folder(tmp_path):
    qk.save(model(), tmp_path / "saved", max_shard_size=80, durable=False)
    return tmp_path / "saved"


def test_any_flipped_bit_is_refused_or_changes_nothing(tmp_path):
    state = {"a": torch.arange(4.0), "b": torch.ones(3, dtype=torch.int8), "n": 7}
    qk.save(state, tmp_path, max_shard_size=16)

    def read():
        loaded = qk.load_state_dict(tmp_path)
        return {k: digest(v) if torch.is_tensor(v) else v for k, v in loaded.items()}

    expected = read()
    for path in list(tmp_path.iterdir()):
        original = path.read_bytes()
        with path.open("r+b", buffering=0) as file:
            for at, byte in enumerate(original):
                for bit in range(8):
                    file.seek(at)
                    file.write(bytes([byte ^ 1 << bit]))
                    try:
                        found = read()
                    except qk.QuantkeepError:
                        continue
                    assert found == expected
                    assert path.suffix == ".json", f"bit {bit} of byte {at} went unnoticed"
                file.seek(at)
                file.write(bytes([byte]))


def flip_last(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def from_another_save(path):
    qk.save(model(seed=5), path.parent.parent / "other", max_shard_size=80)
    shutil.copy(path.parent.parent / "other" / SECOND, path)


DAMAGE = {
    "is missing": lambda path: path.unlink(),
    "truncated: tensor '1.bias'": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "truncated inside its header": lambda path: path.write_bytes(path.read_bytes()[:40]),
    "truncated to 0 bytes": lambda path: path.write_bytes(b""),
    "bytes follow": lambda path: path.write_bytes(path.read_bytes() + b"x"),
    "Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"),
    "torch.save": lambda path: torch.save({}, path),
    "checksum of tensor '1.bias'": flip_last,
    "from another save": from_another_save,
    "another save than": lambda path: safetensors.torch.save_file({"1.bias": torch.ones(4)}, path),
    "past the limit of 100,000,000": lambda path: path.write_bytes(b"\xff" * 64),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_shard_is_named_and_the_model_is_untouched(folder, cause):
    DAMAGE[cause](folder / SECOND)
    skeleton = model(seed=1)
    before = fingerprint(skeleton)
    for call in (lambda: qk.load(folder, skeleton), lambda: qk.verify(folder)):
        with pytest.raises(qk.QuantkeepError, match=cause) as caught:
            call()
        assert SECOND in str(caught.value)
    assert fingerprint(skeleton) == before


def test_one_shard_alone_is_not_a_checkpoint(folder):
    with pytest.raises(qk.CorruptCheckpointError, match="1 of the 2 shards"):
        qk.load_state_dict(folder / SECOND)


def test_a_missing_path_is_a_file_not_found_error(tmp_path):
    for path in (tmp_path, tmp_path / "nothing"):
        with pytest.raises(FileNotFoundError) as caught:
            qk.load_state_dict(path)
        assert isinstance(caught.value, qk.QuantkeepError)


@pytest.mark.parametrize("name", ["../x.safetensors", "/x.safetensors", "a\\..\\..\\x", "C:x", ""])
def test_shard_names_stay_inside_the_folder(tmp_path, name):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": name}}))
    with pytest.raises(qk.CorruptCheckpointError, match="inside its folder"):
        qk.verify(tmp_path)


def test_a_folder_of_links_opens_as_the_hub_cache_makes_them(folder, tmp_path):
    (tmp_path / "links").mkdir()
    for path in folder.iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    assert fingerprint(qk.load(tmp_path / "links", model(seed=1))) == fingerprint(model())


def test_too_many_tensors_are_refused_before_parsing(tmp_path):
    text = b'"data_offsets"' * 1_000_001
    (tmp_path / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    with pytest.raises(qk.CorruptCheckpointError, match="1,000,000 tensors"):
        qk.inspect(tmp_path)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def doubling(manifest):
    manifest["modules"] = [
        {"class_name": "Sequential", "children": {"a": at + 1, "b": at + 1}} for at in range(40)
    ] + [{"class_name": "ReLU"}]


def view(**fields):
    record = {"kind": "view", "base": "0.weight", "dtype": "float32", "shape": [4], "strides": [1]}
    return lambda manifest: (
        manifest["tensors"].update({"0.bias": record | fields})
        or manifest.update(decoys=["0.bias"])
    )


EDITS = {
    "nested past the limit of 64": lambda m: m.update(extra=nested(70)),
    "modules are nested": lambda m: m["modules"][1].update(children={"loop": 0}),
    "1,000,000 modules": doubling,
    "lacks module 9": lambda m: m["modules"][0]["children"].update(x=9),
    "no shard holds": lambda m: m["modules"][1]["parameters"].update(weight="absent"),
    "nothing in the manifest uses 0.bias": lambda m: m["modules"][1]["parameters"].pop("bias"),
    "reaches past the end": view(offset=15),
    "a value is nested": view(base="0.bias"),
    "unknown field": lambda m: m.update(surprise=1),
    "'os.system'": lambda m: m["modules"][1].update(adapters={"os.system": None}),
    "cannot be 'forward'": lambda m: m["modules"][1].update(settings={"dict": ["forward", 1]}),
    "cannot name a tensor": lambda m: m["modules"][1].update(buffers={"a.b": "0.bias"}),
}


@pytest.mark.parametrize("cause", EDITS)
def test_a_manifest_that_lies_is_refused(cause):
    qk.save(model(), "saved.safetensors")
    edit_manifest("saved.safetensors", EDITS[cause])
    with pytest.raises(qk.QuantkeepError, match=cause):
        qk.load("saved.safetensors", model())
