"""What the float model has in place of PEFT's wrappers: merged weights and trained copies."""

from typing import Any

import torch
from torch import nn

from quantkeep.adapters.libraries import library_of
from quantkeep.tensors.layer import Layer

_OWN_PRODUCT = ("Linear4bit", "Linear8bitLt", "HqqLoraLinear")
"""The layers whose ``get_delta_weight`` neither widens nor transposes."""


def _refusal(what: str) -> list[Layer]:
    """An update without an encoding. The model still saves, and only dequantizing refuses it."""
    return [Layer(what, (), torch.float32, {})]


def _tensors(module: nn.Module) -> list[torch.Tensor]:
    return [t for t in (*module._parameters.values(), *module._buffers.values()) if t is not None]


def _is_torchs(module: nn.Module) -> bool:
    """Whether a module's forward uses its own tensors as it finds them."""
    return (
        not any(library_of(cls.__module__) for cls in type(module).__mro__)
        and "quantization_scheme" not in vars(module)
        and "parametrizations" not in module._modules
    )


def _is_float(module: nn.Module) -> bool:
    plain = (type(tensor) in (torch.Tensor, nn.Parameter) for tensor in _tensors(module))
    return _is_torchs(module) and all(plain)


def _obstacle(layer: Any, pending: list[str]) -> str | None:
    base = layer.get_base_layer()
    factors = [t[name] for t in (layer.lora_A, layer.lora_B) for name in pending if name in t]
    if not all(_is_float(factor) and "weight" in factor._parameters for factor in factors):
        return "a LoRA adapter that is itself quantized or parametrized"
    for variant in (
        type(layer.lora_variant[x]).__name__ for x in pending if x in layer.lora_variant
    ):
        if not variant.startswith("Dora"):
            return f"a LoRA adapter with {variant}, which is more than a change of the weight"
    if getattr(base, "groups", 1) != 1:
        return "a LoRA adapter on a grouped convolution, which PEFT does not merge"
    if any(layer.lora_bias.get(name) for name in pending) and getattr(base, "bias", None) is None:
        return "a LoRA bias, but no bias to merge that into"
    if layer.merged and any(name in layer.lora_variant for name in pending):
        return "a DoRA adapter over merged ones. Call unmerge_adapter() first"
    # Such an adapter is added before the base rounds its weight, and an update comes after.
    if "parameter_name" in vars(layer) and not _is_torchs(base):
        return "a LoRA adapter on a parameter of a quantized module"
    return None


def pending_adapters(layer: Any) -> list[str]:
    """The adapters of a LoRA layer that are active and not yet merged."""
    held = {*layer.lora_A, *layer.lora_embedding_A} - {*layer.merged_adapters}
    return [] if layer.disable_adapters else [x for x in layer.active_adapters if x in held]


def updates(layer: Any) -> dict[str, list[Layer]]:
    target = vars(layer).get("parameter_name", "weight")
    if layer.disable_adapters:
        # The next forward would take merged adapters out of the weight again.
        what = "a disabled adapter that is still merged. Call unmerge_adapter() first"
        return {target: _refusal(what)} if layer.merged else {}
    if not (pending := pending_adapters(layer)):
        return {}
    if obstacle := _obstacle(layer, pending):
        return {target: _refusal(obstacle)}
    found = {target: [_lora(layer, pending)]}
    for name in pending:
        if layer.lora_bias.get(name) and name in layer.lora_B:
            bias = layer.lora_B[name].bias
            attributes = {"scaling": float(layer.scaling[name]), "whole": True}
            found.setdefault("bias", []).append(
                Layer("lora", bias.shape, bias.dtype, {"bias": bias}, "peft.lora_bias", attributes)
            )
    return found


def _lora(layer: Any, adapters: list[str]) -> Layer:
    parts: dict[str, torch.Tensor] = {}
    embeds = adapters[0] in layer.lora_embedding_A
    for index, name in enumerate(adapters):
        if embeds:
            a, b = layer.lora_embedding_A[name], layer.lora_embedding_B[name]
        else:
            a, b = layer.lora_A[name].weight, layer.lora_B[name].weight
        parts |= {f"a{index}": a, f"b{index}": b}
        if name in layer.lora_variant:
            parts[f"magnitude{index}"] = layer.lora_magnitude_vector[name].weight
    experts, widen = vars(layer).get("num_experts", 1), type(layer).__name__ not in _OWN_PRODUCT
    if experts != 1:
        transposed = not layer._did_swap_in_out_features
    else:
        transposed = embeds or (widen and a.ndim == 2 and vars(layer).get("fan_in_fan_out", False))
    attributes = {
        "scalings": [float(layer.scaling[name]) for name in adapters],
        "transposed": bool(transposed),
        "experts": experts,
        "widen": widen,
        "round_delta": embeds or "parameter_name" in vars(layer),
        "whole": True,
    }
    return Layer("lora", (len(b), *a.shape[1:]), b.dtype, parts, "peft.lora", attributes)


def trained_copy(wrapper: Any) -> tuple[dict[str, torch.Tensor], dict[str, list[Layer]]]:
    """The tensors of the copy that a ``ModulesToSaveWrapper`` runs, or else a refusal."""
    active = wrapper.active_adapters
    if wrapper.disable_adapters or not active or any(n not in wrapper._adapters for n in active):
        return {}, {}
    trained = wrapper.modules_to_save[active[0]]
    if not all(map(_is_float, [*trained.modules(), *wrapper.original_module.modules()])):
        what = "a copy in modules_to_save that is quantized or has adapters"
        # Whichever of these the float model has will raise.
        names = ["weight", *(key for key, _ in wrapper.original_module.named_parameters())]
        names += [f"{path}.weight" for path, _ in wrapper.original_module.named_modules() if path]
        return {}, {name: _refusal(what) for name in names}
    return {
        f"{path}.{name}" if path else name: tensor
        for path, module in trained.named_modules(remove_duplicate=False)
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and name not in module._non_persistent_buffers_set
    }, {}
