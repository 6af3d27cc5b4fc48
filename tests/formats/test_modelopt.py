"""What ModelOpt exports, against what its own tensor classes decode."""

import copy
import json
import shutil
from functools import cache

import modelopt.torch.quantization as mtq
import pytest
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.quant_utils import from_quantized_weight, pack_int4_in_uint8
from modelopt.torch.quantization import qtensor
from safetensors.torch import load_file, save_file

import quantkeep as qk
from tests.cases.modelopt import float_weights, recipe
from tests.formats import test_fp8 as fp8
from tests.formats.folders import write_folder
from tests.formats.test_compressed_tensors import check, edit_tensors, layers, refused
from tests.support.architectures import gpt2, llama, tokens

pytestmark = pytest.mark.filterwarnings("ignore")

DOWN = "model.layers.0.mlp.down_proj"
FP8_MLP = {"quantizer_name": "*mlp*_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}}
RECIPES = {
    "FP8": mtq.FP8_DEFAULT_CFG,
    "FP8_ROWS": mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG,
    "FP8_BLOCKS": mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
    "INT8": mtq.INT8_WEIGHT_ONLY_CFG,
    "INT8_SMOOTHED": mtq.INT8_SMOOTHQUANT_CFG,
    "NVFP4": mtq.NVFP4_DEFAULT_CFG,
    "NVFP4_WEIGHTS": mtq.W4A16_NVFP4_CFG,
    "NVFP4_FP8": mtq.W4A8_NVFP4_FP8_CFG,
    "MXFP8": mtq.MXFP8_DEFAULT_CFG,
    "MXFP4": mtq.MXFP4_DEFAULT_CFG,
    "MXFP4_WEIGHTS": mtq.MXFP4_MLP_WEIGHT_ONLY_CFG,
    "MXFP4_FP8": mtq.W4A8_MXFP4_FP8_CFG,
    "MIXED": recipe(mtq.INT8_WEIGHT_ONLY_CFG, FP8_MLP),
    "CACHE": recipe(mtq.FP8_DEFAULT_CFG, *mtq.FP8_KV_CFG["quant_cfg"]),
}
INT4 = {
    "INT4": mtq.INT4_BLOCKWISE_WEIGHT_ONLY_CFG,
    "INT4_AWQ": mtq.INT4_AWQ_CFG,
    "INT4_FP8": mtq.W4A8_AWQ_BETA_CFG,
}


def quantized(config, dtype=torch.bfloat16, make=lambda: llama(num_hidden_layers=1)):
    torch.manual_seed(0)
    model = make().to(dtype).eval()
    model.config.architectures, model.config.dtype = [type(model).__name__], dtype
    return mtq.quantize(model, copy.deepcopy(config), lambda model: model(tokens()))


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    @cache
    def export(name, dtype):
        folder = tmp_path_factory.mktemp(name)
        export_hf_checkpoint(quantized((RECIPES | INT4)[name], dtype), export_dir=folder)
        return folder

    return export


@pytest.fixture
def exported(exports, tmp_path):
    def copied(name, dtype=torch.bfloat16):
        return shutil.copytree(exports(name, dtype), tmp_path / name)

    return copied


def decoded(folder, dtype=torch.bfloat16):
    state, found = load_file(folder / "model.safetensors"), {}
    for key in (key.removesuffix("_scale") for key in state if key.endswith(".weight_scale")):
        codes, scale = state[key], state[f"{key}_scale"]
        shape = torch.Size([len(codes), codes.shape[1] * (1 + (codes.dtype == torch.uint8))])
        options = (
            {"scale": scale, "block_sizes": {-1: shape[1] // scale.shape[-1]}} if scale.ndim else {}
        )
        if f"{key}_scale_2" in state:
            cls, options["double_scale"] = qtensor.NVFP4QTensor, state[f"{key}_scale_2"]
        elif scale.dtype == torch.uint8:
            cls = qtensor.MXFP4QTensor if codes.dtype == torch.uint8 else qtensor.MXFP8QTensor
            options["scale"] = scale.view(-1, 1) if codes.dtype == torch.uint8 else scale
        elif scale.ndim == 4:
            cls = qtensor.FP8QTensor
            options = {"scale": scale[:, 0, :, 0], "block_sizes": {-1: 128, -2: 128}}
        else:
            cls = qtensor.INT8QTensor if codes.dtype == torch.int8 else qtensor.FP8QTensor
            options = {"scale": scale.view(-1, 1)}
        found[key] = cls(shape, dtype, codes).dequantize(**options)
        if not scale.ndim:
            assert found[key].equal(from_quantized_weight(codes, scale, "fp8", dtype))
        found[key] *= state.get(key.replace("weight", "pre_quant_scale"), 1)
    return found


@pytest.mark.parametrize("name", RECIPES)
def test_exports(exported, name):
    check(folder := exported(name), decoded(folder))


@pytest.mark.parametrize("name", ["FP8", "INT8_SMOOTHED", "NVFP4", "MXFP4", "MXFP8"])
def test_float32(exported, name):
    check(folder := exported(name, torch.float32), decoded(folder, torch.float32))


@pytest.mark.parametrize("name", INT4)
def test_int4_packs_back_to_the_same_bytes(exported, name):
    """ModelOpt has no reader for this layout."""
    folder = exported(name, torch.float32)
    qk.convert(folder, folder / "out", to="float", allow_lossy=True)
    floats, state = qk.load_state_dict(folder / "out"), load_file(folder / "model.safetensors")
    for key in layers(folder):
        weight = floats[key] / state.get(key.replace("weight", "pre_quant_scale"), 1)
        assert pack_int4_in_uint8(weight, state[f"{key}_scale"], 128).equal(state[key])
    if name != "INT4_FP8":  # There, the fake weight is also rounded to FP8.
        fake = float_weights(quantized(INT4[name], torch.float32))[f"{DOWN}.weight"]
        torch.testing.assert_close(floats[f"{DOWN}.weight"], fake, rtol=1e-6, atol=0)


def test_int4_that_was_compressed_before_its_export_is_refused(tmp_path):
    """The exporter then keeps the packing of mtq.compress, which its config does not describe."""
    mtq.compress(model := quantized(INT4["INT4"]))
    export_hf_checkpoint(model, export_dir=tmp_path)
    refused(tmp_path, "has shape")


def test_every_conv1d_is_turned_back(tmp_path):
    skip = {"quantizer_name": "*attn.c_proj*", "enable": False}
    export_hf_checkpoint(quantized(recipe(RECIPES["FP8"], skip), make=gpt2), export_dir=tmp_path)
    expected = {key: weight.T for key, weight in decoded(tmp_path).items()}
    torch.manual_seed(0)
    key = "transformer.h.0.attn.c_proj.weight"
    check(tmp_path, expected | {key: gpt2().bfloat16().state_dict()[key]})


@pytest.mark.parametrize("name", ["NVFP4", "MIXED"])
@pytest.mark.parametrize("kept", ["config.json", "hf_quant_config.json"])
def test_either_config_will_do(exported, name, kept):
    folder = exported(name)
    if kept == "config.json":
        (folder / "hf_quant_config.json").unlink()
    else:
        config = json.loads((folder / "config.json").read_text())
        del config["quantization_config"]
        (folder / "config.json").write_text(json.dumps(config))
    text = (folder / kept).read_text().replace("\n", "\r\n").replace('"modelopt"', '"ModelOpt"')
    text = text.replace('FP4"', 'fp4"').replace('"quant_algo"', '"novel": 1, "quant_algo"')
    (folder / kept).write_bytes(text.encode("utf-8-sig"))
    check(folder, decoded(folder))


def test_parts_in_other_shards(exported):
    folder, homes = exported("NVFP4"), {}
    expected, state = decoded(folder), load_file(folder / "model.safetensors")
    for at, name in enumerate(["model-00001-of-00002", "model-00002-of-00002"]):
        shard = {k: v for k, v in state.items() if k.endswith("scale") == at}
        save_file(shard, folder / f"{name}.safetensors")
        homes |= dict.fromkeys(shard, f"{name}.safetensors")
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    check(folder, expected)


@pytest.mark.parametrize(
    ("name", "scheme", "inputs", "static"),
    [
        ("FP8", "fp8 per-tensor", ("float", 8, False, "tensor"), True),
        ("FP8_ROWS", "fp8 per-row", ("float", 8, True, "token"), False),
        ("FP8_BLOCKS", "fp8 block 128x128", None, False),
        ("INT8_SMOOTHED", "int8 per-row", ("int", 8, False, "tensor"), True),
        ("NVFP4", "nvfp4 g16", ("float", 4, True, "group"), True),
        ("MXFP4", "mxfp4 g32", ("float", 4, True, "group"), False),
    ],
)
def test_descriptions(exported, name, scheme, inputs, static):
    folder = exported(name)
    report = next(r for r in qk.inspect(folder).layers if r.name == f"{DOWN}.weight")
    assert (report.scheme, report.shape) == (scheme, (128, 256))
    layer = layers(folder)[report.name]
    found = layer.attributes.get("activation")
    assert (found and tuple(found[k] for k in ("type", "bits", "dynamic", "strategy"))) == inputs
    assert layer.parts.get("activation_scale") == (f"{DOWN}.input_scale" if static else None)
    assert (DOWN in check(folder, decoded(folder)).dropped) == static


def test_cache_scales_count_as_calibration(exported):
    folder = exported("CACHE")
    assert "model.layers.0.self_attn" in check(folder, decoded(folder)).dropped


@pytest.mark.parametrize(
    ("name", "part", "value", "message"),
    [
        ("FP8", "weight", None, "weight' is missing"),
        ("FP8", "weight", torch.ones(128, 256), "has dtype F32"),
        ("FP8", "weight_scale", torch.ones(128), "weight_scale' has shape"),
        ("FP8", "weight_scale_2", torch.ones(()), "has no use for"),
        ("INT8", "weight_scale", None, "holds codes"),
        ("INT8", "input_scale", torch.ones(()), "has no use for"),
        ("INT8_SMOOTHED", "pre_quant_scale", torch.ones(3), "pre_quant_scale' has shape"),
        ("NVFP4", "weight_scale_2", None, "weight_scale_2' is missing"),
        ("NVFP4", "weight", torch.ones(2, 64, 128, dtype=torch.uint8), "is a stack"),
    ],
)
def test_bad_tensors(exported, name, part, value, message):
    edit_tensors(folder := exported(name), {f"{DOWN}.{part}": value})
    refused(folder, message)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("NVFP4", {"group_size": 32}, "weight_scale' has shape"),
        ("NVFP4", {"quant_algo": "NVFP4_SVD"}, "'NVFP4_SVD', which quantkeep cannot read"),
        ("NVFP4", {"quant_algo": "FP8"}, "has dtype U8"),
        ("NVFP4", {"quant_algo": None}, "gives it no quant_algo"),
        ("INT4", {"group_size": None}, "needs a group_size"),
        ("INT4", {"has_zero_point": True}, "with zero points"),
    ],
)
def test_bad_configs(exported, name, changes, message):
    path = exported(name) / "hf_quant_config.json"
    path.write_text(
        json.dumps({"quantization": json.loads(path.read_text())["quantization"] | changes})
    )
    refused(path.parent, message)


def test_weights_alone_may_keep_their_input_scales(exported):
    path = exported("NVFP4") / "hf_quant_config.json"
    path.write_text(path.read_text().replace('"NVFP4"', '"W4A16_NVFP4"'))
    assert not check(path.parent, decoded(path.parent)).dropped


BLOCKS = [128, 128]


@pytest.mark.parametrize(
    ("settings", "algorithm", "block", "scale"),
    [
        ({"quant_method": "fp8", "moe_quant_algo": "NVFP4"}, None, BLOCKS, "scale"),
        ({"quant_method": "fp8", "quantized_layers": {}}, None, BLOCKS, "weight_scale_inv"),
        ({}, {"quant_algo": "MXFP8"}, [1, 32], "weight_scale_inv"),
        ({}, {"quant_algo": "FP8_BLOCK_SCALES", "group_size": 128}, BLOCKS, "weight_scale_inv"),
        ({}, {"quant_algo": "FP8_PB_WO", "group_size": 64}, [64, 64], "weight_scale_inv"),
        ({}, {"quant_algo": "FP8_PB"}, BLOCKS, "weight_scale_inv"),
    ],
)
def test_nvidia_s_releases_keep_their_other_layers_as_they_came(
    exported, settings, algorithm, block, scale
):
    source = exported("NVFP4")
    tensors = {k: v for k, v in load_file(source / "model.safetensors").items() if DOWN in k}
    expected = {f"{DOWN}.weight": decoded(source)[f"{DOWN}.weight"]}
    powers = {"scale_fmt": "ue8m0"} if scale == "scale" or block[0] == 1 else {}
    codes, scales = fp8.quantize("a.weight", fp8.randn(256, 384), block, **powers).values()
    expected["a.weight"] = fp8.dequantize(codes, scales)
    tensors |= {
        "a.weight": codes,
        f"a.{scale}": scales.view(torch.uint8) if block[0] == 1 else scales,
    }
    if scale == "scale":
        experts = (fp8.randn(8, 192) * 60).to(torch.int8), scales.flatten().repeat(16).view(8, 12)
        tensors |= dict(zip(("mtp.0.w1.weight", "mtp.0.w1.scale"), experts, strict=True))
        expected["mtp.0.w1.weight"] = fp8.dequantize(*experts)
    listed = {"model.layers.0.mlp": {"quant_algo": "NVFP4", "group_size": 16}}
    listed |= {"a": algorithm} if algorithm else {}
    mixed = {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": listed,
    }
    folder = write_folder(tensors, fp8.config(**mixed | settings))
    assert check(folder, expected).dropped == (DOWN,)
