"""torchao's encodings give torchao's own floats."""

import dataclasses

import pytest
import torch
from optimum import quanto
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn
from torchao import quantization as q
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.prototype.quantization.int4.int4_opaque_tensor import Int4OpaqueTensor
from torchao.prototype.safetensors.safetensors_support import unflatten_tensor_state_dict
from torchao.quantization.quant_primitives import MappingType
from torchao.quantization.quantize_ import workflows
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

import quantkeep as qk
from quantkeep.cli.main import main
from quantkeep.models.source import from_state
from quantkeep.tensors import int4_layout
from quantkeep.weights.weight import check
from tests.cases.torchao_tensors import float_weight
from tests.formats.folders import digests, floats_of
from tests.support import ROOT, digest, run_python

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
FP4, FP8 = torch.float4_e2m1fn_x2, torch.float8_e4m3fn


def random(shape, dtype=torch.bfloat16):
    seeded = torch.Generator().manual_seed(0)
    values = torch.randn(shape, generator=seeded) * torch.rand(*shape[:-1], 1, generator=seeded)
    return values.to(dtype)


def int8(granularity, **options):
    return lambda w: workflows.Int8Tensor.from_hp(w, granularity, **options)


def intx(block, dtype=torch.int4):
    options = {"mapping_type": MappingType.ASYMMETRIC}
    return lambda w: workflows.IntxUnpackedToInt8Tensor.from_hp(w, block, dtype, **options)


def float8(granularity, dtype=FP8):
    return lambda w: workflows.Float8Tensor.from_hp(w, dtype, granularity)


def int4_cpu(group):
    return lambda w: Int4OpaqueTensor.from_hp(w, [1, group])


def mx(element, **options):
    return lambda w: MXTensor.to_mx(w, element, 32, **options)


def nvfp4(**options):
    return lambda w: NVFP4Tensor.to_nvfp4(w, **options)


ANY_DTYPE = {
    "int8_row": ((7, 33), int8(q.PerRow())),
    "int8_one_row": ((1, 33), int8(q.PerRow())),
    "int8_tensor": ((7, 33), int8(q.PerTensor())),
    "int8_group": ((7, 48), int8(q.PerGroup(16))),
    "int8_asymmetric": ((7, 33), int8(q.PerRow(), mapping_type=MappingType.ASYMMETRIC)),
    "int8_experts": ((3, 5, 24), int8(q.PerRow())),
    "intx_2": ((7, 48), intx((1, 16), torch.int2)),
    "intx_8": ((7, 48), intx((1, 48), torch.int8)),
    "intx_columns": ((6, 9), intx((6, 1))),
    "intx_conv": ((5, 8, 3, 2), intx((1, 4, 1, 1))),
    "intx_across_experts": ((4, 6, 8), intx((2, 3, 4))),
    "float8_row": ((7, 33), float8(q.PerRow())),
    "float8_e5m2": ((7, 33), float8(q.PerTensor(), torch.float8_e5m2)),
    "float8_block": ((256, 384), float8(q.PerBlock([128, 128]))),
    "float8_transposed": ((7, 33), lambda w: float8(q.PerRow())(w).t()),
    "float8_experts": ((3, 5, 24), float8(q.PerRow(1))),
    "float8_conv": (
        (5, 4, 3, 3),
        lambda w: float8(q.PerTensor())(w.to(memory_format=torch.channels_last)),
    ),
    "int4_cpu": ((80, 96), int4_cpu(32)),
    "int4_cpu_short": ((48, 128), int4_cpu(128)),
    "nf4": ((24, 40), lambda w: to_nf4(w, 32, 6)),
}
NO_FLOAT16 = {
    **{
        f"mx_{name}": ((7, 96), mx(element))
        for name, element in [
            ("e4m3", FP8),
            ("e5m2", torch.float8_e5m2),
            ("e2m1", FP4),
            ("e2m3", "fp6_e2m3"),
            ("e3m2", "fp6_e3m2"),
        ]
    },
    "mx_swizzled": ((130, 160), mx(FP4, is_swizzled_scales=True)),
    "mx_transposed": ((7, 96), lambda w: mx(FP4)(w).t()),
    "mx_experts": ((3, 5, 64), mx(FP8)),
    "nvfp4": ((7, 48), nvfp4()),
    "nvfp4_global": ((7, 48), nvfp4(per_tensor_scale=torch.tensor(0.0013))),
    "nvfp4_swizzled": ((130, 80), nvfp4(is_swizzled_scales=True)),
    "nvfp4_transposed": ((130, 80), lambda w: nvfp4(is_swizzled_scales=True)(w).t()),
    "nvfp4_experts": (
        (3, 5, 32),
        nvfp4(per_tensor_scale=torch.tensor([0.001, 0.003, 0.007]).view(3, 1, 1)),
    ),
}
LARGE = {
    "int8_experts": ((3, 701, 1000), int8(q.PerRow())),
    "float8_block": ((1408, 1536), float8(q.PerBlock([128, 128]))),
    "int4_cpu": ((8208, 288), int4_cpu(32)),
    "nf4": ((2112, 1000), lambda w: to_nf4(w, 64, 8)),
    "mx_transposed": ((2051, 1056), lambda w: mx(FP8)(w).t()),
    "nvfp4_swizzled": ((2051, 1040), nvfp4(is_swizzled_scales=True)),
}


def same(found, expected):
    return digest(found.contiguous()) == digest(expected.contiguous())


