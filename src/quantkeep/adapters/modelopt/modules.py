"""Converted modules. ModelOpt derives their classes at run time, from the float model's own."""

import contextlib
import io
from typing import Any

from torch import nn

from quantkeep.adapters.libraries import class_libraries, library_of
from quantkeep.adapters.modelopt import layers, weights
from quantkeep.adapters.modelopt.quantizers import QUANTIZER
from quantkeep.adapters.modelopt.requantize import requantize
from quantkeep.adapters.protocol import Claim, ModuleType, present
from quantkeep.adapters.upstream import Upstream, key_of
from quantkeep.errors import ModelMismatchError, UnsupportedError
from quantkeep.tensors.types import require_known

_MTQ = "modelopt.torch.quantization"
_nn = Upstream(f"{_MTQ}.nn", f"{_MTQ}.nn.modules.quant_linear")
_conversion = Upstream(f"{_MTQ}.conversion", f"{_MTQ}.compress")
_plugins = Upstream(
    f"{_MTQ}.plugins.custom", f"{_MTQ}.plugins.attention", f"{_MTQ}.plugins.huggingface"
)
_DYNAMIC = Upstream("modelopt.torch.opt.dynamic")["DynamicModule"]

# The conversions that may follow the first, and the registries that derive their classes.
_STAGES = {"svdquant": layers.SVD_LINEAR, "compress": _nn["RealQuantLinear"]}
_REGISTRIES = {
    "svdquant": _conversion["SVDQuantModuleRegistry"],
    "compress": _conversion["RealQuantModuleRegistry"],
}

_FLAGS = ("_use_real_quant_gemm", "_if_calib", "_moe_calib_experts_ratio", "_model_dtype")
_FROM_SETUP = (
    "_dm_attribute_manager",
    "_parallel_state",
    "_load_from_state_dict",
    "_functionals_to_replace",
)
_FORWARDS = ("forward", "_forward_pre_dm")
_GEMM_CACHES = (
    *("_real_quant_gemm_impl", "_scale_a", "_scale_b"),
    *("_input_global_scale", "_weight_global_scale", "_weight_amax", "alpha"),
)
_TRAINING_CHOICES = ("inplace", "momentum", "sparse", "scale_grad_by_freq")


def _lineage(module: Any) -> tuple[type, list[type]]:
    """Return the float class, and the class that each conversion mixed into it.

    Each conversion derives a class whose first base is its mixin, and notes the class before.
    See ``DynamicModule.convert`` in ModelOpt's ``modelopt/torch/opt/dynamic.py``.
    """
    if not _DYNAMIC.is_base_of(module):
        return type(module), []
    classes: list[type] = [*module._dm_attribute_manager._og_cls_all, type(module)]
    return classes[0], [cls.__bases__[0] for cls in classes[1:]]


def _settings(module: nn.Module) -> dict[str, Any]:
    """What a torch.nn constructor was given. The skeleton supplies it, and has to agree."""
    attributes = vars(module)
    return {
        name: list(value) if isinstance(value := attributes[name], tuple) else value
        for cls in type(module).__mro__
        if cls.__module__.startswith("torch.nn.")
        for name in vars(cls).get("__constants__", ())
        if name in attributes and name not in _TRAINING_CHOICES
    }


def _is_own_method(module: nn.Module, method: Any, classes: tuple[type, ...]) -> bool:
    function = getattr(method, "__func__", None)
    return function is not None and (
        method.__self__ is module and any(vars(c).get("forward") is function for c in classes)
    )


def _classes(module: nn.Module) -> tuple[type, ...]:
    # A Conv1D becomes a Linear, and so its own class is no longer among the bases.
    return type(module).__mro__ + _lineage(module)[0].__mro__


def _is_patched(module: nn.Module) -> bool:
    """Whether ModelOpt took over a patch as it converted. AWQ leaves the class's own method."""
    earlier = vars(module).get("_forward_pre_dm")
    return earlier is not None and not _is_own_method(module, earlier, _classes(module))


