import copy
import re
import tempfile

import peft
import torch
import transformers
from peft.tuners.lora import Linear, LoraLayer
from peft.utils.other import ModulesToSaveWrapper
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig

from tests.cases import Case, bitsandbytes, compressed_tensors, hqq, quanto, torchao_tensors
from tests.support.architectures import CONVNET, GPT2, MLP, T5

ATTENTION = ["q_proj", "v_proj"]


def config(targets=ATTENTION, r=4, **options):
    # Random B matrices, since an adapter that starts at zero would hide its own loss.
    return peft.LoraConfig(r=r, target_modules=targets, init_lora_weights=False, **options)


def unquantized(model, run):
    return model


def pretrained(quantization_config):
    def quantize(model, run):
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            options = {"quantization_config": quantization_config(), "device_map": "cpu"}
            # Transformers 4 would load an int8 model as float16.
            return type(model).from_pretrained(folder, torch_dtype=model.dtype, **options)

    return quantize


NF4 = pretrained(
    lambda: transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
)
INT8 = pretrained(lambda: transformers.BitsAndBytesConfig(load_in_8bit=True))
TORCHAO = pretrained(lambda: transformers.TorchAoConfig(Int8WeightOnlyConfig()))


def lora(base=unquantized, **options):
    def quantize(model, run):
        return peft.get_peft_model(base(model, run), config(**options)).eval()

    return quantize


def qlora(model, run):
    model = peft.prepare_model_for_kbit_training(NF4(model, run))
    return lora(task_type="CAUSAL_LM", lora_dropout=0.1)(model, run)


def added(model, run):
    model = TORCHAO(model, run)
    model.add_adapter(config())
    return model.eval()


def injected(model, run):
    return peft.inject_adapter_in_model(config(["conv", "fc"], use_dora=True), model).eval()


def several(model, run):
    model = lora(modules_to_save=["lm_head", "model.norm"], task_type="CAUSAL_LM")(model, run)
    model.add_adapter("other", config(["k_proj", "embed_tokens"], r=2, use_rslora=True))
    model.base_model.set_adapter(["default", "other"])
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "modules_to_save" in name:
                parameter.mul_(1.5)
    return model.eval()


def merged(model, run):
    model = lora(use_dora=True)(model, run)
    model.merge_adapter()
    return model


def disabled(model, run):
    model = lora(targets=["c_attn"], fan_in_fan_out=True)(model, run)
    model.base_model.disable_adapter_layers()
    return model


def float_key(key):
    return re.sub(r"^base_model\.model\.|base_layer\.|original_module\.", "", key)


def merged_by_peft(layer, weight):
    """Let PEFT merge a copy of a layer, over the float weight if its base was quantized."""
    base = layer.get_base_layer()
    if weight is None:
        base = copy.deepcopy(base)
    else:
        bias, base = base.bias, nn.Linear(1, 1, bias=False)
        base.weight = nn.Parameter(weight.clone())
        base.bias = None if bias is None else nn.Parameter(bias.clone())
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer), _caches={}, merged_adapters=list(layer.merged_adapters))
    vars(twin)["_modules"] = layer._modules | {"base_layer": base}
    if not layer.disable_adapters and not layer.merged:
        # A quantized layer's own merge would quantize the sum again.
        (type(layer) if weight is None else Linear).merge(twin)
    return base.state_dict()


def float_weights(model):
    weights = {}
    for library in (bitsandbytes, compressed_tensors, hqq, quanto, torchao_tensors):
        weights |= {float_key(key): value for key, value in library.float_weights(model).items()}
    for path, module in model.named_modules():
        prefix = float_key(f"{path}.")
        if isinstance(module, LoraLayer):
            state = merged_by_peft(module, weights.get(f"{prefix}weight"))
        elif isinstance(module, ModulesToSaveWrapper):
            state = module.unload_and_optionally_merge_module(True, False, None).state_dict()
        else:
            continue
        weights |= {prefix + name: value for name, value in state.items()}
    return weights


CASES = [
    Case("nf4", qlora),
    Case("nf4_by_hand", lora(bitsandbytes.quantized(bitsandbytes.NF4))),
    Case("bitsandbytes_int8", lora(INT8), weight_only=False),
    Case("torchao_int8", lora(torchao_tensors.quantized(Int8WeightOnlyConfig()))),
    Case("torchao_int8_pretrained", lora(TORCHAO)),
    Case("torchao_int8_added", added),
    Case("quanto_qint8", lora(quanto.quantized("qint8"))),
    Case("hqq_4bit", lora(hqq.quantized(4))),
    Case("fake_quantized", lora(compressed_tensors.frozen("W8A8")), weight_only=False),
    Case("several_adapters", several, quantized=False),
    Case("dora_merged", merged, quantized=False),
    Case("dora_injected_convnet", injected, CONVNET, quantized=False),
    Case("on_a_parameter", lora(targets=[], target_parameters=["0.weight"]), MLP, quantized=False),
    Case("gpt2", lora(targets=["c_attn"], fan_in_fan_out=True), GPT2, quantized=False),
    Case("gpt2_disabled", disabled, GPT2, quantized=False),
    Case("t5", lora(targets=["q", "v"], task_type="SEQ_2_SEQ_LM"), T5, quantized=False),
]
