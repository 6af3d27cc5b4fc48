"""Each target turns bytes into one changed file, and lets only a ``QuantkeepError`` out of it.

The tests feed them from hypothesis, and ``python -m tests.fuzz`` from atheris.
"""

import copy
import json
import shutil
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

import quantkeep as qk
from tests.formats.gptq_support import FIXTURES
from tests.release.test_frozen import FROZEN, STATES
from tests.support import edit_manifest

ODD = [
    *(None, True, False, 0, 1, -1, 2, 3, 7, 64, 2**31, 2**63, -(2**70), 0.5, 1e300),
    *("", ".", "..", "weight", "0.weight", "__class__", "float32", "int8", "\x00", "a b", "re:("),
    *([], [[]], [0], [0, 0], [1, 2, 3], [2**40, 2**40], [None], {}, {"": 0}, {"tensor": "weight"}),
    *({"tuple": []}, {"dict": [[], 1]}, {"object": ["fx.graph", 0]}, {"dtype": "int8"}),
]
FOREIGN = ["gptq/mixed", "gptq/auto_round_v2", "gptq/ordered_v1", "awq/symmetric"]
FOREIGN += ["compressed_tensors/compressed", "compressed_tensors/frozen"]
FOREIGN += ["quark/mixed", "quark/nvfp4", "auto_round/mixed", "sparse/int8_24"]


class Choices:
    def __init__(self, data):
        self._data, self._at = data, 0

    def of(self, options):
        number = int.from_bytes(self._data[self._at : self._at + 3], "little")
        self._at += 3
        return options[number % len(options)]

    def __bool__(self):
        return self._at < len(self._data)


def slots(node):
    """Every place in a JSON tree, as its container and its key."""
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    return [slot for key in keys for slot in [(node, key), *slots(node[key])]]


def mutate(tree, choices):
    while choices and (places := slots(tree)):
        (holder, key), (other, its_key) = choices.of(places), choices.of(places)
        action = choices.of(["odd", "odd", "borrow", "delete"])
        if action == "delete":
            del holder[key]
        else:
            holder[key] = copy.deepcopy(choices.of(ODD) if action == "odd" else other[its_key])


def read(path, skeleton=None):
    calls = [
        lambda: qk.verify(path),
        lambda: qk.inspect(path),
        lambda: qk.load_state_dict(path),
        lambda: qk.load_extra(path),
        lambda: qk.diff(path, path),
        lambda: skeleton and qk.load(path, skeleton()),
        lambda: skeleton and qk.load(path, skeleton(), portable=True),
    ]
    for call in calls:
        with suppress(qk.QuantkeepError), warnings.catch_warnings(action="ignore"):
            call()


@cache
def sample():
    base = torch.arange(12.0)
    values = {"set": {1, (2, None)}, "bytes": b"x", "dtype": torch.half, "size": base.shape, 3: 1j}
    state = {"weight": base, "view": base[2:8].view(2, 3).T, "values": values, "fp8": torch.ones(2)}
    qk.save(state, "sample.safetensors", extra={"list": [base + 1, float("nan")]}, durable=False)
    return Path("sample.safetensors").read_bytes()


def header(data):
    """Without its seal, so that the checksum does not hide the parser."""
    length = int.from_bytes(sample()[:8], "little")
    tree = json.loads(sample()[8 : 8 + length]) | {"__metadata__": {"format": "pt"}}
    mutate(tree, Choices(data))
    text = json.dumps(tree).encode()
    write("header.safetensors", len(text).to_bytes(8, "little") + text + sample()[8 + length :])
    read("header.safetensors")


def raw(data):
    choices = Choices(data)
    path = choices.of([None, FIXTURES / "gguf" / "k_quants.gguf"])
    content = bytearray(path.read_bytes() if path else sample())
    while choices:
        content[choices.of(range(min(len(content), 2500)))] = choices.of(range(256))
    read(write("raw.gguf" if path else "raw.safetensors", content))


def index(data):
    qk.save({k: torch.ones(2) for k in "abc"}, "sharded", max_shard_size=8, durable=False)
    edit_json(Path("sharded/model.safetensors.index.json"), Choices(data))
    read("sharded")
    shutil.rmtree("sharded")


def values(data):
    write("values.safetensors", sample())
    edit_manifest("values.safetensors", lambda tree: mutate(tree, Choices(data)))
    read("values.safetensors")


def manifest(data, names=tuple(STATES), part=lambda tree: tree):
    name = (choices := Choices(data)).of(names)
    write("model.safetensors", (FROZEN / "v1" / f"{name}.safetensors").read_bytes())
    edit_manifest("model.safetensors", lambda tree: mutate(part(tree), choices))
    read("model.safetensors", lambda: STATES[name].build(device="meta"))


def graph(data):
    manifest(data, ("fx-converted", "fx-pt2e"), lambda tree: tree["modules"][0]["adapters"])


def config(data):
    shutil.rmtree("foreign", ignore_errors=True)
    shutil.copytree(FIXTURES / (choices := Choices(data)).of(FOREIGN), "foreign")
    edit_json(
        Path("foreign/config.json"), choices, choices.of([None, *["quantization_config"] * 3])
    )
    read("foreign")
    with suppress(qk.QuantkeepError), warnings.catch_warnings(action="ignore"):
        qk.convert("foreign", "served", to="compressed-tensors", allow_lossy=True)
    with suppress(qk.QuantkeepError), warnings.catch_warnings(action="ignore"):
        qk.load("foreign", portable=True)


def write(name, content):
    Path(name).unlink(missing_ok=True)  # An earlier round may still have it mapped.
    Path(name).write_bytes(content)
    return name


def edit_json(path, choices, key=None):
    tree = json.loads(path.read_text())
    mutate(tree[key] if key else tree, choices)
    path.write_text(json.dumps(tree))


TARGETS = {f.__name__: f for f in (header, raw, index, values, manifest, graph, config)}
