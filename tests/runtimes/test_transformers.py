"""Each rule for transformers, against what `from_pretrained` really does."""

import json

import pytest
import torch
import transformers
from optimum import quanto
from safetensors.torch import load_file
from torchao.quantization import Int8WeightOnlyConfig

import quantkeep as qk
from tests.cases.hqq import whole_model
from tests.formats.folders import write_folder
from tests.formats.test_hqq import state_of
from tests.runtimes.cases import EVERY, predicted
from tests.runtimes.fixtures.make import build
from tests.runtimes.outlines import write

pytestmark = pytest.mark.filterwarnings("ignore")

CASES = [
    *("llava int8", "vit int8", "mixtral int8", "llama4 fp8", "t5 int8", "siglip int8"),
    *(f"mixtral {scheme} without routers" for scheme in ("fp8", "int4", "mxfp4", "nvfp4")),
    *("llama mxfp4 from float32", "llama int8 with v_proj in int4", "llama fp8 in groups"),
    *("llama4 floats with a stack of codes", "mixtral floats under their names in memory"),
    *("llama KV", "llama NVFP4", "qwen3_moe W8A8", "qwen3_moe FP8_BLOCK"),
    *("mixtral W4A16", "paligemma FP8_DYNAMIC"),
    *("a pattern for targets", "a pattern that misses a layer", "fused names alone"),
    *("a packed layer in ignore", "an ending in ignore", "no head in ignore", "v_proj in ignore"),
    *("another group size", "activation order", "frozen", "no input scales", "a packed embedding"),
    *("a cache without scales", "experts in smaller blocks", "a router that is not ignored"),
    *("a group for experts", "a group for one expert", "int8 experts in a later group"),
]


@torch.no_grad()
def outcome(folder):
    """Run the model once, which also unpacks it, and compare its weights with the right ones."""
    cls = getattr(
        transformers, json.loads((folder / "config.json").read_text())["architectures"][0]
    )
    tokens = torch.arange(3, 7)[None]
    inputs = {"input_ids": tokens, "pixel_values": torch.ones(1, 3, 16, 16)}
    try:
        model, report = cls.from_pretrained(folder, output_loading_info=True)
        more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
        model(**{model.main_input_name: inputs[model.main_input_name]}, **more)
    except Exception:
        return "raises"
    if report["missing_keys"] or any("scale" in key for key in report["unexpected_keys"]):
        return "wrong"
    qk.convert(folder, "floats", to="float", allow_lossy=True)
    state, expected = qk.dequantized_state_dict(model), cls.from_pretrained("floats").state_dict()
    errors = ((state[k].float() - v.float()).norm() / v.float().norm() for k, v in expected.items())
    return "wrong" if any(error > 2**-7 for error in errors) else "right"


def assert_predicted(folder):
    assert outcome(folder) == predicted(qk.check(folder, runtime="transformers"))


@pytest.mark.parametrize("name", CASES)
def test_the_rules_predict_what_transformers_does(name):
    assert_predicted(write(EVERY[name], "served"))


@pytest.mark.parametrize(
    ("scale", "shape", "settings"),
    [
        ("weight_scale_inv", (1, 1), {"quant_method": "fp8", "weight_block_size": [128, 128]}),
        ("weight_scale", (), {"quant_method": "fp8", "activation_scheme": "dynamic"}),
        ("weight_scale", (), {"quant_method": "modelopt", "quant_algo": "FP8"}),
        ("weight_scale", (), None),
    ],
)
def test_fp8_under_other_methods(scale, shape, settings):
    state = (model := build("llama")).state_dict()
    for key in [key for key in state if key.endswith("_proj.weight")]:
        state[key.replace("weight", scale)] = torch.full(shape, 2.0**-10)
        if settings and "quant_algo" in settings:
            state[key.replace("weight", "input_scale")] = torch.ones(())
        state[key] = (state[key] * 2**10).to(torch.float8_e4m3fn)
    config = model.config.to_diff_dict() | {"architectures": [type(model).__name__]}
    assert_predicted(write_folder(state, config | {"quantization_config": settings}))


@pytest.mark.parametrize(
    "make",
    [
        lambda: transformers.TorchAoConfig(Int8WeightOnlyConfig()),
        lambda: transformers.BitsAndBytesConfig(load_in_8bit=True),
    ],
    ids=["torchao", "bitsandbytes"],
)
def test_what_transformers_quantizes_and_saves(make, tmp_path):
    build("llama").save_pretrained("original")
    model = transformers.LlamaForCausalLM.from_pretrained("original", quantization_config=make())
    model.save_pretrained("served")
    assert_predicted(tmp_path / "served")


def test_quanto_s_tensors_under_its_method():
    quanto.quantize(model := build("llama"), weights="qint8", exclude="lm_head")
    quanto.freeze(model)
    config = model.config.to_diff_dict() | {"architectures": [type(model).__name__]}
    settings = {"quantization_config": {"quant_method": "quanto", "weights": "int8"}}
    assert_predicted(write_folder(model.state_dict(), config | settings))


def test_hqq_s_tensors_under_its_method():
    model = whole_model(build("llama"), None)
    config = model.config.to_diff_dict() | {"architectures": [type(model).__name__]}
    settings = {"quantization_config": transformers.HqqConfig(nbits=4).to_dict()}
    assert_predicted(write_folder(state_of(model), config | settings))


def test_our_own_layout(tmp_path):
    qk.save(qk.quantize(build("llama"), "int8"), "packed")
    assert outcome(tmp_path / "packed") == "raises"
    assert predicted(qk.check("packed", runtime="transformers")) == "raises"


def test_a_stack_of_experts_that_is_stored_as_a_module_s_weight():
    (model := build("llama4")).save_pretrained("original")
    state = load_file("original/model.safetensors")
    state = {f"{key}.weight" if value.ndim == 3 else key: value for key, value in state.items()}
    folder = write_folder(state, model.config.to_diff_dict())
    assert outcome(folder) == predicted(qk.check(folder, runtime="transformers")) == "wrong"
