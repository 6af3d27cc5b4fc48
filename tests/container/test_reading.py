"""What was loaded is safe from its files, and what ``verify`` passes can be used."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import quantkeep as qk
from quantkeep.cli.main import main
from quantkeep.container import system
from quantkeep.container.layers import layer_reports
from quantkeep.container.reader import open_checkpoint
from tests.cases import all_cases
from tests.support import digest, fingerprint
from tests.support.architectures import LLAMA
from tests.support.crashes import in_child

FILE = "model.safetensors"
DISK = {"": "cpu", "model.layers.1": "disk"}


def overwrite(folder, other):
    """As ``cp -p`` does, with the worst luck in times."""
    before = os.stat(f"{folder}/{FILE}")
    shutil.copyfile(f"{other}/{FILE}", f"{folder}/{FILE}")
    os.utime(f"{folder}/{FILE}", ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(folder, other):
    os.truncate(f"{folder}/{FILE}", 0)


@pytest.mark.usefixtures("integration")
@pytest.mark.parametrize("harm", [overwrite, truncate])
def test_nothing_that_happens_to_the_files_touches_what_was_loaded(harm):
    models = [qk.quantize(LLAMA.build(seed), "int8") for seed in (0, 1)]
    for seed, folder in enumerate("ab"):
        qk.save(models[seed], folder, extra={"moments": torch.full((4096,), seed)})
    loaded = [qk.load("a"), qk.load("a", portable=True), type(models[0]).from_pretrained("a")]
    loaded.append(qk.load("a", device_map="cpu"))
    state, extra = qk.load_state_dict("a"), qk.load_extra("a")
    assert str(Path("a").absolute()) not in Path("/proc/self/maps").read_text()
    harm("a", "b")
    for model in loaded:
        assert digest(LLAMA.run(model)) == digest(LLAMA.run(models[0]))
    assert list(map(digest, state.values())) == list(map(digest, models[0].state_dict().values()))
    assert not extra["moments"].any()


def test_a_load_keeps_no_file_open():
    """Windows could not replace it."""
    qk.save(qk.quantize(LLAMA.build(), "int8"), "a")
    before = os.listdir("/proc/self/fd")
    loaded = qk.load("a"), qk.load("a", portable=True), qk.load_state_dict("a")
    assert len(os.listdir("/proc/self/fd")) == len(before), len(loaded)


def sized(value):
    """Sizes on both sides of each bound in the reader."""
    sizes = [0, 1, 63, 4096, 65_535, 65_536, 524_288, 524_289, 600_000, 9_000_001, 7, 3 << 20]
    return {str(n): torch.arange(value, n + value).to(torch.uint8) for n in sizes}


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("path", ["run", "memory://reading/run", "plain.safetensors"])
def test_a_load_reads_each_byte_once_into_tensors_of_their_own(path, verify, monkeypatch):
    save = safetensors.torch.save_file if path.startswith("plain") else qk.save
    save(state := sized(1), path)
    counts, read_at = [], system.read_at
    monkeypatch.setattr(system, "read_at", lambda *a: counts.append(len(a[1])) or read_at(*a))
    loaded = qk.load_state_dict(path, verify=verify)
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)
    assert sum(counts) < 1.2 * sum(tensor.nbytes for tensor in state.values())
    for tensor in loaded.values():
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        assert tensor.untyped_storage().resizable()


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("save", [qk.save, safetensors.torch.save_file])
def test_a_load_notices_that_its_file_was_overwritten(save, verify):
    for value, folder in enumerate("ab"):
        Path(folder).mkdir()
        save(
            {str(at): torch.full((1 << 21,), float(value)) for at in range(12)}, f"{folder}/{FILE}"
        )

    def midway(done, total):
        with open(f"a/{FILE}", "r+b") as file:
            file.write(Path(f"b/{FILE}").read_bytes() if done == 1 << 23 else b"")

    with pytest.raises(qk.StorageError, match="has changed"):
        qk.load_state_dict("a", verify=verify, progress=midway)


def test_the_model_and_its_extra_are_of_one_save():
    def save(step):
        nn.init.constant_((model := nn.Linear(4, 4)).weight, step)
        qk.save(model, "run", extra={"step": torch.tensor(step)}, durable=False)

    save(1)
    model, extra = qk.load("run", nn.Linear(4, 4), with_extra=True, progress=lambda *_: save(2))
    assert model.weight[0, 0] == extra["step"] == 1
    assert qk.load_extra("run") == {"step": 2}
    qk.save(model, "bare")
    assert qk.load("bare", nn.Linear(4, 4), with_extra=True, mmap=True)[1] == {}
    with pytest.raises(qk.UsageError, match="with_extra"):
        qk.load("run", model, into={})


def test_a_damaged_extra_leaves_the_model_as_it_was():
    qk.save(nn.Linear(4, 4), "run", extra={"last": torch.ones(1, dtype=torch.uint8)})
    Path("run", FILE).write_bytes(Path("run", FILE).read_bytes()[:-1] + b"!")
    before = fingerprint(skeleton := nn.Linear(4, 4))
    with pytest.raises(qk.CorruptCheckpointError, match=r"extra\.last"):
        qk.load("run", skeleton, with_extra=True)
    assert fingerprint(skeleton) == before


def test_mapping_is_the_callers_choice():
    for value, folder in enumerate("ab"):
        qk.save({"w": torch.full((4096,), value)}, folder)
    state = qk.load_state_dict("a", mmap=True)
    assert not state["w"].any()
    with open(f"a/{FILE}", "r+b") as file:
        file.write(Path(f"b/{FILE}").read_bytes())
    assert state["w"].all()


@pytest.mark.parametrize("harm", [overwrite, truncate])
@pytest.mark.parametrize("case", ["builtin-w8a8", "compressed_tensors-w4a16_compressed"])
def test_layers_on_the_disk_notice_a_changed_file(case, harm):
    """The second library's weights cannot be swapped out, and stay mapped."""
    model = replace(all_cases()[case], architecture=LLAMA).build()
    qk.save(model, "a")
    size = os.path.getsize(f"a/{FILE}")
    Path("b").mkdir()
    Path(f"b/{FILE}").write_bytes(bytes(size))
    spared = qk.load("a", device_map=DISK)
    qk.save(spared, "a")
    harmed = qk.load("a", device_map=DISK)

    def use():
        harm("a", "b")
        for call in (LLAMA.run, lambda model: qk.save(model, "c")):
            with pytest.raises(qk.QuantkeepError, match=f"{FILE} has changed"):
                call(harmed)

    assert in_child(use) == 0
    assert digest(LLAMA.run(spared)) == digest(LLAMA.run(model))


