"""Saves with ``reuse`` of a state of which 1% changes, beside durable safetensors saves."""

import itertools
import os
import re
import shutil
from pathlib import Path

import torch

import quantkeep as qk
from benchmarks.files import large, savers
from benchmarks.measure import fitting, make_room, medians, report


def bytes_written():
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


def main(root, scale=1):
    scale = fitting(scale, copies=2)
    state = large(0.99 * scale)
    trained = {f"lora.{at}": torch.randn(16, 2600) for at in range(60 * scale)}
    state |= trained
    steps, written = itertools.count(), []

    def save():
        step, before = next(steps), bytes_written()
        qk.save(state, root / str(step), reuse=root / str(step - 1) if step else None)
        written.append(bytes_written() - before)

    def train(name):
        shutil.rmtree(root / str(len(written) - 2), ignore_errors=True)
        shutil.rmtree(root / "safetensors", ignore_errors=True)
        make_room(root / name) if name == "safetensors" else os.sync()
        for tensor in trained.values():
            tensor.add_(1)

    for _ in range(2):
        train("")
        save()
    contenders = {"quantkeep": save, "safetensors": savers(state, root, True)["safetensors"]}
    times = medians(contenders, 5 if scale == 1 else 3, train, warm_up=False)
    report(f"{scale} GB, from the third save on", times)
    changed = sum(tensor.nbytes for tensor in trained.values())
    print(f"Changed {changed / 1e6:.1f} MB; wrote {max(written[2:]) / changed:.3f} times that")
