"""How long a training loop stands still for a checkpoint, beside DCP's ``async_save``."""

import shutil
import statistics
import time
import warnings
from pathlib import Path

import torch.distributed.checkpoint as dcp

import quantkeep as qk
from benchmarks.files import large
from benchmarks.measure import fitting, in_new_process, report

SAVERS = {
    "quantkeep": qk.save_async,
    "DCP": lambda state, folder: dcp.async_save(state, checkpoint_id=folder, no_dist=True),
}


def stalls(name, folder, gigabytes):
    """Each write ends before the next call, as where checkpoints are minutes apart."""
    warnings.simplefilter("ignore")
    state, times = large(gigabytes), []
    for _ in range(6 if gigabytes == 1 else 3):
        start = time.perf_counter()
        pending = SAVERS[name](state, Path(folder))
        times.append(time.perf_counter() - start)
        pending.result()
        shutil.rmtree(folder)
    return times


def main(root, scale=1):
    """Each has a process of its own, which needs memory for the state and one copy."""
    scale = fitting(scale, copies=2)
    times = {name: in_new_process(stalls, name, str(root / name), scale) for name in SAVERS}
    report(f"{scale} GB, first stall", {name: found[0] for name, found in times.items()})
    later = {name: statistics.median(found[1:]) for name, found in times.items()}
    report(f"{scale} GB, later stalls", later)
