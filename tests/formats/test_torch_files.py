"""Files of ``torch.save``, read through the same readers as safetensors."""

import argparse
import copy
import json
import shutil
import zipfile
from pathlib import Path

import bitsandbytes as bnb
import fsspec
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization import quantize_fx

import quantkeep as qk
from quantkeep.cli.main import main
from quantkeep.loaders.opening import open_stored
from tests.cases import torchao_tensors
from tests.formats.state_files import assert_reads, assert_refused, digests, floats_of, schemes
from tests.support import run_python
from tests.support.architectures import LLAMA, MLP, features, images

FIXTURES = Path(__file__).parent / "fixtures"
OLD = FIXTURES / "torchao_old"


@pytest.mark.parametrize("name", ["gptq/gpt2", "awq/symmetric", "compressed_tensors/compressed"])
def test_a_bin_folder_is_what_its_tensors_are_in_safetensors(name):
    shutil.copytree(FIXTURES / name, "old", ignore=shutil.ignore_patterns("*.safetensors"))
    state = load_file(FIXTURES / name / "model.safetensors")
    homes = {key: f"pytorch_model-{at % 2}.bin" for at, key in enumerate(state)}
    Path("old/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    for home in set(homes.values()):
        torch.save({k: v for k, v in state.items() if homes[k] == home}, f"old/{home}")
    assert schemes("old") == schemes(FIXTURES / name) != {}
    assert qk.inspect("old").files == ("pytorch_model-0.bin", "pytorch_model-1.bin")
    assert qk.verify("old").tensors == len(state)
    assert qk.diff("old", FIXTURES / name).equal
    assert qk.check("old").objections == qk.check(FIXTURES / name).objections
    qk.convert("old", "new", to="quantkeep")
    assert qk.diff("new", FIXTURES / name).equal


def test_weights_under_another_name_are_found_beside_a_config():
    shutil.copytree(original := FIXTURES / "gptq/gpt2", "old")
    torch.save(load_file("old/model.safetensors"), "old/gptq_model-4bit-128g.bin")
    Path("old/model.safetensors").unlink()
    torch.save(argparse.Namespace(), "old/training_args.bin")
    assert qk.diff("old", original).equal
    qk.convert("old", "floats", to="float")
    assert not list(Path("floats").glob("*.bin"))
    torch.save({}, "old/ema.pt")
    with pytest.raises(qk.UsageError, match=r"several checkpoints \(ema.pt"):
        qk.inspect("old")
    Path("run").mkdir()
    torch.save({}, "run/data.pt")
    for absent in ("run", "run/model.pt"):
        with pytest.raises(qk.CheckpointNotFoundError):
            qk.inspect(absent)


def test_a_file_is_known_by_its_first_bytes():
    state = {"weight": torch.ones(2, 2)}
    save_file(state, "safe.bin")
    torch.save(state, "best.pth.tar")
    torch.save(state, "stream", _use_new_zipfile_serialization=False)
    for path in ("safe.bin", "best.pth.tar", "stream"):
        assert_reads(path, state)


def test_a_trainer_s_file_is_listed():
    torch.save({"epoch": 3, "state_dict": nn.Linear(4, 2).state_dict()}, "last.ckpt")
    shapes = {layer.name: layer.shape for layer in qk.inspect("last.ckpt").layers}
    assert shapes == {"state_dict.weight": (2, 4), "state_dict.bias": (2,)}


@pytest.mark.parametrize(
    "around",
    [
        lambda state: {"module": state},
        lambda state: {"state_dict": state, "epoch": 3, "loss": torch.ones(())},
        lambda state: {"model": state, "ema": MLP.build(seed=1).state_dict()},
        lambda state: {"G": state, "optimizer": {"state": {"0.weight": {"step": torch.ones(())}}}},
        lambda state: {"state": {"model": state, "seed": 1}},
    ],
)
def test_the_state_dict_in_a_trainer_s_file(around):
    torch.save(contents := around(state := MLP.build().state_dict()), "last.ckpt")
    with pytest.warns(qk.QuantkeepWarning, match="Only the state dict under"):
        assert_reads("last.ckpt", state)
    assert digests(qk.load("last.ckpt", MLP.build(device="meta")).state_dict()) == digests(state)
    qk.convert("last.ckpt", "copy", to="quantkeep")
    assert qk.load_state_dict("copy").keys() == contents.keys()
    assert qk.diff("last.ckpt", "copy").equal
    assert qk.diff("last.ckpt", "floats").equal


def test_a_trainer_s_quantized_state_dict():
    torch.save({"model": (model := small("int8")).state_dict(), "step": 1}, "last.pt")
    with pytest.warns(qk.QuantkeepWarning, match="Only the state dict under 'model'"):
        assert_reads("last.pt", qk.dequantized_state_dict(model))


def test_several_state_dicts_need_a_choice():
    torch.save({name: MLP.build().state_dict() for name in ("G", "D")}, "gan.pt")
    assert_refused("gan.pt", r"under 'G', 'D'.*torch\.load\(path\)\['G'\]")
    qk.convert("gan.pt", "copy", to="quantkeep")
    assert qk.diff("gan.pt", "copy").equal


@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes(bits):
    torch.manual_seed(0)
    if bits == 4:
        layer = bnb.nn.Linear4bit(64, 8, quant_type="nf4").to("cpu")
        values = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    else:
        layer = bnb.nn.Linear8bitLt(64, 8, has_fp16_weights=False).to("cpu")
        values = bnb.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
    torch.save(state := layer.state_dict(), "model.bin")
    assert_reads("model.bin", {"weight": values, "bias": layer.bias})
    if bits == 8:
        torch.save(state | {"weight_format": "row"}, "model.bin")
        assert_reads("model.bin", {"weight": values, "bias": layer.bias})
        torch.save(state | {"weight_format": "col32"}, "model.bin")
        assert_refused("model.bin", "'weight' is tiled as col32")


def small(name):
    case = next(case for case in torchao_tensors.CASES if case.name == name)
    return case.quantize(MLP.to(case.architecture.dtype).build(), None)


@pytest.mark.parametrize(
    "name",
    [
        *("int8", "int8_dynamic", "int8_per_tensor", "float8", "intx", "int8_activation_int4"),
        *("nf4", "mxfp8", "mxfp4", "nvfp4"),
    ],
)
def test_torchao(name):
    model = small(name)
    torch.save(model.state_dict(), "model.pt")
    allowed = set(torch.serialization.get_safe_globals())
    assert_reads("model.pt", model.state_dict() | torchao_tensors.float_weights(model))
    assert set(torch.serialization.get_safe_globals()) == allowed
    qk.save(model, "live")
    assert schemes("model.pt") == schemes("live")
    qk.convert("model.pt", "new", to="quantkeep")
    assert qk.diff("new", "live").equal
    assert load_file("new/model.safetensors")["0.weight"].shape == (0,)


def test_a_torchao_folder_loads_portably_and_only_so():
    model = torchao_tensors.CASES[0].build()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained("old")
    torch.save(model.state_dict(), "old/pytorch_model.bin")
    with pytest.raises(qk.UnsupportedError, match="portable=True"):
        qk.load("old")
    with pytest.raises(qk.UnsupportedError, match="portable=True"):
        qk.load_state_dict("old")
    portable = qk.load("old", portable=True)
    assert portable.lm_head.weight is portable.model.embed_tokens.weight
    assert torch.equal(LLAMA.run(portable), LLAMA.run(qk.dequantize(model)))


@pytest.mark.parametrize("version", ["0.12.0", "0.16.0"])
def test_older_torchao(version):
    expected = json.loads((OLD / f"{version}.json").read_text())
    assert digests(floats_of(OLD / f"{version}.bin")) == expected
    found = {key.partition(".")[0]: x for key, (x, _) in schemes(OLD / f"{version}.bin").items()}
    assert found == {
        "int8": "int8 per-row",
        "int8_groups": "int8 g32",
        "int8_dynamic": "int8 per-row, activations",
        "int4_dynamic": "int4 g32, activations",
        "int3": "int3 g32",
        "float8": "float8_e4m3fn per-row",
        "float8_dynamic": "float8_e4m3fn per-tensor, activations",
    }


def test_codes_in_one_processor_s_order_are_refused():
    torch.save(small("int4_cpu").state_dict(), "model.pt")
    for path in ("model.pt", OLD / "int4_cpu.bin"):
        assert_refused(path, r"'0\.weight' is an Int4.*depends on the processor.*quantkeep\.save")


def test_no_library_is_imported_and_safetensors_need_no_torch():
    torch.save(small("int8").state_dict(), "model.pt")
    program = f"""
import sys, quantkeep as qk
qk.inspect({str(FIXTURES / "gptq/gpt2")!r})
assert "torch" not in sys.modules
assert qk.inspect("model.pt").layers[0].scheme == "int8 per-row"
assert qk.inspect({str(OLD / "0.12.0.bin")!r}).layers[0].quantized
assert "torchao" not in sys.modules
"""
    run_python("-c", program)


def test_what_the_process_allows_makes_no_difference():
    torch.save({"weight": torch.ones(2), "arguments": argparse.Namespace()}, "model.pt")
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert_refused("model.pt", r"model\.pt .*never fully unpickled.*argparse\.Namespace")
    torch.save({"models": [small("int8").state_dict()]}, "nested.pt")
    assert_refused("nested.pt", r"nested\.pt: 'models' holds a Int8Tensor.*by itself")


@pytest.mark.parametrize(
    "spec",
    [ao.default_dynamic_qconfig, ao.per_channel_dynamic_qconfig, ao.float16_dynamic_qconfig],
)
def test_torch_ao_s_dynamic_layers(spec):
    model = MLP.build()
    model[3].bias = None
    quantized = ao.quantize_dynamic(model, {nn.Linear: spec})
    torch.save(quantized.state_dict(), "m.pth")
    weights = {f"{at}.weight": quantized[at].weight().dequantize() for at in (0, 3)}
    assert main(["dequantize", "m.pth", "out"]) == 0
    assert digests(qk.load_state_dict("out")) == digests(model.state_dict() | weights)
    assert qk.diff("m.pth", "out").equal
    portable = qk.load("m.pth", copy.deepcopy(model), portable=True)
    assert torch.equal(MLP.run(portable), MLP.run(qk.load("out", copy.deepcopy(model))))
    qk.convert("m.pth", "new", to="quantkeep")
    again = ao.quantize_dynamic(MLP.build(seed=1), {nn.Linear: spec})
    again.load_state_dict(qk.load_state_dict("new"))
    assert torch.equal(again(features()), quantized(features()))
    assert qk.diff("new", "out").equal


@pytest.mark.parametrize("name", ["", "_4bit"])
def test_torch_ao_s_embeddings(name):
    model = nn.Sequential(nn.Embedding(8, 16))
    spec = getattr(ao, f"float_qparams_weight_only_qconfig{name}")
    quantized = ao.quantize_dynamic(model, {nn.Embedding: spec})
    torch.save(quantized.state_dict(), "m.pth")
    assert_reads("m.pth", {"0.weight": quantized[0].weight().dequantize()})


@pytest.mark.parametrize("traced", [False, True])
def test_torch_ao_s_static_layers(traced):
    layers = nn.Conv2d(3, 4, 3, bias=False), nn.Flatten(), nn.Linear(784, 2)
    if traced:
        mapping = ao.get_default_qconfig_mapping()
        model = quantize_fx.prepare_fx(nn.Sequential(nn.Identity(), *layers), mapping, (images(),))
    else:
        model = nn.Sequential(ao.QuantStub(), *layers, ao.DeQuantStub())
        model.qconfig = ao.get_default_qconfig()
        model = ao.prepare(model)
    model(images())
    model = (quantize_fx.convert_fx if traced else ao.convert)(model)
    torch.save(model.state_dict(), "m.pth")
    assert_refused("m.pth", "calibrated activation scales")
    expected = {f"{at}.weight": model.get_submodule(at).weight().dequantize() for at in "13"}
    assert_reads("m.pth", expected | {"3.bias": layers[2].bias}, allow_lossy=True)


def test_torch_ao_s_recurrent_layers_are_refused_with_a_remedy():
    torch.save(ao.quantize_dynamic(nn.Sequential(nn.LSTM(4, 4))).state_dict(), "m.pth")
    assert_refused("m.pth", r"m\.pth .*LSTM.*quantkeep\.save")


def awkward():
    whole = torch.arange(48.0).view(6, 8)
    return {
        "a.weight": whole,
        "b.weight": whole,
        "rows": whole[2:4],
        "turned": whole.T,
        "expanded": torch.ones(1).expand(3, 2),
        "empty": torch.ones(0, 2),
        "number": torch.tensor(3),
        "trained": nn.Parameter(torch.ones(2).bfloat16()),
    }


@pytest.mark.parametrize("form", ["zip", "deflated", "stream", "remote"])
def test_any_layout_of_a_tensor_and_of_the_file(form):
    state, path = awkward(), "model.pt"
    torch.save(state, path, _use_new_zipfile_serialization=form != "stream")
    if form == "deflated":
        with zipfile.ZipFile("model.pt") as old, zipfile.ZipFile(path := "again.pt", "w") as new:
            for name in old.namelist():
                new.writestr(name, old.read(name), zipfile.ZIP_DEFLATED)
    if form == "remote":
        fsspec.filesystem("memory").put_file("model.pt", path := "memory://pickled/model.pt")
    assert_reads(path, state)
    assert {x.name: x.tied_to for x in qk.inspect(path).layers}["b.weight"] == "a.weight"
    assert type(qk.load_state_dict(path)["trained"]) is nn.Parameter


def test_tensors_are_read_where_they_lie():
    state = awkward() | {"codes": torch.quantize_per_tensor(torch.ones(4), 0.5, 1, torch.qint8)}
    torch.save(state, "model.pt")
    in_place, copies = open_stored(Path("model.pt")).shards
    assert list(copies.header.entries) == ["turned", "expanded"]
    start, end = in_place.span("rows")
    assert Path("model.pt").read_bytes()[start:end] == state["rows"].numpy().tobytes()


def test_plain_values_and_our_own_tensors_are_kept():
    state = qk.quantize(MLP.build(), "int4").state_dict()
    torch.save(state | {"step": 3, "more": {"moments": [torch.ones(2)]}}, "model.pt")
    qk.convert("model.pt", "new", to="quantkeep")
    again = qk.load_state_dict("new")
    assert (again.pop("step"), again.pop("more")["moments"][0].tolist()) == (3, [1, 1])
    assert digests(again) == digests(state)


def test_sizes_that_the_file_does_not_hold_are_refused():
    torch.save({"w": torch.ones(1).expand(1 << 20, 1 << 20)}, "wide.pt")
    assert_refused("wide.pt", "'w' declares 4,398,046,511,104 bytes")
    (loop := []).append(loop)
    torch.save({"w": loop}, "loop.pt")
    assert_refused("loop.pt", "nested past the limit")
    torch.save({"a": torch.ones(64), "b": torch.ones(64)}, "model.pt")
    with zipfile.ZipFile("model.pt") as old, zipfile.ZipFile("short.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name)[: 8 if name.endswith("data/0") else None])
    with pytest.raises(qk.CorruptCheckpointError, match=r"short\.pt"):
        qk.inspect("short.pt")
