import json

import bitsandbytes as bnb
import pytest
import torch
import transformers
from bitsandbytes.nn.parametrize import replace_parameter_4bit
from bitsandbytes.utils import pack_dict_to_tensor, unpack_tensor_to_dict
from torch import nn

import quantkeep as qk
from tests.cases.bitsandbytes import FP4, INT8, NF4, filled, float_weight, float_weights
from tests.formats.state_files import (
    assert_reads,
    assert_refused,
    edited,
    live_schemes,
    schemes,
    write,
)
from tests.support.architectures import GPT2, LLAMA_BF16

DOUBLE = bnb.nn.LinearNF4
STATE = "0.weight.quant_state.bitsandbytes__nf4"


@pytest.fixture(autouse=True)
def _eager():
    """The library compiles its fallback kernels, which takes many seconds."""
    with torch.compiler.set_stance("force_eager"):
        yield


def build(layer, shape=(96, 256), dtype=torch.bfloat16, **options):
    torch.manual_seed(0)
    bias = nn.Parameter(torch.randn(shape[0], dtype=dtype))
    new = layer(shape[1], shape[0], True, **options)
    return nn.Sequential(filled(new, torch.randn(shape, dtype=dtype), bias))


def expected(model):
    return float_weights(model) | {"0.bias": model[0].bias}


def config(**settings):
    return {"quantization_config": {"quant_method": "bitsandbytes", **settings}}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layer", [NF4, FP4, DOUBLE, INT8], ids=["nf4", "fp4", "double", "int8"])
def test_layers_without_a_config(layer, dtype):
    model = build(layer, dtype=dtype)
    source = write(model.state_dict(), shards=3)
    assert_reads(source, expected(model))
    assert schemes(source) == live_schemes(model)


@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float16, torch.float32, torch.int8])
def test_codes_typed_as_something_else(storage):
    model = build(DOUBLE, quant_storage=storage)
    assert model.state_dict()["0.weight"].dtype == storage
    assert_reads(write(model.state_dict()), expected(model))


def test_an_odd_number_of_codes():
    model = build(DOUBLE, (5, 27))
    assert_reads(write(model.state_dict()), expected(model))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_scales_that_were_quantized_again_after_repacking(dtype):
    """Saving after a forward on AVX512-BF16 does this, and leaves the scales in half precision."""
    model, functional = build(DOUBLE, dtype=dtype), bnb.functional
    weight = model[0].weight
    repacked = functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    weight.data, weight.quant_state = repacked
    state = model.state_dict()
    assert unpack_tensor_to_dict(state[STATE])["nested_dtype"] != "float32"
    stats = {key: value for key, value in state.items() if key.startswith("0.weight.")}
    model[0].weight = bnb.nn.Params4bit.from_prequantized(state["0.weight"], stats, device="cpu")
    assert_reads(write(state), expected(model))


def test_scales_that_were_left_repacked():
    model = build(NF4)
    weight = model[0].weight
    repacked = bnb.functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    weight.data, weight.quant_state = repacked
    assert_refused(write(model.state_dict()), "absmax' is still transposed")


def test_a_stack_of_experts():
    model = nn.Sequential(nn.ParameterDict({"up": torch.randn(3, 8, 64)}))
    replace_parameter_4bit(model[0], "up", compress_statistics=True)
    assert_reads(write(model.state_dict()), {"0.up": model[0].up})


@pytest.mark.parametrize("architecture", [LLAMA_BF16, GPT2], ids=["llama", "gpt2"])
@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_8bit": True},
        {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": True,
            "bnb_4bit_quant_storage": "bfloat16",
        },
    ],
    ids=["int8", "double"],
)
def test_what_transformers_saves(architecture, settings):
    architecture.build().save_pretrained("original")
    load = transformers.AutoModelForCausalLM.from_pretrained
    quantization = transformers.BitsAndBytesConfig(**settings)
    model = load("original", quantization_config=quantization, device_map="cpu")
    model.save_pretrained("source", max_shard_size="60kB")
    weights = float_weights(load("source", device_map="cpu"))
    assert schemes("source").keys() == weights.keys()

    qk.convert("source", "kept", to="quantkeep")
    for source in ("source", "kept"):
        assert_reads(source, qk.load_state_dict("original") | weights)
    floats = load("floats").state_dict()
    assert all(torch.equal(floats[key], weights[key]) for key in weights)


