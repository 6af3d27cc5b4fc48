import quantkeep as qk
from tests.cases import Case
from tests.support.architectures import CONVNET, GPT2, LLAMA, LLAMA_BF16, MLP


def packed(scheme, **options):
    return lambda model, run: qk.quantize(model, scheme, calibrate=run, **options)


def faked(scheme, **options):
    return lambda model, run: qk.fake_quantize(model, scheme, calibrate=run, **options)


def frozen(scheme, **options):
    return lambda model, run: qk.freeze(faked(scheme, **options)(model, run))


def training(model, run):
    inputs = qk.TensorQuantizer("int4", symmetric=False, calibrator="moving_average")
    return faked("int4", activations=inputs)(model.train(), run)


def per_tensor(model, run):
    faked("fp8")(model, run)
    model[0].weight_quantizer = qk.TensorQuantizer("fp8", dynamic=True)
    model[3].weight_quantizer.disable()
    return model


def float_weights(model):
    weights = {}
    for path, module in model.named_modules():
        if hasattr(module, "weight_quantizer"):
            weights[f"{path}.weight"] = module.weight_quantizer(module.weight)
        elif isinstance(getattr(module, "weight", None), qk.QuantizedTensor):
            weights[f"{path}.weight"] = module.weight.dequantize()
    return weights


CASES = [
    Case("int8", packed("int8", include_head=True)),
    Case("int4_gpt2", packed("int4", group_size=48), GPT2),
    Case("nf4_convnet", packed("nf4"), CONVNET),
    Case("mxfp4", packed("mxfp4"), LLAMA_BF16),
    Case("w8a8", packed("int8", activations="int8"), CONVNET),
    Case("fake_fp8", faked("fp8", activations="fp8"), LLAMA),
    Case("fake_nvfp4_gpt2", faked("nvfp4"), GPT2),
    Case("fake_training", training, CONVNET),
    Case("fake_per_tensor", per_tensor, MLP),
    Case("frozen_nvfp4", frozen("nvfp4", activations="mxfp4"), LLAMA_BF16, weight_only=False),
]
