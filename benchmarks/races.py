"""The second half of the fault campaign: what ordinary use does to each tool's checkpoint."""

import io
import itertools
import os
import random
import shutil
import signal
import sys
import threading
import time
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

import fsspec
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.nn.parallel import DistributedDataParallel

import quantkeep as qk
from benchmarks.faults import (
    FORK,
    FROZEN,
    OUTCOMES,
    SHARD,
    TOOLS,
    child,
    llama,
    load_shared,
    save_shared,
    status_of,
    verdict_on,
)
from tests.support.s3 import Server

TRIALS = {"training thread": 50, "separate disks": 5, "kill at each step": 1, "race on S3": 20}
TRIALS |= {"training on": 50, "damaged earlier": 200, "earlier replaced": 50}


def judged(look, if_it_fails):
    status = status_of(child(lambda: 10 + OUTCOMES.index(look())))
    return OUTCOMES[status - 10] if status >= 10 else if_it_fails


def fresh(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def training_thread(name, root):
    """Each step adds one to every weight, so a whole checkpoint holds a single value."""
    tool, model, folder = TOOLS[name], llama(0).requires_grad_(False), fresh(root / "training")
    for parameter in model.parameters():
        parameter.zero_()
    tool.save(model, folder)

    def train():
        for parameter in itertools.cycle(model.parameters()):
            parameter.add_(1)

    def look():
        values = torch.cat([t.flatten() for t in tool.load(llama(1), folder).values()])
        return "whole" if len(values.unique()) == 1 else "mixed"

    def save():
        threading.Thread(target=train, daemon=True).start()
        tool.save(model, folder)

    status_of(child(save))
    return [judged(look, "lost")]


IN_BACKGROUND = {
    "quantkeep, background": qk.save_async,
    "quantkeep, shared": lambda model, to: qk.save_async(model, to, reuse=to, extra=FROZEN),
    "DCP": lambda model, to: dcp.async_save(model.state_dict(), checkpoint_id=to, no_dist=True),
}


def training_on(name, root):
    """The loop changes every weight after each call, asks for no result, and then just ends."""
    if name not in IN_BACKGROUND:
        return []
    model, folder = llama(0).requires_grad_(False), fresh(root / "training")

    def train():
        for step in range(4):
            for parameter in model.parameters():
                parameter.fill_(step)
            if step < 3:
                pending = IN_BACKGROUND[name](model, folder)
            if name == "DCP" and step < 2:  # It leaves the order of saves to its caller.
                pending.result()
        threading._shutdown()  # As the interpreter does at exit.

    def look():
        values = torch.cat([t.flatten() for t in TOOLS[name].load(llama(1), folder).values()])
        return "whole" if values.unique().tolist() == [2] else "mixed"

    status_of(child(train))
    return [judged(look, "lost")]


def after_earlier(name, root, harm):
    """Reuse a checkpoint of the same model that has come to harm, and then delete it."""
    if name != "quantkeep, shared":
        return []
    model, old, new = llama(0), fresh(root / "earlier"), fresh(root / "later")
    save_shared(model, old)

    def save():
        rival = harm(old)
        qk.save(model, new, max_shard_size=SHARD, reuse=old, extra=FROZEN)
        if rival:
            rival.join()
        shutil.rmtree(old)

    status_of(child(save))
    return [judged(lambda: verdict_on(load_shared(None, new), [model]), "lost")]


def damaged_earlier(name, root):
    """A bit flips in the checkpoint to be reused, whose times stay as they were."""

    def flip(folder):
        file = random.choice(sorted(folder.iterdir()))
        before, data = file.stat(), bytearray(file.read_bytes())
        at = random.randrange(random.choice([len(data), min(len(data), 4096)]))
        data[at] ^= 1 << random.randrange(8)
        file.write_bytes(data)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    return after_earlier(name, root, flip)


def earlier_replaced(name, root):
    """Another writer saves over the checkpoint to be reused, at about the same time."""

    def overwrite(folder):
        (rival := threading.Thread(target=save_shared, args=(llama(1), folder))).start()
        time.sleep(random.uniform(0, 0.03))
        return rival

    return after_earlier(name, root, overwrite)


TOGETHER = {
    "quantkeep": lambda model: qk.save(model, "run"),
    "quantkeep, background": lambda model: qk.save_async(model, "run").result(),
    "quantkeep, shared": lambda model: qk.save(model, "run", reuse="run", extra=FROZEN),
    "DCP": lambda model: dcp.save(model.module.state_dict(), checkpoint_id="run"),
}


def separate_disks(name, root):
    """Two ranks save to the same relative path, from different working directories."""
    if name not in TOGETHER:
        return []
    models, folders = [llama(0), llama(1)], [fresh(root / str(rank) / "run") for rank in (0, 1)]
    TOOLS[name].save(models[0], folders[0])
    meeting = fresh(root / "meeting") / "file"

    def save(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
        os.chdir(folders[rank].parent)
        TOGETHER[name](DistributedDataParallel(models[1]))

    list(map(status_of, [child(lambda rank=rank: save(rank)) for rank in (0, 1)]))
    return [judged(lambda: verdict_on(TOOLS[name].load(llama(2), folders[0]), models), "lost")]


def with_config(save):
    return lambda model, folder: (save(model, folder), model.config.save_pretrained(folder))


FOR_TRANSFORMERS = {
    **{name: tool.save for name, tool in TOOLS.items() if name.startswith("quantkeep")},
    "transformers": TOOLS["transformers"].save,
    "huggingface_hub": with_config(TOOLS["huggingface_hub"].save),
    "safetensors": with_config(
        lambda model, folder: safetensors.torch.save_model(model, folder / "model.safetensors")
    ),
}


def kill_at_each_step(name, root):
    """The new model has another config. Plain transformers may raise, but must not mix the two."""
    if name not in FOR_TRANSFORMERS:
        return []
    save, models = FOR_TRANSFORMERS[name], [llama(0), llama(1, heads=2)]
    tokens, outcomes = torch.arange(8)[None], []
    expected = [model.eval()(tokens).logits for model in models]

    def die_at(step):
        steps = itertools.count()

        def watch(event, arguments):
            changes = event in ("open", "os.rename", "os.remove", "os.link", "os.chmod")
            if changes and str(folder) in str(arguments[0]) and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(watch)
        save(models[1], folder)

    def look():
        found = transformers.LlamaForCausalLM.from_pretrained(folder)(tokens).logits
        return "whole" if any(torch.allclose(found, x, atol=1e-2) for x in expected) else "mixed"

    for step in itertools.count():
        save(models[0], folder := fresh(root / "killed"))
        finished = status_of(child(lambda step=step: die_at(step))) == 0
        outcomes.append(judged(look, "refused"))
        if finished:
            break
    return outcomes


def put(url, data):
    fsspec.filesystem("s3").pipe_file(f"{url}/file", data)


def get(url):
    return fsspec.filesystem("s3").cat_file(f"{url}/file")


def pickled(state):
    torch.save(state, data := io.BytesIO())
    return data.getvalue()


ON_A_STORE = {
    "quantkeep": (
        # Half of the saves are of one file, as either kind can meet the other.
        lambda model, url, at: qk.save(model, url, max_shard_size=[SHARD, "5GB"][at % 2]),
        lambda model, url: qk.load_state_dict(url, verify=False),
    ),
    "quantkeep, background": (
        lambda model, url, at: qk.save_async(
            model, url, max_shard_size=[SHARD, "5GB"][at % 2]
        ).result(),
        lambda model, url: qk.load_state_dict(url, verify=False),
    ),
    "quantkeep, shared": (
        lambda model, url, at: save_shared(model, url, [SHARD, "5GB"][at % 2]),
        load_shared,
    ),
    "safetensors": (
        lambda model, url, at: put(url, safetensors.torch.save(model.state_dict())),
        lambda model, url: safetensors.torch.load(get(url)),
    ),
    "torch.save": (
        lambda model, url, at: put(url, pickled(model.state_dict())),
        lambda model, url: torch.load(io.BytesIO(get(url)), weights_only=True),
    ),
    "DCP": (lambda model, url, at: TOOLS["DCP"].save(model, url), TOOLS["DCP"].load),
}
_runs = itertools.count()


def race_on_s3(name, root):
    """A reader reads on while two writers save twice each. It may get an error, but no mix."""
    if name not in ON_A_STORE:
        return []
    (save, load), url = ON_A_STORE[name], f"s3://bucket/race-{next(_runs)}"
    models, blank = [llama(at) for at in range(3)], llama(3)
    gate, ended = FORK.Barrier(3), FORK.Event()
    status_of(child(lambda: save(models[0], url, 0) and 0))

    def write(number):
        gate.wait()
        for at in range(2):
            save(models[number], url, number + at)

    def read():
        gate.wait()
        while not ended.is_set():
            with suppress(Exception, dcp.CheckpointException):
                if (verdict := verdict_on(load(blank, url), models)) != "whole":
                    return 10 + OUTCOMES.index(verdict)
        return 10

    reader = child(read)
    list(map(status_of, [child(lambda number=number: write(number)) for number in (1, 2)]))
    ended.set()
    seen = OUTCOMES[max(0, status_of(reader) - 10)]
    left = judged(lambda: verdict_on(load(blank, url), models), "lost")
    return [max(seen, left, key=OUTCOMES.index)]


def run(name, root, trials):
    """Return the count of each outcome, for each kind of fault. None apply to some tools."""
    torch.set_num_threads(1)  # A forked process has none of its parent's threads.
    transformers.logging.disable_progress_bar()
    root = Path(root).resolve()
    (server := Server(fresh(root / "s3"))).start()
    os.environ.update(server.environment)
    try:
        with warnings.catch_warnings(action="ignore"):
            found = {}
            for fault, count in trials.items():
                trial = globals()[fault.lower().replace(" ", "_")]
                found[fault] = Counter(x for _ in range(count) for x in trial(name, root))
            return found
    finally:
        server.kill()


def main(root):
    print("| tool |", " | ".join(TRIALS), "|")
    for name in TOOLS:
        cells = [
            (", ".join(f"{found[x]} {x}" for x in OUTCOMES[2:] if found[x]) or "none")
            + f" of {found.total()}"
            for found in run(name, root, TRIALS).values()
        ]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)
