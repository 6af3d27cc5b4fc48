"""Quantization-aware training under FSDP2, which goes on from its checkpoint if there is one.

torchrun --nproc-per-node 2 examples/fsdp.py s3://bucket/run --steps 3
torchrun --nproc-per-node 2 examples/fsdp.py s3://bucket/run --steps 6
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard

import quantkeep as qk

parser = argparse.ArgumentParser()
parser.add_argument("checkpoint", help="a folder or a URL")
parser.add_argument("--steps", type=int, required=True)
arguments = parser.parse_args()

dist.init_process_group()
rank = dist.get_rank()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.Dropout(0.1), nn.ReLU(), nn.Linear(128, 64))
sample = torch.randn(256, 64)  # The same on every rank, so that their scales agree.
qk.fake_quantize(model, "int4", activations="int8", calibrate=lambda model: model(sample))
for module in (model[0], model[3], model):
    fully_shard(module)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

try:
    shards = {"optimizer": get_optimizer_state_dict(model, optimizer)}
    state = qk.load_extra(arguments.checkpoint, into=shards)
except qk.CheckpointNotFoundError:
    first = 0
    torch.manual_seed(rank)
else:
    qk.load(arguments.checkpoint, model)
    set_optimizer_state_dict(model, optimizer, state["optimizer"])
    torch.set_rng_state(state[f"random {rank}"])
    first = state["step"]

for step in range(first, arguments.steps):
    inputs = torch.randn(32, 64)
    optimizer.zero_grad()
    (loss := (model(inputs) - inputs.flip(1).to(model[0].bias.device)).square().mean()).backward()
    optimizer.step()
    if rank == 0:
        print(f"step {step}: loss {loss.item()!r}")

state = {"optimizer": get_optimizer_state_dict(model, optimizer), "step": arguments.steps}
qk.save(model, arguments.checkpoint, extra=state | {f"random {rank}": torch.get_rng_state()})
dist.destroy_process_group()
