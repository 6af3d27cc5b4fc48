"""URLs wherever a path is taken, against a real S3 server."""

import asyncio
import re
import socket
import threading
from collections import Counter, defaultdict
from contextlib import suppress

import fsspec
import pytest
import s3fs
import torch
import transformers
from aiobotocore.client import AioBaseClient

import quantkeep as qk
from quantkeep.cli.main import main
from quantkeep.container import files, remote, sharding
from tests.formats.gptq_support import FIXTURES
from tests.support import ROOT, files_of, fingerprint, run_python, torchrun
from tests.support.architectures import LLAMA
from tests.support.s3 import Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (server := Server(tmp_path_factory.mktemp("s3"))).start()
    yield server
    server.kill()


class Relay:
    """Stands between the clients and the server, to count what comes back and to fail as one."""

    def __init__(self, port):
        self.port, self.received, self.allowed, self._sockets = port, 0, float("inf"), []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                store = socket.create_connection(("127.0.0.1", self.port))
                self._sockets += [client, store]
                for ends in ((client, store, False), (store, client, True)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, target, inward):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self.received += len(data) * inward
                self.allowed -= len(data) * (not inward)
                if self.allowed < 0:
                    return self.close()
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)
        return None

    def close(self):
        for each in [self._listener, *self._sockets]:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()


@pytest.fixture
def connect(server, monkeypatch):
    """Point this process and those that it starts at the server, or at a relay before it."""
    relays = []

    def connect(relayed):
        relays.extend([Relay(server.ports[0])] * relayed)
        url = {"AWS_ENDPOINT_URL": relays[-1].url} if relayed else {}
        for name, value in (server.environment | url).items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        return relays[-1] if relayed else fsspec.filesystem("s3", use_listings_cache=False)

    yield connect
    for relay in relays:
        relay.close()


@pytest.fixture
def url(connect, request):
    connect(relayed=False)
    return "s3://bucket/" + re.sub(r"\W", "-", request.node.name)


def names_at(url):
    return {name.rpartition("/")[2] for name in fsspec.filesystem("s3").ls(url, refresh=True)}


def test_each_save_replaces_the_last(url):
    for seed, size in enumerate(["5GB", "100KB", "100KB", "5GB"]):
        model = qk.quantize(LLAMA.build(seed), "int4")
        qk.save(model, url, max_shard_size=size, extra={"seed": seed})
        assert fingerprint(qk.load(url)) == fingerprint(model)
        assert qk.load_extra(url) == {"seed": seed}
        assert {name for name in names_at(url) if name.endswith("tensors")} == {
            *qk.inspect(url).files
        }
    qk.save(model, "local", extra={"seed": seed})
    fsspec.filesystem("s3").get(f"{url}/", "fetched", recursive=True)
    assert files_of("fetched") == files_of("local")


def test_one_large_file(url):
    state = {"weight": torch.randn(3000, 3000), "turned": torch.randn(3, 5).T}
    qk.save(state, f"{url}/state.safetensors")
    torch.testing.assert_close(
        qk.load_state_dict(f"{url}/state.safetensors"), state, rtol=0, atol=0
    )


@pytest.mark.usefixtures("integration")
def test_every_command_and_from_pretrained(url):
    fsspec.filesystem("s3").put(str(FIXTURES / "gptq/llama"), f"{url}/gptq", recursive=True)
    fsspec.filesystem("s3").pipe(f"{url}/gptq/tokenizer.json", b"{}")
    fsspec.filesystem("s3").put(str(FIXTURES / "gguf/k_quants.gguf"), f"{url}/k.gguf")
    for call in (
        "convert {0}/gptq {0}/served --to compressed-tensors",
        "dequantize {0}/served {0}/floats",
        "quantize {0}/floats {0}/packed --scheme int8",
        "verify {0}/packed",
        "inspect {0}/served",
        f"diff {{0}}/floats {FIXTURES}/gptq/llama",
        f"diff {{0}}/k.gguf {FIXTURES}/gguf/k_quants.gguf",
    ):
        assert main(call.format(url).split()) == 0
    assert "tokenizer.json" in names_at(f"{url}/packed")
    assert main(["dequantize", f"{url}/packed", f"{url}/packed/"]) == 2
    model = transformers.LlamaForCausalLM.from_pretrained(f"{url}/packed")
    model.save_pretrained(f"{url}/again")
    assert qk.diff(f"{url}/packed", f"{url}/again").equal


def test_only_what_is_needed_is_fetched(url, connect):
    qk.save({"weight": torch.zeros(1 << 20)}, url, extra={"step": torch.ones(1)})
    relay = connect(relayed=True)
    assert qk.inspect(url).nbytes == 4 << 20
    assert qk.load_extra(url) == {"step": 1}
    assert relay.received < 100_000


