"""ComfyUI's formats. Codes, scales and expected values are comfy-kitchen's."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import quantkeep as qk
from quantkeep.container.reader import open_checkpoint
from quantkeep.formats.detect import described
from tests.formats.folders import digests, floats_of, schemes, write_folder
from tests.formats.routes import assert_every_route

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
        ("tensor", "comfy_quant", as_tensor({"format": "nvfp4"}), "has dtype F8_E4M3, not U8"),
        ("tensor", "comfy_quant", as_tensor({"format": "novel"}), "ComfyUI's format novel"),
        ("tensor", "pre_quant_scale", torch.ones(24), "pre_quant_scale' has shape"),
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


OTHERS = load_file(Path(__file__).parent / "fixtures/comfy/layouts.safetensors")
SETTINGS = {
    "nvfp4": {"format": "NVFP4"},
    "mxfp8": {"format": "mxfp8"},
    "int8": {"format": "int8_tensorwise"},
    "int8_rows": {"format": "int8_tensorwise", "convrot": False},
    "int8_rotated": {"format": "int8_tensorwise", "params": {"convrot": True}},
    "w4a4": {"format": "convrot_w4a4", "convrot_groupsize": 64},
    "w4a8": {"format": "asym_w4a8_int8"},
    "w4a8_offsets": {"format": "asym_w4a8_int8", "group_size": 16},
    "w6a8": {"format": "w6a8_int8"},
}


def layer(name, **settings):
    """Return a layer's tensors, and its floats."""
    weight = OTHERS[f"{name}.torch.bfloat16"]
    floats = {f"{name}.weight": weight, f"{name}.bias": torch.ones(len(weight)).bfloat16()}
    tensors = {key: x for key, x in OTHERS.items() if key.startswith(f"{name}.weight")}
    return floats | tensors | {f"{name}.comfy_quant": as_tensor(SETTINGS[name] | settings)}, floats


@pytest.mark.parametrize("name", SETTINGS)
def test_other_layouts(name):
    tensors, floats = layer(name)
    is_rotated = name.startswith(("w", "int8_rot"))
    # A product of matrices sums in the processor's own order.
    tolerance = {"rtol": 2**-7, "atol": 1e-5} if is_rotated else {}
    assert_every_route(write(tensors), floats, packs=not is_rotated, **tolerance)


@pytest.mark.parametrize(("name", "scale"), [("nvfp4", ""), ("mxfp8", ""), ("w4a8", "s_rel")])
def test_scales_may_be_bytes(name, scale):
    tensors, key = layer(name)[0], f"{name}.weight_{scale or 'scale'}"
    expected = digests(floats_of(write(tensors)))
    assert digests(floats_of(write(tensors | {key: tensors[key].view(torch.uint8)}))) == expected


def test_padding_stays_where_nothing_tells_the_shape():
    tensors, floats = layer("nvfp4")
    found = floats_of(write(tensors | {"nvfp4.bias": None}))["nvfp4.weight"]
    assert found.equal(torch.nn.functional.pad(floats["nvfp4.weight"], (0, 0, 0, 14)))


def test_smoothing_is_folded_into_the_weight():
    tensors, floats = layer("nvfp4")
    smoothing = {"nvfp4": torch.rand(80).bfloat16(), f"{ROOT}linear": torch.rand(40).bfloat16()}
    tensors |= marked("tensor")[0] | {f"{k}.pre_quant_scale": x for k, x in smoothing.items()}
    found = floats_of(write(tensors))
    for name, weight in (
        ("nvfp4", floats["nvfp4.weight"]),
        (f"{ROOT}linear", MADE["linear.torch.bfloat16"]),
    ):
        assert found[f"{name}.weight"].equal(weight * smoothing[name])


@pytest.mark.parametrize("shape", [(24, 5, 1), (24, 1, 1), (24, 1)])
def test_musubi_tuner_s_scales_for_runs_of_inputs(shape):
    codes, scale = MADE["linear.weight"], torch.rand(shape).bfloat16()
    runs = codes.bfloat16().view(*shape[:-1], -1)
    path = write({"a.weight": codes, "a.scale_weight": scale})
    assert_every_route(path, {"a.weight": (runs * scale).view(codes.shape)})


@pytest.mark.parametrize(
    ("name", "changes", "settings", "message"),
    [
        ("nvfp4", {"weight_scale": torch.ones(144, 5).byte()}, {}, "the swizzled scales"),
        ("nvfp4", {"weight_scale_2": None}, {}, "weight_scale_2' is missing"),
        ("nvfp4", {"weight_scale": torch.full((256, 8), 0x7F).byte()}, {}, "weight_scale' .* NaN"),
        ("int8_rows", {"weight_scale": torch.ones(40)}, {}, "weight_scale' has shape"),
        ("int8_rows", {}, {"convrot": True}, "rows of 40 cannot be rotated in runs of 256"),
        ("w4a4", {}, {"convrot_groupsize": 32}, "cannot be rotated in runs of 32"),
        ("w4a8", {}, {"group_size": 64}, "does not hold 16 groups of 64 codes"),
    ],
)
def test_bad_layouts_are_refused(name, changes, settings, message):
    tensors = layer(name, **settings)[0] | {f"{name}.{key}": x for key, x in changes.items()}
    with pytest.raises(qk.QuantkeepError, match=message):
        floats_of(write(tensors))