def _capture(module: Any) -> Claim | None:
    if not _nn["QuantModule"].is_base_of(module):
        return None
    origin, (wrapper, *later) = _lineage(module)
    what = f"Cannot save a {type(module).__name__}:"
    if class_libraries(origin):
        raise UnsupportedError(
            f"{what} ModelOpt converted a {origin.__module__}.{origin.__name__}, which a float "
            "model cannot supply. Quantize first and add adapters afterwards, or merge them."
        )
    stages = [key_of(mixin, _STAGES) for mixin in later]
    if wrapper is not _wrapper_of(origin) or None in stages:
        raise UnsupportedError(
            f"{what} ModelOpt changed it for more than quantization, as sparsity and tensor "
            "parallelism do. Export that change first, then quantize."
        )
    if _is_patched(module):
        raise UnsupportedError(
            f"{what} its forward was replaced before ModelOpt converted it, and a function cannot "
            "be stored. Quantize first, and then apply the patch."
        )
    state = {
        "class": origin.__name__,
        "wrapper": wrapper.__name__,
        "stages": stages,
        "settings": _settings(module),
        "flags": present(module, _FLAGS),
    }
    attributes = {*_FLAGS, *_made_by_modelopt(module)} - {"forward"}  # A patch is named as code.
    return Claim(
        state,
        attributes,
        layers=layers.layers(module, transposed=not isinstance(module, origin)),
        in_place=True,
        internal=layers.quantizer_names(module),
        activations=layers.is_calibrated(module),
    )


def _made_by_modelopt(module: Any) -> list[str]:
    """Name the attributes that converting makes again, and the caches that a forward fills."""
    caches = _GEMM_CACHES if _STAGES["compress"].is_base_of(module) else ()
    return [*_FROM_SETUP, *_FORWARDS, *caches, *module._dm_attribute_manager.attr_keys()]


def _check(state: dict[str, Any]) -> None:
    require_known(state["stages"], _STAGES, "A ModelOpt conversion")
    require_known(state["flags"], _FLAGS, "An attribute of a ModelOpt module")
    if len(set(state["stages"])) != len(state["stages"]):
        raise ValueError("it repeats a conversion")


def _derived_class(origin: type) -> Any:
    cls = _nn.QuantModuleRegistry[origin]
    # ModelOpt turns a Conv1D into a Linear, by a transposing copy that the saved weight has had.
    is_conv1d = cls.__bases__[0].__name__ == "_QuantConv1D"
    return _nn.QuantModuleRegistry[nn.Linear] if is_conv1d else cls


def _wrapper_of(origin: type) -> type | None:
    return _derived_class(origin).__bases__[0] if origin in _nn.QuantModuleRegistry else None


def _discover(module: nn.Module) -> None:
    """Let ModelOpt recognize attention and expert classes, as ``mtq.quantize`` does first."""
    cls = type(module)
    if cls in _nn.QuantModuleRegistry and not hasattr(module, "num_experts"):
        return
    with contextlib.redirect_stdout(io.StringIO()):  # It announces each class.
        # For experts, this also moves the config to an implementation that ModelOpt intercepts.
        _plugins.register_custom_model_plugins_on_the_fly(module)
        if cls not in _nn.QuantModuleRegistry and cls.__name__.endswith("Attention"):
            # By itself, the plugin for transformers acts only on a whole model.
            wrappers = _plugins["_QUANT_ATTENTION_WRAPPERS"].find() or filter(
                None, (_plugins[name].find() for name in ("_QuantAttention", "_T5QuantAttention"))
            )
            fitting = (w for w in wrappers if w.is_compatible_attention(cls))
            if wrapper := next(fitting, None):
                _conversion.register(cls, wrapper)
            else:
                _plugins.register_attention_for_kv_quant(cls)


