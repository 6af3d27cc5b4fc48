"""Two ranks beside stock DCP."""

import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import quantkeep as qk
from benchmarks.measure import cost, make_room, medians, report
from quantkeep.distributed import StorageReader, StorageWriter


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


def on_each_rank(root):
    dist.init_process_group("gloo")
    if dist.get_rank():
        sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    qk.save(warm := sharded(1, 2, 2), root / "memory")
    qk.load_state_dict(root / "memory", into=warm)
    for gigabytes in (0.4, 4):
        memory(gigabytes, root)
    compare("1 GB on 2 ranks", sharded(60, 2048, 4096), root)
    compare("20,000 tensors on 2 ranks", sharded(20_000, 16, 64), root)
    dist.destroy_process_group()


def main(root):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, *launch, "-m", __name__, root], env=environment, check=True)


if __name__ == "__main__":
    on_each_rank(Path(sys.argv[1]))
