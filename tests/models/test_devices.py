"""What can be checked of a second device without having one. ``tests/gpu`` has the rest."""

import copy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import quantkeep as qk
from quantkeep.loaders.source import open_source
from quantkeep.models import room
from quantkeep.quant.recipe import parse
from quantkeep.tensors.loader import TensorLoader
from quantkeep.weights.weight import materialize
from tests.cases import bitsandbytes, builtin, compressed_tensors, hqq, quanto, torchao_qat
from tests.support import fingerprint
from tests.support.architectures import LLAMA, MLP, features, llama

aten = torch.ops.aten
FIXTURES = Path(__file__).parents[1] / "formats" / "fixtures"


class MetaAsDevice(TorchDispatchMode):
    """Holds the meta device to an accelerator's rules, and gives zeros for what leaves it."""

    def __init__(self):
        super().__init__()
        self.operations, self.uploads, self.products = 0, 0, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if any(type(x) not in (torch.Tensor, nn.Parameter) for x in tensors):
            return NotImplemented
        devices, target = {x.device.type for x in tensors if x.ndim}, kwargs.get("device")
        assert len(devices) < 2, f"{func} mixes devices"
        self.operations += not func.is_view
        self.uploads += func is aten._to_copy.default and (*devices, str(target)) == ("cpu", "meta")
        self.products += [*devices] * (func.overloadpacket in (aten.mm, aten.addmm))
        if func is aten.equal.default and args[0].is_meta:
            return True
        if func is aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype).item()
        if func is aten._to_copy.default and args[0].is_meta and str(target) == "cpu":
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        return func(*args, **kwargs)


