"""torchao's pt2e flow: its observers, and its marks on a graph module. The graph is left to fx."""

from typing import Any

from torch import nn
from torch.fx import GraphModule

from quantkeep.adapters.protocol import Adapter, Claim, ModuleType, module_class
from quantkeep.adapters.upstream import Upstream
from quantkeep.tensors.types import require_known

_PT2E = "torchao.quantization.pt2e"
_modes = Upstream(_PT2E, f"{_PT2E}.utils")
_marks = Upstream(f"{_PT2E}.quantizer.quantizer", f"{_PT2E}.quantizer.utils")
_observers = Upstream(
    f"{_PT2E}.observer", f"{_PT2E}.fake_quantize", f"{_PT2E}.learnable_fake_quantize"
)

# An exported graph has its mode built in, so torchao binds a `train` and an `eval` of its own.
# https://github.com/pytorch/ao/blob/v0.18.0/torchao/quantization/pt2e/utils.py
_MODE_SWITCHES = {
    "refuse": _modes["_disallow_eval_train"],
    "rewrite": _modes["allow_exported_model_train_eval"],
}


def _mode_switch(module: nn.Module) -> str | None:
    """The bound functions are closures, so their code is a constant of whatever installed them."""
    bound = [getattr(vars(module).get(name), "__func__", None) for name in ("train", "eval")]
    for name, row in _MODE_SWITCHES.items():
        inside = install.__code__.co_consts if (install := row.find()) else ()
        if all(getattr(f, "__code__", name) in inside for f in bound):
            return name
    return None


def _capture_graph(module: nn.Module) -> Claim | None:
    if not isinstance(module, GraphModule):
        return None
    switch = _mode_switch(module)
    annotated = [
        node.name
        for node in module.graph.nodes
        if _marks.is_valid_annotation(node.meta.get(_marks.Q_ANNOTATION_KEY))
    ]
    if not switch and not annotated:
        return None
    return Claim({"switch": switch, "annotated": annotated}, ["train", "eval"] if switch else [])


def _check_graph(state: dict[str, Any]) -> None:
    if state["switch"] is not None:
        require_known([state["switch"]], _MODE_SWITCHES, "A way to switch modes")


def _finish_graph(state: dict[str, Any], module: GraphModule) -> None:
    if state["switch"] is not None:
        _MODE_SWITCHES[state["switch"]].resolve()(module)
    # The specs have become observers by now. Converting only asks which nodes had one, to give
    # each of those a dequantize node of its own.
    annotated = set(state["annotated"])
    for node in module.graph.nodes:
        if node.name in annotated:
            inputs = dict.fromkeys(node.all_input_nodes)
            node.meta[_marks.Q_ANNOTATION_KEY] = _marks.QuantizationAnnotation(
                inputs, _annotated=True
            )


_CLASSES = {
    "min_max": "MinMaxObserver",
    "moving_average": "MovingAverageMinMaxObserver",
    "per_channel": "PerChannelMinMaxObserver",
    "moving_average_per_channel": "MovingAveragePerChannelMinMaxObserver",
    "histogram": "HistogramObserver",
    "fixed": "FixedQParamsObserver",
    "placeholder": "PlaceholderObserver",
    "noop": "NoopObserver",
    "reuse_input": "ReuseInputObserver",
    "fake_quantize": "FakeQuantize",
    "fixed_fake_quantize": "FixedQParamsFakeQuantize",
    "fused_fake_quantize": "FusedMovingAvgObsFakeQuantize",
    "learnable_fake_quantize": "LearnableFakeQuantize",
}

ADAPTER = Adapter(
    "torchao",
    [
        ModuleType("torchao_pt2e.graph", _capture_graph, finish=_finish_graph, check=_check_graph),
        *(
            # Only preparing reads the constructor that an observer was made by.
            module_class(
                f"torchao_pt2e.{name}",
                _observers[cls],
                ["custom_op"],
                ignored=["_observer_ctr"],
                more=lambda _: {"scaffold": True},
            )
            for name, cls in _CLASSES.items()
        ),
    ],
)
