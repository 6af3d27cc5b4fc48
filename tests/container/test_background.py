"""``save_async``: the state of the call, written while the caller goes on."""

import concurrent.futures
import errno
import gc
import inspect
import os
import threading
import weakref
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import quantkeep as qk
from quantkeep.writers import snapshot
from tests.container.test_saving import gpt2
from tests.support import files_of, run_python
from tests.support.crashes import in_child


@contextmanager
def held(source, path, **options):
    """Start a save that cannot commit before the block ends."""
    gate = threading.Event()
    pending = qk.save_async(source, path, progress=lambda *_: gate.wait(60), **options)
    del source
    try:
        yield SimpleNamespace(future=pending, release=gate.set)
    finally:
        gate.set()
        pending.result()


def full(done, total):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_it_takes_the_arguments_of_save():
    assert inspect.signature(qk.save_async).parameters == inspect.signature(qk.save).parameters


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "20KB"}, {"dequantize": True}])
def test_the_checkpoint_holds_the_state_at_the_time_of_the_call(options):
    model = qk.quantize(gpt2(1), "int8")
    odd = [torch.randn(5, 3).T, torch.randn(3, dtype=torch.cfloat).conj(), torch.randn(9 << 20)]
    extra = {} if "dequantize" in options else {"extra": {"losses": [1.0], "odd": odd}}
    qk.save(model, "expected", **options, **extra)
    with held(model, "run", **options, **extra) as save:
        assert isinstance(save.future, concurrent.futures.Future)
        for tensor in [*odd, model.transformer.wpe.weight.data]:
            tensor.add_(1)
        model.config.n_head = 1
        extra.get("extra", {}).get("losses", []).append(2.0)
        assert not save.future.done()
        assert not save.future.cancel()
    assert files_of("run") == files_of("expected")


def test_a_pending_save_needs_neither_the_model_nor_the_working_directory(monkeypatch):
    alive = weakref.ref((model := nn.Linear(4, 4)).weight)
    Path("elsewhere").mkdir()
    with held(model, "run"):
        del model
        gc.collect()
        assert alive() is None
        assert gc.isenabled()
        monkeypatch.chdir("elsewhere")
    assert qk.verify("../run").checksummed


def test_refusals_are_raised_at_the_call():
    Path("file").touch()
    Path("mine").mkdir()
    Path("mine/config.json").write_text('{"lr": 0.1}')
    for source, path, options, message in (
        ({"w": torch.ones(2, device="meta")}, "run", {}, "meta tensor"),
        ({}, "run", {"extra": {"odd": print}}, "without pickle"),
        ({}, "run", {"extra": {"odd": "\ud800"}}, "Unicode"),
        ({}, "run", {"dtype": torch.half}, "dequantize=True"),
        ({}, "run", {"reuse": True}, "Expected a path"),
        ({}, "file", {}, "is a file"),
        (gpt2(1), "mine", {}, r"config\.json"),
    ):
        with pytest.raises(qk.QuantkeepError, match=message):
            qk.save_async(source, path, **options)
    assert sorted(os.listdir()) == ["file", "mine"]


def test_a_tensor_that_changes_during_the_copy_is_refused(monkeypatch):
    weight, copy = torch.ones(4), snapshot.copy_bytes
    monkeypatch.setattr(snapshot, "copy_bytes", lambda *views: (copy(*views), weight.add_(1)))
    with pytest.raises(qk.UnsupportedError, match="changed while"):
        qk.save_async({"w": weight}, "run")


def test_a_failure_is_raised_by_result_and_leaves_the_old_checkpoint():
    qk.save({"old": torch.ones(2)}, "run")
    with pytest.raises(qk.StorageError, match="No space left"):
        qk.save_async({"new": torch.ones(2)}, "run", progress=full).result()
    assert list(qk.load_state_dict("run")) == ["old"]
    assert qk.save_async({"new": torch.ones(2)}, "run").result() is None


def test_the_folder_is_there_for_the_callers_own_files_whatever_the_thread_does():
    assert qk.save_async({"w": torch.ones(2)}, "runs/1", progress=full).exception()
    assert os.listdir("runs/1") == []
    Path("runs/1/notes.txt").touch()
    with pytest.raises(qk.StorageError, match="Not a directory"):
        qk.save_async({"w": torch.ones(2)}, "runs/1/notes.txt/below")


