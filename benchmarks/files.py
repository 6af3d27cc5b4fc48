"""Saving and loading state dicts, beside safetensors and huggingface_hub."""

import os
from pathlib import Path

import huggingface_hub
import safetensors.torch
import torch

import quantkeep as qk
from benchmarks.measure import cost, evict, in_new_process, make_room, medians, report

FILE = "model.safetensors"


def large(gigabytes):
    """Matrices of 16 MiB."""
    weight = torch.randn(2048, 4096).bfloat16()
    return {f"layers.{at}.weight": weight + at for at in range(round(60 * gigabytes))}


def small(count=20_000):
    return {f"layers.{at}.weight": torch.randn(16, 64) for at in range(count)}


def touch(state):
    """Read every byte."""
    return [tensor.view(torch.int64).sum() for tensor in state.values()]


def savers(state, root, durable):
    def synced(folder):
        for path in [*folder.iterdir(), folder] if durable else []:
            fd = os.open(path, os.O_RDONLY)
            os.fsync(fd)
            os.close(fd)

    def with_safetensors():
        safetensors.torch.save_file(state, root / "safetensors" / FILE)
        synced(root / "safetensors")

    def with_hub():
        huggingface_hub.save_torch_state_dict(state, root / "huggingface_hub")
        synced(root / "huggingface_hub")

    return {
        "quantkeep": lambda: qk.save(state, root / "quantkeep", durable=durable),
        "safetensors": with_safetensors,
        "huggingface_hub": with_hub,
    }


def compare(label, state, root, use):
    for durable in (True, False):
        times = medians(savers(state, root, durable), before=lambda name: make_room(root / name))
        report(f"{label}, save with durable={durable}", times)
    loaders = {
        "quantkeep": lambda: qk.load_state_dict(root / "quantkeep", mmap=True),
        "safetensors": lambda: safetensors.torch.load_file(root / "safetensors" / FILE),
        "huggingface_hub": lambda: huggingface_hub.load_state_dict_from_file(
            root / "huggingface_hub" / FILE
        ),
    }
    # The peers map their files, so to own their memory they must copy each tensor.
    owning = {
        name: lambda load=load: {key: tensor.clone() for key, tensor in load().items()}
        for name, load in loaders.items()
    } | {"quantkeep": lambda: qk.load_state_dict(root / "quantkeep")}
    mapping = {name: lambda load=load: use(load()) for name, load in loaders.items()}
    os.sync()
    for kind, timed in (("load", owning), ("mapped load", mapping)):
        report(f"{label}, warm {kind}", medians(timed))
        report(f"{label}, cold {kind}", medians(timed, before=lambda name: evict(root / name)))


def save_cost(folder, gigabytes, transposed):
    state = large(gigabytes)
    if transposed:
        state = {key: tensor.t() for key, tensor in state.items()}
    save = qk.save
    return cost(lambda: save(state, Path(folder) / "memory", durable=False))


def main(root):
    compare("1 GB", large(1), root, touch)
    compare("20,000 tensors", small(), root, lambda state: state)
    for gigabytes, transposed in ((0.4, False), (4, False), (4, True)):
        used = in_new_process(save_cost, str(root), gigabytes, transposed)
        kind = "transposed" if transposed else "contiguous"
        print(f"{gigabytes} GB {kind}, save with durable=False: {used}")
