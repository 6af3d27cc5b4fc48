"""The rest of ``test_export``, which takes too long for CI. ``make test-export`` runs both."""

import io

import peft
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import quantkeep as qk
from quantkeep.cli.main import main
from quantkeep.weights.schemes import SCHEMES
from tests.cases import hqq
from tests.quant.test_export import EXACTLY, assert_exports, noise, run_onnx
from tests.support.architectures import MIXTRAL, MLP, features, llama, tokens


def test_a_model_that_was_quantized_in_16_bits_keeps_their_roundings():
    torch.manual_seed(0)
    layers = {
        f"{name} {bits}": qk.quantize(nn.Linear(64, 6, False, dtype=dtype), name).float()
        for bits, dtype in [("bf16", torch.bfloat16), ("fp16", torch.float16)]
        for name in SCHEMES
    }
    assert_exports(layers, noise(2, 64), torch.eye(64), **EXACTLY)


def hard_values(rows):
    """Ties, values next to powers of two, zeros, and rows of very different sizes."""
    grid = torch.arange(-32.0, 32)[None] * torch.tensor([1 / 8, 7 / 32, 14, 127 / 32, 0])[:, None]
    near = (2.0 ** torch.arange(-16.0, 16)).repeat(2) * torch.tensor([1 - 2**-24, 1.75]).repeat(32)
    return torch.cat([grid, near[None], noise(rows, 64) * 10 ** noise(rows, 1)])


@pytest.mark.parametrize("dynamic", [True, False])
def test_every_scheme_rounds_inputs_bit_for_bit(dynamic):
    options = {"group_size": None, "dynamic": dynamic}
    layers = {name: qk.TensorQuantizer(name, **options) for name in SCHEMES}
    layers = {name: q for name, q in layers.items() if dynamic or not q.group_size}
    layers["zero point"] = qk.TensorQuantizer("int4", symmetric=False, dynamic=dynamic, axis=1)
    layers["percentile"] = qk.TensorQuantizer(
        calibrator="percentile", percentile=90, dynamic=dynamic, group_size=-1 if dynamic else None
    )
    for quantizer in () if dynamic else layers.values():
        quantizer.enable_calib()
        quantizer(hard_values(1)[:4])
        quantizer.load_calib_amax()
    assert_exports(layers, noise(2, 64), hard_values(200), **EXACTLY)


def test_a_percentile_of_the_whole_input_follows_the_batch():
    model = qk.TensorQuantizer(calibrator="percentile", percentile=90, dynamic=True)
    free, data = ({0: torch.export.Dim.DYNAMIC},), hard_values(20)
    ((found,),) = run_onnx(model, noise(3, 64), data, dynamic_shapes=free)
    assert torch.equal(found, model(data))


class Views(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x):
        first, second = self.weight.chunk(2)
        return x @ first.T + x @ second.T + x[:, :3] @ self.weight[::2, 1:4].T


def test_other_layers_and_states():
    def convolution():
        return nn.Sequential(nn.Unflatten(1, (4, 4, 4)), nn.Conv2d(4, 6, 3))

    torch.manual_seed(0)
    data = noise(5, 64)
    static = {"activations": "int8", "calibrate": lambda model: model(data)}
    lora = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    layers = {
        "convolution": qk.quantize(convolution(), "nf4", group_size=8),
        "fake convolution": qk.fake_quantize(convolution(), "int8", **static),
        "conv1d": qk.quantize(Conv1D(64, 64), "int4", group_size=16),
        "fake conv1d": qk.fake_quantize(Conv1D(6, 64), "nvfp4"),
        "frozen": qk.freeze(qk.fake_quantize(nn.Linear(64, 6), "int4", **static)),
        "lora": peft.get_peft_model(qk.quantize(nn.Sequential(nn.Linear(64, 6)), "int4"), lora),
        "views": Views(qk.quantize(nn.Linear(64, 8), "nvfp4").weight),
        "dynamic": qk.quantize(nn.Linear(64, 6), "fp8", activations="dynamic"),
    }
    assert_exports(layers, noise(2, 64), data)


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


@pytest.mark.parametrize("from_file", [False, True])
def test_a_restored_mixture_of_experts(from_file):
    if from_file:
        MIXTRAL.build().save_pretrained("float")
        assert main(["quantize", "float", "model", "--scheme", "int8"]) == 0
    else:
        qk.save(qk.quantize(MIXTRAL.build(), "int4", include_head=True), "model", durable=False)
    model = Logits(qk.load("model")).eval()
    model.model.set_experts_implementation("batched_mm")
    ((found,),) = run_onnx(model, tokens(), tokens().flip(1))
    torch.testing.assert_close(found, model(tokens().flip(1)))


@pytest.mark.parametrize("quantize", [qk.quantize, qk.fake_quantize])
def test_a_language_model_takes_any_batch_and_length(quantize):
    model = Logits(quantize(llama(num_hidden_layers=1), "int8", activations="dynamic")).eval()
    free, ids = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC), torch.arange(15).view(3, 5)
    ((found,),) = run_onnx(model, torch.arange(14).view(2, 7), ids, dynamic_shapes=(free,))
    torch.testing.assert_close(found, model(ids), atol=1e-4, rtol=1e-4)


def test_float16_runs_in_onnxruntime():
    layers = {
        f"{name} {quantize.__name__}": quantize(nn.Linear(64, 6, False, dtype=torch.half), name)
        for name in ("int8", "int4", "nf4", "q4_0")
        for quantize in (qk.quantize, qk.fake_quantize)
    }
    assert_exports(layers, noise(2, 64).half(), torch.eye(64).half(), **EXACTLY)


def test_a_weight_that_another_tool_packed_stays_one_operator():
    qk.save(hqq.quantized(4)(MLP.build(), None), "model", durable=False)
    model = qk.load("model", MLP.build(), portable=True).eval()
    lowered = torch.export.export(model, (features(),)).run_decompositions()
    assert lowered.graph.find_nodes(op="call_function", target=torch.ops.quantkeep.decode.default)
    assert torch.equal(lowered.module()(features()), model(features()))
    ((found,),) = run_onnx(model, features(), features(), dynamo=False)
    torch.testing.assert_close(found, model(features()))


@pytest.mark.parametrize("quantize", [qk.quantize, qk.fake_quantize])
@pytest.mark.parametrize("strict", [False, True])
def test_a_program_saves_lowers_and_leaves_the_model_as_it_was(quantize, strict):
    model, data = quantize(nn.Sequential(nn.Linear(64, 8)), "mxfp4"), noise(2, 64)
    expected = model(data)
    program = torch.export.export(model, (data,), strict=strict)
    lowered = program.run_decompositions()
    assert not [node for node in lowered.graph.nodes if "quantkeep" in str(node.target)]
    for each in (program, lowered):
        torch.export.save(each, file := io.BytesIO())
        assert torch.equal(torch.export.load(file).module()(data), expected)
    assert torch.equal(model(data), expected)


def test_a_model_in_training_mode_exports():
    model, data = qk.fake_quantize(nn.Sequential(nn.Linear(64, 8)), "int8"), noise(2, 64)
    model[0].weight.data.mul_(3)
    ((found,),) = run_onnx(model, data, data)
    torch.testing.assert_close(found, model(data))