def test_a_failure_that_nobody_asks_for_is_logged_and_stops_the_next_call(caplog):
    state = {"w": torch.ones(2)}
    qk.save_async(state, "run", progress=full)
    qk.save(state, "rescued")
    assert "No space left" in caplog.text
    with pytest.raises(qk.StorageError, match="No space left"):
        qk.save_async(state, "run")
    qk.save_async(state, "run").result()


@pytest.mark.parametrize("later", [qk.save, qk.save_async])
@pytest.mark.parametrize("path", ["run", "memory://order/run"])
def test_saves_commit_in_the_order_of_the_calls(path, later):
    with (
        concurrent.futures.ThreadPoolExecutor(1) as pool,
        held({"step": torch.tensor(1)}, path) as first,
    ):
        second = pool.submit(later, {"step": torch.tensor(2)}, path)
        assert not concurrent.futures.wait([second], 0.1).done
        first.release()
        if pending := second.result():
            pending.result()
    assert qk.load_state_dict(path) == {"step": 2}


def test_a_callback_may_start_the_next_save_once_this_one_has_ended():
    def nested(*_):
        started.append(qk.save_async({"w": torch.ones(2)}, "next"))
        ended.set()

    started, ended = [], threading.Event()
    with pytest.raises(qk.UsageError, match="inside another"):
        qk.save_async({"w": torch.ones(2)}, "run", progress=nested).result()
    with held({"w": torch.ones(2)}, "run") as save:
        save.future.add_done_callback(nested)
    assert ended.wait(60)
    started[0].result()


def test_a_forked_child_does_not_wait_for_its_parents_save():
    with held({"w": torch.ones(2)}, "run"):
        assert in_child(lambda: qk.save_async({"w": torch.ones(2)}, "child").result()) == 0


AT_EXIT = """
import atexit, sys, threading, torch, quantkeep as qk
sys.stderr, state = sys.stdout, {"w": torch.ones(1 << 22)}

def fail(done, total):
    raise OSError(28, "No space left on device")

atexit.register(qk.save_async, state, "failed", progress=fail)
atexit.register(qk.save_async, state, "late")
qk.save_async(state, "pending", progress=lambda *_: threading.main_thread().join(0.1))
"""


def test_a_pending_save_finishes_at_exit_and_a_failure_there_is_shown():
    assert "No space left" in run_python("-c", AT_EXIT)
    assert qk.verify("pending").nbytes == qk.verify("late").nbytes == 4 << 22


def test_the_memory_is_reused_and_bounded_to_one_checkpoint():
    def block_after(count):
        qk.save_async({"w": torch.ones(count)}, "run", durable=False).result()
        (block,) = snapshot._kept
        assert 4 * count <= block.memory.nbytes <= 8 * count + 256
        return weakref.ref(block.memory)

    with torch.inference_mode():
        first = block_after(1 << 20)
    assert block_after((1 << 20) + 100)() is first()
    qk.save_async({"turned": torch.ones(1 << 10, 1 << 10).T}, "run").result()
    larger = block_after(1 << 22)
    assert first() is None
    block_after(1 << 10)
    assert larger() is None


def test_the_memory_is_pinned_once_and_unpinned_before_it_is_freed(monkeypatch):
    """A stand-in for CUDA's runtime records the calls."""
    calls = []
    runtime = SimpleNamespace(
        cudaHostRegister=lambda *given: calls.append(given[:2]), cudaHostUnregister=calls.append
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "check_error", lambda code: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(synchronize=list))
    monkeypatch.setattr(snapshot, "_PINNED_FOR", "cpu")
    for _ in range(2):
        qk.save_async({"w": torch.ones(30, 20).T}, "run").result()
    address, size = snapshot._kept[0].memory.data_ptr(), snapshot._kept[0].memory.nbytes
    snapshot._kept.clear()
    assert calls == [(address, size), address]


@pytest.mark.parametrize("size", [(256 << 10) + 7, (32 << 20) + 21])
def test_a_long_tensor_at_an_odd_address_is_copied_whole(size):
    codes = torch.randint(256, (size + 3,), dtype=torch.uint8)[3:]
    qk.save_async({"codes": codes}, "long.safetensors", durable=False).result()
    assert torch.equal(load_file("long.safetensors")["codes"], codes)
