"""quantkeep's own packed tensors, quantizers and fake-quantized layers."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.libraries import own_class
from quantkeep.adapters.protocol import Adapter, Claim, ModuleType, present, replace_tensor
from quantkeep.errors import ModelMismatchError
from quantkeep.formats.activation import OTHER, Activation, input_attributes
from quantkeep.quant import fake
from quantkeep.quant.casts import add_casts, casts_of
from quantkeep.quant.fake import FakeQuantized
from quantkeep.quant.packed import QuantizedTensor, parts_of, recipe_of
from quantkeep.quant.packing import label
from quantkeep.quant.quantizer import (
    SETTINGS,
    SWITCHES,
    TensorQuantizer,
    follows,
    scheme_of,
    unmoved,
)
from quantkeep.quant.recipe import parse
from quantkeep.quant.repacking import repack
from quantkeep.tensors.layer import Layer, Rewrite
from quantkeep.tensors.pieces import Cut
from quantkeep.tensors.types import Flat, TensorType, require_known
from quantkeep.weights.encodings.quantkeep import FAKE, attributes_of
from quantkeep.weights.labels import facts_of
from quantkeep.weights.schemes import SCHEMES, grids_for
from quantkeep.weights.weight import check

TENSOR_TAG = "quantkeep.tensor"


def _flatten(tensor: QuantizedTensor) -> tuple[dict[str, torch.Tensor], Any]:
    recipe, window = recipe_of(tensor)
    return dict(zip(recipe.roles, parts_of(tensor), strict=True)), [recipe.text, window]


def _unflatten(flat: Flat) -> torch.Tensor:
    text, window = flat.context
    recipe = parse(text)
    parts = [flat.parts[role].detach() for role in recipe.roles]
    if not parts[0].is_meta:
        check(recipe.weight(parts))
    return QuantizedTensor(parts, text, window)


def _describe(tensor: QuantizedTensor) -> Layer:
    recipe, window = recipe_of(tensor)
    layer = Layer(recipe.scheme, tensor.shape, tensor.dtype, _flatten(tensor)[0])
    if window:
        return replace(layer, dequantize=tensor.dequantize)
    return replace(layer, encoding=recipe.encoding, attributes=recipe.attributes)


def _cut(tensor: QuantizedTensor, shape: tuple[int, ...]) -> Cut | None:
    recipe, window = recipe_of(tensor)
    by_column = tensor.shape[1:] != shape[1:]
    if window or not recipe.splits_by_row or (by_column and tensor.ndim != 2):
        return None
    found = recipe.uncast.attributes
    grid = None if facts_of(recipe.scheme).per_tensor else (1, found["group_size"])
    blocks = {"codes": (1, 8 // SCHEMES[found["scheme"]].bits), "scale": grid, "zero": grid}
    whole = recipe.reshaped(shape)
    return Cut(blocks, [whole.text, None], attributes=whole.attributes)


def _capture_quantizer(module: nn.Module) -> Claim | None:
    if type(module) is not TensorQuantizer:
        return None
    state = present(module, SETTINGS + SWITCHES)
    is_input = not module.name.endswith("weight_quantizer")
    calibrated = is_input and module.enabled and not module.dynamic and module.amax is not None
    return Claim(state, list(state), scaffold=True, activations=calibrated)


def _rebuild_quantizer(state: dict[str, Any], skeleton: nn.Module | None) -> nn.Module:
    quantizer = TensorQuantizer(**{name: state[name] for name in SETTINGS})
    vars(quantizer).update({name: state[name] for name in SWITCHES})
    return quantizer


def _fake_layer(module: FakeQuantized) -> Layer | None:
    quantizer, weight = module.weight_quantizer, module.weight
    if not quantizer.enabled or quantizer.calibrating:
        return None
    scheme, whole = scheme_of(quantizer), quantizer.axis is None and not quantizer.group_size
    layer = Layer(f"fake {label(scheme, whole)}", weight.shape, weight.dtype, {"weight": weight})
    own_range = quantizer.dynamic or (follows(quantizer) and quantizer.momentum == 1)
    ranges = {} if own_range else dict(quantizer.named_buffers())
    usual = quantizer.calibrator != "percentile" if own_range else "amax" in ranges
    if not (usual and fake.packs_by_output(module)):
        return replace(layer, dequantize=lambda: _rounded(quantizer, weight))
    attributes = attributes_of(scheme, fake.is_transposed(module)) | {"whole": whole}
    parts = {"weight": weight} | {key: ranges[key] for key in ("amax", "amin") if key in ranges}
    parts |= {key: value for key, value in quantizer.named_buffers() if key == "ceiling"}
    return replace(layer, parts=parts, encoding=FAKE, attributes=attributes)


def _rounded(quantizer: TensorQuantizer, weight: torch.Tensor) -> torch.Tensor:
    with unmoved(quantizer):
        return TensorQuantizer.forward(quantizer, weight)


def _with_input(layer: Layer, quantizer: TensorQuantizer) -> Layer:
    """Say how the layer's input is quantized."""
    scheme, parts = scheme_of(quantizer), {}
    kind = "int" if scheme.is_integer else "float"
    strategy = "token" if quantizer.group_size else "tensor"
    found = Activation(kind, scheme.bits, scheme.symmetric, quantizer.dynamic, strategy)
    if size := scheme.group_size:
        found = replace(found, strategy="group", group_size=size, exponents=scheme.name == "mxfp4")
    unusual = quantizer.axis is not None or scheme.name in ("nf4", "nvfp4") or scheme.ggml
    if quantizer.dynamic:
        unusual = unusual or quantizer.calibrator == "percentile"
    elif unusual or quantizer.group_size or quantizer.amax is None or quantizer.amax.is_meta:
        return layer
    else:
        high = quantizer.amax.float().reshape(1, 1)
        low = -high if quantizer.amin is None else quantizer.amin.float().reshape(1, 1)
        grids = grids_for(scheme, low, high, layer.dtype or torch.float32)
        parts = {"activation_scale": grids.scale}
        parts |= {} if grids.zero is None else {"activation_zero_point": grids.zero}
    attributes = {**layer.attributes, **input_attributes(OTHER if unusual else found)}
    return replace(layer, parts={**layer.parts, **parts}, attributes=attributes)


