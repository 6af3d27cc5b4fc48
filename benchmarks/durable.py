"""Five runs of a durable save, beside safetensors and the least time that the disk takes."""

import os
import shutil

from benchmarks.files import large, savers
from benchmarks.measure import MIB, fitting, make_room, medians, report
from quantkeep.container import system


def bare_writes(path, size):
    """Send one buffer over and over, with nothing to copy or hash."""
    buffer = memoryview(os.urandom(4 * MIB))
    with path.open("wb", buffering=0) as file:
        system.reserve(file.fileno(), size)
        for offset in range(0, size, len(buffer)):
            system.write_at(file.fileno(), [buffer], offset)
            system.start_writeback(file.fileno(), offset, len(buffer))
        os.fsync(file.fileno())


def main(root, scale=1):
    scale = fitting(scale, copies=1)
    state, ratios = large(scale), []
    size = sum(tensor.nbytes for tensor in state.values())
    contenders = savers(state, root, durable=True)
    del contenders["huggingface_hub"]
    contenders["bare writes"] = lambda: bare_writes(root / "bare writes" / "file", size)

    def clear(name):
        for folder in root.iterdir():
            shutil.rmtree(folder)
        make_room(root / name)

    for run in range(5 if scale == 1 else 1):
        times = medians(contenders, 3 if scale == 1 else 2, clear, warm_up=False)
        report(f"{scale} GB, durable save, run {run + 1}", times)
        ratios.append(times["safetensors"] / times["quantkeep"])
    print(f"Beside safetensors: {min(ratios):.2f}x to {max(ratios):.2f}x")
