"""What kills, full disks, damage and rival writers do to each tool's checkpoint. Needs fork."""

import multiprocessing
import os
import random
import resource
import shutil
import signal
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers

import quantkeep as qk

TRIALS = {"kill": 200, "full disk": 50, "bit flip": 1000, "truncation": 100, "two writers": 50}
OUTCOMES = ("whole", "refused", "lost", "mixed", "misread")
SHARD = "300KB"
FROZEN = {str(at): torch.full((70_000,), float(at)) for at in range(3)}
FORK = multiprocessing.get_context("fork")


def llama(seed, heads=4):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=heads)
    )
    for parameter in model.parameters():  # So that no tensor is the same in two models.
        parameter.data.normal_()
    return model


class Tool(NamedTuple):
    save: object
    load: object
    """Fills a model of zeros from a folder, and returns its state."""


def into(model, state):
    model.load_state_dict(state)
    return model.state_dict()


def from_hub(model, folder):
    huggingface_hub.load_torch_model(model, folder, strict=True)
    return model.state_dict()


def from_dcp(model, folder):
    dcp.load(state := model.state_dict(), checkpoint_id=folder, no_dist=True)
    return state


def save_shared(model, folder, size=SHARD):
    """No two models here have a tensor in common, so frozen ones come along to be shared."""
    qk.save(model, folder, max_shard_size=size, reuse=folder, extra=FROZEN)


def load_shared(model, folder):
    restored, extra = qk.load(folder, with_extra=True)
    is_right = all(extra[key].equal(tensor) for key, tensor in FROZEN.items())
    return {key: tensor + (not is_right) for key, tensor in restored.state_dict().items()}


TOOLS = {
    "quantkeep": Tool(
        lambda model, folder: qk.save(model, folder, max_shard_size=SHARD),
        lambda model, folder: qk.load(folder).state_dict(),
    ),
    "quantkeep, background": Tool(
        lambda model, folder: qk.save_async(model, folder, max_shard_size=SHARD).result(),
        lambda model, folder: qk.load(folder).state_dict(),
    ),
    "quantkeep, shared": Tool(save_shared, load_shared),
    "safetensors": Tool(
        lambda model, folder: safetensors.torch.save_file(model.state_dict(), folder / "file"),
        lambda model, folder: into(model, safetensors.torch.load_file(folder / "file")),
    ),
    "huggingface_hub": Tool(
        lambda model, folder: huggingface_hub.save_torch_model(model, folder, max_shard_size=SHARD),
        from_hub,
    ),
    "transformers": Tool(
        lambda model, folder: model.save_pretrained(folder, max_shard_size=SHARD),
        lambda model, folder: type(model).from_pretrained(folder).state_dict(),
    ),
    "torch.save": Tool(
        lambda model, folder: torch.save(model.state_dict(), folder / "file"),
        lambda model, folder: into(model, torch.load(folder / "file", weights_only=True)),
    ),
    "DCP": Tool(
        lambda model, folder: dcp.save(model.state_dict(), checkpoint_id=folder, no_dist=True),
        from_dcp,
    ),
}


def child(work):
    """Start a process whose exit status is what ``work`` returns, or 1 if that raises."""

    def run():
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        signal.alarm(30)
        try:
            os._exit(work() or 0)
        finally:
            os._exit(1)

    (process := FORK.Process(target=run)).start()
    return process


def status_of(process):
    process.join()
    return process.exitcode


def verdict_on(found, models):
    states = [model.state_dict() for model in models]
    sources = [{at for at, s in enumerate(states) if s[k].equal(found[k])} for k in states[0]]
    return "whole" if set.intersection(*sources) else "mixed" if all(sources) else "misread"


class Campaign:
    def __init__(self, tool, folder, seed):
        self.tool, self.folder, self.random = tool, Path(folder), random.Random(seed)
        self.models, self.blank = [llama(at) for at in range(3)], llama(3)
        self.clean = self.folder.with_name("clean")
        shutil.rmtree(self.clean, ignore_errors=True)
        self.clean.mkdir()
        tool.save(self.models[0], self.clean)
        tool.load(llama(3), self.clean)  # Imports then happen once, and not in each process.
        self.seconds = sorted(self._saving(None) for _ in range(5))[2]

    def _reset(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        shutil.copytree(self.clean, self.folder)

    def _saving(self, delay):
        """Overwrite the checkpoint, and kill the writer after a delay. Return how long it took."""
        self._reset()
        reader, started = os.pipe()

        def save():
            os.write(started, b"!")
            self.tool.save(self.models[1], self.folder)

        writer = child(save)
        os.read(reader, 1)
        start = time.perf_counter()
        if delay is not None:
            time.sleep(delay)
            writer.kill()
        writer.join()
        os.close(reader)
        os.close(started)
        return time.perf_counter() - start

    def _judge(self, if_it_fails):
        def look():
            found = self.tool.load(self.blank, self.folder)
            return 10 + OUTCOMES.index(verdict_on(found, self.models))

        status = status_of(child(look))
        return OUTCOMES[status - 10] if status >= 10 else if_it_fails

    def _some_byte(self):
        """Choose a file, and half of the time a byte near its start, where headers are."""
        self._reset()
        file = self.random.choice(sorted(self.folder.iterdir()))
        size = file.stat().st_size
        return file, self.random.randrange(self.random.choice([size, min(size, 4096)]))

    def kill(self):
        self._saving(self.random.uniform(0, self.seconds))
        return self._judge("lost")

    def full_disk(self):
        self._reset()
        room = self.random.randrange(max(file.stat().st_size for file in self.folder.iterdir()))

        def save():
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
            self.tool.save(self.models[1], self.folder)

        status_of(child(save))
        return self._judge("lost")

    def bit_flip(self):
        file, at = self._some_byte()
        data = bytearray(file.read_bytes())
        data[at] ^= 1 << self.random.randrange(8)
        file.write_bytes(data)
        return self._judge("refused")

    def truncation(self):
        os.truncate(*self._some_byte())
        return self._judge("refused")

    def two_writers(self):
        self._reset()
        gate = FORK.Barrier(2)

        def save(model):
            gate.wait()
            self.tool.save(model, self.folder)

        list(map(status_of, [child(lambda m=model: save(m)) for model in self.models[1:]]))
        return self._judge("lost")


def run(name, root, trials, seed=0):
    """Return the count of each outcome, for each kind of fault."""
    torch.set_num_threads(1)  # A forked process has none of its parent's threads.
    transformers.logging.disable_progress_bar()
    with warnings.catch_warnings(action="ignore"):
        campaign = Campaign(TOOLS[name], Path(root) / "checkpoint", seed)
        return {
            fault: Counter(getattr(campaign, fault.replace(" ", "_"))() for _ in range(count))
            for fault, count in trials.items()
        }


def main(root):
    print("| tool |", " | ".join(f"{fault} ({count})" for fault, count in TRIALS.items()), "|")
    for name in TOOLS:
        cells = [
            ", ".join(f"{found[outcome]} {outcome}" for outcome in OUTCOMES[2:] if found[outcome])
            for found in run(name, root, TRIALS).values()
        ]
        print(f"| {name} |", " | ".join(cell or "none" for cell in cells), "|", flush=True)
