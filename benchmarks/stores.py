"""Saves and loads through a loopback S3 that delays each request by 30 ms. Needs Linux.

The peer is safetensors with s3fs, whose own transfers of a whole file are concurrent too.
"""

import fcntl
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import fsspec
import safetensors.torch

import quantkeep as qk
from benchmarks.files import FILE, large
from benchmarks.measure import MIB, medians, report
from tests.support.s3 import Server

DELAY = 0.03
METHODS = (b"GET /", b"PUT /", b"HEAD ", b"POST ", b"DELET")


def pump(source, target, delays):
    """Bytes pass through the kernel alone, so that the relay takes little from the two ends."""
    out, into = os.pipe()
    fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, MIB)
    with suppress(OSError):
        while opening := source.recv(5, socket.MSG_PEEK):
            if delays and opening in METHODS:
                time.sleep(DELAY)
            count = os.splice(source.fileno(), into, MIB)
            while count:
                count -= os.splice(out, target.fileno(), count)
        target.shutdown(socket.SHUT_WR)
    os.close(out)
    os.close(into)


def relay(listener, port):
    while True:
        client, store = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for ends in ((client, store, True), (store, client, False)):
            ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=pump, args=ends, daemon=True).start()


def compare(root, scale):
    store, state, local = fsspec.filesystem("s3"), large(scale), root / FILE

    def put():
        safetensors.torch.save_file(state, local)
        store.put_file(str(local), f"bucket/peer/{FILE}")

    def get():
        store.get_file(f"bucket/peer/{FILE}", str(local))
        return {key: tensor.clone() for key, tensor in safetensors.torch.load_file(local).items()}

    def ours():
        qk.save(state, "s3://bucket/ours")

    # The link is what a client gets that only drops the bytes, with as many requests in flight.
    def link():
        path = f"bucket/peer/{FILE}"
        starts = range(0, store.size(path), 8 * MIB)
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(lambda at: len(wide.cat_file(path, start=at, end=at + 8 * MIB)), starts))

    wide = fsspec.filesystem("s3", config_kwargs={"max_pool_connections": 32})
    rounds = 3 if scale == 1 else 1
    savers = {"quantkeep": ours, "safetensors and s3fs": put}
    report(f"{scale} GB, save to S3", medians(savers, 1, lambda name: os.sync()))
    state.clear()
    loaders = {"quantkeep": lambda: qk.load_state_dict("s3://bucket/ours")}
    loaders |= {"safetensors and s3fs": get, "bare requests": link}
    report(f"{scale} GB, load from S3", medians(loaders, rounds, lambda name: os.sync()))


def main(root, scale=1):
    (server := Server(root)).start()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", __name__, str(listener.fileno()), str(server.ports[0])]
        delayer = subprocess.Popen(command, pass_fds=[listener.fileno()])
        os.environ.update(server.environment)
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        compare(root, scale)
    finally:
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        delayer.kill()
        server.kill()


if __name__ == "__main__":
    relay(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