def test_damage_and_absence_are_named(url):
    with pytest.raises(qk.CheckpointNotFoundError, match=url):
        qk.load_state_dict(url)
    qk.save({"weight": torch.zeros(64)}, url)
    store, file = fsspec.filesystem("s3"), f"{url}/model.safetensors"
    store.pipe(file, store.cat(file)[:-1] + b"!")
    with pytest.raises(qk.CorruptCheckpointError, match="'weight' in s3://"):
        qk.load_state_dict(url)
    with pytest.raises(qk.UsageError, match="protocol"):
        qk.inspect("s4://bucket/model")


@pytest.mark.parametrize("size", ["5GB", "1MB"])
def test_an_interrupted_save_leaves_the_old_checkpoint(url, size):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    qk.save({"old": torch.ones(2)}, url)
    with pytest.raises(KeyboardInterrupt):
        qk.save(
            {k: torch.ones(3 << 20) for k in "abc"}, url, max_shard_size=size, progress=interrupt
        )
    assert list(qk.load_state_dict(url)) == ["old"]
    assert names_at(url) == {"model.safetensors"}


def train(url, steps):
    return torchrun(2, ROOT / "examples" / "fsdp.py", url, "--steps", steps)


def test_fsdp_training_resumes_exactly_though_the_store_fails_during_a_save(url, connect):
    straight = train(f"{url}/straight", 6)
    assert straight.returncode == 0, straight.stderr[-3000:]
    first = train(f"{url}/stopped", 3)

    connect(relayed=True).allowed = 150_000
    failed = train(f"{url}/stopped", 5)
    assert "step 4" in failed.stdout
    assert "quantkeep.errors.StorageError" in failed.stderr

    connect(relayed=False)
    assert first.stdout + train(f"{url}/stopped", 6).stdout == straight.stdout
    assert qk.diff(f"{url}/straight", f"{url}/stopped").equal


def test_brackets_in_a_url_are_no_pattern(url):
    def state(value):
        return {key: torch.tensor([value]) for key in "ab"}

    qk.save(state(1), f"{url}/run1")
    for name in ("run[1]", "layers=[2,4]"):
        for value, size in ((2, "5GB"), (3, 8), (4, 8)):
            qk.save(state(value), f"{url}/{name}", max_shard_size=size)
            assert qk.load_state_dict(f"{url}/{name}") == state(value)
        assert len(names_at(f"{url}/{name}")) == 3
    assert qk.load_state_dict(f"{url}/run1") == state(1)


def test_a_stores_other_name_for_the_source_is_refused(url):
    qk.save(qk.quantize(LLAMA.build(), "int8"), url)
    with pytest.raises(qk.UsageError, match="where the source is"):
        qk.convert(url, url.replace("s3:", "s3a:"), to="float")
    assert any(layer.quantized for layer in qk.inspect(url).layers)
    qk.save(qk.quantize(LLAMA.build(), "int8"), f"{url}-twin")
    qk.convert(url, f"{url}-twin", to="quantkeep")


@pytest.fixture
def requests(monkeypatch):
    """For each call to S3, its part's number and the size of its body."""
    made, call = [], AioBaseClient._make_api_call

    async def record(client, method, options):
        made.append((options.get("PartNumber"), len(options.get("Body", b""))))
        return await call(client, method, options)

    monkeypatch.setattr(AioBaseClient, "_make_api_call", record)
    return made


def test_all_parts_but_the_last_have_one_size(url, requests):
    qk.save({str(at): torch.zeros(1_700_001 + at) for at in range(6)}, f"{url}/a.safetensors")
    sizes = {number: size for number, size in requests if number}
    assert len(sizes) == 3
    assert sizes[1] == sizes[2]


@pytest.mark.parametrize("size", [1, 160 * 10**9, 200 * 10**9, 5 << 40])
def test_parts_grow_with_the_file(size):
    assert 5 << 20 <= remote.part_size(size) <= 5 << 30
    assert size <= 10_000 * remote.part_size(size)


