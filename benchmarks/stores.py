"""Saves and loads through a loopback S3 that delays each request by 30 ms. Needs Linux.

The peers are an earlier release, taken from the git history, and safetensors with s3fs, whose own
transfers of a whole file are concurrent too. Bare requests drop what they get, to show the link.
"""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import fsspec
import safetensors.torch

import quantkeep as qk
from benchmarks.files import FILE, large
from benchmarks.measure import MIB, fitting, in_new_process, make_room, report
from tests.support.s3 import environment_for

CONTENDERS = ("quantkeep", "safetensors")
SERIAL = "7293e64"
"""The release that sent one part at a time, and read four ranges."""


def timed(name, folder, gigabytes):
    """Time a save and a load, after a small one of each has made the connections."""
    store = fsspec.filesystem("s3", config_kwargs={"max_pool_connections": 32})
    local, path = f"{folder}/{FILE}", f"s3://bucket/{name}/{FILE}"

    def put(state):
        safetensors.torch.save_file(state, local)
        store.put_file(local, path)

    def get():
        store.get_file(path, local)
        return {key: tensor.clone() for key, tensor in safetensors.torch.load_file(local).items()}

    def bare_requests():
        starts = range(0, store.size(path), 8 * MIB)
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(lambda at: len(store.cat_file(path, start=at, end=at + 8 * MIB)), starts))

    def seconds(work, *arguments):
        make_room(Path(folder, "room"))
        start = time.perf_counter()
        work(*arguments)
        return time.perf_counter() - start

    save, load = partial(qk.save, path=path), partial(qk.load_state_dict, path)
    if name == "safetensors":
        save, load = put, get
    for size in (0.02, gigabytes):
        times = {"save": seconds(save, large(size)), "load": seconds(load)}
    if name == "quantkeep":
        times["bare"] = seconds(bare_requests)
    return times


def compare(root, scale):
    found = {name: in_new_process(timed, name, str(root), scale) for name in CONTENDERS}
    if scale <= 1:  # It takes minutes at ten times that.
        files = subprocess.run(
            ["git", "archive", SERIAL, "src"], check=True, stdout=subprocess.PIPE
        )
        subprocess.run(["tar", "-x", "-C", root], check=True, input=files.stdout)
        with mock.patch.dict(os.environ, PYTHONPATH=str(root / "src")):
            found[f"quantkeep at {SERIAL}"] = in_new_process(timed, SERIAL, str(root), scale)
    report(f"{scale} GB, save to S3", {name: times["save"] for name, times in found.items()})
    loads = {name: times["load"] for name, times in found.items()}
    report(f"{scale} GB, load from S3", loads | {"bare requests": found["quantkeep"]["bare"]})


def main(root, scale=1):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "benchmarks.slow_s3", str(listener.fileno()), root]
        server = subprocess.Popen(command, pass_fds=[listener.fileno()])
        environment = environment_for(listener.getsockname()[1])
    try:
        with mock.patch.dict(os.environ, environment):
            compare(root, fitting(scale, copies=2))
    finally:
        server.kill()
        server.wait()
