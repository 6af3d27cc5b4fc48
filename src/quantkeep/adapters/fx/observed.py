"""What preparing a graph leaves in its ``meta`` for converting it later.

Much of that is keyed by classes and functions. They are only ever compared, so each is stored by
name and found again among torch's own or the skeleton's. A name found in neither stays a string,
which matches nothing, as no module of that class is left to match.
"""

import importlib
from collections import OrderedDict
from functools import cache
from typing import Any

from torch import nn

from quantkeep.adapters.fx import targets
from quantkeep.adapters.libraries import qualified
from quantkeep.adapters.upstream import Upstream

_ao = Upstream(
    "torch.ao.quantization",
    "torch.ao.quantization.fx.custom_config",
    "torch.ao.quantization.fx.utils",
)

KEY = "_observed_graph_module_attrs"

_PLAIN = (
    "node_name_to_qconfig",
    "equalization_node_name_to_qconfig",
    "is_qat",
    "observed_node_names",
    "is_observed_standalone_module",
    "standalone_module_input_quantized_idxs",
    "standalone_module_output_quantized_idxs",
)
# The config's other entries say how to trace and prepare, which is over.
_CUSTOM = (
    "input_quantized_indexes",
    "output_quantized_indexes",
    "non_traceable_module_names",
    "preserved_attributes",
)


@cache
def _torch_classes() -> dict[str, Any]:
    places = ("nn.intrinsic", "nn.intrinsic.qat", "nn.qat", "nn.qat.dynamic", "quantization")
    packages = [nn, *(importlib.import_module(f"torch.ao.{place}") for place in places)]
    found = [value for package in packages for value in vars(package).values()]
    return {qualified(cls): cls for cls in [*found, type(None)] if isinstance(cls, type)}


def _name(key: Any) -> str | None:
    if key is None or isinstance(key, str):
        return key
    return targets.name_of(key) or qualified(key if hasattr(key, "__qualname__") else type(key))


def encode_observed(attrs: Any) -> dict[str, Any]:
    mapping = attrs.qconfig_mapping
    by_order = mapping.module_name_object_type_order_qconfigs
    return {
        **{name: getattr(attrs, name) for name in _PLAIN},
        "scopes": {k: [path, _name(cls)] for k, (path, cls) in attrs.node_name_to_scope.items()},
        "custom": {name: getattr(attrs.prepare_custom_config, name) for name in _CUSTOM},
        "global": mapping.global_qconfig,
        # Some of the default mapping is filled from sets, whose order varies between processes.
        "by_type": sorted(
            ([_name(key), qconfig] for key, qconfig in mapping.object_type_qconfigs.items()),
            key=lambda pair: str(pair[0]),
        ),
        "by_regex": mapping.module_name_regex_qconfigs,
        "by_name": mapping.module_name_qconfigs,
        "by_order": [[path, _name(key), at, q] for (path, key, at), q in by_order.items()],
    }


def decode_observed(
    stored: dict[str, Any], skeleton: nn.Module | None, wrapped: dict[str, Any]
) -> Any:
    mapping = _ao.QConfigMapping().set_global(stored["global"])
    classes = {type(module) for module in skeleton.modules()} if skeleton is not None else ()
    known = {qualified(cls): cls for cls in classes} | _torch_classes() | targets.functions()
    known |= {name.replace(":", "."): function for name, function in wrapped.items()}

    def find(name: str) -> Any:
        return known.get(name, name)

    mapping.module_name_regex_qconfigs = OrderedDict(stored["by_regex"])
    mapping.module_name_qconfigs = OrderedDict(stored["by_name"])
    for name, qconfig in stored["by_type"]:
        mapping.set_object_type(find(name), qconfig)
    for path, name, at, qconfig in stored["by_order"]:
        mapping.set_module_name_object_type_order(path, find(name), at, qconfig)
    custom = _ao.PrepareCustomConfig()
    vars(custom).update({name: stored["custom"][name] for name in _CUSTOM})
    return _ao.ObservedGraphModuleAttrs(
        node_name_to_scope={k: (path, find(name)) for k, (path, name) in stored["scopes"].items()},
        prepare_custom_config=custom,
        qconfig_mapping=mapping,
        **{name: stored[name] for name in _PLAIN},
    )
