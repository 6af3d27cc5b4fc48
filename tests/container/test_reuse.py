"""``reuse=``: what has not changed is shared, and each checkpoint still stands alone."""

import errno
import itertools
import os
import shutil
import struct
from pathlib import Path

import fsspec
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import quantkeep as qk
from quantkeep.container import sharding, system
from tests.container.test_commit import as_transformers_reads
from tests.container.test_saving import gpt2, output
from tests.support import ROOT, files_of, fingerprint
from tests.support.crashes import in_child, kill, stop_at

FROZEN = {f"frozen.{at}" for at in range(4)}


def state(step):
    frozen = {f"frozen.{at}": torch.full((25_000,), float(at)) for at in range(4)}
    return frozen | {"trained": torch.full((1000,), float(step))}


def require(path, expected):
    torch.testing.assert_close(qk.load_state_dict(path), expected, rtol=0, atol=0)


def linked(folder):
    return [path for path in sorted(Path(folder).iterdir()) if path.stat().st_nlink > 1]


def shared_keys(folder):
    return {key for path in linked(folder) for key in safetensors.torch.load_file(path)}


def frozen_file(folder):
    return sorted(Path(folder).glob("*.safetensors"))[-1]


@pytest.fixture
def _parted():
    """In "b", the frozen tensors have a file of their own."""
    qk.save(state(0), "a")
    qk.save(state(1), "b", reuse="a")


parted = pytest.mark.usefixtures("_parted")


def in_background(*arguments, **options):
    qk.save_async(*arguments, **options).result()


@pytest.mark.parametrize("save", [qk.save, in_background])
@pytest.mark.parametrize("paths", ["abcde", "aaaaa"])
def test_from_the_third_save_on_only_what_changed_is_written(paths, save, monkeypatch):
    written, write_at = [], system.write_at
    monkeypatch.setattr(system, "write_at", lambda *a: written.append(len(a[1][0])) or write_at(*a))
    for step, path in enumerate(paths):
        written.clear()
        seen = []
        options = {"reuse": paths[max(0, step - 1)], "extra": {"step": step}}
        save(state(step), path, progress=lambda *pair, seen=seen: seen.append(pair), **options)
        assert step < 2 or sum(written) < 2 * state(0)["trained"].nbytes
        assert seen[-1] == (404_000, 404_000)
        assert len(os.listdir(path)) == (3 if step else 1)
        require(path, state(step))


@parted
def test_each_checkpoint_opens_alone_and_outlives_the_others():
    for step, (old, new) in enumerate(["bc", "cd", "de"], start=2):
        qk.save(state(step), new, reuse=old)
    assert shared_keys("e") == FROZEN
    shutil.rmtree("b")
    qk.save({key: value + 1 for key, value in state(9).items()}, "c", max_shard_size="100KB")
    qk.convert("c", "d", to="float")
    Path("e").rename("moved")
    require("moved", state(4))
    torch.testing.assert_close(as_transformers_reads(Path("moved")), state(4), rtol=0, atol=0)


def test_a_quantized_model_and_a_float_one_that_plain_transformers_opens():
    for path, model in (("q", qk.quantize(gpt2(1), "int8")), ("f", gpt2(1))):
        for step in range(3):
            model.transformer.ln_f.bias.data += 1
            qk.save(model, f"{path}{step}", reuse=f"{path}{max(0, step - 1)}")
        assert linked(f"{path}2")
        assert fingerprint(qk.load(f"{path}2")) == fingerprint(model)
    assert torch.allclose(output(transformers.GPT2LMHeadModel.from_pretrained("f2")), output(model))


@parted
def test_the_bytes_decide_what_has_changed():
    """Torch counts no write through NumPy, and the same bytes may have another meaning."""
    tensors = state(2)
    qk.save(tensors, "c", reuse="b")
    tensors["frozen.0"].numpy()[-1] = 7
    tensors["frozen.1"] = tensors["frozen.1"].view(torch.int32)
    tensors["frozen.2"] = tensors["frozen.2"].view(5, -1)
    qk.save(tensors, "d", reuse="c")
    require("d", tensors)
    assert not linked("d")


@parted
def test_a_tensor_that_is_gone_does_not_travel_in_a_shared_file():
    qk.save(fewer := {k: v for k, v in state(2).items() if k != "frozen.3"}, "c", reuse="b")
    files = Path("c").glob("*.safetensors")
    assert {key for path in files for key in safetensors.torch.load_file(path)} == fewer.keys()


@parted
@pytest.mark.parametrize("path", ["b", "c"])
@pytest.mark.parametrize("at", [30, 200, -1, None])
def test_damage_in_the_earlier_checkpoint_is_noticed_and_not_shared(at, path):
    before, data = (file := frozen_file("b")).stat(), bytearray(file.read_bytes())
    data[at or 0] ^= 1
    file.write_bytes(data if at else file.read_bytes()[:-1])
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.warns(qk.QuantkeepWarning, match=file.name):
        qk.save(state(2), path, reuse="b")
    require(path, state(2))


def test_damage_on_a_store_is_noticed_and_not_shared():
    store, url = fsspec.filesystem("memory"), "memory://reuse/run"
    for step in range(2):
        qk.save(state(step), url, reuse=url)
    name = f"{url}/{qk.inspect(url).files[-1]}"
    store.pipe_file(name, store.cat_file(name)[:-1] + b"!")
    with pytest.warns(qk.QuantkeepWarning, match="damaged"):
        qk.save(state(2), url, reuse=url)
    require(url, state(2))


