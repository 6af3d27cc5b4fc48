"""Interleaved timing and peak memory. Memory figures need Linux."""

import gc
import json
import mmap
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

MIB = 1 << 20


def medians(contenders, rounds=7, before=lambda name: None, warm_up=True):
    """Time the contenders in turn, starting each round with another, after one warm-up round."""
    names = list(contenders)
    times = {name: [] for name in names}
    for number in range(rounds + warm_up):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            before(name)
            gc.collect()
            start = time.perf_counter()
            result = contenders[name]()
            times[name].append(time.perf_counter() - start)
            del result
    return {name: statistics.median(found[warm_up:]) for name, found in times.items()}


@contextmanager
def imports_frozen():
    """A collection that walks all the libraries takes far longer than a short contender."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def report(title, times):
    """Print each peer's time as a multiple of ours, so that above 1 quantkeep is faster."""
    ours = times["quantkeep"]
    peers = (f"{n} {t:.3f} s ({t / ours:.2f}x)" for n, t in times.items() if n != "quantkeep")
    print(f"{title}: quantkeep {ours:.3f} s; {'; '.join(peers)}", flush=True)


def make_room(folder):
    """Empty a folder, flush the disk, and touch the free memory that the page cache will take.

    A virtual machine may hand free memory back to its host. Whoever touches it next then takes up
    to ten times as long, which would hide any difference between the contenders.
    """
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.sync()
    with mmap.mmap(-1, 2048 * MIB, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(len(memory) // mmap.PAGESIZE)


def fitting(gigabytes, copies):
    """Return the size, or less if memory cannot hold so many copies. Titles show the result."""
    free = int(re.search(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())[1]) << 10
    return min(gigabytes, max(1, int((free / 1e9 - 2) / copies)))


def evict(folder):
    """Drop a folder's files from the page cache."""
    for path in Path(folder).rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _status(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def cost(function):
    """Return a call's time, and how far resident memory, mapped pages included, rises during it."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before, start = _status("VmRSS"), time.perf_counter()
    function()
    return f"{time.perf_counter() - start:.2f} s, {(_status('VmHWM') - before) / MIB:.0f} MiB"


def in_new_process(function, *arguments):
    """Call a function of this package where no freed memory can hide what it allocates."""
    name = function.__name__
    code = f"import json; from {function.__module__} import {name}; "
    code += f"print(json.dumps({name}(*{arguments!r})))"
    output = subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output.splitlines()[-1])
