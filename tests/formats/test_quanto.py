import json
from pathlib import Path

import pytest
import torch
from optimum import quanto
from safetensors.torch import load_file
from torch import nn
from transformers import ResNetConfig, ResNetModel

import quantkeep as qk
from tests.formats.state_files import (
    assert_reads,
    assert_refused,
    edited,
    live_schemes,
    schemes,
    write,
)
from tests.support.architectures import CONVNET, LLAMA, LLAMA_BF16, MLP, T5, Architecture

TYPES = ["qint8", "qfloat8", "qfloat8_e4m3fnuz", "qfloat8_e5m2", "qint4", "qint2"]


def of(make):
    return Architecture(lambda: nn.Sequential(make()), None)


def build(architecture, weights, activations=None, *, frozen=True):
    model = architecture.build()
    quanto.quantize(model, weights=weights, activations=activations)
    if activations:
        with torch.no_grad(), quanto.Calibration(streamline=False):
            architecture.run(model)
    if frozen:
        quanto.freeze(model)
    return model


def write_map(model, changes=()):
    modules = quanto.quantization_map(model) | dict(changes)
    Path("source/quantization_map.json").write_text(json.dumps(modules), "utf-8-sig")


def expected(architecture, model):
    """What quanto's own loader makes of the files."""
    files = Path("source").glob("*.safetensors")
    state = {key: value for file in files for key, value in load_file(file).items()}
    loaded = architecture.build(seed=1)
    keys = list(loaded.state_dict())
    quanto.requantize(loaded, state, quanto.quantization_map(model))
    weights = {
        f"{name}.weight": module.qweight.dequantize()
        for name, module in loaded.named_modules()
        if getattr(module, "weight_qtype", None)
    }
    return {key: weights[key] if key in weights else model.state_dict()[key] for key in keys}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("weights", TYPES)
def test_layers_with_biases_need_no_map_or_config(weights, dtype):
    model = build(MLP.to(dtype), weights)
    source = write(model.state_dict(), shards=3)
    assert_reads(source, expected(MLP.to(dtype), model))
    assert schemes(source) == live_schemes(model)


@pytest.mark.parametrize("weights", ["qint8", "qint4", "qint2"])
@pytest.mark.parametrize("shape", [(1, 50), (1, 384), (5, 130), (7, 192), (3, 160)], ids=str)
def test_odd_shapes(shape, weights):
    architecture = of(lambda: nn.Linear(*shape[::-1]))
    model = build(architecture, weights)
    assert_reads(write(model.state_dict()), expected(architecture, model))


@pytest.mark.parametrize("weights", ["qint8", "qfloat8", "qint4", "qint2"])
def test_convolutions(weights):
    model = build(CONVNET, weights)
    source = write(model.state_dict())
    assert_reads(source, expected(CONVNET, model))
    assert schemes(source) == live_schemes(model)


def test_a_grouped_convolution_is_not_taken_for_a_matrix():
    model = build(of(lambda: nn.Sequential(nn.Conv2d(3, 32, 3), nn.Conv2d(32, 8, 3))), "qint4")
    assert_refused(write(model.state_dict()), "does not tell a convolution from a matrix")


def test_a_grouped_convolution_takes_its_shape_from_the_config():
    config = ResNetConfig(embedding_size=32, hidden_sizes=[32], depths=[1], layer_type="basic")
    config.architectures = ["ResNetModel"]
    architecture = Architecture(lambda: ResNetModel(config), None)
    model = build(architecture, "qint4")
    assert_reads(write(model.state_dict(), config.to_diff_dict()), expected(architecture, model))


@pytest.mark.parametrize("weights", ["qint8", "qint4"])
def test_what_the_transformers_wrapper_saves(weights):
    wrapper = quanto.QuantizedModelForCausalLM.quantize(LLAMA_BF16.build(), weights=weights)
    wrapper.save_pretrained("source")
    floats = expected(LLAMA_BF16, wrapper._wrapped)
    assert_reads("source", floats)
    assert not Path("floats/quanto_qmap.json").exists()
    assert schemes("source") == live_schemes(wrapper._wrapped)
    qk.convert("source", "kept", to="quantkeep")
    assert_reads("kept", floats)


