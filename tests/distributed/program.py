"""What each rank runs: ``program FOLDER STEP...``. Each step's outcome goes to a JSON file."""

import json
import os
import signal
import sys
import threading
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torchao.optim import AdamW8bit
from torchao.quantization import Int8Tensor, PerRow

import quantkeep as qk
from quantkeep.distributed import StorageReader, StorageWriter
from quantkeep.quant.packed import parts_of
from tests.distributed.models import KINDS, build, output, sharded
from tests.support import digest, files_of, header_size
from tests.support.architectures import CONVNET, MLP, features, images

ALL_KINDS = [*KINDS, "llama"]


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def matrix():
    return torch.arange(70.0).view(7, 10)


def save():
    for kind in ALL_KINDS:
        model = sharded(build(kind))
        assert output(model) == output(build(kind)), kind
        qk.save(model, kind, extra={"step": 3, f"rank {dist.get_rank()}": torch.ones(2)})


def load():
    for kind in ALL_KINDS:
        # Fake quantization can be put on a sharded float model. Packed weights need their places.
        model = sharded(build("float" if kind == "fake" else kind, seed=1))
        if kind == "torchao" and dist.get_world_size() == 1:  # FSDP2 cannot run NF4 on one rank.
            assert digest(qk.load(kind, model)[0].weight.to_local()) == digest(
                build(kind)[0].weight
            )
        else:
            output(model)
            assert output(qk.load(kind, model)) == output(build(kind)), kind
        qk.save(model, f"{kind} from {dist.get_world_size()}")


def load_without_ever_holding_it():
    model = sharded(qk.load("packed", build("float", seed=1), device="meta"))
    with pytest.raises(qk.ModelMismatchError, match="to_empty"):
        qk.load("packed", model)
    assert output(qk.load("packed", model.to_empty(device="cpu"))) == output(build("packed"))


def load_what_one_process_saved():
    for source in (build("packed"), build("nvfp4").state_dict()):
        qk.save(source, "single", collective=True)
        kind = "packed" if isinstance(source, nn.Module) else "nvfp4"
        assert output(qk.load("single", sharded(build(kind, seed=1)))) == output(build(kind)), kind


def refuse_another_scheme():
    model = sharded(build("float", seed=1))
    with pytest.raises(
        qk.ModelMismatchError, match=r"'0\.weight' is not quantized as it was saved"
    ):
        qk.load("packed", model)
    assert output(model) == output(build("float", seed=1))


