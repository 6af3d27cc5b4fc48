"""compressed-tensors: rotations that run in each forward, and its own attention function."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from torch import nn

from quantkeep.adapters.libraries import libraries_in
from quantkeep.adapters.protocol import Claim, ModuleType, blank, extended_class
from quantkeep.adapters.transformers import own_configs, pretrained_models
from quantkeep.adapters.upstream import Upstream
from quantkeep.errors import UnsupportedError
from quantkeep.tensors.layer import Layer
from quantkeep.tensors.types import require_known

_attention = Upstream("compressed_tensors.modeling.attention")
_factories = Upstream(
    "compressed_tensors.transform.factory.base",
    "compressed_tensors.transform.factory.hadamard",
    "compressed_tensors.transform.factory.matrix_multiply",
)
_IMPL, _TRANSFORM = _attention["QuantizedAttentionImpl"], _factories["TransformBase"]
_BUILT_IN = ("eager", "sdpa", "flex_attention")
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")


# The child of an attention module through which its queries pass.


def _capture_impl(module: Any) -> Claim | None:
    if not _IMPL.is_class_of(module):
        return None
    inner = module._original_impl
    return Claim({"inner": inner if inner in _BUILT_IN else None}, ["config"], scaffold=True)


def _rebuild_impl(state: dict[str, Any], skeleton: nn.Module | None) -> nn.Module:
    module: nn.Module = blank(_IMPL.resolve())
    vars(module)["_original_impl"] = state["inner"]
    return module


def _link_attention(model: nn.Module) -> None:
    own_configs(model)
    root = pretrained_models(model)[0]
    for module in list(model.modules()):
        if _IMPL.is_class_of(impl := module._modules.get("impl")):
            inner = vars(impl).pop("_original_impl", None)
            vars(impl)["config"] = root.config
            if inner and root.config._attn_implementation in _BUILT_IN:
                root.set_attn_implementation(inner)
            _attention.initialize_hooked_attention(root, module)


def unhook_attention(module: Any) -> None:
    if _IMPL.is_class_of(impl := module._modules.get("impl")):
        impl.config._attn_implementation = impl._original_impl


# A transform is a child of the module that it acts on, and a closure in a hook calls it.


def _transform(name: str, cls: str) -> ModuleType:
    def claim_rest(module: Any) -> Claim:
        if not module.args.is_online():
            raise UnsupportedError(
                "This model trains a transform of compressed-tensors through its weights, which "
                "cannot be restored. Apply it with requires_grad=False before saving."
            )
        return Claim(None, ["module_type"], scaffold=True)

    attributes = ("scheme", "args", "perm", "_scale", "_tied_weights_keys")
    return extended_class(f"compressed_tensors.{name}", _factories[cls], attributes, claim_rest)


def _transform_hooks(module: nn.Module) -> list[tuple[str, int]]:
    def calls_transform(function: Any) -> bool:
        cells = (cell.cell_contents for cell in getattr(function, "__closure__", None) or ())
        return "compressed_tensors" in libraries_in(function) and any(
            _TRANSFORM.is_base_of(item) or calls_transform(item) for item in cells
        )

    tables = ((table, vars(module)[table].items()) for table in _HOOK_TABLES)
    return [(table, key) for table, hooks in tables for key, hook in hooks if calls_transform(hook)]


def _capture_host(module: nn.Module) -> Claim | None:
    if not (hooks := _transform_hooks(module)):
        return None
    layers = {} if "quantization_scheme" in vars(module) else rotated(module, {})
    return Claim(None, hooks=[key for _, key in hooks], layers=layers)


def _link_transforms(model: nn.Module) -> None:
    """The library registers each hook again, for the restored transform in place of a new one."""
    root = next(iter(pretrained_models(model)), model)
    if any(map(_IMPL.is_class_of, model.modules())):
        _link_attention(model)
    hosts = list(model.modules())
    for host in hosts:
        for table, key in _transform_hooks(host):
            del vars(host)[table][key]
    for host in hosts:
        for name, child in list(host._modules.items()):
            if _TRANSFORM.is_base_of(child):
                _apply(root, host, name, child)


def _apply(root: nn.Module, host: nn.Module, name: str, transform: Any) -> None:
    prefix = name.removesuffix(f"_{transform.args.location}")
    if prefix == name or not transform.args.is_online():
        raise ValueError(f"{name!r} is no transform of {transform.args.location!r}")
    transform.module_type = type(host)
    factory = SimpleNamespace(
        name=prefix, scheme=transform.scheme, create_transform=lambda module, args: transform
    )
    _factories.TransformFactory._apply_to_module(factory, root, host, transform.args)


def rotated(module: nn.Module, layers: dict[str, Layer]) -> dict[str, Layer]:
    """A weight that only fits rotated inputs or outputs has no float form by itself."""
    if not (_transform_hooks(module) and ("weight" in module._parameters or layers)):
        return layers
    if (layer := layers.get("weight")) is None:
        weight = getattr(module._parameters, "offloaded_values", module._parameters)["weight"]
        return {"weight": Layer("rotated", weight.shape, weight.dtype, {"weight": weight})}
    scheme = f"{layer.scheme} rotated"
    return {"weight": replace(layer, scheme=scheme, encoding=None, dequantize=None)}


def _capture_config(module: nn.Module) -> Claim | None:
    config = vars(module).get("transform_config")
    if "compressed_tensors" not in libraries_in(config):
        return None
    return Claim(config, ["transform_config"])


TYPES = [
    ModuleType(
        "compressed_tensors.attention_impl",
        _capture_impl,
        _rebuild_impl,
        check=lambda state: require_known({state["inner"]} - {None}, _BUILT_IN, "An attention"),
        link=_link_attention,
        cls=_IMPL,
    ),
    _transform("hadamard", "HadamardTransform"),
    _transform("matrix", "RandomMatrixTransform"),
    ModuleType("compressed_tensors.transformed", _capture_host, link=_link_transforms),
    ModuleType(
        "compressed_tensors.transforms",
        _capture_config,
        finish=lambda state, module: vars(module).update(transform_config=state),
    ),
]