def _layers(module: Any) -> dict[str, Layer]:
    layer, weight = None, module.weight
    if isinstance(local := getattr(weight, "_local_tensor", weight), QuantizedTensor):
        layer = _describe(local)
        if local is not weight and (cut := _cut(local, tuple(weight.shape))):
            layer = replace(layer, shape=weight.shape, attributes=cut.attributes or {})
    elif isinstance(module, FakeQuantized):
        layer = _fake_layer(module)
    if layer and fake.input_hooks(module) and module.input_quantizer.enabled:
        layer = _with_input(layer, module.input_quantizer)
    return {"weight": layer} if layer else {}


def _capture_fake(module: nn.Module) -> Claim | None:
    if not isinstance(module, FakeQuantized):
        return None
    return Claim(own_class(module.float_class).__name__, layers=_layers(module), in_place=True)


def _rebuild_fake(name: str, skeleton: nn.Module | None) -> nn.Module:
    cls: Any = skeleton.float_class if isinstance(skeleton, FakeQuantized) else type(skeleton)
    if skeleton is None or own_class(cls).__name__ != name:
        raise ModelMismatchError(f"is a {cls.__name__} where a {name} was saved")
    if not isinstance(skeleton, FakeQuantized):
        fake.set_class(skeleton, fake.fake_class(cls))
    return skeleton


def _requantize_fake(module: FakeQuantized, name: str, new: Rewrite) -> None:
    """A stored range follows the weight, unless the user has frozen it."""
    quantizer = module.weight_quantizer
    replace_tensor(module, name, new.moved(module.weight))
    if (ceiling := quantizer._buffers.get("ceiling")) is not None:
        replace_tensor(quantizer, "ceiling", ceiling * (new.growth or 1))
    if quantizer.amax is not None and not (quantizer.dynamic or quantizer.frozen):
        quantizer.enable_calib()
        quantizer.forward(module.weight)
        quantizer.load_calib_amax()


def _capture_input(module: nn.Module) -> Claim | None:
    if not (hooks := fake.input_hooks(module)):
        return None
    return Claim(
        True, hooks=hooks, layers={} if isinstance(module, FakeQuantized) else _layers(module)
    )


def _capture_casts(module: nn.Module) -> Claim | None:
    casts = casts_of(module)
    return Claim(list(casts.values()), hooks=list(casts)) if casts else None


def _check_casts(state: Any) -> None:
    if len(state) != 2 or not all(isinstance(dtype, torch.dtype) for dtype in state):
        raise ValueError("its casts are not two dtypes")


ADAPTER = Adapter(
    "quantkeep",
    [
        TensorType(
            TENSOR_TAG,
            QuantizedTensor,
            describe=_describe,
            flatten=_flatten,
            unflatten=_unflatten,
            cut=_cut,
            requantize=repack,
        ),
        ModuleType(
            "quantkeep.quantizer",
            _capture_quantizer,
            _rebuild_quantizer,
            check=lambda state: require_known(state, SETTINGS + SWITCHES, "A quantizer's setting"),
        ),
        ModuleType(
            "quantkeep.fake_layer",
            _capture_fake,
            _rebuild_fake,
            strip=lambda module: fake.set_class(module, module.float_class),
            requantize=_requantize_fake,
        ),
        ModuleType(
            "quantkeep.input",
            _capture_input,
            finish=lambda state, module: fake.hook_input(module),
            strip=fake.unhook_input,
        ),
        ModuleType(
            "quantkeep.casts",
            _capture_casts,
            finish=lambda state, module: add_casts(module, *state),
            check=_check_casts,
        ),
    ],
)