def test_many_requests_are_in_flight(url, monkeypatch):
    """Each request is held until twelve are there, which is more than a client's own limit."""
    monkeypatch.setattr(remote, "_PART_BYTES", 5 << 20)
    monkeypatch.setattr(files, "_RANGE_BYTES", 1 << 20)
    call, gates, waiting = AioBaseClient._make_api_call, defaultdict(asyncio.Event), Counter()

    async def gather(client, method, options):
        is_past_the_header = not options.get("Range", "bytes=0-").startswith("bytes=0-")
        if method == "UploadPart" or is_past_the_header:
            waiting[method] += 1
            if waiting[method] == 12:
                gates[method].set()
            try:
                await asyncio.wait_for(gates[method].wait(), 30)
            except TimeoutError:  # The driver would try again.
                raise PermissionError(f"Too few calls of {method} came") from None
        return await call(client, method, options)

    monkeypatch.setattr(AioBaseClient, "_make_api_call", gather)
    state, path = {"weight": torch.arange(16 << 20, dtype=torch.int32)}, f"{url}/a.safetensors"
    qk.save(state, path)
    assert qk.load_state_dict(path)["weight"].equal(state["weight"])
    assert min(waiting["UploadPart"], waiting["GetObject"]) >= 12
    assert remote.from_url(url).fs.s3.meta.config.max_pool_connections >= 12


def test_a_header_may_be_longer_than_a_part(url, monkeypatch):
    monkeypatch.setattr(remote, "_PART_BYTES", 5 << 20)
    state = {key * 3_000_000: torch.randn(1 << 20) for key in "ab"}
    state["c"] = torch.randn(1 << 10)
    monkeypatch.setattr(sharding, "_PLAIN_CHARS", 1 << 30)
    for path in (f"{url}/a.safetensors", "a.safetensors"):
        qk.save(state, path)
    assert fsspec.filesystem("s3").cat_file(f"{url}/a.safetensors") == files_of(".")[path]


def test_a_failed_part_leaves_the_old_checkpoint_and_no_upload(url, monkeypatch):
    call, methods = AioBaseClient._make_api_call, []

    async def fail(client, method, options):
        methods.append(method)
        if options.get("PartNumber") == 2:
            raise PermissionError("Access Denied")
        return await call(client, method, options)

    qk.save({"old": torch.ones(2)}, url)
    monkeypatch.setattr(AioBaseClient, "_make_api_call", fail)
    with pytest.raises(qk.StorageError, match="Access Denied"):
        qk.save({"new": torch.ones(5 << 20)}, url)
    assert "AbortMultipartUpload" in methods
    assert list(qk.load_state_dict(url)) == ["old"]


def test_the_store_itself_copies_what_is_reused(url, requests):
    state = {"frozen": torch.randn(1 << 20), "trained": torch.zeros(8)}
    for step, (old, new) in enumerate(["aa", "ab", "bc", "cc"]):
        state["trained"] += 1
        requests.clear()
        qk.save_async(state, f"{url}/{new}", reuse=f"{url}/{old}").result()
        assert (sum(size for _, size in requests) < 10_000) == (step > 1)
    fsspec.filesystem("s3").rm(f"{url}/b", recursive=True)
    torch.testing.assert_close(qk.load_state_dict(f"{url}/c"), state, rtol=0, atol=0)


PENDING_AT_EXIT = """
import sys, threading, torch, quantkeep as qk
def linger(done, total):
    threading.main_thread().join(0.5)
qk.save_async({"w": torch.ones(5 << 20)}, sys.argv[1], progress=linger)
"""


def test_a_pending_upload_finishes_at_exit(url, server):
    """A host's name is looked up in a thread pool, and Python closes those as it exits."""
    run_python(
        "-c",
        PENDING_AT_EXIT,
        url,
        AWS_ENDPOINT_URL=f"http://localhost:{server.ports[0]}",
        no_proxy="localhost",
        NO_PROXY="localhost",
    )
    assert qk.load_state_dict(url)["w"].sum() == 5 << 20


def test_a_bucket_that_denies_access_is_a_storage_error(url, server, monkeypatch):
    def deny(*arguments, **options):
        raise PermissionError("Access Denied")

    qk.save({"w": torch.ones(2)}, url)
    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", deny)
    with pytest.raises(qk.StorageError, match="Access Denied"):
        qk.convert(url, "out", to="float")


def test_the_server_dies_during_a_save(url, server, monkeypatch):
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    qk.save({"old": torch.ones(2)}, url)
    # Moto keeps objects in memory, so it can only be put out of reach, as the test above does.
    durable, state = bool(server.weed), {name: torch.ones(1 << 18) for name in "abc"}

    def die(done, total):
        if done > total / 2:
            server.kill()

    with pytest.raises(qk.StorageError, match="Could not save s3://"):
        qk.save(state, url, max_shard_size="1MB", progress=die)
    with pytest.raises(qk.StorageError, match="Could not read s3://"):
        qk.load_state_dict(url)
    server.start()
    if durable:
        assert list(qk.load_state_dict(url)) == ["old"]
