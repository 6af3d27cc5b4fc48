"""Two ranks beside stock DCP, and the planning of 1,024 simulated ones."""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import quantkeep as qk
from benchmarks.measure import cost, make_room, medians, report
from quantkeep.container.limits import MAX_TENSORS
from quantkeep.container.manifest import Chunked, Manifest, StateRecord
from quantkeep.container.writer import Blob
from quantkeep.distributed import StorageReader, StorageWriter
from quantkeep.distributed.writer import Share
from quantkeep.writers.plan import Plan


def sharded(count, rows, columns):
    mesh, local = init_device_mesh("cpu", (2,)), torch.randn(rows // 2, columns).bfloat16()
    return {
        f"layers.{at}.weight": DTensor.from_local(local + at, mesh, [Shard(0)])
        for at in range(count)
    }


def compare(label, state, root):
    def emptied(name):
        if dist.get_rank() == 0:
            make_room(root / name)
        dist.barrier()

    savers = {
        "quantkeep": lambda: qk.save(state, root / "quantkeep"),
        "DCP with our storage": lambda: dcp.save(
            state, storage_writer=StorageWriter(root / "DCP with our storage")
        ),
        "stock DCP": lambda: dcp.save(state, checkpoint_id=root / "stock DCP"),
    }
    loaders = {
        "quantkeep": lambda: qk.load_state_dict(root / "quantkeep", into=state),
        "DCP with our storage": lambda: dcp.load(
            state, storage_reader=StorageReader(root / "quantkeep")
        ),
        "stock DCP": lambda: dcp.load(state, checkpoint_id=root / "stock DCP"),
    }
    report(f"{label}, save", medians(savers, 3, emptied))
    report(f"{label}, load", medians(loaders, 3, lambda name: dist.barrier()))


def memory(gigabytes, root):
    state = sharded(round(60 * gigabytes), 2048, 4096)
    saving = cost(lambda: qk.save(state, root / "memory", durable=False))
    loading = cost(lambda: qk.load_state_dict(root / "memory", into=state))
    print(f"{gigabytes} GB, on each rank: save {saving}; load {loading}")


def on_each_rank(root, scale):
    dist.init_process_group("gloo")
    if dist.get_rank():
        sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    qk.save(warm := sharded(1, 2, 2), root / "memory")
    qk.load_state_dict(root / "memory", into=warm)
    memory(0.4 * scale, root)
    if scale == 1:  # Stock DCP would take many minutes for more.
        compare("1 GB on 2 ranks", sharded(60, 2048, 4096), root)
        compare("20,000 tensors on 2 ranks", sharded(20_000, 16, 64), root)
    dist.destroy_process_group()


class Simulated(StorageWriter):
    """Writes each rank's share in turn: one row of every tensor."""

    def __init__(self, folder, tensors):
        super().__init__(folder, durable=False)
        self.tensor_names = [f"model.layers.{at}.weight" for at in range(tensors)]

    def _share(self, plan, planner):
        names, rank = self.tensor_names, plan.storage_data.rank
        records = dict.fromkeys(names, Chunked("uint8", (1024, 8)))
        blobs = [Blob(f"{name}@{rank},0", "U8", (1, 8), 8, memoryview(bytes(8))) for name in names]
        return Share(Plan(Manifest(tensors=records, state=StateRecord(names)), blobs), {})


def open_each(folder):
    """What another reader needs to know where each tensor is. It checks nothing across files."""
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    for name in set(index["weight_map"].values()):
        with safe_open(folder / name, "pt") as file:
            file.keys()


def simulate(folder, tensors):
    writer, clock = Simulated(folder, tensors), [time.perf_counter()]
    plans = writer.prepare_global_plan([dcp.SavePlan([])] * 1024)
    clock.append(time.perf_counter())
    results = [writer.write_data(plan, None).value() for plan in plans]
    clock.append(time.perf_counter())
    writer.finish(dcp.Metadata({}), results)
    clock.append(time.perf_counter())
    with sorted(folder.glob("*.safetensors"))[0].open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    manifest = sum(len(header["__metadata__"][f"quantkeep.{k}"]) for k in ("manifest", "others"))
    index = (folder / "model.safetensors.index.json").stat().st_size
    print(
        f"1,024 ranks of {tensors} tensors: planning {clock[1] - clock[0]:.3f} s, checking and commit "
        f"{clock[3] - clock[2]:.1f} s; manifest {manifest / 1e3:.0f} kB, index {index / 1e6:.0f} MB"
    )
    openers = {"quantkeep": partial(qk.inspect, folder), "safetensors": partial(open_each, folder)}
    report(f"1,024 ranks of {tensors} tensors, opening", medians(openers, 3))


def main(root, scale=1):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *launch, "-m", __name__, root, str(scale)]
    subprocess.run(command, env=environment, check=True)
    # Llama 3 8B has 291 tensors. Ten times that would be past the limit of a checkpoint.
    simulate(root / "simulated", min(291 * scale, MAX_TENSORS // 1024 - 1))


if __name__ == "__main__":
    on_each_rank(Path(sys.argv[1]), int(sys.argv[2]))
