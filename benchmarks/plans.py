"""Checkpoints of very many tensors, which are tiny, so that the time is all in the plan."""

import json
import time
from functools import partial

import torch.distributed.checkpoint as dcp
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import quantkeep as qk
from benchmarks.convert import AWQ, awq_layer, convert_cost, write
from benchmarks.measure import cost, in_new_process, make_room, medians, report
from quantkeep.api.converting import quantize_checkpoint
from quantkeep.container.limits import MAX_TENSORS
from quantkeep.container.manifest import Chunked, Manifest, StateRecord
from quantkeep.container.writer import Blob
from quantkeep.distributed import StorageWriter
from quantkeep.distributed.writer import Share
from quantkeep.writers.plan import Plan


def many_tensors(root, count):
    source = write(root / "awq", AWQ, awq_layer(8, 128), count)
    contenders = {
        "quantkeep": lambda: qk.convert(source, root / "quantkeep", to="compressed-tensors"),
        "safetensors": lambda: save_file(
            load_file(source / "model.safetensors"), root / "safetensors" / "model.safetensors"
        ),
    }
    label = f"converting {count * 3:,} tensors"
    report(label, medians(contenders, 2, lambda name: make_room(root / name)))
    used = in_new_process(convert_cost, str(source), str(root / "out"), "compressed-tensors")
    print(f"{label}, in a new process: {used}")


def write_mixture(folder, layers, experts):
    """A Qwen3-MoE whose matrices are 128 x 128."""
    sizes = dict.fromkeys(("hidden_size", "moe_intermediate_size", "vocab_size"), 128)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=layers, num_experts=experts, num_experts_per_tok=2, **sizes, **heads
    )
    transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16").save_pretrained(folder)


def mixture(root, layers, experts=128):
    floats, packed, served = root / "mixture", root / "packed mixture", root / "served mixture"
    write_mixture(floats, layers, experts)
    steps = {
        "quantize": lambda: quantize_checkpoint(floats, packed, "int4"),
        "convert": lambda: qk.convert(packed, served, to="compressed-tensors", runtime="vllm"),
        "check": lambda: qk.check(served),
        "dequantize": lambda: qk.convert(served, root / "mixture again", to="float"),
    }
    for name, step in steps.items():
        print(f"a mixture of {3 * layers * experts:,} matrices, {name}: {cost(step)}", flush=True)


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
        f"1,024 ranks of {tensors} tensors: planning {clock[1] - clock[0]:.3f} s, "
        f"checking and commit {clock[3] - clock[2]:.1f} s; "
        f"manifest {manifest / 1e3:.0f} kB, index {index / 1e6:.0f} MB"
    )
    openers = {"quantkeep": partial(qk.inspect, folder), "safetensors": partial(open_each, folder)}
    report(f"1,024 ranks of {tensors} tensors, opening", medians(openers, 2))


def main(root, scale=1):
    many_tensors(root, 10_000 * scale // 3 + 1)
    mixture(root, scale)
    # Llama 3 8B has 291 tensors. Ten times that would be past the limit of a checkpoint.
    simulate(root / "simulated", min(291 * scale, MAX_TENSORS // 1024 - 1))
