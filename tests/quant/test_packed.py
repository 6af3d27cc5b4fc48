"""QuantizedTensor behaves as its float values, and portable loads run on it."""

import copy
import io
import json
import pickle
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import quantkeep as qk
from tests.cases import all_cases
from tests.formats.gptq_support import FIXTURES
from tests.support import digest, edit_manifest, run_python
from tests.support.architectures import LLAMA, MLP, features, tokens

CASES = all_cases()


def packed(scheme="nf4", dtype=torch.float32):
    torch.manual_seed(0)
    return qk.quantize(nn.Linear(128, 24, dtype=dtype), scheme).weight


OPERATIONS = {
    "linear": lambda w: F.linear(features(), w),
    "matmul": lambda w: features()[:, :24] @ w,
    "embedding": lambda w: F.embedding(torch.tensor([[3, 0], [23, 3]]), w),
    "convolution": lambda w: F.conv1d(features().view(4, 32, 4), w.view(24, 32, 4)),
    "arithmetic": lambda w: (w * 2 + w).abs().sum(0),
    "rows": lambda w: w[3:11] + 0,
    "row": lambda w: w[5] + 0,
    "columns": lambda w: w[:, 5:50:3].T.contiguous() + 0,
    "index": lambda w: w[torch.tensor([4, 1])],
    "chunks": lambda w: torch.cat(w.chunk(5, 1), 1),
    "reshape": lambda w: w.T.reshape(-1, 6) + 0,
    "copy": lambda w: torch.empty(24, 128).copy_(w),
    "copy with a cast": lambda w: torch.empty(24, 128, dtype=torch.bfloat16).copy_(w),
    "copy with strides": lambda w: torch.empty(128, 24).T.copy_(w).contiguous(),
    "copy to many": lambda w: torch.empty(2, 24, 128).copy_(w),
    "integers": lambda w: (w * 100).to(torch.int8) + w.to(torch.int8),
    "list": lambda w: torch.tensor(w.tolist()),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_sees_the_float_values(name, mode):
    weight = packed()
    with mode():
        assert digest(OPERATIONS[name](weight)) == digest(OPERATIONS[name](weight.dequantize()))


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.add_(1),
        lambda w: w[0].zero_(),
        lambda w: w.data.copy_(torch.zeros(24, 128)),
        lambda w: w.copy_(packed("int8")),
        lambda w: torch.add(w, 1, out=w),
        lambda w: w.view(torch.int32),
    ],
)
def test_writing_and_reading_raw_codes_raise(write):
    weight = packed()
    with pytest.raises(qk.UnsupportedError, match="QuantizedTensor"):
        write(weight)
    assert digest(weight) == digest(packed())


def through_torch_save(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    other = qk.quantize(MLP.build(seed=1), "int4")
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return other


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_torch_save],
)
def test_copies_stay_packed(duplicate):
    model = qk.quantize(MLP.build(), "int4")
    twin = duplicate(model)
    assert isinstance(twin[0].weight, nn.Parameter)
    assert digest(twin[0].weight) == digest(model[0].weight)
    assert qk.storage_id(twin[0].weight) != qk.storage_id(model[0].weight)


@pytest.mark.parametrize("scheme", ["int8", "nf4", "nvfp4"])
def test_moves_keep_the_codes_and_cast_the_values(scheme):
    model = qk.quantize(MLP.build().bfloat16(), scheme)
    values, size = model[0].weight.dequantize(), qk.storage_size(model[0].weight)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        weight = model.to(dtype)[0].weight
        assert (digest(weight.dequantize()), qk.storage_size(weight)) == (
            digest(values.to(dtype)),
            size,
        )
        qk.save(model, "saved")
        assert digest(qk.load("saved", MLP.build())[0].weight) == digest(weight)
    assert model.to("meta")(features().bfloat16().to("meta")).shape == (4, 64)


def test_lora_trains_over_it_without_keeping_floats():
    results = []
    for prepare in (lambda model: model, qk.dequantize):
        base = prepare(qk.quantize(LLAMA.build(), "nf4"))
        model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False))
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, k=kept: k.append(t) or t, lambda t: t
        ):
            model(tokens(), labels=tokens()).loss.backward()
        results.append([p.grad for p in model.parameters() if p.requires_grad])
        assert any(isinstance(t, qk.QuantizedTensor) for t in kept) == (len(results) == 1)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_it_compiles_into_one_graph(backend):
    model = qk.quantize(MLP.build(), "int4")
    results = []
    for each in (model, torch.compile(model, backend=backend, fullgraph=True)):
        (output := each(inputs := features().requires_grad_())).sum().backward()
        results.append([output, inputs.grad])
    torch.testing.assert_close(*results)


def test_a_fake_quantized_model_compiles():
    model = qk.fake_quantize(MLP.build(), "int4", activations="int8", calibrate=MLP.run)
    assert torch.equal(MLP.run(torch.compile(model, backend="aot_eager")), MLP.run(model))


def test_parts_that_do_not_fit_are_refused():
    qk.save(qk.quantize(MLP.build(), "int4"), "saved.safetensors")
    edit_manifest(
        "saved.safetensors",
        lambda m: m["tensors"]["0.weight"]["parts"].update(scale="3.weight.scale"),
    )
    with pytest.raises(qk.CorruptCheckpointError, match="scale has the shape"):
        qk.load("saved.safetensors", MLP.build())