def holding(weight):
    return nn.ParameterDict({"w": nn.Parameter(weight, requires_grad=False)})


def exported(folder):
    """Dequantize the checkpoint itself, without loading its model."""
    assert main(["dequantize", str(folder / "saved"), str(folder / "export")]) == 0
    return qk.load_state_dict(folder / "export")


def assert_exact(weight, folder):
    expected = float_weight(weight)
    qk.save({"w": weight}, folder / "saved", durable=False)
    qk.save({"w": weight}, folder / "float", dequantize=True, durable=False)
    assert same(qk.dequantized_state_dict(holding(weight))["w"], expected)
    assert same(exported(folder)["w"], expected)
    assert same(qk.load_state_dict(folder / "float")["w"], expected)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for name in ANY_DTYPE for dtype in DTYPES]
    + [(name, dtype) for name in NO_FLOAT16 for dtype in DTYPES[:2]],
    ids=str,
)
def test_floats_are_torchaos(name, dtype, tmp_path):
    shape, quantize = (ANY_DTYPE | NO_FLOAT16)[name]
    assert_exact(quantize(random(shape, dtype)), tmp_path)


@pytest.mark.parametrize("name", LARGE)
def test_large_weights_cross_chunks(name, tmp_path):
    shape, quantize = LARGE[name]
    assert_exact(quantize(random(shape)), tmp_path)


def test_smoothing_is_folded_in(tmp_path):
    weight = int8(q.PerRow())(random((7, 33)))
    weight.act_pre_scale = random((33,))
    assert_exact(weight, tmp_path)


def test_static_activation_scales_are_reported():
    settings = workflows.QuantizeTensorToInt8Kwargs(granularity=q.PerTensor())
    weight = int8(q.PerRow(), act_quant_kwargs=settings)(random((7, 33)))
    qk.dequantized_state_dict(holding(weight), strict=True)
    weight.act_quant_scale = torch.ones(1, 1)
    with pytest.raises(qk.UnsupportedError, match="activation scales"):
        qk.dequantized_state_dict(holding(weight), strict=True)


def test_plain_int4_gives_the_values_of_torchaos_fake_quantizer():
    folder = ROOT / "tests/formats/fixtures/torchao"
    with safe_open(folder / "int4.safetensors", "pt") as file:
        state, _ = unflatten_tensor_state_dict(
            load_file(folder / "int4.safetensors"), file.metadata()
        )
    qk.save(state, "live", dequantize=True)
    qk.save(state, "saved")
    expected = load_file(folder / "int4_expected.safetensors")
    for found in (qk.load_state_dict("live"), floats_of("saved")):
        assert digests(found) == digests(floats_of(folder / "int4.safetensors"))
        assert all(found[key].equal(expected[key]) for key in ("matrix.weight", "experts.up"))


def test_gpu_layouts_are_refused():
    codes, grid = torch.zeros(1, 8, 32, 4, dtype=torch.int32), random((32, 8, 2)).bfloat16()
    weight = workflows.Int4TilePackedTo4dTensor(codes, grid, [1, 32], torch.Size([8, 1024]))
    with pytest.raises(qk.UnsupportedError, match="Cannot dequantize"):
        qk.dequantized_state_dict(holding(weight))


@pytest.mark.parametrize("name", ["int8_group", "float8_row", "int4_cpu", "nf4", "mx_swizzled"])
def test_a_short_part_is_refused(name):
    shape, quantize = (ANY_DTYPE | NO_FLOAT16)[name]
    weight = from_state({"w": quantize(random(shape))}).weights["w"]
    for role, part in weight.base.parts.items():
        parts = {**weight.base.parts, role: torch.atleast_1d(part)[1:]}
        base = dataclasses.replace(weight.base, parts=parts)
        with pytest.raises(qk.CorruptCheckpointError):
            check(dataclasses.replace(weight, base=base, path="saved"))


def int4_skeleton():
    return nn.Sequential(*(nn.Linear(256, 208, dtype=torch.bfloat16) for _ in range(2)))


def int4_weights(model):
    return {"0.weight": float_weight(model[0].weight), "1.weight": model[1].weight.dequantize()}


def save_int4(folder):
    """Save both users of the CPU int4 layout, and the floats that this processor reads in them."""
    model = int4_skeleton()
    model[0].weight = nn.Parameter(int4_cpu(32)(model[0].weight.detach()), requires_grad=False)
    quanto.quantize(model, weights="qint4", include="1")
    quanto.freeze(model)
    qk.save(model, f"{folder}/saved", durable=False)
    with torch.no_grad():
        torch.save((tuple(int4_layout.native_layout()), int4_weights(model)), f"{folder}/floats.pt")


def test_int4_is_read_in_the_layout_that_saved_it(tmp_path):
    script = f"import sys, {__name__} as tests; tests.save_int4(sys.argv[1])"
    narrower = "avx2" if torch.backends.cpu.get_cpu_capability() == "AVX512" else "default"
    run_python("-c", script, tmp_path, ATEN_CPU_CAPABILITY=narrower)
    layout, expected = torch.load(tmp_path / "floats.pt")
    assert layout != int4_layout.native_layout()
    model = qk.load(tmp_path / "saved", int4_skeleton())
    with torch.no_grad():
        repacked = int4_weights(model)
    for found in (repacked, qk.dequantized_state_dict(model), exported(tmp_path)):
        assert all(same(found[key], value) for key, value in expected.items())
