"""Hub ids, through the real client and a small server on loopback."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import quantkeep as qk
from tests.formats.gguf_files import write as write_gguf
from tests.support import ROOT, digest, files_of
from tests.support.architectures import LLAMA
from tests.support.hub import COMMITS, serving

MAIN = Path("hub", COMMITS["main"])


@pytest.fixture
def hub(tmp_path):
    with serving(tmp_path) as server:
        yield server


CLIENT = """
import quantkeep as qk
from quantkeep.cli.main import main
from tests.support.architectures import LLAMA, transformers
from tests.support import digest

assert main(["verify", "owner/model", "--revision", "v1"]) == 0
assert main(["verify", "owner/absent"]) == 1
assert qk.load_extra("owner/model", revision="v1") == {"revision": "v1"}
qk.enable_huggingface_checkpointing()
print(digest(LLAMA.run(qk.load("owner/model"))))
again = transformers.LlamaForCausalLM.from_pretrained("owner/model", revision="v1")
print(digest(LLAMA.run(again)))
"""


def test_a_hub_id_with_a_revision(hub):
    expected = []
    for seed, (revision, commit) in enumerate(COMMITS.items()):
        model = LLAMA.build(seed)
        quantize_(model, Int8WeightOnlyConfig())
        qk.save(model, f"hub/{commit}", max_shard_size="200KB", extra={"revision": revision})
        expected.append(digest(LLAMA.run(model)))
    assert hub.run(CLIENT).splitlines()[1:] == expected


OUTCOMES = """
import sys
import quantkeep as qk

def outcome(call, *arguments, **options):
    try:
        call(*arguments, **options)
        print("done")
    except qk.QuantkeepError as error:
        print(type(error).__name__, error)
"""
READ = OUTCOMES + "for call in (qk.verify, qk.inspect): outcome(call, 'owner/model')"


@pytest.mark.parametrize(
    ("failing", "answer", "expected"),
    [
        ("/", (503, None), ["StorageError", "503"]),
        ("config.json", (503, None), ["StorageError", "503"]),
        ("model.safetensors", (503, None), ["StorageError", "503"]),
        ("/resolve/", (403, "GatedRepo"), ["StorageError", "gated", "hf auth login"]),
        ("/", (404, "RepoNotFound"), ["CheckpointNotFoundError", "no such model"]),
    ],
    ids=["outage", "config", "weights", "gated", "absent"],
)
def test_a_failure_is_reported_as_what_it_is(hub, failing, answer, expected):
    qk.save(LLAMA.build(), MAIN)
    hub.failures[failing] = answer
    lines = hub.run(READ).splitlines()
    assert len(lines) == 2
    assert all(word in line for word in expected for line in lines), lines


def test_a_cached_model_is_read_in_an_outage_and_offline(hub):
    qk.save(LLAMA.build(), MAIN, max_shard_size="400KB")
    assert hub.run(READ).split() == ["done"] * 2
    hub.failures["/"] = (503, None)
    assert hub.run(READ).split() == ["done"] * 2
    hub.requests.clear()
    assert hub.run(READ, HF_HUB_OFFLINE="1").split() == ["done"] * 2
    assert not hub.requests
    # Other clients leave no listing in the cache.
    shutil.rmtree(next(Path("cache").rglob("trees")))
    output = hub.run(READ + "\noutcome(qk.load, 'owner/model')", HF_HUB_OFFLINE="1")
    unknown, *rest = output.splitlines()
    assert "may lack files" in unknown
    assert rest == ["done"] * 2


def test_inspect_reads_only_headers(hub):
    qk.save({f"{n}.weight": torch.ones(512, 512) for n in range(3)}, MAIN, max_shard_size="1MB")
    output = hub.run("import quantkeep as qk; print(qk.inspect('owner/model').nbytes)")
    assert int(output) == 3 << 20
    assert hub.sent < 100_000


def test_a_model_of_bin_files_is_read(hub):
    (model := LLAMA.build()).config.save_pretrained(MAIN)
    torch.save(model.state_dict(), MAIN / "pytorch_model.bin")
    output = hub.run("import quantkeep as qk; print(qk.inspect('owner/model').weights)")
    assert int(output) == model.num_parameters()


CONVERT = """
import quantkeep as qk
qk.convert("owner/model", "by-id", to="float")
"""


def test_a_conversion_gets_the_files_of_a_folder_and_no_other_weights(hub):
    shutil.copytree(ROOT / "tests/formats/fixtures/gptq/ordered_v2", MAIN)
    config = json.loads((MAIN / "config.json").read_text())
    del config["quantization_config"]  # The reader must then find quantize_config.json.
    (MAIN / "config.json").write_text(json.dumps(config))
    for name in ("modeling_own.py", "tiktoken.model", "chat_template.json", "LICENSE", "a[1].txt"):
        (MAIN / name).write_text("{}")
    qk.convert(MAIN, "by-folder", to="float")
    unwanted = ["model.fp16.safetensors", "pytorch_model.bin", "tf_model.h5", "onnx/config.json"]
    (MAIN / "onnx").mkdir()
    for name in unwanted:
        (MAIN / name).write_text("other weights")
    hub.run(CONVERT)
    assert files_of("by-id") == files_of("by-folder")
    assert not [path for path in hub.requests if path.endswith(tuple(unwanted))]


def test_a_mirror_that_lists_only_branches(hub):
    qk.save(LLAMA.build(), MAIN, max_shard_size="400KB")
    (MAIN / "tokenizer.json").write_text("{}")
    qk.convert(MAIN, "by-folder", to="float")
    hub.failures[f"/tree/{COMMITS['main']}"] = (404, None)
    hub.run("import quantkeep as qk; qk.inspect('owner/model')" + CONVERT)
    assert files_of("by-id") == files_of("by-folder")


VARIANTS = """
import quantkeep as qk
from tests.support.architectures import LLAMA, transformers
from tests.support import digest

