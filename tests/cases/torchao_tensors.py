import torch
from torch import nn
from torchao import quantization as q
from torchao.quantization.granularity import PerGroup
from torchao.utils import TorchAOBaseTensor

from tests.cases import Case, lazy, located
from tests.support.architectures import LLAMA_BF16, MLP, T5

INTX = q.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=PerGroup(32))
NF4 = located("torchao.quantization.quantize_.workflows.nf4.nf4_tensor", "torchao.dtypes.nf4tensor")


def int4_cpu():
    return located(
        "torchao.prototype.quantization.int4:PrototypeInt4WeightOnlyConfig",
        "torchao.prototype.quantization.int4:Int4WeightOnlyOpaqueTensorConfig",
        "torchao.prototype.int4_opaque_tensor:Int4WeightOnlyOpaqueTensorConfig",
    )(group_size=32)


def is_body_linear(module, name):
    return isinstance(module, nn.Linear) and name != "lm_head"


def quantized(config, where=is_body_linear):
    def quantize(model, run):
        q.quantize_(model, config, where)
        return model

    return quantize


def intx_tied(model, run):
    q.quantize_(model, INTX, lambda module, _: isinstance(module, nn.Linear | nn.Embedding))
    model.lm_head.weight = model.model.embed_tokens.weight
    return model


def nf4(model, run):
    for name, module in model.named_modules():
        if is_body_linear(module, name):
            module.weight = nn.Parameter(
                NF4.to_nf4(module.weight.detach(), 64, 16), requires_grad=False
            )
    return model


def mx(dtype):
    config = located("torchao.prototype.mx_formats:MXDynamicActivationMXWeightConfig")
    kernel = located("torchao.quantization.quantize_.common:KernelPreference").EMULATED
    return quantized(config(activation_dtype=dtype, weight_dtype=dtype, kernel_preference=kernel))


def nvfp4():
    return quantized(located("torchao.prototype.mx_formats:NVFP4WeightOnlyConfig")())


def affine(make):
    """Few layouts of AffineQuantizedTensor kept a config for as long as they worked."""

    def quantize(model, run):
        for name, module in model.named_modules():
            if is_body_linear(module, name):
                weight = make(located("torchao.dtypes"), module.weight.detach())
                module.weight = nn.Parameter(weight, requires_grad=False)
        return model

    return quantize


def affine_intx(dtypes, weight, layout, dtype, *bounds, **options):
    return dtypes.to_affine_quantized_intx(
        weight, q.MappingType.ASYMMETRIC, (1, 32), dtype, *bounds, _layout=layout, **options
    )


@affine
def affine_int4(dtypes, weight):
    return affine_intx(dtypes, weight, dtypes.PlainLayout(), torch.int8, -8, 7)


@affine
def affine_qdq(dtypes, weight):
    return affine_intx(dtypes, weight, dtypes.QDQLayout(), torch.int8, -8, 7)


@affine
def affine_int4_cpu(dtypes, weight):
    options = {"zero_point_domain": q.ZeroPointDomain.FLOAT, "zero_point_dtype": weight.dtype}
    layout = dtypes.Int4CPULayout()
    return affine_intx(dtypes, weight, layout, torch.int32, 0, 15, preserve_zero=False, **options)


@affine
def affine_float8(dtypes, weight):
    rows, layout = (1, weight.shape[1]), dtypes.Float8Layout()
    return dtypes.to_affine_quantized_floatx(weight, rows, torch.float8_e4m3fn, layout)


def affine_uintx(dtype):
    places = ["prototype.dtypes.uintx.uintx_utils", "dtypes.uintx.uintx_layout"]
    layout = located(*(f"torchao.{place}:UintxLayout" for place in places))(dtype)
    return affine(lambda dtypes, weight: affine_intx(dtypes, weight, layout, dtype))


def second_version(config):
    """Where the first is still the default, and makes an AffineQuantizedTensor."""
    assert config().version == 1
    return quantized(config(version=2))


def float_weight(weight):
    if isinstance(weight, NF4.NF4Tensor):
        return weight.get_original_weight()
    weight = getattr(weight, "original_weight_tensor", weight)
    if hasattr(getattr(weight, "tensor_impl", weight), "scale_and_zero"):  # Its kernel reads it.
        identity = torch.eye(weight.shape[1], dtype=weight.dtype)
        return nn.functional.linear(identity, weight).T
    smoothing = getattr(weight, "act_pre_scale", None)
    values = weight.dequantize()
    return values if smoothing is None else (values * smoothing).to(weight.dtype)


def float_weights(model):
    return {
        key: float_weight(weight)
        for key, weight in model.named_parameters(remove_duplicate=False)
        if isinstance(weight, TorchAOBaseTensor | NF4.NF4Tensor)
    }


CASES = [
    Case("int8", quantized(q.Int8WeightOnlyConfig())),
    Case("int8_with_head", quantized(q.Int8WeightOnlyConfig(), None)),
    Case("int8_dynamic", quantized(q.Int8DynamicActivationInt8WeightConfig()), weight_only=False),
    Case("float8", quantized(q.Float8WeightOnlyConfig())),
    Case("intx", quantized(INTX)),
    Case("intx_tied", intx_tied),
    Case(
        "int8_activation_int4",
        quantized(q.Int8DynamicActivationIntxWeightConfig(torch.int4)),
        weight_only=False,
    ),
    Case("int4_cpu", lazy(lambda: quantized(int4_cpu())), LLAMA_BF16),
    Case("nf4", nf4, LLAMA_BF16),
    Case("mxfp8", lazy(lambda: mx(torch.float8_e4m3fn)), LLAMA_BF16, weight_only=False),
    Case("mxfp4", lazy(lambda: mx(torch.float4_e2m1fn_x2)), LLAMA_BF16, weight_only=False),
    Case("nvfp4", lazy(nvfp4), LLAMA_BF16),
    Case("int8_t5", quantized(q.Int8WeightOnlyConfig()), T5),
    Case(
        "int8_per_tensor",
        lazy(lambda: quantized(q.Int8WeightOnlyConfig(granularity=q.PerTensor()))),
        MLP,
    ),
]

OLDER = [
    Case("int8_second", lazy(lambda: second_version(q.Int8WeightOnlyConfig)), MLP),
    Case(
        "int8_dynamic_second",
        lazy(lambda: second_version(q.Int8DynamicActivationInt8WeightConfig)),
        MLP,
        weight_only=False,
    ),
    Case("affine_int4", affine_int4, MLP),
    Case("affine_qdq", affine_qdq, MLP),
    Case("affine_int4_cpu", affine_int4_cpu, LLAMA_BF16),
    Case("affine_float8", affine_float8, MLP),
    Case("affine_uint3", lazy(lambda: affine_uintx(torch.uint3)), MLP),
    Case("affine_uint7", lazy(lambda: affine_uintx(torch.uint7)), MLP),
]
