"""The core, with nothing but calls that every system has. On Linux, the others are taken away."""

import os
import sys
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import quantkeep as qk
from quantkeep.container import system
from tests.support import files_of

LINUX_CALLS = ("sched_getaffinity", "pwritev")
POSIX_CALLS = ("preadv", "sysconf", "fchown")


@pytest.fixture(params=["as it is", "like macOS", "like Windows"])
def other_system(request, monkeypatch):
    qk.save(state(), "native", max_shard_size=2048)
    libc = system._libc
    if request.param != "as it is":
        monkeypatch.setattr(system, "LINUX", False)
        has = ("mmap", "munmap") if request.param == "like macOS" else ()
        monkeypatch.setattr(
            system, "_libc", lambda name, *a, **k: libc(name, *a, **k) if name in has else None
        )
        for name in LINUX_CALLS + POSIX_CALLS * (not has):
            monkeypatch.delattr(os, name, raising=False)
        monkeypatch.setattr(system, "POSIX", system.POSIX and bool(has))


def state():
    torch.manual_seed(0)
    return {"small": torch.ones(256), "big": torch.randn(3 << 20), "empty": torch.empty(0)}


@pytest.mark.usefixtures("other_system")
class TestOnEachSystem:
    def test_the_portable_calls_write_and_read_the_same_bytes(self):
        qk.save(state(), "portable", max_shard_size=2048)
        assert files_of("portable") == files_of("native")
        for mmap in (False, True):
            assert torch.equal(qk.load_state_dict("portable", mmap=mmap)["big"], state()["big"])

    def test_a_save_over_the_checkpoint_that_was_loaded(self):
        qk.save(model := nn.Linear(64, 64), "run")
        for size in ("5GB", 100, "5GB"):
            qk.save(qk.load("run", nn.Linear(64, 64)), "run", max_shard_size=size)
        assert os.listdir("run") == ["model.safetensors"]
        assert safetensors.torch.load_file("run/model.safetensors")["weight"].equal(model.weight)

    def test_what_is_fetched_later_is_seen_through_an_earlier_mapping(self):
        qk.save(state(), "memory://systems/run")
        assert qk.load_state_dict("memory://systems/run", verify=False)["big"].equal(state()["big"])
        qk.convert("memory://systems/run", "floats", to="float")
        assert qk.diff("floats", "native").equal

    def test_a_save_in_the_background_that_reuses_the_last(self):
        qk.save_async(state(), "run", max_shard_size=2048, reuse="native").result()
        assert qk.diff("run", "native").equal
        assert max(path.stat().st_nlink for path in Path("run").iterdir()) == 1 + system.POSIX

    def test_writers_take_turns(self):
        threads = [threading.Thread(target=qk.save, args=(state(), "run")) for _ in range(3)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        assert qk.diff("run", "native").equal


def test_macos_is_told_to_flush_the_drive_for_every_file_and_the_folder(monkeypatch):
    flushed = set()
    fake = type(sys)("fcntl")
    fake.F_FULLFSYNC, fake.fcntl = 51, lambda fd, command: flushed.add(os.fstat(fd).st_ino)
    tensors = state()
    with monkeypatch.context() as patch:
        patch.setattr(system, "sys", type("System", (), {"platform": "darwin"}))
        patch.setitem(sys.modules, "fcntl", fake)
        qk.save(tensors, "run", max_shard_size=2048)
    synced = [*Path("run").iterdir(), *[Path("run")] * (os.name == "posix")]
    assert {path.stat().st_ino for path in synced} <= flushed
