"""``quantize``, ``fake_quantize``, ``freeze`` and ``use_packed_kernels``."""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from quantkeep.adapters.diffusers_switches import cast_dtypes
from quantkeep.adapters.libraries import class_libraries
from quantkeep.container.manifest import join
from quantkeep.container.pipelines import is_delicate, naming
from quantkeep.errors import UnsupportedError, UsageError, listing
from quantkeep.formats.architecture import fused_groups
from quantkeep.models import attachments, patches
from quantkeep.models.architecture import of_model
from quantkeep.models.code import diffusers_hooks
from quantkeep.models.config import update_config
from quantkeep.models.groups import require_own_weights
from quantkeep.models.offloaded import bring_back, fetch_weight, find_deferred
from quantkeep.models.pipelines import Models, gathered, handed_back
from quantkeep.models.rollback import rolled_back_on_error
from quantkeep.quant import fake
from quantkeep.quant.fake import FakeQuantized
from quantkeep.quant.inputs import add_input_quantizer, dynamic_inputs, token_quantizer
from quantkeep.quant.packed import QuantizedTensor, use_kernels
from quantkeep.quant.packing import (
    largest_magnitude,
    pack,
    require_finite,
    shared_magnitudes,
    stacked,
)
from quantkeep.quant.quantizer import TensorQuantizer, next_grids, scheme_of
from quantkeep.quant.selection import NOTHING_CHOSEN, NothingChosen, Patterns, Selection
from quantkeep.tensors.memory import is_wide_float
from quantkeep.weights.schemes import Scheme, find_scheme

_HEADROOM = 4
"""How far weights that share NVFP4's global scale may grow in training. Block scales are floats, so
a power of two leaves each rounded value as it is."""

Calibrate = Callable[[Any], object]


def quantize(
    model: nn.Module,
    scheme: str,
    *,
    group_size: int | None = None,
    activations: str | TensorQuantizer | None = None,
    calibrate: Calibrate | None = None,
    exclude: Patterns = None,
    include_head: bool = False,
    include: Patterns = None,
) -> nn.Module:
    """Round the weights of linear layers, convolutions and experts to ``QuantizedTensor``.

    It works in place. If it raises, the model is unchanged.

    Args:
        model: A float model, or a diffusers pipeline. There, patterns may begin with a model's
            name, and the VAE stays as it is unless it is included.
        scheme: ``int8`` or ``fp8``, with a scale for each output, or ``int4``, ``nf4``, ``mxfp4``
            or ``nvfp4``, with one for each group. ``q4_0`` and ``q8_0`` are llama.cpp's own.
        group_size: The inputs that share a scale, or -1 for all. Left out, int4 and nf4 take 64.
        activations: A scheme for each layer's input, or a quantizer to copy for it.
        calibrate: A function that receives the model and runs data through it.
        exclude: Glob patterns of the layers, or the modules around them, to leave as floats.
        include_head: Quantize the output head too.
        include: Glob patterns of routers, or of vision and audio towers, to quantize too.

    >>> quantize(nn.Sequential(nn.Linear(64, 64)), "int4")[0].weight
    QuantizedTensor(int4 g64, shape=[64, 64], dtype=torch.float32, device=cpu)
    """
    found = find_scheme(scheme, group_size)
    template = _input_template(activations, found)
    given, model = model, gathered(model)
    layers, stacks = _layers(model, Selection(exclude, include, include_head))
    if template.enabled and not template.dynamic and calibrate is None:
        raise UsageError("Static activation scales need calibrate, or use a dynamic quantizer.")
    with rolled_back_on_error(model):
        if template.enabled:
            _add_input_quantizers(layers, template)
        _calibrate(model, layers, calibrate, given)
        deferred, made = find_deferred(model), dict[int, torch.Tensor]()
        weights = {path: partial(fetch_weight, x, deferred, path) for path, x in layers.items()}
        overall = shared_magnitudes(found, layers, lambda path: [weights[path]().detach()])
        for path, layer in layers.items():
            if id(layer.weight) not in made:
                turned, key = fake.is_transposed(layer), join(path, "weight")
                packed = pack(weights[path](), found, turned, key, overall=overall(path))
                made[id(layer.weight)] = nn.Parameter(packed, requires_grad=False)
        for key, (module, name, turned) in stacks.items():
            experts = [pack(matrix, found, turned, key) for matrix in getattr(module, name)]
            module._parameters[name] = nn.Parameter(stacked(experts), requires_grad=False)
        _install(model, layers, {path: made[id(layer.weight)] for path, layer in layers.items()})
    return handed_back(given, model)


