import json
import os
import random
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings, strategies as st

import quantkeep as qk
from tests.formats.gptq_support import FIXTURES
from tests.fuzz.targets import TARGETS
from tests.support import run_python

# Hypothesis favours small numbers, which would change only the start of each file.
INPUTS = st.builds(
    lambda n, seed: random.Random(seed).randbytes(n), st.integers(4, 30), st.integers()
)


@pytest.mark.parametrize("name", TARGETS)
@settings(max_examples=120)
@given(INPUTS)
def test_every_input_gives_a_result_or_a_quantkeep_error(name, data):
    TARGETS[name](data)


LIMITS = """
import json, resource
from pathlib import Path
import quantkeep as qk
from quantkeep.container.header import Seal, encode_header

def file(text, size=None):
    Path("f.safetensors").write_bytes((size or len(text)).to_bytes(8, "little") + text)

def sealed(manifest):
    Path("f.safetensors").write_bytes(encode_header({}, Seal("0" * 16, 1, 1, "", manifest)))

def refusal():
    try:
        qk.inspect("f.safetensors")
    except qk.CorruptCheckpointError as error:
        print(error)

resource.setrlimit(resource.RLIMIT_AS, (500 << 20, 500 << 20))
file(b"{}", 100_000_001); refusal()
file(b"{" + b'"a":{"dtype":"U8","shape":[0],"data_offsets":[0,0]},' * 1_000_001 + b"}"); refusal()
file(b'{"a":{"dtype":"U8","shape":[%d],"data_offsets":[0,%d]}}' % (2**60, 2**60)); refusal()
for depth in (66, 100_000):
    sealed('{"state":{"keys":[]},"extra":' + "[" * depth + "]" * depth + "}"); refusal()
children = [{"class_name": "M", "children": {"a": at, "b": at}} for at in range(1, 60)]
sealed(json.dumps({"modules": [*children, {"class_name": "M"}]})); refusal()
"""


def test_input_past_a_limit_is_refused_by_name_under_a_memory_cap():
    expected = ["100,000,000", "1,000,000 tensors", "truncated", "of 64", "of 64", "1,000,000"]
    for line, limit in zip(run_python("-c", LIMITS).splitlines(), expected, strict=True):
        assert limit in line


EXPANSIONS = """
import base64, json, os, resource, zlib
from pathlib import Path
import quantkeep as qk
from quantkeep.container.header import Seal, encode_header

def refusal(manifest, **deflated):
    seal = Seal("0" * 16, 1, 1, "", json.dumps(manifest), **deflated)
    Path("f.safetensors").write_bytes(encode_header({}, seal))
    try:
        qk.verify("f.safetensors")
    except qk.CorruptCheckpointError as error:
        print(error)

resource.setrlimit(resource.RLIMIT_AS, (500 << 20, 500 << 20))
geometry = {"dtype": "float32", "shape": [0]}
tensors = {
    str(at): {"kind": "wrapper", "type": "t", "strides": [1], **geometry}
    | {"parts": {"a": str(at + 1), "b": str(at + 1)}}
    for at in range(40)
}
tensors["40"] = {"kind": "inline", "data": "", **geometry}
refusal({"state": {"keys": ["0"]}, "tensors": tensors})
children = [{"class_name": "M", "children": {"a" * 999: n, "b" * 999: n}} for n in range(1, 18)]
refusal({"modules": [*children, {"class_name": "M"}]})
stream = zlib.compressobj(1)
bomb = b"".join(stream.compress(bytes(1 << 20)) for _ in range(600)) + stream.flush()
for size in (600 << 20, 1000):
    refusal({}, deflated=f"{size}:{base64.b64encode(bomb).decode()}")
"""


def test_a_manifest_that_expands_past_a_limit_is_refused_under_a_memory_cap():
    expected = ["unfold past the limit", "unfold past the limit", "100 times", "it declares"]
    for line, limit in zip(run_python("-c", EXPANSIONS).splitlines(), expected, strict=True):
        assert limit in line


CONFIGS = {
    "not a regular file": os.mkfifo,
    "not a regular file.": lambda path: os.symlink("/dev/zero", path),
    "nested past the limit of 64": lambda path: Path(path).write_text(
        '{"a":' * 600 + "1" + "}" * 600
    ),
    "past the limit of 100,000,000": lambda path: (Path(path).touch(), os.truncate(path, 10**9)),
}
CAPPED = """
import resource, signal, sys, warnings, quantkeep as qk
resource.setrlimit(resource.RLIMIT_AS, (500 << 20, 500 << 20))
signal.alarm(60)
warnings.simplefilter("error")
try:
    qk.inspect("folder")
except (qk.QuantkeepError, qk.QuantkeepWarning) as error:
    print(error)
"""


@pytest.mark.parametrize("cause", CONFIGS)
@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_a_json_file_without_end_is_refused(name, cause):
    Path("folder").mkdir()
    if name == "config.json":
        safetensors.torch.save_file({"w": torch.ones(2)}, "folder/model.safetensors")
    CONFIGS[cause](f"folder/{name}")
    message = run_python("-c", CAPPED)
    assert name in message
    assert cause in message or "not a valid index" in message


def test_a_config_of_endless_layers_is_not_built():
    folder = Path(shutil.copytree(FIXTURES / "gptq" / "llama", "endless"))
    config = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 10_001}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(qk.UnsupportedError, match=r"num_hidden_layers of 10,001 is past the limit"):
        qk.load(folder, portable=True)
