"""Inputs that are rounded token by token, which needs no calibration.

A file that holds no modules says so in each weight's recipe, and a load turns that into quantizers.
"""

from typing import Any

import msgspec
from torch import nn

from quantkeep.container.manifest import join
from quantkeep.errors import UsageError
from quantkeep.formats.activation import FP8_TOKENS, Activation, input_attributes
from quantkeep.quant import fake
from quantkeep.quant.packed import QuantizedTensor, parts_of, recipe_of
from quantkeep.quant.quantizer import TensorQuantizer
from quantkeep.weights.schemes import Scheme

_BY_SCHEME = {"fp8": FP8_TOKENS, "int8": Activation("int", 8, strategy="token")}


def dynamic_inputs(scheme: Scheme) -> Activation:
    if scheme.name not in _BY_SCHEME:
        raise UsageError(f"Dynamic activations go with fp8 and int8, and not with {scheme.name}.")
    return _BY_SCHEME[scheme.name]


def token_quantizer(inputs: Activation) -> TensorQuantizer:
    return TensorQuantizer("int8" if inputs.type == "int" else "fp8", group_size=-1, dynamic=True)


def add_input_quantizer(layer: nn.Module, quantizer: TensorQuantizer, path: str) -> None:
    quantizer.name = join(path, "input_quantizer")
    layer.input_quantizer = quantizer.train(layer.training)
    fake.hook_input(layer)


def with_inputs(weight: QuantizedTensor, inputs: Activation | None) -> QuantizedTensor:
    recipe = recipe_of(weight)[0]
    attributes = {key: value for key, value in recipe.attributes.items() if key != "activation"}
    recipe = msgspec.structs.replace(recipe, attributes=attributes | input_attributes(inputs))
    return QuantizedTensor(parts_of(weight), recipe.text)


def quantize_recorded_inputs(model: nn.Module) -> None:
    """Move what recipes say of inputs into the layers, which from then on are the only record."""
    for path, layer in list(model.named_modules()):
        weight: Any = layer._parameters.get("weight")
        if not isinstance(weight, QuantizedTensor):
            continue
        recipe = recipe_of(weight)[0]
        recorded = {"activation": recipe.attributes.get("activation")}
        for inputs in _BY_SCHEME.values():
            if recorded == input_attributes(inputs):
                add_input_quantizer(layer, token_quantizer(inputs), path)
                layer.weight = nn.Parameter(with_inputs(weight, None), requires_grad=False)
