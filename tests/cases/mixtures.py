from optimum import quanto
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from tests.cases import Case, bitsandbytes, hqq


def four_libraries(model, run):
    first, second = model.model.layers
    quantize_(first.self_attn, Int8WeightOnlyConfig())
    quanto.quantize(first.mlp, weights="qint4")
    quanto.freeze(first.mlp)
    bitsandbytes.quantized(bitsandbytes.NF4)(second.self_attn, None)
    hqq.quantized(4)(second.mlp, None)
    return model


CASES = [Case("four_libraries", four_libraries)]