def test_an_untidy_config():
    model = build(NF4)
    untidy = config(
        quant_method="BitsAndBytes", load_in_4bit=True, bnb_4bit_quant_type="NF4", new=1
    )
    source = write(model.state_dict())
    (source / "config.json").write_text(json.dumps(untidy, indent=1), "utf-8-sig", newline="\r\n")
    assert_reads(source, expected(model))


def test_int8_without_any_float_dtype_loses_nothing():
    model = build(INT8)
    source = write(edited(model.state_dict(), {"0.bias": None}))
    assert_reads(source, {"0.weight": float_weight(model[0])})


@pytest.mark.parametrize(
    ("layer", "changes", "message"),
    [
        (NF4, {"0.weight": None}, "'0.weight' is missing"),
        (NF4, {"0.weight.absmax": None}, "'0.weight.absmax' is missing"),
        (NF4, {"0.weight.absmax": torch.ones(3)}, r"absmax' has shape \[3\]"),
        (NF4, {"0.weight.nested_absmax": torch.ones(2)}, "a scale that no quantized weight uses"),
        (NF4, {STATE: None}, "'0.weight' holds codes"),
        (NF4, {STATE: torch.ones(9)}, "does not hold a JSON object"),
        (NF4, {STATE[:-3] + "int4": torch.ones(1), STATE: None}, "unknown 4-bit type 'int4'"),
        (DOUBLE, {"0.weight.nested_quant_map": None}, "nested_quant_map' is missing"),
        (INT8, {"0.SCB": None}, "'0.weight' holds codes"),
        (INT8, {"0.SCB": torch.ones(5)}, r"SCB' has shape \[5\]"),
        (INT8, {"0.weight": None}, "SCB' is a scale without its codes"),
        (INT8, {"0.weight": torch.ones(96, 256)}, "has dtype F32, not I8"),
        (INT8, {"0.weight_format": torch.tensor(3, dtype=torch.uint8)}, "tiled as col_ampere"),
    ],
)
def test_bad_tensors(layer, changes, message):
    assert_refused(write(edited(build(layer).state_dict(), changes)), message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"shape": [96, 128]}, r"not \[96, 128\] codes"),
        ({"shape": [-96, -256]}, "has the shape"),
        ({"blocksize": 128}, "absmax' has shape"),
        ({"blocksize": 0}, "has the blocksize 0"),
        ({"dtype": "load"}, "has the dtype 'load'"),
        ({"quant_type": "fp4"}, "has the quant_type 'fp4'"),
        ({"nested_offset": None}, "has the nested_offset None"),
    ],
)
def test_a_bad_quant_state(changes, message):
    state = build(DOUBLE).state_dict()
    state[STATE] = pack_dict_to_tensor(unpack_tensor_to_dict(state[STATE]) | changes)
    assert_refused(write(state), message)


@pytest.mark.parametrize(
    ("layer", "settings", "message"),
    [
        (NF4, {"load_in_8bit": True}, "has 4 bits, but the config says load_in_8bit"),
        (INT8, {"load_in_4bit": True}, "has 8 bits, but the config says load_in_4bit"),
        (NF4, {"bnb_4bit_quant_type": "fp4"}, "is nf4, but the config says fp4"),
    ],
)
def test_a_config_that_contradicts_its_tensors(layer, settings, message):
    assert_refused(write(build(layer).state_dict(), config(**settings)), message)


def test_disguised_codes_without_their_companions():
    codes = build(NF4, quant_storage=torch.bfloat16).state_dict()["0.weight"]
    settings = config(load_in_4bit=True, bnb_4bit_quant_storage="bfloat16")
    assert_refused(
        write({"0.weight": codes}, settings), "typed as bfloat16, but has no quant_state"
    )
