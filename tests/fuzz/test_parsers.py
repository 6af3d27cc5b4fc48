import json
import random
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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


def test_a_config_of_endless_layers_is_not_built():
    folder = Path(shutil.copytree(FIXTURES / "gptq" / "llama", "endless"))
    config = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 10_001}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(qk.UnsupportedError, match=r"num_hidden_layers of 10,001 is past the limit"):
        qk.load(folder, portable=True)