def trained(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(features() + dist.get_rank()).square().mean().backward()
        optimizer.step()
    return [digest(p.to_local()) for p in model.parameters()]


def resume():
    for make in (torch.optim.AdamW, AdamW8bit):
        model = sharded(qk.fake_quantize(MLP.build(), "int8")).train()
        optimizer = make(model.parameters(), lr=torch.tensor(1e-2))
        with torch.compiler.set_stance("force_eager"):
            trained(model, optimizer, 2)
            qk.save(model, "training", extra={"optimizer": optimizer.state_dict()})
            expected = trained(model, optimizer, 2)

            model = sharded(MLP.build(seed=1))
            optimizer = make(model.parameters())
            get_optimizer_state_dict(model, optimizer)  # This gives it a state to fill.
            extra = qk.load_extra("training", into={"optimizer": optimizer.state_dict()})
            optimizer.load_state_dict(extra["optimizer"])
            assert trained(qk.load("training", model), optimizer, 2) == expected


def data_parallel():
    model = nn.parallel.DistributedDataParallel(qk.fake_quantize(CONVNET.build(), "int8").train())
    model(images() + dist.get_rank()).sum().backward()
    qk.save(model, "replicated")
    if dist.get_rank() == 0:
        qk.save(model.module, "alone")
        assert qk.diff("replicated", "alone").equal
        assert qk.verify("replicated").nbytes == qk.verify("alone").nbytes
    other = nn.parallel.DistributedDataParallel(CONVNET.build(seed=1))
    assert torch.equal(qk.load("replicated", other).module.fc.weight, model.module.fc.weight)


def attributes_that_differ():
    rank, model = dist.get_rank(), MLP.build()
    own = {"seen": 10 + rank, "noise": torch.full((rank + 1,), 1.0), "seed": torch.tensor(rank)}
    own["queue"] = torch.full((1 << 19,), rank)
    if rank:
        own["table"] = torch.ones(200, 200)
        model.register_forward_hook(lambda module, args, out: out + 0)
    vars(model).update(own, temperature=0.07)
    qk.save(nn.parallel.DistributedDataParallel(model), "attributes")
    assert qk.verify("attributes").checksummed
    restored = qk.load("attributes", MLP.build(seed=1))
    torch.testing.assert_close({name: vars(restored)[name] for name in own}, own, rtol=0, atol=0)
    assert restored.temperature == 0.07


def tensor_parallel():
    shape = (2, 2) if dist.get_world_size() == 4 else (1, dist.get_world_size())
    both = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))

    def spread(model):
        parallelize_module(model, both["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        return fully_shard(model, mesh=both["data"])

    def fresh(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(128, 48), nn.ReLU(), nn.Linear(48, 10))

    qk.save(spread(fresh(0)), "two dimensions")
    assert output(qk.load("two dimensions", fresh(1))) == output(fresh(0))
    assert output(qk.load("two dimensions", spread(fresh(1)))) == output(spread(fresh(0)))


def through_dcp():
    def state(seed):
        weights = {kind: sharded(build(kind, seed)).state_dict() for kind in ("nvfp4", "torchao")}
        tensors = [distribute_tensor(matrix() + seed, mesh(), [p]) for p in (Shard(1), Replicate())]
        return weights | {
            "tensors": tensors,
            "settings": {"betas": (0.9, seed), "dtype": torch.half},
        }

    def contents(found):
        local = [*found["nvfp4"].values(), *found["torchao"].values(), *found["tensors"]]
        return [digest(tensor.to_local()) for tensor in local], found["settings"]

    dcp.save(state(0), storage_writer=StorageWriter("dcp"))
    source = state(0)
    waiting = dcp.async_save(source, storage_writer=StorageWriter(), checkpoint_id="async")
    source["tensors"][0].zero_()
    waiting.result()
    for folder in ("dcp", "async"):
        dcp.load(found := state(1), storage_reader=StorageReader(folder))
        assert contents(found) == contents(state(0))
        assert all(name.endswith((".safetensors", ".index.json")) for name in os.listdir(folder))
    with pytest.raises(dcp.CheckpointException, match="absent does not exist"):
        dcp.load(state(1), storage_reader=StorageReader("absent"))


def by_columns(local, columns):
    shape = torch.Size([len(local), columns])
    spec = DTensorSpec(mesh(), (Shard(1),), TensorMeta(shape, (columns, 1), local.dtype))
    return DTensor(local, spec, requires_grad=False)  # from_local needs views, which torchao lacks.


def cut_by_columns():
    torch.manual_seed(0)
    weight, rank = torch.randn(6, 128), dist.get_rank()

    def packed(columns, *scheme, **options):
        layer = nn.Linear(columns, 6)
        layer.weight.data = weight[:, rank * columns :][:, :columns].clone()
        return qk.quantize(layer, *scheme, **options).weight.data

    qk.save({"w": by_columns(packed(64, "int4"), 128)}, "columns")
    found = qk.load_state_dict("columns")["w"][:, rank * 64 :][:, :64]
    assert torch.equal(found.dequantize(), packed(64, "int4").dequantize())
    before = files_of("columns")
    for local, message in (
        (packed(48, "int4", group_size=32), "'w' is sharded through .* blocks of 32 values"),
        (packed(33, "int4", group_size=33), "'w' is sharded through .* blocks of 2 values"),
        (packed(64, "int8"), "'w.scale' should be the same on every rank"),
        (Int8Tensor.from_hp(weight[:, rank::2].contiguous(), PerRow()), "'w.scale' should be the"),
    ):
        with pytest.raises(qk.UnsupportedError, match=message):
            qk.save({"w": by_columns(local, 2 * local.shape[1])}, "columns")
    assert files_of("columns") == before


def scales_that_differ():
    model = sharded(build("fake"))
    model[2].input_quantizer.amax += dist.get_rank()
    with pytest.raises(
        qk.UnsupportedError, match=r"'2\.input_quantizer\.amax'.* same on every rank"
    ):
        qk.save(model, "differing")
    model = sharded(build("nvfp4"))
    parts_of(model[0].weight.to_local())[-1].add_(dist.get_rank())
    with pytest.raises(qk.UnsupportedError, match="divisor"):
        qk.save(model, "differing")
    assert not Path("differing").exists()


def each_rank_keeps_its_own_extra():
    rank = dist.get_rank()
    model = nn.parallel.DistributedDataParallel(MLP.build())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
    model(features() + rank).sum().backward()
    optimizer.step()
    torch.manual_seed(rank)
    flat, same = torch.arange(8.0) + rank, torch.ones(1 << 18)
    extra = {"rng": torch.get_rng_state(), "optimizer": optimizer.optim.state_dict(), "same": same}
    extra |= {"seen": 10 + rank, "views": [flat[:6], flat[2:]], "ragged": torch.ones(rank + 1)}
    qk.save(model, "own", extra=extra)
    found = qk.load_extra("own")
    assert found["optimizer"].pop("param_groups") == extra["optimizer"].pop("param_groups")
    torch.testing.assert_close(found, extra, rtol=0, atol=0)
    assert qk.storage_id(found["views"][0]) == qk.storage_id(found["views"][1])
    assert same.nbytes < qk.inspect("own").other_bytes < 2 * same.nbytes

    state = {"w": distribute_tensor(matrix(), mesh(), [Shard(0)]), "loss": 0.5 * rank}
    qk.save(state, "own values")
    assert qk.load_state_dict("own values")["loss"] == 0.5 * rank


def ranks_on_separate_disks():
    home = Path.cwd()
    Path(disk := f"disk {dist.get_rank()}", "run").mkdir(parents=True)
    os.chdir(disk)
    try:
        if dist.get_rank() == 0:
            qk.save(MLP.build(), "run")
        before, model = files_of("run"), nn.parallel.DistributedDataParallel(MLP.build(seed=1))
        with pytest.raises(qk.StorageError, match="all ranks share"):
            qk.save(model, "run")
        assert files_of("run") == before
    finally:
        os.chdir(home)


def under_plan_caching():
    for step, folder in enumerate(["cached", "cached", "cached again"]):
        state = {"w": distribute_tensor(matrix() + step, mesh(), [Shard(0)])}
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        dcp.save(state, storage_writer=StorageWriter(folder), planner=planner)
        assert torch.equal(qk.load_state_dict(folder)["w"], matrix() + step)


def with_more_keys_than_a_header_holds():
    shard = distribute_tensor(matrix(), mesh(), [Shard(0)])
    state = {f"{at}." + "x" * 10_000: shard.clone() for at in range(2600)}
    qk.save(state, "many", durable=False)
    assert max(map(header_size, Path("many").glob("*.safetensors"))) < 25_000_000
    assert qk.load_state_dict("many").keys() == state.keys()


def in_the_background():
    model, gate = sharded(build("packed")), threading.Event()
    seen = torch.full((4,), dist.get_rank())
    pending = qk.save_async(
        model, "background", extra={"seen": seen}, progress=lambda *_: gate.wait()
    )
    seen += 10
    for parameter in model.parameters():
        if type(local := parameter.to_local().data) is torch.Tensor:
            local.zero_()
    dist.all_reduce(torch.ones(1))  # Training's collectives go on meanwhile.
    assert not pending.done()
    gate.set()
    pending.result()
    restored, extra = qk.load("background", sharded(build("packed", seed=1)), with_extra=True)
    assert output(restored) == output(build("packed"))
    assert torch.equal(extra["seen"], seen - 10)

    before = files_of("background")
    with pytest.raises(qk.UnsupportedError, match="without pickle"):
        qk.save_async(model, "background", extra={"odd": print if dist.get_rank() else None})
    with pytest.raises(qk.UsageError, match="must be a folder"):
        qk.save_async(model, "background.safetensors")
    pending = qk.save_async(model, "background", progress=on_rank_one(fill_the_disk))
    with pytest.raises(qk.StorageError, match="No space left"):
        pending.result()
    assert files_of("background") == before


def sharing_with_earlier_saves():
    def spread(tensor):
        return distribute_tensor(tensor, mesh(), [Shard(0)])

    for step in range(3):
        state = {"frozen": spread(matrix()), "everywhere": matrix(), "w": spread(matrix() + step)}
        qk.save_async(state, f"shared {step}", reuse=f"shared {max(0, step - 1)}").result()
    shared = [p for p in Path("shared 2").glob("*.safetensors") if p.stat().st_nlink > 1]
    keys = {key for path in shared for key in safetensors.torch.load_file(path)}
    assert keys == {"frozen@0,0", "frozen@4,0", "everywhere"}
    assert qk.verify("shared 2").files == 5
    dist.barrier()
    qk.save(state, "shared 2", reuse="shared 2")
    assert qk.verify("shared 1").checksummed
    expected = {"frozen": matrix(), "everywhere": matrix(), "w": matrix() + 2}
    torch.testing.assert_close(qk.load_state_dict("shared 2"), expected, rtol=0, atol=0)


def sharded_extra_with_the_model():
    moments = distribute_tensor(matrix(), mesh(), [Shard(0)])
    qk.save(sharded(build("float")), "both", extra={"moments": moments, "step": 3})
    into, skeleton = {"moments": torch.zeros_like(moments)}, sharded(build("float", seed=1))
    model, extra = qk.load("both", skeleton, with_extra=True, into=into)
    assert output(model) == output(build("float"))
    assert extra["step"] == 3
    assert torch.equal(extra["moments"].to_local(), moments.to_local())


def fill_the_disk():
    raise OSError(28, "No space left on device")


def on_rank_one(action):
    return lambda done, total: action() if dist.get_rank() == 1 else None


def one_rank_fails():
    before, model = files_of("float"), sharded(build("float", seed=1))
    with pytest.raises(qk.StorageError, match="No space left"):
        qk.save(model, "float", progress=on_rank_one(fill_the_disk))
    with pytest.raises(qk.UnsupportedError, match="without pickle"):
        qk.save(model, "float", extra={"odd": print if dist.get_rank() else None})
    assert files_of("float") == before


def one_chunk_is_damaged():
    qk.save(sharded(build("float")), "damaged")
    if dist.get_rank() == 0:
        data = bytearray((file := sorted(Path("damaged").glob("*.safetensors"))[-1]).read_bytes())
        data[-1] ^= 1
        file.write_bytes(data)
    dist.barrier()
    model = sharded(build("float", seed=1))
    with pytest.raises(qk.CorruptCheckpointError, match="checksum"):
        qk.load("damaged", model)
    assert output(model) == output(build("float", seed=1))


def one_rank_is_killed():
    die = on_rank_one(lambda: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(qk.StorageError, match="a rank was lost"):
        qk.save(sharded(build("float", seed=1)), "float", progress=die)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A survivor must end by itself.
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    os.chdir(sys.argv[1])
    report, outcomes = Path(f"{dist.get_rank()} of {dist.get_world_size()}.json"), {}
    for step in sys.argv[2:]:
        try:
            outcomes[step] = globals()[step]() or "passed"
        except BaseException:
            outcomes[step] = traceback.format_exc(-8)
        finally:
            report.write_text(json.dumps(outcomes))
    os._exit(0)
