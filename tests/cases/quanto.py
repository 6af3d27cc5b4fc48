import torch
from optimum import quanto

from tests.cases import Case
from tests.support.architectures import CONVNET, LLAMA_BF16, MLP


def quantized(weights, activations=None, *, frozen=True, exclude="lm_head", **options):
    def quantize(model, run):
        quanto.quantize(model, weights=weights, activations=activations, exclude=exclude, **options)
        if activations:
            with torch.no_grad(), quanto.Calibration():
                run(model)
        if frozen:
            quanto.freeze(model)
        return model

    return quantize


def float_weights(model):
    return {
        f"{name}.weight": module.qweight.dequantize()
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, quanto.QModuleMixin) and module.weight_qtype is not None
    }


WEIGHTS = ["qint8", "qint4", "qint2", "qfloat8"]

CASES = [
    *(Case(name, quantized(name)) for name in WEIGHTS),
    *(Case(f"{name}_unfrozen", quantized(name, frozen=False)) for name in WEIGHTS),
    Case("qint8_with_head", quantized("qint8", exclude=None)),
    Case("w8a8", quantized("qint8", "qint8")),
    Case("w8a8_float8", quantized("qfloat8", "qfloat8")),
    Case("w8a8_convnet", quantized("qint8", "qint8"), CONVNET),
    Case("w8a8_layer_norm", quantized("qint8", "qint8", frozen=False), MLP),
    Case("qint4_convnet", quantized("qint4"), CONVNET),
    Case("qint4_tinygemm", quantized("qint4"), LLAMA_BF16),
    Case("qint4_tinygemm_unfrozen", quantized("qint4", frozen=False), LLAMA_BF16),
    Case(
        "qint4_hqq",
        quantized("qint4", frozen=False, optimizer=quanto.HqqOptimizer(iters=2)),
        MLP,
        float_limit="file",
    ),
]
