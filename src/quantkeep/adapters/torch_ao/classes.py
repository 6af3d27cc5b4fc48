"""The table of torch.ao's module classes, observers aside."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from quantkeep.adapters.torch_ao import layers
from quantkeep.adapters.upstream import Name, Upstream


class Entry(NamedTuple):
    tag: str
    cls: Name
    origin: type[nn.Module] | None
    """The class that stands in its place in the float model, if one must."""
    layers: Callable[[Any], layers.Layers] | None


class _Family(NamedTuple):
    name: str
    """Tags are made of it and of the names of the classes, so neither may ever change."""
    place: str


_STUBS = _Family("stub", "torch.ao.quantization.stubs")
_SEQUENCES = _Family("fused", "torch.ao.nn.intrinsic")
_QAT = _Family("qat", "torch.ao.nn.qat")
_FUSED_QAT = _Family("qat", "torch.ao.nn.intrinsic.qat")
_DYNAMIC_QAT = _Family("qat_dynamic", "torch.ao.nn.qat.dynamic")
_QUANTIZABLE = _Family("quantizable", "torch.ao.nn.quantizable")
_STATIC = _Family("quantized", "torch.ao.nn.quantized")
_FUSED_STATIC = _Family("quantized", "torch.ao.nn.intrinsic.quantized")
_DYNAMIC = _Family("dynamic", "torch.ao.nn.quantized.dynamic")
_FUSED_DYNAMIC = _Family("dynamic", "torch.ao.nn.intrinsic.quantized.dynamic")
_REFERENCE = _Family("reference", "torch.ao.nn.quantized.reference")

RECURRENT_TENSOR = r"(weight|bias)_(ih|hh|hr)(_l\d+(_reverse)?)?"
ATTRIBUTES = re.compile(
    "padding|padding_mode|mode|nonlinearity|_flat_weights_names|_all_weights"
    "|_packed_params|_packed_weight(_ih|_hh)?|param"
    # Reference RNNs have settings for each of their weights, however many layers there are.
    f"|{RECURRENT_TENSOR}_(qscheme|dtype|axis_int)"
)
"""Those that hold text or packed weights. The classes are asked for the rest."""


def _entries(
    family: _Family,
    names: str,
    origin: type[nn.Module] | None = None,
    describe: Callable[[Any], layers.Layers] | None = None,
) -> Iterator[Entry]:
    """``names`` are words. ``rnn.Name`` is in a submodule of the family."""
    for module, _, name in (word.rpartition(".") for word in names.split()):
        home = Upstream(f"{family.place}.modules.{module}" if module else family.place)
        yield Entry(f"torch_ao.{family.name}.{name}", home[name], origin, describe)


def _scaffolding() -> Iterator[Entry]:
    yield from _entries(_STUBS, "QuantStub DeQuantStub")
    yield from _entries(
        _STATIC, "Quantize DeQuantize FloatFunctional FXFloatFunctional QFunctional"
    )
    yield from _entries(_STATIC, "linear.LinearPackedParams embedding_ops.EmbeddingPackedParams")
    yield from _entries(_DYNAMIC, "rnn.PackedParameter")


def _linears() -> Iterator[Entry]:
    packed, trained = (nn.Linear, layers.linear), (nn.Linear, layers.trained)
    yield from _entries(_STATIC, "Linear", *packed)
    yield from _entries(_FUSED_STATIC, "LinearReLU LinearLeakyReLU LinearTanh", *packed)
    yield from _entries(_DYNAMIC, "Linear", *packed)
    yield from _entries(_FUSED_DYNAMIC, "LinearReLU", *packed)
    yield from _entries(_QAT, "Linear", *trained)
    yield from _entries(_DYNAMIC_QAT, "Linear", *trained)
    yield from _entries(_FUSED_QAT, "LinearReLU LinearBn1d", *trained)
    yield from _entries(_REFERENCE, "Linear", nn.Linear, layers.reference)


def _convolutions() -> Iterator[Entry]:
    packed, trained = layers.convolution, layers.trained
    plain = {"1d": nn.Conv1d, "2d": nn.Conv2d, "3d": nn.Conv3d}
    for origin in (*plain.values(), nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d):
        yield from _entries(_STATIC, origin.__name__, origin, packed)
        yield from _entries(_DYNAMIC, origin.__name__, origin, packed)
        yield from _entries(_REFERENCE, origin.__name__, origin, layers.reference)
    for n, origin in plain.items():
        yield from _entries(_FUSED_STATIC, f"ConvReLU{n}", origin, packed)
        yield from _entries(_QAT, f"Conv{n}", origin, trained)
        yield from _entries(_FUSED_QAT, f"ConvBn{n} ConvBnReLU{n} ConvReLU{n}", origin, trained)
    yield from _entries(_FUSED_STATIC, "ConvAdd2d ConvAddReLU2d", nn.Conv2d, packed)


def _embeddings() -> Iterator[Entry]:
    for origin in (nn.Embedding, nn.EmbeddingBag):
        yield from _entries(_STATIC, origin.__name__, origin, layers.embedding)
        yield from _entries(_QAT, origin.__name__, origin, layers.trained)
        yield from _entries(_REFERENCE, origin.__name__, origin, layers.reference)


def _sequences() -> Iterator[Entry]:
    origin: type[nn.Module]
    for origin in (nn.RNNCell, nn.LSTMCell, nn.GRUCell):
        yield from _entries(_DYNAMIC, origin.__name__, origin, layers.cell)
        yield from _entries(_REFERENCE, origin.__name__, origin, layers.reference)
    for origin in (nn.LSTM, nn.GRU):
        yield from _entries(_DYNAMIC, origin.__name__, origin, layers.recurrent)
        yield from _entries(_REFERENCE, origin.__name__, origin, layers.reference)
    for family in (_QUANTIZABLE, _STATIC):
        yield from _entries(family, "LSTM", nn.LSTM)
        yield from _entries(family, "MultiheadAttention", nn.MultiheadAttention)
    yield from _entries(_QUANTIZABLE, "LSTMCell", nn.LSTMCell)
    yield from _entries(_QUANTIZABLE, "rnn._LSTMLayer rnn._LSTMSingleLayer")


def _pointwise() -> Iterator[Entry]:
    for origin in (
        *(nn.BatchNorm2d, nn.BatchNorm3d, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
        *(nn.GroupNorm, nn.LayerNorm, nn.Dropout),
        *(nn.ELU, nn.Hardswish, nn.LeakyReLU, nn.ReLU6, nn.Sigmoid, nn.Softmax),
    ):
        yield from _entries(_STATIC, origin.__name__, origin)
    yield from _entries(_FUSED_STATIC, "BNReLU2d", nn.BatchNorm2d)
    yield from _entries(_FUSED_STATIC, "BNReLU3d", nn.BatchNorm3d)
    yield from _entries(_STATIC, "PReLU", nn.PReLU, layers.prelu)


SINGLE = [
    *_scaffolding(),
    *_linears(),
    *_convolutions(),
    *_embeddings(),
    *_sequences(),
    *_pointwise(),
]

FUSED = [
    *_entries(_SEQUENCES, "LinearReLU LinearLeakyReLU LinearTanh LinearBn1d", nn.Linear),
    *_entries(_SEQUENCES, "ConvReLU1d ConvBn1d ConvBnReLU1d", nn.Conv1d),
    *_entries(_SEQUENCES, "ConvReLU2d ConvBn2d ConvBnReLU2d ConvAdd2d ConvAddReLU2d", nn.Conv2d),
    *_entries(_SEQUENCES, "ConvReLU3d ConvBn3d ConvBnReLU3d", nn.Conv3d),
    *_entries(_SEQUENCES, "BNReLU2d", nn.BatchNorm2d),
    *_entries(_SEQUENCES, "BNReLU3d", nn.BatchNorm3d),
]
"""Sequences of float modules. Each takes the place of its first."""