def fake_quantize(
    model: nn.Module,
    scheme: str,
    *,
    group_size: int | None = None,
    activations: str | TensorQuantizer | None = None,
    calibrate: Calibrate | None = None,
    exclude: Patterns = None,
    include_head: bool = False,
    include: Patterns = None,
) -> nn.Module:
    """Give layers a ``weight_quantizer`` and an ``input_quantizer``, and keep their float weights.

    The model then computes as ``quantize`` would make it, and can be trained. In training mode,
    each weight's range follows the weight. The arguments are those of ``quantize``.

    >>> model = fake_quantize(nn.Sequential(nn.Linear(64, 64)), "int8")
    >>> model[0].weight_quantizer.amax.shape
    torch.Size([64])
    """
    found = find_scheme(scheme, group_size)
    template = _input_template(activations, found)
    given, model = model, gathered(model)
    layers, _ = _layers(model, Selection(exclude, include, include_head))
    with rolled_back_on_error(model):
        deferred = find_deferred(model)
        for path, layer in layers.items():
            weight = fetch_weight(layer, deferred, path)
            layer.weight_quantizer = _weight_quantizer(found, layer, weight, path)
            _set_class(layer, fake.fake_class(layer.__class__), path)
        ranges = {path: [layer.weight_quantizer.amax] for path, layer in layers.items()}
        for group in fused_groups(layers) if found.name == "nvfp4" else ():
            ceiling = _HEADROOM * largest_magnitude(x for path in group for x in ranges[path])
            for path in group:
                layers[path].weight_quantizer.register_buffer("ceiling", ceiling.clone())
        _add_input_quantizers(layers, template)
        _calibrate(model, layers, calibrate, given)
    return handed_back(given, model)


def freeze(model: nn.Module) -> nn.Module:
    """Pack the weights of a fake-quantized model, in place. Its outputs stay the same.

    Input quantizers stay, with their ranges frozen.

    >>> freeze(fake_quantize(nn.Linear(64, 8), "fp8")).weight.scheme
    'fp8 per-row'
    """
    given, model = model, gathered(model)
    layers: dict[str, Any] = {
        k: m for k, m in model.named_modules() if isinstance(m, FakeQuantized)
    }
    if not layers:
        raise UsageError("This model has no layer from fake_quantize, so there is none to freeze.")
    require_own_weights(model, "freeze")
    inputs = [layer.input_quantizer for layer in layers.values() if layer.input_quantizer.enabled]
    if unready := [q.name for q in inputs if q.calibrating or (q.amax is None and not q.dynamic)]:
        raise UsageError(f"Cannot freeze before {listing(unready)} are calibrated or disabled.")
    deferred, packed = find_deferred(model), dict[str, torch.Tensor]()
    for path, layer in layers.items():
        quantizer, key = layer.weight_quantizer, join(path, "weight")
        if quantizer.enabled:
            fake.require_packable(layer, key)
            weight = fetch_weight(layer, deferred, path)
            if dtypes := cast_dtypes(diffusers_hooks(layer)):
                weight = weight.to(dtypes[0])  # As its forward would, before it rounds.
            scheme, grids = scheme_of(quantizer), next_grids(quantizer, weight)
            tensor = pack(weight, scheme, fake.is_transposed(layer), key, grids)
            packed[path] = nn.Parameter(tensor, requires_grad=False)
    with rolled_back_on_error(model):
        for path, layer in layers.items():
            _set_class(layer, layer.float_class, path)
            layer.input_quantizer.freeze_range()
            del layer.weight_quantizer
            if not layer.input_quantizer.enabled:
                fake.unhook_input(layer)
                del layer.input_quantizer
        _install(model, layers, packed)
    return handed_back(given, model)


def use_packed_kernels(model: nn.Module) -> nn.Module:
    """Run linear layers with int8 or int4 ``QuantizedTensor`` weights on torch's packed products.

    It works in place, on the CPU. The kernels compute in bfloat16, so outputs round differently.
    The weights' values stay the same, and so does what a save writes. A 4-bit weight takes twice
    its memory. Layers that no kernel takes stay as they are.

    >>> model = use_packed_kernels(quantize(nn.Linear(64, 16), "int4"))
    >>> model(torch.ones(1, 64)).shape
    torch.Size([1, 16])
    """
    if not isinstance(whole := gathered(model), nn.Module):
        raise UsageError(f"Expected a module, but got a {type(model).__name__}.")
    for layer in whole.modules():
        weight = layer._parameters.get("weight")
        is_linear = isinstance(layer, nn.Linear) or fake.is_transposed(layer)
        if is_linear and isinstance(weight, QuantizedTensor):
            use_kernels(weight)
    return model


_Chosen = tuple[dict[str, Any], dict[str, tuple[nn.Module, str, bool]]]
"""The layers, and for each stack of experts its module, name and orientation."""


def _pipeline_layers(models: Models, selection: Selection) -> _Chosen:
    roots = {name: attachments.unwrap(model) for name, model in models.items()}
    paths = {
        name: [*(path for path, x in root.named_modules() if x._parameters), *of_model(root).stacks]
        for name, root in roots.items()
    }
    spared = [name for name, root in roots.items() if is_delicate(name, type(root).__name__)]
    chosen: _Chosen = {}, {}
    for name, own in selection.by_model(paths, spared).items():
        with naming(name), suppress(NothingChosen):
            layers, stacks = _layers(models[name], own)
            chosen[0].update({join(name, path): layer for path, layer in layers.items()})
            chosen[1].update({join(name, key): stack for key, stack in stacks.items()})
    if not any(chosen):
        raise NothingChosen(NOTHING_CHOSEN)
    return chosen