@pytest.mark.parametrize("save", [qk.save, safetensors.torch.save_file])
def test_a_conversion_notices_that_its_source_was_overwritten(save):
    for value, folder in enumerate("ab"):
        Path(folder).mkdir()
        save({key: torch.full((1 << 21,), float(value)) for key in "xy"}, f"{folder}/{FILE}")

    def midway(done, total):
        if Path("out").exists():
            shutil.copyfile(f"b/{FILE}", f"a/{FILE}")

    with pytest.raises(qk.StorageError, match="has changed"):
        qk.convert("a", "out", to="float", progress=midway)
    assert not Path("out").exists()


@pytest.fixture
def exported():
    qk.save(qk.quantize(LLAMA.build(), "int8"), "packed")
    Path("packed/tokenizer.json").write_text('{"version": "1.0"}')
    qk.convert("packed", "served", to="compressed-tensors")
    assert qk.verify("served").edited == ()


@pytest.mark.usefixtures("exported")
@pytest.mark.parametrize("content", [None, "", "{}", '{"cut'])
@pytest.mark.parametrize(
    "file", ["packed/config.json", "served/config.json", "served/tokenizer.json"]
)
def test_verify_names_a_saved_file_that_is_missing_or_unusable(file, content):
    Path(file).unlink() if content is None else Path(file).write_text(content)
    with pytest.raises(qk.QuantkeepError, match=file):
        qk.verify(Path(file).parent)
    assert qk.verify(Path(file).with_name(FILE)).checksummed


def test_verify_names_an_edited_config_which_still_loads(capsys):
    qk.save(model := LLAMA.build(), "f")
    config = json.loads(Path("f/config.json").read_text()) | {"rms_norm_eps": 0.1}
    Path("f/config.json").write_text(json.dumps(config))
    assert main(["verify", "f"]) == 0
    verdict = capsys.readouterr().out
    assert "config.json changed" in verdict
    assert "OK" not in verdict
    assert fingerprint(qk.load("f")) == fingerprint(model)


def test_inspect_does_no_more_for_a_layer_in_a_larger_model():
    class Counted(str):
        hashes = 0

        def __hash__(self):
            Counted.hashes += 1
            return str.__hash__(self)

    work = []
    for count in (50, 200):
        layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(count)))
        qk.save(qk.quantize(layers, "int8"), "m.safetensors", durable=False)
        checkpoint = open_checkpoint("m.safetensors")
        checkpoint.manifest.tensors = {
            Counted(k): r for k, r in checkpoint.manifest.tensors.items()
        }
        Counted.hashes = 0
        assert len(list(layer_reports(checkpoint))) == 2 * count
        work.append(Counted.hashes)
    assert work[1] <= 5 * work[0]
