"""ComfyUI's scaled FP8. Codes, scales and expected values are comfy-kitchen's."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import quantkeep as qk
from quantkeep.container.reader import open_checkpoint
from quantkeep.formats.detect import described
from tests.formats.folders import digests, floats_of, schemes, write_folder

MADE = load_file(Path(__file__).parent / "fixtures/comfy/layers.safetensors")
FORMATS = {"linear": "float8_e4m3fn", "wide": "float8_e5m2", "conv": "float8_e4m3fn"}
ROOT = "model.diffusion_model."


def as_tensor(settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


def marked(marker, dtype=torch.bfloat16):
    """Return the tensors of a file, and its metadata."""
    tensors = {f"{ROOT}linear.bias": torch.ones(24, dtype=dtype)}
    for name, kind in FORMATS.items():
        scale = "scale_weight" if marker == "old" else "weight_scale"
        tensors[f"{ROOT}{name}.weight"] = MADE[f"{name}.weight"]
        tensors[f"{ROOT}{name}.{scale}"] = MADE[f"{name}.weight_scale"]
        if marker == "tensor":
            tensors[f"{ROOT}{name}.comfy_quant"] = as_tensor({"format": kind, "unknown": 1})
    if marker == "old":
        tensors[f"{ROOT}scaled_fp8"] = torch.empty(0, dtype=torch.float8_e4m3fn)
        tensors[f"{ROOT}linear.scale_input"] = torch.tensor(1.0)
    root = {"header": ROOT, "short header": ""}.get(marker)
    layers = {f"{root}{name}": {"format": kind} for name, kind in FORMATS.items()}
    text = json.dumps({"format_version": "1.0", "layers": layers})
    return tensors, None if root is None else {"_quantization_metadata": text}


def expected(dtype=torch.bfloat16):
    weights = {f"{ROOT}{name}.weight": MADE[f"{name}.{dtype}"] for name in FORMATS}
    return digests(weights | {f"{ROOT}linear.bias": torch.ones(24, dtype=dtype)})


def write(tensors, metadata=None):
    save_file({k: v for k, v in tensors.items() if v is not None}, "flux.safetensors", metadata)
    return Path("flux.safetensors")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("marker", ["old", "tensor", "header", "short header"])
def test_weights_are_those_of_comfy_kitchen(marker, dtype):
    path = write(*marked(marker, dtype))
    assert digests(floats_of(path)) == expected(dtype)
    assert schemes(path)[f"{ROOT}wide.weight"] == "fp8 e5m2 tensor"


def test_shards_and_a_quantkeep_copy():
    folder = write_folder(marked("tensor")[0], sharded=True)
    qk.convert(folder, "copy", to="quantkeep")
    assert digests(floats_of(folder)) == digests(floats_of("copy")) == expected()


def test_weights_without_a_scale_are_carried_over():
    plain = {"plain.weight": MADE["linear.weight"].clone(), "norm.weight": torch.ones(3).bfloat16()}
    path = write(marked("old")[0] | plain | {"norm.scale_weight": torch.ones(1)})
    assert digests(floats_of(path)) == expected() | digests(plain)


@pytest.mark.parametrize(("marker", "name"), [("old", "scale_input"), ("tensor", "input_scale")])
def test_input_scales_are_recorded_and_never_lost_silently(marker, name):
    path = write(marked(marker)[0] | {f"{ROOT}linear.{name}": torch.tensor(0.25)})
    layer = described(open_checkpoint(path)).manifest.layers[f"{ROOT}linear.weight"]
    assert layer.parts["activation_scale"] == f"{ROOT}linear.{name}"
    assert layer.attributes["activation"]["strategy"] == "tensor"
    with pytest.raises(qk.UnsupportedError, match=f"activation scales of {ROOT}linear"):
        floats_of(path)


@pytest.mark.parametrize(
    ("marker", "name", "value", "message"),
    [
        ("old", "weight", None, "linear.weight' is missing"),
        ("old", "weight", torch.ones(24, 40), "linear.weight' has dtype F32"),
        ("old", "scale_weight", torch.ones(24), "has one scale"),
        ("tensor", "weight_scale", None, "linear.weight_scale' is missing"),
        ("tensor", "comfy_quant", None, "linear.weight_scale' is a scale that no"),
        ("tensor", "comfy_quant", torch.ones(3).byte(), "does not hold a layer's settings"),
        ("tensor", "comfy_quant", as_tensor({"format": "nvfp4"}), "ComfyUI's format nvfp4"),
        ("tensor", "pre_quant_scale", torch.ones(40), "with a transformed input"),
        ("header", "weight", None, "linear.weight' is missing"),
    ],
)
def test_bad_input_is_refused(marker, name, value, message):
    tensors, metadata = marked(marker)
    with pytest.raises(qk.QuantkeepError, match=message):
        floats_of(write(tensors | {f"{ROOT}linear.{name}": value}, metadata))


@pytest.mark.parametrize("text", ["{", "[]", '{"layers": {"linear": 1}}'])
def test_a_damaged_header_is_refused(text):
    with pytest.raises(qk.CorruptCheckpointError, match="_quantization_metadata is not JSON"):
        floats_of(write(marked("header")[0], {"_quantization_metadata": text}))
