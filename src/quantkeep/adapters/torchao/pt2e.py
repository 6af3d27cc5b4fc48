"""torchao's pt2e flow: its observers, and its marks on a graph module. The graph is left to fx."""

from typing import Any

from torch import nn
from torch.fx import GraphModule
from torchao.quantization.pt2e import (
    allow_exported_model_train_eval,
    fake_quantize,
    learnable_fake_quantize,
    observer,
)
from torchao.quantization.pt2e.quantizer.quantizer import Q_ANNOTATION_KEY, QuantizationAnnotation
from torchao.quantization.pt2e.quantizer.utils import is_valid_annotation
from torchao.quantization.pt2e.utils import _disallow_eval_train

from quantkeep.adapters.protocol import Adapter, Claim, ModuleType, module_class
from quantkeep.tensors.types import require_known

# An exported graph has its mode built in, so torchao binds a `train` and an `eval` of its own.
_MODE_SWITCHES = {"refuse": _disallow_eval_train, "rewrite": allow_exported_model_train_eval}


def _mode_switch(module: nn.Module) -> str | None:
    bound = [getattr(vars(module).get(name), "__func__", None) for name in ("train", "eval")]
    for name, install in _MODE_SWITCHES.items():
        if all(getattr(f, "__code__", name) in install.__code__.co_consts for f in bound):
            return name
    return None


def _capture_graph(module: nn.Module) -> Claim | None:
    if not isinstance(module, GraphModule):
        return None
    switch = _mode_switch(module)
    annotated = [
        node.name
        for node in module.graph.nodes
        if is_valid_annotation(node.meta.get(Q_ANNOTATION_KEY))
    ]
    if not switch and not annotated:
        return None
    return Claim({"switch": switch, "annotated": annotated}, ["train", "eval"] if switch else [])


def _check_graph(state: dict[str, Any]) -> None:
    if state["switch"] is not None:
        require_known([state["switch"]], _MODE_SWITCHES, "A way to switch modes")


def _finish_graph(state: dict[str, Any], module: GraphModule) -> None:
    if state["switch"] is not None:
        _MODE_SWITCHES[state["switch"]](module)
    # The specs have become observers by now. Converting only asks which nodes had one, to give
    # each of those a dequantize node of its own.
    annotated = set(state["annotated"])
    for node in module.graph.nodes:
        if node.name in annotated:
            inputs = dict.fromkeys(node.all_input_nodes)
            node.meta[Q_ANNOTATION_KEY] = QuantizationAnnotation(inputs, _annotated=True)


_RANGE = ("dtype", "qscheme", "quant_min", "quant_max", "is_dynamic")
_UNIFORM = (*_RANGE, "reduce_range", "has_customized_qrange")
_FAKE = (*_RANGE, "ch_axis", "is_per_channel")
_CLASSES = {
    "min_max": (observer.MinMaxObserver, _UNIFORM),
    "moving_average": (observer.MovingAverageMinMaxObserver, (*_UNIFORM, "averaging_constant")),
    "per_channel": (observer.PerChannelMinMaxObserver, (*_UNIFORM, "ch_axis")),
    "moving_average_per_channel": (
        observer.MovingAveragePerChannelMinMaxObserver,
        (*_UNIFORM, "ch_axis", "averaging_constant"),
    ),
    "histogram": (observer.HistogramObserver, (*_UNIFORM, "bins", "dst_nbins", "upsample_rate")),
    "fixed": (observer.FixedQParamsObserver, _RANGE),
    "placeholder": (observer.PlaceholderObserver, (*_RANGE, "eps", "custom_op")),
    "noop": (observer.NoopObserver, (*_RANGE, "custom_op")),
    "reuse_input": (observer.ReuseInputObserver, _RANGE),
    "fake_quantize": (fake_quantize.FakeQuantize, _FAKE),
    "fixed_fake_quantize": (fake_quantize.FixedQParamsFakeQuantize, _FAKE),
    "fused_fake_quantize": (
        fake_quantize.FusedMovingAvgObsFakeQuantize,
        (*_FAKE, "is_symmetric_quant"),
    ),
    "learnable_fake_quantize": (
        learnable_fake_quantize.LearnableFakeQuantize,
        (*_FAKE, "use_grad_scaling", "_initialized", "scale", "zero_point"),
    ),
}

ADAPTER = Adapter(
    "torchao",
    [
        ModuleType("torchao_pt2e.graph", _capture_graph, finish=_finish_graph, check=_check_graph),
        *(
            # Only preparing reads the constructor that an observer was made by.
            module_class(
                f"torchao_pt2e.{name}",
                cls,
                attributes,
                ignored=["_observer_ctr"],
                more=lambda _: {"scaffold": True},
            )
            for name, (cls, attributes) in _CLASSES.items()
        ),
    ],
)