def _layers(model: nn.Module, selection: Selection) -> _Chosen:
    if isinstance(model, Models):
        return _pipeline_layers(model, selection)
    if not isinstance(model, nn.Module):
        raise UsageError(f"Expected a module, but got a {type(model).__name__}.")
    require_own_weights(model, "quantize")
    root: Any = attachments.unwrap(model)
    architecture, modules = of_model(root), dict(root.named_modules())
    candidates = architecture.layers - architecture.stacks
    found = {
        path: module
        for path, module in modules.items()
        if path in candidates and (nn.parameter.is_lazy(module.weight) or module.weight.numel())
    }
    # An offloaded stack stays as it is, in its store.
    held = {k: p for k, p in root.named_parameters() if k in architecture.stacks and not p.is_meta}
    others = [path for path, module in modules.items() if module._parameters]
    chosen = selection.among([*found, *held], architecture, others)
    layers = {path: found[path] for path in chosen if path in found}
    stacks = {
        key: (
            modules[key.rpartition(".")[0]],
            key.rpartition(".")[2],
            key in architecture.transposed,
        )
        for key in chosen
        if type(held.get(key)) is nn.Parameter and is_wide_float(held[key].dtype)
    }
    if taken := [repr(path) for path, layer in layers.items() if not _is_float(layer)]:
        raise UnsupportedError(
            f"Cannot quantize {listing(taken)}, whose weights are not plain float parameters. "
            "Dequantize the model first, or exclude them."
        )
    return layers, stacks


def _set_class(layer: nn.Module, cls: type[nn.Module], path: str) -> None:
    patch = patches.lift(layer)
    fake.set_class(layer, cls)
    patches.put_back(patch, layer, path)


def _is_float(layer: nn.Module) -> bool:
    weight = layer._parameters.get("weight")
    plain = type(weight) is nn.Parameter and is_wide_float(weight.dtype)
    return plain and not class_libraries(type(layer))


def _input_template(activations: str | TensorQuantizer | None, weights: Scheme) -> TensorQuantizer:
    if isinstance(activations, TensorQuantizer):
        return activations
    if activations == "dynamic":
        return token_quantizer(dynamic_inputs(weights))
    scheme = find_scheme("int8" if activations is None else activations)
    quantizer = TensorQuantizer(scheme.name, dynamic=scheme.name.endswith("fp4"))
    quantizer.enabled = activations is not None
    return quantizer


def _weight_quantizer(
    scheme: Scheme, layer: nn.Module, weight: torch.Tensor, path: str
) -> TensorQuantizer:
    require_finite(largest_magnitude([weight.detach()]), join(path, "weight"))
    quantizer = TensorQuantizer(
        scheme.name,
        axis=int(fake.is_transposed(layer)),
        group_size=scheme.group_size,
        symmetric=scheme.symmetric,
        calibrator="moving_average",
        momentum=1.0,
    )
    quantizer.name = join(path, "weight_quantizer")
    if not quantizer.dynamic:
        quantizer.enable_calib()
        quantizer(weight)
        quantizer.load_calib_amax()
    return quantizer.train(layer.training)


def _add_input_quantizers(layers: dict[str, Any], template: TensorQuantizer) -> None:
    for path, layer in layers.items():
        add_input_quantizer(layer, copy.deepcopy(template), path)


def _calibrate(
    model: nn.Module, layers: dict[str, Any], calibrate: Calibrate | None, given: object
) -> None:
    """The float model runs in eval mode, so that no norm's statistics move."""
    found = [
        m for layer in layers.values() for m in layer.children() if isinstance(m, TensorQuantizer)
    ]
    inputs = [
        q for q in found if q.enabled and not q.dynamic and q.name.endswith("input_quantizer")
    ]
    if calibrate is None:
        return
    modes, enabled = {m: m.training for m in model.modules()}, {q: q.enabled for q in found}
    for quantizer in found:
        quantizer.enable_calib() if quantizer in inputs else quantizer.disable()
    try:
        with torch.no_grad():
            model.eval()
            calibrate(given)
    finally:
        for module, training in modes.items():
            module.training = training
        for quantizer in found:
            quantizer.enabled = enabled[quantizer]
    if missed := [repr(q.name) for q in inputs if q._seen_high is None]:
        raise UsageError(
            f"Calibration never reached {listing(missed)}. Use data that does, or exclude them."
        )
    for quantizer in inputs:
        quantizer.load_calib_amax()


def _install(model: nn.Module, layers: dict[str, Any], packed: dict[str, torch.Tensor]) -> None:
    deferred = find_deferred(model)
    for path, weight in packed.items():
        bring_back(layers[path], weight, deferred, path)
    update_config(attachments.unwrap(model))