def test_inspect_says_what_only_a_conversion_can_find():
    model = build(T5, "qint4")
    config = model.config.to_diff_dict() | {"architectures": [type(model).__name__]}
    source = write(model.state_dict(), config)
    with pytest.warns(qk.QuantkeepWarning, match="quanto stores no shape"):
        qk.inspect(source)
    assert len(qk.convert(source, "floats", to="float").converted) == 17


def test_int4_with_neither_a_bias_nor_a_config():
    source = write(build(LLAMA, "qint4").state_dict())
    assert_refused(source, "stores no shape for them: it has no bias, and no config.json")


def test_an_architecture_that_contradicts_the_codes():
    model = build(LLAMA, "qint4")
    config = {"architectures": ["LlamaForCausalLM"], "intermediate_size": 512}
    source = write(model.state_dict(), model.config.to_diff_dict() | config)
    assert_refused(source, "but the config implies the shape")


def test_two_rows_need_the_map_to_tell_their_width():
    architecture = of(lambda: nn.Linear(50, 2))
    model = build(architecture, "qint2")
    source = write(model.state_dict())
    assert_refused(source, "may be qint4 or qint2")
    write_map(model)
    assert_reads(source, expected(architecture, model))


@pytest.mark.parametrize("mapped", [True, False])
def test_calibrated_activations(mapped):
    architecture = Architecture(MLP.make, lambda model: model(torch.randn(4, 128).bfloat16()))
    architecture = architecture.to(torch.bfloat16)
    model = build(architecture, "qint8", "qint8")
    source = write(model.state_dict())
    if mapped:
        write_map(model)
    assert_refused(source, "calibrated activation scales of 0, 3, 1")
    assert_reads(source, expected(architecture, model), allow_lossy=True)


@pytest.mark.parametrize("weights", ["qint8", "qfloat8", "qint4", "qint2"])
def test_weights_that_were_not_frozen(weights):
    architecture = MLP.to(torch.bfloat16)
    model = build(architecture, weights, frozen=False)
    source = write(model.state_dict())
    write_map(model)
    assert_reads(source, expected(architecture, model))
    assert schemes(source) == live_schemes(model)


def test_other_tensors_with_the_names_of_its_scales_are_kept():
    state = {"gate.input_scale": torch.ones(2), "gate.output_scale": torch.ones(2)}
    assert_reads(write(state), state)


@pytest.mark.parametrize(
    ("weights", "changes", "message"),
    [
        ("qint8", {"3.weight._scale": None}, "_scale' is missing"),
        ("qint8", {"3.weight._data": None}, "a scale that no quantized weight uses"),
        ("qint8", {"3.weight._scale": torch.ones(1, 256)}, "does not fit"),
        ("qint8", {"3.weight._data": torch.ones(64, 256)}, "has dtype F32"),
        ("qint8", {"3.weight._shift": torch.ones(64, 1)}, "a scale that no quantized weight uses"),
        ("qint8", {"3.weight": torch.ones(64, 256)}, "both as floats and as codes"),
        ("qint4", {"3.weight._shift": None}, "_shift' is missing"),
        ("qint4", {"3.weight._shift": torch.ones(128, 1).half()}, "has dtype F16"),
        ("qint4", {"3.weight._data._data": torch.ones(9, 128).byte()}, "do not pack 128 groups"),
        ("qint4", {"3.bias": torch.ones(7)}, "but its bias implies the shape"),
    ],
)
def test_bad_tensors(weights, changes, message):
    assert_refused(write(edited(build(MLP, weights).state_dict(), changes)), message)


@pytest.mark.parametrize(
    ("weights", "claimed", "message"),
    [
        ("qint8", "QInt4", "is qint8, but the quantization map says qint4"),
        ("qint4", "qint2", "is qint4, but the quantization map says qint2"),
        ("qint4", "qint3", "unknown type 'qint3'"),
    ],
)
def test_a_map_that_contradicts_its_tensors(weights, claimed, message):
    model = build(MLP, weights)
    source = write(model.state_dict())
    write_map(model, {"3": {"weights": claimed, "activations": "none"}})
    assert_refused(source, message)
