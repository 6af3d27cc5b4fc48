"""A save that dies at any step leaves the old checkpoint or the new one."""

import errno
import itertools
import json
import os
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch import nn

import quantkeep as qk
from tests.support import files_of
from tests.support.crashes import in_child, interrupt, kill, stop_at

SINGLE, SHARDED = "5GB", 1024


def state(value):
    return {f"w{at}": torch.full((256,), float(value)) for at in range(3)}


def value_of(tensors):
    assert tensors.keys() == state(0).keys()
    (value,) = {number for tensor in tensors.values() for number in tensor.tolist()}
    return value


def as_transformers_reads(folder):
    if (folder / "model.safetensors").exists():
        return safetensors.torch.load_file(folder / "model.safetensors")
    names = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    return {key: safetensors.torch.load_file(folder / name)[key] for key, name in names.items()}


@pytest.mark.parametrize("how", [kill, interrupt])
@pytest.mark.parametrize("new", [SINGLE, SHARDED])
@pytest.mark.parametrize("old", [SINGLE, SHARDED])
def test_a_crash_at_every_step_loses_and_mixes_nothing(tmp_path, old, new, how):
    seen = []
    for step in itertools.count():
        folder = tmp_path / str(step)
        qk.save(state(1), folder, max_shard_size=old, extra={"step": 1}, durable=False)
        (folder / "notes.safetensors").write_text("mine")

        def save(step=step, folder=folder):
            stop_at(step, how)
            qk.save(state(2), folder, max_shard_size=new, extra={"step": 2})

        code = in_child(save)
        seen.append(value_of(qk.load_state_dict(folder)))
        assert qk.load_extra(folder) == {"step": seen[-1]}
        assert value_of(as_transformers_reads(folder)) == seen[-1]

        qk.save(state(3), folder, durable=False)
        assert sorted(os.listdir(folder)) == ["model.safetensors", "notes.safetensors"]
        if code == 0:
            break
    assert seen == sorted(seen)
    assert seen.count(1) > 5
    assert seen.count(2) > 1


def test_a_crash_while_replacing_one_file_leaves_no_debris_after_the_next_save(tmp_path):
    path = tmp_path / "weights.safetensors"
    for step in itertools.count():
        qk.save(state(1), path, durable=False)
        assert os.listdir(tmp_path) == [path.name]
        code = in_child(lambda step=step: (stop_at(step, kill), qk.save(state(2), path)))
        assert value_of(qk.load_state_dict(path)) in ((2,) if code == 0 else (1, 2))
        if code == 0:
            break
    assert step > 5


def test_everything_is_synced_before_the_commit_and_the_folder_after_it(tmp_path, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("commit"), replace(*paths)))
    qk.save(state(1), tmp_path, max_shard_size=SHARDED)
    commit, folder = events.index("commit"), tmp_path.stat().st_ino
    assert {path.stat().st_ino for path in tmp_path.iterdir()} <= set(events[:commit])
    assert events[commit - 1] == events[commit + 1] == folder


@pytest.mark.parametrize("size", [SINGLE, SHARDED])
def test_running_out_of_room_keeps_the_old_checkpoint(tmp_path, size):
    qk.save(state(1), tmp_path, max_shard_size=size)
    before = files_of(tmp_path)

    def save():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        with pytest.raises(qk.StorageError, match="needs room") as caught:
            qk.save(state(2) | {"big": torch.zeros(10_000)}, tmp_path, max_shard_size=size)
        assert caught.value.errno == errno.EFBIG

    assert in_child(save) == 0
    assert files_of(tmp_path) == before


def test_a_failed_first_save_leaves_no_folder(tmp_path):
    def full(done, total):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(qk.StorageError, match="No space left"):
        qk.save(state(1), tmp_path / "a" / "b", progress=full)
    assert os.listdir(tmp_path) == []


def test_writers_take_turns_and_a_reader_gets_one_save(tmp_path):
    qk.save(state(0), tmp_path, max_shard_size=SHARDED)

    def write(first):
        for value in range(first, first + 20):
            size = SHARDED if value % 3 else SINGLE
            qk.save(state(value), tmp_path, max_shard_size=size, durable=False)

    with ThreadPoolExecutor(3) as pool:
        writers = [pool.submit(write, first) for first in (100, 200, 300)]
        seen = set()
        while not all(writer.done() for writer in writers):
            seen.add(value_of(qk.load_state_dict(tmp_path)))
        for writer in writers:
            writer.result()
    assert seen
    assert value_of(qk.load_state_dict(tmp_path)) in (119, 219, 319)
    assert not [name for name in os.listdir(tmp_path) if name.startswith(".")]


@pytest.mark.parametrize("size", [SINGLE, "20KB"])
def test_a_mapped_model_trains_in_place_and_saves_over_its_own_files(tmp_path, size):
    def make():
        return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))

    original = make()
    qk.save(original, tmp_path, max_shard_size=size)
    before = files_of(tmp_path)
    model = qk.load(tmp_path, make(), mmap=True)
    with torch.no_grad():
        model[0].weight += 1
    assert files_of(tmp_path) == before
    qk.save(model, tmp_path, max_shard_size=size)
    for loaded in (model, qk.load(tmp_path, make())):
        assert torch.equal(loaded[0].weight, original[0].weight + 1)
        assert torch.equal(loaded[1].weight, original[1].weight)


def test_an_old_index_cannot_make_a_save_delete_other_files(tmp_path):
    folder = tmp_path / "folder"
    folder.mkdir()
    for victim in ("notes.txt", "../outside.safetensors"):
        (folder / victim).write_text("mine")
        index = json.dumps({"weight_map": {"w": victim}})
        (folder / "model.safetensors.index.json").write_text(index)
        qk.save(state(1), folder)
        assert (folder / victim).read_text() == "mine"


def test_files_get_the_mode_of_the_umask(tmp_path):
    previous = os.umask(0o027)
    try:
        qk.save(state(1), tmp_path, max_shard_size=SHARDED)
    finally:
        os.umask(previous)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o640}


def test_short_writes_are_continued(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "pwritev", lambda fd, buffers, at: os.pwrite(fd, buffers[0][:100], at))
    qk.save(state(1), tmp_path)
    assert value_of(qk.load_state_dict(tmp_path)) == 1
