import torch
from torch import nn
from torchao import quantization as q
from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig, NVFP4WeightOnlyConfig
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.prototype.quantization.int4.int4_opaque_tensor import Int4OpaqueTensor
from torchao.quantization.quantize_.common import KernelPreference
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import NF4Tensor, to_nf4
from torchao.utils import TorchAOBaseTensor

from tests.cases import Case
from tests.support.architectures import LLAMA_BF16, MLP, T5

INTX = q.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=q.PerGroup(32))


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
                to_nf4(module.weight.detach(), 64, 16), requires_grad=False
            )
    return model


def mx(dtype):
    return MXDynamicActivationMXWeightConfig(
        activation_dtype=dtype, weight_dtype=dtype, kernel_preference=KernelPreference.EMULATED
    )


def float_weight(weight):
    if isinstance(weight, NF4Tensor):
        return weight.get_original_weight()
    if isinstance(weight, Int4OpaqueTensor):  # Only its kernel reads it.
        identity = torch.eye(weight.shape[1], dtype=weight.dtype)
        return nn.functional.linear(identity, weight).T
    smoothing = getattr(weight, "act_pre_scale", None)
    values = weight.dequantize()
    return values if smoothing is None else (values * smoothing).to(weight.dtype)


def float_weights(model):
    return {
        key: float_weight(weight)
        for key, weight in model.named_parameters(remove_duplicate=False)
        if isinstance(weight, TorchAOBaseTensor | NF4Tensor)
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
    Case("int4_cpu", quantized(PrototypeInt4WeightOnlyConfig(group_size=32)), LLAMA_BF16),
    Case("nf4", nf4, LLAMA_BF16),
    Case("mxfp8", quantized(mx(torch.float8_e4m3fn)), LLAMA_BF16, weight_only=False),
    Case("mxfp4", quantized(mx(torch.float4_e2m1fn_x2)), LLAMA_BF16, weight_only=False),
    Case("nvfp4", quantized(NVFP4WeightOnlyConfig()), LLAMA_BF16),
    Case("int8_t5", quantized(q.Int8WeightOnlyConfig()), T5),
    Case("int8_per_tensor", quantized(q.Int8WeightOnlyConfig(granularity=q.PerTensor())), MLP),
]
