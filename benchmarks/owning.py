"""Verified loads that own their memory, beside ``load_file`` and a copy, and mapped ones."""

import os

import safetensors.torch

import quantkeep as qk
from benchmarks.files import FILE, large, small, touch
from benchmarks.measure import medians, report


def compare(label, path, rounds, use):
    """Both read one file, from the page cache."""
    os.sync()
    owning = {
        "quantkeep": lambda: qk.load_state_dict(path),
        "safetensors": lambda: {k: v.clone() for k, v in safetensors.torch.load_file(path).items()},
    }
    report(f"{label}, owning load", medians(owning, rounds))
    mapping = {
        "quantkeep": lambda: use(qk.load_state_dict(path, mmap=True)),
        "safetensors": lambda: use(safetensors.torch.load_file(path)),
    }
    report(f"{label}, mapped load", medians(mapping, rounds))


def main(root, scale=1):
    rounds = 7 if scale == 1 else 3
    qk.save(large(scale), root / FILE)
    compare(f"{scale} GB", root / FILE, rounds, touch)
    qk.save(small(20_000 * scale), root / FILE)
    compare(f"{20_000 * scale:,} tensors", root / FILE, rounds, lambda state: state)
