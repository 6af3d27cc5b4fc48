from optimum import quanto
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from tests.cases import Case, bitsandbytes, hqq, quanto as quanto_cases, torchao_tensors


def four_libraries(model, run):
    first, second = model.model.layers
    quantize_(first.self_attn, Int8WeightOnlyConfig())
    quanto.quantize(first.mlp, weights="qint4")
    quanto.freeze(first.mlp)
    bitsandbytes.quantized(bitsandbytes.NF4)(second.self_attn, None)
    hqq.quantized(4)(second.mlp, None)
    return model


def float_weights(model):
    libraries = (torchao_tensors, quanto_cases, bitsandbytes, hqq)
    return {key: value for cases in libraries for key, value in cases.float_weights(model).items()}


CASES = [Case("four_libraries", four_libraries)]