PORTABLE = [
    *("torchao_tensors-int4_cpu", "torchao_tensors-intx_tied", "torchao_tensors-int8_t5"),
    *("quanto-qint4", "quanto-qint4_convnet", "bitsandbytes-nf4_double", "hqq-3bit"),
    *("bitsandbytes-nf4_gpt2_unmarked", "modelopt-int4_awq_gpt2_compressed", "modelopt-fp8_moe"),
    *("compressed_tensors-nvfp4_compressed", "torch_ao-dynamic", "peft-nf4", "peft-gpt2"),
]


@pytest.mark.filterwarnings("ignore::quantkeep.QuantkeepWarning")
@pytest.mark.parametrize("device_map", [None, {"": "disk"}])
@pytest.mark.parametrize("name", PORTABLE)
@torch.no_grad()
def test_a_portable_load_runs_as_the_float_export(name, device_map):
    architecture = CASES[name].architecture
    qk.save(source := CASES[name].build().eval(), "saved", durable=False)
    expected = architecture.build(seed=1)
    expected.load_state_dict(qk.dequantized_state_dict(source), assign=True)
    model = qk.load(
        "saved", architecture.build(device="meta"), portable=True, device_map=device_map
    )
    assert any(isinstance(weight, qk.QuantizedTensor) for weight in model.parameters())
    assert torch.equal(architecture.run(model), architecture.run(expected))
    qk.save(model, "again", durable=False)
    again = qk.load("again", architecture.build(device="meta"))
    assert torch.equal(architecture.run(again), architecture.run(expected))


@pytest.mark.parametrize("name", ["modelopt-int8", "torchao_tensors-int8_dynamic"])
def test_a_portable_load_reports_activation_quantization(name):
    qk.save(CASES[name].build(), "saved")
    with pytest.warns(qk.QuantkeepWarning, match=r"activations of model\.layers\.0\.self_attn"):
        qk.load("saved", portable=True)


def test_gptq_generates_without_any_quantization_library():
    qk.convert(FIXTURES / "gptq/llama", "floats", to="float")
    floats = transformers.AutoModelForCausalLM.from_pretrained("floats")
    code = f"""
import sys, torch
from tests.support.without_libraries import QUANTIZERS
sys.modules.update(dict.fromkeys([*QUANTIZERS, "gptqmodel", "auto_gptq", "auto_round"]))
import quantkeep as qk
model = qk.load({str(FIXTURES / "gptq/llama")!r}, portable=True)
weight = model.model.layers[0].mlp.up_proj.weight
assert qk.storage_size(weight) < weight.numel()
print(model.generate(torch.arange(3, 9)[None], max_new_tokens=12).tolist())
"""
    expected = floats.generate(torch.arange(3, 9)[None], max_new_tokens=12).tolist()
    assert json.loads(run_python("-c", code)) == expected
    with pytest.raises(qk.UnsupportedError, match="portable=True"):
        qk.load(FIXTURES / "gptq/llama")


@pytest.mark.parametrize("name", ["awq/llama", "gptq/gpt2", "gptq/mixed", "gguf/k_quants.gguf"])
@torch.no_grad()
def test_other_tools_checkpoints_run_packed(name):
    qk.convert(FIXTURES / name, "floats", to="float")
    floats = transformers.AutoModelForCausalLM.from_pretrained("floats")
    model, inputs = qk.load(FIXTURES / name, portable=True), torch.arange(3, 9)[None]
    assert torch.equal(model(inputs).logits, floats(inputs).logits)


@pytest.mark.parametrize(
    "compile_",
    [
        lambda model, data: torch.jit.script(model),
        lambda model, data: torch.jit.trace(model, data),
        lambda model, data: torch.jit.trace(lambda x: model(x), data),
    ],
    ids=["script", "trace", "function"],
)
def test_a_torchscript_file_is_refused_until_the_model_is_dequantized(compile_):
    model = qk.quantize(nn.Sequential(nn.Linear(64, 8)), "int8").requires_grad_(False)
    data = torch.randn(2, 64)
    expected = model(data)
    compiled = compile_(model, data)
    assert torch.equal(compiled(data), expected)
    for target in ("model.pt", io.BytesIO()):
        with pytest.raises(qk.UnsupportedError, match="TorchScript file cannot hold"):
            torch.jit.save(compiled, target)
    assert not Path("model.pt").exists()
    torch.jit.save(compile_(qk.dequantize(model), data), "model.pt")
    assert torch.equal(torch.jit.load("model.pt")(data), expected)


ON_META = """
import importlib, pkgutil, sys, torch
with torch.device("meta"):
    import quantkeep.quant, quantkeep.weights
    for package in (quantkeep.quant, quantkeep.weights):
        for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
            importlib.import_module(module.name)
    quantkeep.quantize
for name, module in [*sys.modules.items()]:
    for key, value in vars(module).items() if name.startswith("quantkeep") else ():
        for item in value.values() if isinstance(value, dict) else [value]:
            assert not (isinstance(item, torch.Tensor) and item.is_meta), (name, key)
torch.manual_seed(0)
print(quantkeep.quantize(torch.nn.Linear(64, 8), "mxfp4")(torch.ones(64)).tolist())
"""


def test_a_first_use_on_the_meta_device_leaves_the_tables_real():
    torch.manual_seed(0)
    expected = qk.quantize(nn.Linear(64, 8), "mxfp4")(torch.ones(64)).tolist()
    assert run_python("-c", ON_META).strip() == str(expected)