def _revert(module: Any) -> None:
    """Make a float module of a converted one, without the copy of each weight that export makes."""
    attributes, origin = vars(module), _lineage(module)[0]
    patch = attributes.get("_forward_pre_dm")
    for name in _made_by_modelopt(module):
        attributes.pop(name, None)
    if patch is not None and getattr(patch, "__self__", None) is not module:
        attributes["forward"] = patch
    attributes["_parameters"] = dict(module._parameters)
    for name in layers.quantizer_names(module):
        del module._modules[name]
    object.__setattr__(module, "__class__", origin)


def _strip(module: Any) -> None:
    was_conv1d = not isinstance(module, _lineage(module)[0])
    _revert(module)
    for name in (*_FLAGS, *(("in_features", "out_features") if was_conv1d else ())):
        vars(module).pop(name, None)


def _convert(module: Any, state: dict[str, Any]) -> None:
    origin = type(module)
    _discover(module)
    wrapper = _wrapper_of(origin)
    if wrapper is None or wrapper.__name__ != state["wrapper"]:
        raise ModelMismatchError(
            f"was converted with {state['wrapper']!r}, which is not registered for "
            f"{origin.__name__} (call mtq.register before loading, unless this version of "
            "ModelOpt has dropped it)"
        )
    if _is_own_method(module, vars(module).get("forward"), origin.__mro__):
        del vars(module)["forward"]
    cls = _derived_class(origin)
    if not issubclass(cls, origin):
        vars(module).update(in_features=module.nx, out_features=module.nf)
    cls.convert(module)
    for stage in state["stages"]:
        mixin, registry = _STAGES[stage].resolve(), _REGISTRIES[stage].resolve()
        if type(module) not in registry:
            registry.register({type(module): type(module).__name__})(mixin)
        registry.convert(module)
    # The saved ones get their own settings. One that only this version has must not round.
    for name in layers.quantizer_names(module):
        if QUANTIZER.is_base_of(quantizer := module._modules[name]):
            quantizer.disable()


def _rebuild(state: dict[str, Any], module: Any) -> nn.Module:
    if module is None:
        raise ModelMismatchError(f"({state['class']}) is missing")
    origin, mixins = _lineage(module)
    if origin.__name__ != state["class"] or class_libraries(origin):
        raise ModelMismatchError(f"is a {origin.__name__} where a {state['class']} was saved")
    for name, value in _settings(module).items():
        if (saved := state["settings"].get(name, value)) != value:
            raise ModelMismatchError(f"has {name}={value!r} where {saved!r} was saved")
    wanted = [state["wrapper"], *(_STAGES[stage].name for stage in state["stages"])]
    if [mixin.__name__ for mixin in mixins] != wanted:
        if mixins:
            _revert(module)
        _convert(module, state)
    # Whatever an earlier state of this module left must not outlive it.
    attributes = vars(module)
    for name in (*_FLAGS, *(_GEMM_CACHES if _STAGES["compress"].is_base_of(module) else ())):
        attributes.pop(name, None)
    attributes.update({name: state["flags"][name] for name in _FLAGS if name in state["flags"]})
    return module


def _capture_leftovers(module: nn.Module) -> Claim | None:
    """Drop what only a running search or calibration reads, as ModelOpt's own restore does.

    These are the candidates of ``mtq.auto_quantize``, and the hook that counts experts' tokens.
    """
    counters = [
        key
        for key, hook in module._forward_hooks.items()
        if getattr(hook, "__name__", None) == "_gate_forward_hook"
        and library_of(hook.__module__) == "modelopt"
    ]
    searched = "_hparams_for_scoring" in vars(module)
    return Claim(None, ["_hparams_for_scoring"], counters) if counters or searched else None


TYPES = [
    ModuleType(
        "modelopt.module",
        _capture,
        _rebuild,
        lambda _, module: weights.check_scales(module),
        _check,
        strip=_strip,
        requantize=requantize,
    ),
    ModuleType("modelopt.leftovers", _capture_leftovers),
]