load = transformers.AutoModelForCausalLM.from_pretrained
qk.enable_huggingface_checkpointing()
for variant in (None, "int8"):
    print(digest(LLAMA.run(load("owner/model", variant=variant, subfolder="part"))))
"""


@pytest.mark.usefixtures("integration")
def test_variants_that_share_a_config(hub):
    model, expected = LLAMA.build(), []
    for variant in (None, "int8"):
        model.save_pretrained(MAIN / "part", variant=variant)
        expected.append(digest(LLAMA.run(model)))
        if variant is None:
            quantize_(model, Int8WeightOnlyConfig())
    assert hub.run(VARIANTS).splitlines() == expected


FILES = """
import quantkeep as qk
for name in NAMES:
    try:
        print(qk.inspect(f"owner/model{name}").files, qk.verify(f"owner/model{name}").tensors)
    except qk.QuantkeepError as error:
        print(type(error).__name__, error)
"""


def test_an_id_can_name_one_file(hub):
    (MAIN / "Q8_0").mkdir(parents=True)
    tensors = {name: np.ones((2, 32), np.float32) for name in "abc"}
    write_gguf(MAIN / "Q8_0/m.gguf", "flux", tensors, split_max_tensors=2)
    for name in ("small.gguf", "large.gguf"):
        write_gguf(MAIN / name, "flux", tensors)
    qk.save({"w": torch.ones(2)}, MAIN / "vae/ae.safetensors")
    names = ["/small.gguf", "/Q8_0/m-00001-of-00002.gguf", "/vae/ae.safetensors", "/no.gguf", ""]
    lines = hub.run(f"NAMES = {names}\n{FILES}").splitlines()
    assert lines[:3] == [
        "('small.gguf',) 3",
        "('m-00001-of-00002.gguf', 'm-00002-of-00002.gguf') 3",
        "('ae.safetensors',) 1",
    ]
    assert "owner/model on the hub has no such file" in lines[3]
    assert all("Q8_0/m-00001-of-00002.gguf, large.gguf, small.gguf" in line for line in lines[3:])
    assert not any("large.gguf" in request for request in hub.requests)


def test_a_model_of_one_gguf_is_inspected_by_its_header(hub):
    MAIN.mkdir(parents=True)
    write_gguf(MAIN / "m.gguf", "flux", {"a": np.ones(1 << 22, np.float32)})
    assert (
        hub.run("import quantkeep as qk; print(qk.inspect('owner/model').weights)").strip()
        == "4194304"
    )
    assert hub.sent < 1 << 23
