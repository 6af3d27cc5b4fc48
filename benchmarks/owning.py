"""Verified loads that own their memory, beside ``load_file`` and a copy, and mapped ones.

The contenders read one file from the page cache, each in a process of its own. In one process they
can reuse the heap that the other freed, and so take no page faults. That is reported too.
"""

import safetensors.torch

import quantkeep as qk
from benchmarks.files import FILE, large, small, touch
from benchmarks.measure import fitting, in_new_process, medians, report

OWNING = {
    "quantkeep": lambda path: qk.load_state_dict(path),
    "safetensors": lambda path: {
        key: tensor.clone() for key, tensor in safetensors.torch.load_file(path).items()
    },
}
MAPPED = {
    "quantkeep": lambda path: qk.load_state_dict(path, mmap=True),
    "safetensors": safetensors.torch.load_file,
}


def write(folder, gigabytes, count):
    qk.save(large(gigabytes), f"{folder}/large-{FILE}")
    qk.save(small(count), f"{folder}/small-{FILE}")


def timed(names, folder, rounds):
    found = {}
    for kind, use in (("small", list), ("large", touch)):
        path = f"{folder}/{kind}-{FILE}"
        owning = {name: lambda name=name, path=path: OWNING[name](path) for name in names}
        mapped = {n: lambda n=n, path=path, use=use: use(MAPPED[n](path)) for n in names}
        found[kind] = {"owning": medians(owning, rounds), "mapped": medians(mapped, rounds)}
    return found


def main(root, scale=1):
    gigabytes, count, rounds = fitting(scale, copies=2), 20_000 * scale, 5 if scale == 1 else 2
    in_new_process(write, str(root), gigabytes, count)
    apart = [in_new_process(timed, [name], str(root), rounds) for name in OWNING]
    labels = {"large": f"{gigabytes} GB", "small": f"{count:,} tensors"}
    for kind, label in labels.items():
        for way in ("owning", "mapped"):
            report(f"{label}, {way} load", apart[0][kind][way] | apart[1][kind][way])
    for kind, times in timed([*OWNING], root, rounds).items() if scale == 1 else ():
        report(f"{labels[kind]}, owning load in one process", times["owning"])