@parted
def test_a_file_that_is_replaced_just_before_it_is_linked_is_not_shared(monkeypatch):
    other, link = {key: value + 1 for key, value in state(1).items()}, os.link
    qk.save(other, "other", max_shard_size="200KB")
    monkeypatch.setattr(os, "link", lambda source, path: link(frozen_file("other"), path))
    qk.save(state(2), "c", reuse="b")
    require("c", state(2))


@parted
@pytest.mark.parametrize("way", ["no links", "to a store", "one file", "symbolic", "smaller"])
def test_what_cannot_be_shared_is_written(way, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    if way == "no links":
        monkeypatch.setattr(os, "link", refuse)
    if way == "symbolic":
        (file := frozen_file("b")).rename("blob")
        file.symlink_to("../blob")
    path = {"to a store": "memory://reuse/c", "one file": "c.safetensors"}.get(way, "c")
    qk.save(state(2), path, reuse="b", max_shard_size="200KB" if way == "smaller" else "5GB")
    require(path, state(2))
    assert not linked("b")
    assert frozen_file("b").stat().st_mode & 0o200


def test_an_earlier_checkpoint_that_is_absent_foreign_or_old_costs_no_save():
    with pytest.warns(qk.QuantkeepWarning, match="absent does not exist"):
        qk.save(state(0), "a", reuse="absent")
    safetensors.torch.save_file(state(0), "plain.safetensors")
    qk.save(state(0), "b", reuse="plain.safetensors")
    qk.save(state(0), "c", reuse=ROOT / "tests/frozen/v1/ranks")
    qk.save(state(0), "expected")
    assert files_of("a") == files_of("b") == files_of("c") == files_of("expected")


@parted
def test_a_shared_file_is_read_only_and_holds_nothing_of_one_save_alone():
    qk.save(state(2), "c", reuse="b", extra={"secret": "hunter2", "key": torch.ones(3)})
    (file,) = linked("c")
    assert not file.stat().st_mode & 0o222
    assert b"hunter2" not in file.read_bytes()
    assert shared_keys("c") == FROZEN


@pytest.mark.parametrize("private", ["earlier", "replaced", "umask", "acl"])
def test_files_with_other_readers_are_not_linked(private):
    def modes(folder):
        return {path.stat().st_mode & 0o777 for path in Path(folder).iterdir()}

    previous = os.umask(0o022)
    try:
        for step, (old, new) in enumerate(["aa", "ab", "ac"]):
            qk.save(state(step), new, reuse=old)
        for path in Path({"earlier": "b", "replaced": "c"}.get(private, "a")).iterdir():
            path.chmod(0o600)
        if private == "acl":  # One more user is barred, which the mode does not show.
            entries = [(1, 6, -1), (2, 0, 4321), (4, 4, -1), (16, 4, -1), (32, 4, -1)]
            listed = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *e) for e in entries)
            os.setxattr(frozen_file("b"), "system.posix_acl_access", listed)
        os.umask(0o077 if private == "umask" else 0o022)
        before = modes("b")
        qk.save(state(3), "c", reuse="b")
    finally:
        os.umask(previous)
    assert not linked("c")
    assert modes("b") == before
    assert modes("c") == {0o600 if private in ("replaced", "umask") else 0o644}


@parted
def test_a_link_is_synced_before_the_commit(monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("commit"), replace(*paths)))
    qk.save(state(2), "c", reuse="b")
    assert linked("c")[0].stat().st_ino in events[: events.index("commit")]


@parted
def test_a_mapped_model_is_not_disturbed_by_a_link_to_its_file():
    mapped = qk.load_state_dict("b", mmap=True)
    qk.save(mapped, "b", reuse="b")
    torch.testing.assert_close(mapped, state(1), rtol=0, atol=0)


def test_saves_of_an_unchanged_model_settle():
    qk.save(state(0), "0")
    for step in range(1, 5):
        qk.save(state(0), str(step), reuse=str(step - 1))
    assert shared_keys("4") == FROZEN
    assert files_of("4") == files_of("1")
    for path in ("alone", "alone"):
        qk.save({"w": torch.ones(2)}, path, reuse=path)
    qk.save({}, "empty", reuse="alone")
    assert (qk.verify("alone").tensors, qk.verify("empty").tensors) == (1, 0)


def test_a_long_manifest_keeps_a_tensor_beside_each_piece(monkeypatch):
    monkeypatch.setattr(sharding, "_PLAIN_CHARS", 0)
    monkeypatch.setattr(sharding, "_PIECE_CHARS", 70)
    for step in range(3):
        qk.save(state(step), "run", reuse="run")
        require("run", state(step))


def test_a_trainable_tensor_that_rests_stays_out_of_the_frozen_files():
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(3)))
    model[0].requires_grad_(False)
    for step in range(3):
        model[1].weight.data += 1
        model[2].weight.data += step == 2
        qk.save(model, str(step), reuse=str(max(0, step - 1)))
    assert shared_keys("2") == {"0.weight"}


@parted
def test_a_kill_at_any_step_of_a_shared_save_harms_neither_checkpoint():
    seen, before, save = set(), files_of("b"), in_background
    for step in itertools.count():
        qk.save(state(2), "c", reuse="b", durable=False)
        assert len(os.listdir("c")) == 3
        code = in_child(lambda step=step: (stop_at(step, kill), save(state(3), "c", reuse="c")))
        seen.add(value := int(qk.load_state_dict("c")["trained"][0]))
        require("c", state(value))
        assert files_of("b") == before
        if code == 0:
            break
    assert seen == {2, 3}