class NoLiterals(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert func is not torch.tensor or str((kwargs or {}).get("device")) != "meta"
        return func(*args, **(kwargs or {}))


def decoding(decode):
    """Return what the second decode asks of the device."""
    with MetaAsDevice():
        decode()
    with NoLiterals(), MetaAsDevice() as device:
        assert decode().is_meta
    return device


@pytest.mark.parametrize("scheme", ["int8", "int4", "fp8", "nf4", "mxfp4", "nvfp4"])
def test_a_decode_copies_nothing_to_the_device_and_is_not_cut_for_a_cache(scheme):
    counts = []
    for rows in (64, 4096):
        weight = qk.quantize(nn.Linear(4096, 64), scheme).weight.detach()
        names, (text, window) = weight.__tensor_flatten__()
        parts = [getattr(weight, name).to("meta") for name in names]
        parts = [x.repeat(rows // 64, 1) if x.ndim == 2 else x for x in parts]
        recipe = parse(text).reshaped((rows, 4096))
        device = decoding(lambda: materialize(recipe.weight(parts)))  # noqa: B023
        assert (window, device.uploads) == (None, 0)
        counts.append(device.operations)
    assert counts[0] == counts[1]


@pytest.mark.parametrize("name", ["awq/symmetric", "compressed_tensors/compressed"])
def test_nor_does_that_of_another_tool_s_weight(name):
    for weight in open_source(FIXTURES / name).stored_layers():
        parts = {role: part.to("meta") for role, part in weight.base.parts.items()}
        moved = replace(weight, base=replace(weight.base, parts=parts))
        assert decoding(lambda: materialize(moved)).uploads == 0  # noqa: B023


SPILLED = {
    f"{module.__name__.rpartition('.')[2]}-{case.name}": (case, streams)
    for module, names, streams in (
        (builtin, ("int8", "fake_fp8"), True),
        (quanto, ("qint8",), True),
        (compressed_tensors, ("w4a16_asymmetric",), False),
        (hqq, ("4bit",), False),
        (torchao_qat, ("static", "range_learning"), False),
        (bitsandbytes, ("int8",), False),
    )
    for case in module.CASES
    if case.name in names
}


@pytest.mark.parametrize("spill", ["cpu", "disk"])
@pytest.mark.parametrize("name", SPILLED)
def test_a_spilled_layer_runs_with_all_its_state_on_one_device(name, spill):
    case, streams = SPILLED[name]
    model = case.quantize(MLP.build(), MLP.run)
    qk.save(model, "saved", durable=False)
    device_map = {"0": spill, "1": "meta", "2": "meta", "3": spill}
    if name.startswith("compressed"):  # Its own dispatch refuses a tensor on the meta device.
        device_map["1"] = spill
    again = qk.load("saved", MLP.build(device="meta"), device_map=device_map)
    for _ in range(2):
        with torch.no_grad(), MetaAsDevice() as device:
            output = again(features())
        assert (output.device.type, output.shape) == ("cpu", (4, 64))
    assert set(device.products) <= {"meta" if streams else "cpu"}
    if not streams:
        with torch.no_grad():
            MLP.run(model)
            assert torch.equal(again[0](features()), model[0](features()))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("spilled", ["lm_head", "model.embed_tokens"])
def test_a_tied_weight_lives_on_the_device_once(spilled, packed, monkeypatch):
    monkeypatch.setattr("quantkeep.models.restore.dataless_tensors", lambda module: [])
    model = llama(num_hidden_layers=1).eval()
    if packed:
        qk.quantize(model, "int8", include_head=True)
        model.model.embed_tokens.weight = model.lm_head.weight
    qk.save(model, "saved")
    device_map = dict.fromkeys(["model.embed_tokens", "model.norm", "lm_head"], "meta")
    device_map |= dict.fromkeys([spilled, "model.layers", "model.rotary_emb"], "cpu")
    again = qk.load("saved", device_map=device_map)
    assert again.lm_head.weight is again.model.embed_tokens.weight
    assert again.lm_head.weight.is_meta
    with torch.no_grad(), MetaAsDevice():
        assert LLAMA.run(again).is_cpu


def test_the_buffers_inside_a_spilled_block_are_where_it_runs():
    def make():
        norm = nn.BatchNorm1d(128, affine=False)
        return nn.Sequential(nn.Linear(128, 128), nn.Sequential(norm, nn.LSTM(128, 4))).eval()

    qk.save(make(), "saved")
    again = qk.load("saved", make(), device_map={"0": "meta", "1": "cpu"})
    with torch.no_grad(), MetaAsDevice():
        assert again(features())[0].is_cpu


def stack(seed):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))


@pytest.fixture
def scarce(monkeypatch):
    """The CPU stands in for the device."""
    monkeypatch.setattr(room, "is_scarce", lambda tensor: tensor.is_cpu)


@pytest.mark.usefixtures("scarce")
@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("kind", ["model", "state", "quantized", "into quantized"])
def test_the_old_weights_leave_the_device_before_the_new_arrive(kind, strict, monkeypatch):
    saved, model = stack(0), stack(1)
    if "quantized" in kind:
        qk.quantize(saved, "int8")
        model = qk.quantize(model, "int8") if "into" in kind else model
    qk.save(saved.state_dict() if kind == "state" else saved, "saved", durable=False)
    large = [x for _, x in room._leaves(model) if x.nbytes >= 4096]
    old, values = [StorageWeakRef(x.untyped_storage()) for x in large], copy.deepcopy(large)
    read, alive = TensorLoader.stored, []

    def watched(self, key, device=torch.device("cpu")):  # noqa: B008
        alive.extend(storage for storage in old if not (device.type == "meta" or storage.expired()))
        return read(self, key, device)

    monkeypatch.setattr(TensorLoader, "stored", watched)
    assert fingerprint(qk.load("saved", model, strict=strict)) == fingerprint(saved)
    assert (len(old), alive) == (4, [])
    if "quantized" in kind:
        assert all(map(torch.equal, large, values)), "a replaced tensor keeps its values"
    else:
        assert large[0] is model[0].weight, "optimizers hold the skeleton's parameters"


@pytest.mark.usefixtures("scarce")
def test_what_a_load_does_not_replace_gets_its_values_back():
    qk.save(stack(0)[:3].append(nn.Linear(64, 32)), "saved")
    before = fingerprint(model := stack(1))
    with pytest.raises(qk.ModelMismatchError):
        qk.load("saved", model)
    assert fingerprint(model) == before
    with pytest.warns(qk.QuantkeepWarning, match="does not fit"):
        qk.load("saved", model, strict=False)
    assert fingerprint(model[3]) == fingerprint(stack(1)[3])
    assert fingerprint(model[0]) == fingerprint(stack(0)[0])
