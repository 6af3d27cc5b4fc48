"""Failures and rivals on an object store, at chosen steps. fsspec's own memory store stands in."""

import itertools
import socket
import threading
import traceback
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from fsspec.implementations.memory import MemoryFileSystem

import quantkeep as qk
from quantkeep.cli.main import main
from quantkeep.container import locks
from quantkeep.distributed import StorageWriter
from tests.container.test_saving import gpt2
from tests.support import fingerprint

STORE, URL = fsspec.filesystem("memory"), "memory://bucket/run"
SIZES = ["5GB", "150KB"]


@pytest.fixture(autouse=True)
def _empty_store():
    STORE.store.clear()


def contents(url=URL):
    found = {path.rpartition("/")[2]: STORE.cat_file(path) for path in STORE.ls(url, detail=False)}
    return {name: data for name, data in found.items() if name[0] != "."}


@contextmanager
def before_each_change(action):
    """Call ``action`` with the kind and the path of each request that changes the store."""

    def wrap(method, kind, at):
        def wrapper(store, *arguments, **options):
            if kind != "put" or "w" in options.get("mode", "".join(arguments[1:2])):
                action(kind, arguments[at])
            return method(store, *arguments, **options)

        return wrapper

    requests = [("_open", "put", 0), ("cp_file", "copy", 1), ("_rm", "delete", 0)]
    with pytest.MonkeyPatch.context() as patch:
        for name, *rest in requests:
            patch.setattr(MemoryFileSystem, name, wrap(getattr(MemoryFileSystem, name), *rest))
        yield


def require_one_of(*models):
    """The folder must be whole, with the config of its own weights."""
    assert qk.verify(URL).edited == ()
    assert fingerprint(qk.load(URL)) in list(map(fingerprint, models))


@pytest.mark.parametrize("new", SIZES)
@pytest.mark.parametrize("old", SIZES)
@pytest.mark.parametrize("lasting", [False, True])
def test_an_error_at_any_request_means_the_old_checkpoint(old, new, lasting, monkeypatch, recwarn):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.2)
    models = gpt2(1), gpt2(2)
    for step in itertools.count():
        STORE.store.clear()
        qk.save(models[0], URL, max_shard_size=old)
        requests = itertools.count()

        def fail(kind, path, step=step, requests=requests):
            if (number := next(requests)) == step or (lasting and number > step):
                raise PermissionError("Access denied")

        try:
            with before_each_change(fail):
                qk.save(models[1], URL, max_shard_size=new)
            expected = models[1]
        except qk.StorageError:
            expected = models[0]
        assert fingerprint(qk.load(URL)) == fingerprint(expected)
        if lasting:  # As after a kill: the next writer is not kept waiting for ever.
            qk.save(expected := models[0], URL)
        require_one_of(expected)
        if next(requests) <= step:
            break
    assert step > 8


@pytest.mark.parametrize("size", SIZES)
def test_a_bucket_that_denies_the_config_or_deletes(size):
    def deny(denied):
        def action(kind, path):
            if denied in (kind, path.rpartition("/")[2]):
                raise PermissionError("Access denied")

        return before_each_change(action)

    qk.save(gpt2(1), URL, max_shard_size="150KB")
    before = contents()
    with deny("config.json"), pytest.raises(qk.StorageError, match="Access denied"):
        qk.save(gpt2(2), URL, max_shard_size=size)
    assert contents() == before
    for number in (2, 1):
        with deny("delete"), pytest.warns(qk.QuantkeepWarning, match="was saved, but"):
            qk.save(gpt2(number), URL, max_shard_size=size)
        require_one_of(gpt2(number))


@pytest.mark.parametrize("sizes", [SIZES, SIZES[::-1]])
def test_a_second_writer_at_any_step_of_the_first_leaves_one_whole_checkpoint(sizes):
    models = [gpt2(number) for number in (1, 2, 4)]
    for step in itertools.count():
        qk.save(models[0], URL, max_shard_size="150KB")
        options = {"max_shard_size": sizes[1]}
        rival = threading.Thread(target=qk.save, args=(models[2], URL), kwargs=options)
        requests = itertools.count()

        def intrude(kind, path, step=step, requests=requests, rival=rival):
            if threading.current_thread() is threading.main_thread() and next(requests) == step:
                rival.start()
                rival.join(0.15)

        with before_each_change(intrude):
            qk.save(models[1], URL, max_shard_size=sizes[0])
        if rival.ident is None:
            break
        rival.join()
        require_one_of(*models[1:])
        assert {name for name in contents() if name.endswith("tensors")} == {*qk.inspect(URL).files}
    assert step > 5


@pytest.mark.parametrize("sealed", [True, False])
def test_a_reader_gets_one_save_or_an_error(sealed, monkeypatch):
    def save(value):
        state = {key: torch.full((1 << 21,), float(value)) for key in "ab"}
        if sealed:
            qk.save(state, f"{URL}/model.safetensors")
        else:
            STORE.pipe_file(f"{URL}/model.safetensors", safetensors.torch.save(state))

    def cat_file(store, path, start=None, end=None, original=MemoryFileSystem.cat_file):
        if start and start > 1 << 23:
            monkeypatch.undo()
            save(2)
        return original(store, path, start, end)

    save(1)
    monkeypatch.setattr(MemoryFileSystem, "cat_file", cat_file)
    with pytest.raises(qk.StorageError, match="has changed"):
        qk.load_state_dict(URL, verify=False)


def test_skipping_the_checksums_takes_no_more_requests(monkeypatch):
    qk.save({str(at): torch.ones(4) for at in range(200)}, URL)
    requests, original = [], MemoryFileSystem.cat_file
    monkeypatch.setattr(
        MemoryFileSystem, "cat_file", lambda *a, **k: requests.append(a) or original(*a, **k)
    )
    assert len(qk.load_state_dict(URL, verify=False)) == 200
    assert len(requests) == 1


def test_dcps_plan_caching():
    class Planner(dcp.DefaultSavePlanner):
        """The cache goes by the class's name."""

    for step, url in enumerate([URL, URL, f"{URL}2", "local", "local"]):
        options = {"planner": Planner(enable_plan_caching=True), "no_dist": True}
        dcp.save({"w": torch.full((2,), step)}, storage_writer=StorageWriter(url), **options)
        assert qk.load_state_dict(url)["w"].tolist() == [step, step]


def test_a_driver_that_publishes_on_close_never_shows_half_a_file():
    def interrupt(done, total):
        raise KeyboardInterrupt

    qk.save({"old": torch.ones(2)}, URL)
    with pytest.raises(KeyboardInterrupt):
        qk.save({"new": torch.ones(1 << 22)}, URL, progress=interrupt)
    assert list(qk.load_state_dict(URL)) == ["old"]


def test_a_chained_url_is_not_taken_for_a_local_path(tmp_path):
    with pytest.raises(qk.UsageError, match="store's own URL"):
        qk.save({"w": torch.ones(2)}, f"simplecache::{URL}")
    assert not [*tmp_path.iterdir()]


def closed_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.parametrize(
    "url",
    [
        "ftp://alice:hunter2@127.0.0.1:{}/run",
        "sftp://alice:hun@ter2@127.0.0.1:{}/run",
        "nonsense://alice:hun/ter2@127.0.0.1:{}/run",
        "http://hunter2@127.0.0.1:{}/model.safetensors",
        "http://127.0.0.1:{}/model.safetensors?Expires=1&Signature=hun/ter2",
    ],
)
def test_a_store_out_of_reach_is_an_error_that_shows_no_secret(url):
    url = url.format(closed_port())
    qk.save({"w": torch.ones(2)}, "local")
    for call in (
        lambda: qk.inspect(url),
        lambda: qk.load_state_dict(url),
        lambda: qk.diff(url, "local"),
        lambda: qk.convert(url, "out", to="float"),
        lambda: qk.convert("local", url, to="float"),
        lambda: qk.save({}, url),
    ):
        with pytest.raises(qk.QuantkeepError) as caught:
            call()
        assert "ter2" not in "".join(traceback.format_exception(caught.value))
        assert isinstance(caught.value, qk.StorageError) or not url.startswith("ftp")


class Ranges(SimpleHTTPRequestHandler):
    def do_GET(self):
        with open(self.translate_path(self.path), "rb") as file:
            data = file.read()
        if wanted := self.headers.get("Range"):
            start, end = map(int, wanted.removeprefix("bytes=").split("-"))
            data = data[start : end + 1]
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


def test_reports_on_a_signed_url_show_no_signature(capsys):
    qk.save({"w": torch.ones(2)}, "a.safetensors")
    with ThreadingHTTPServer(("127.0.0.1", 0), Ranges) as server:
        threading.Thread(target=server.serve_forever).start()
        url = f"http://127.0.0.1:{server.server_port}/a.safetensors?Signature=hunter2"
        try:
            for call in ("verify {}", "inspect {}", "inspect {} --json", "diff {0} {0} --json"):
                assert main(call.format(url).split()) == 0
        finally:
            server.shutdown()
    printed = capsys.readouterr()
    assert "a.safetensors" in printed.out
    assert "hunter2" not in printed.out + printed.err
