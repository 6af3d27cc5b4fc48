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
    attributes: re.Pattern[str]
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
# Reference RNNs have settings for each of their weights, however many layers there are.
_PER_WEIGHT = f"is_decomposed {RECURRENT_TENSOR}_(qscheme|dtype|axis_int)"
_OUTPUT = "scale zero_point"
_LINEAR = "in_features out_features"
_CONV = "in_channels out_channels kernel_size stride padding dilation transposed output_padding"
_CONV += " groups padding_mode"
_FLOAT_CONV = f"{_CONV} _reversed_padding_repeated_twice"
_PACKED_CONV = f"{_CONV} {_OUTPUT} _packed_params"
_EMBEDDING = "num_embeddings embedding_dim"
_BAG = "mode include_last_offset"
_FLOAT_EMBEDDING = f"{_EMBEDDING} {_BAG} padding_idx max_norm norm_type scale_grad_by_freq sparse"
_NORM = "num_features eps momentum affine track_running_stats"
_CELL = "input_size hidden_size bias nonlinearity"
_RNN = "mode input_size hidden_size num_layers bias batch_first dropout bidirectional"
_ATTENTION = "embed_dim kdim vdim _qkv_same_embed_dim num_heads dropout batch_first head_dim"
_ATTENTION += " bias_k bias_v add_zero_attn"
_FROZEN = "freeze_bn _enable_slow_path_for_better_numerical_stability"
_ROUNDED = "is_decomposed weight_qscheme weight_dtype weight_axis_int weight_quant_min"
_ROUNDED += " weight_quant_max"


def _entries(
    family: _Family,
    names: str,
    origin: type[nn.Module] | None = None,
    attributes: str = "",
    describe: Callable[[Any], layers.Layers] | None = None,
) -> Iterator[Entry]:
    """Both ``names`` and ``attributes`` are words. ``rnn.Name`` is in a submodule of the family."""
    pattern = re.compile("|".join(attributes.split()) or "(?!)")
    for module, _, name in (word.rpartition(".") for word in names.split()):
        home = Upstream(f"{family.place}.modules.{module}" if module else family.place)
        yield Entry(f"torch_ao.{family.name}.{name}", home[name], origin, pattern, describe)


def _scaffolding() -> Iterator[Entry]:
    yield from _entries(_STUBS, "QuantStub DeQuantStub")
    yield from _entries(_STATIC, "Quantize", None, "dtype")
    yield from _entries(_STATIC, "DeQuantize FloatFunctional FXFloatFunctional")
    yield from _entries(_STATIC, "QFunctional", None, _OUTPUT)
    yield from _entries(_STATIC, "linear.LinearPackedParams", None, "dtype _packed_params")
    yield from _entries(
        _STATIC, "embedding_ops.EmbeddingPackedParams", None, "dtype _packed_weight"
    )
    yield from _entries(_DYNAMIC, "rnn.PackedParameter", None, "param")


def _linears() -> Iterator[Entry]:
    packed = nn.Linear, f"{_LINEAR} {_OUTPUT} version negative_slope", layers.linear
    trained = nn.Linear, f"{_LINEAR} freeze_bn", layers.trained
    yield from _entries(_STATIC, "Linear", *packed)
    yield from _entries(_FUSED_STATIC, "LinearReLU LinearLeakyReLU LinearTanh", *packed)
    yield from _entries(_DYNAMIC, "Linear", *packed)
    yield from _entries(_FUSED_DYNAMIC, "LinearReLU", *packed)
    yield from _entries(_QAT, "Linear", *trained)
    yield from _entries(_DYNAMIC_QAT, "Linear", *trained)
    yield from _entries(_FUSED_QAT, "LinearReLU LinearBn1d", *trained)
    yield from _entries(_REFERENCE, "Linear", nn.Linear, f"{_LINEAR} {_ROUNDED}", layers.reference)


def _convolutions() -> Iterator[Entry]:
    packed = _PACKED_CONV, layers.convolution
    trained = f"{_FLOAT_CONV} {_FROZEN}", layers.trained
    rounded = f"{_FLOAT_CONV} {_ROUNDED}", layers.reference
    plain = {"1d": nn.Conv1d, "2d": nn.Conv2d, "3d": nn.Conv3d}
    for origin in (*plain.values(), nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d):
        yield from _entries(_STATIC, origin.__name__, origin, *packed)
        yield from _entries(_DYNAMIC, origin.__name__, origin, *packed)
        yield from _entries(_REFERENCE, origin.__name__, origin, *rounded)
    for n, origin in plain.items():
        yield from _entries(_FUSED_STATIC, f"ConvReLU{n}", origin, *packed)
        yield from _entries(_QAT, f"Conv{n}", origin, *trained)
        yield from _entries(_FUSED_QAT, f"ConvBn{n} ConvBnReLU{n} ConvReLU{n}", origin, *trained)
    yield from _entries(_FUSED_STATIC, "ConvAdd2d ConvAddReLU2d", nn.Conv2d, *packed)


def _embeddings() -> Iterator[Entry]:
    packed = f"{_EMBEDDING} {_BAG} dtype pruned_weights", layers.embedding
    rounded = f"{_FLOAT_EMBEDDING} {_ROUNDED}", layers.reference
    for origin in (nn.Embedding, nn.EmbeddingBag):
        yield from _entries(_STATIC, origin.__name__, origin, *packed)
        yield from _entries(_QAT, origin.__name__, origin, _FLOAT_EMBEDDING, layers.trained)
        yield from _entries(_REFERENCE, origin.__name__, origin, *rounded)


def _sequences() -> Iterator[Entry]:
    packed_cell = f"{_CELL} weight_dtype bias_ih bias_hh _packed_weight_ih _packed_weight_hh"
    origin: type[nn.Module]
    for origin in (nn.RNNCell, nn.LSTMCell, nn.GRUCell):
        name = origin.__name__
        yield from _entries(_DYNAMIC, name, origin, packed_cell, layers.cell)
        yield from _entries(_REFERENCE, name, origin, f"{_CELL} {_PER_WEIGHT}", layers.reference)
    rounded = f"{_RNN} proj_size {_PER_WEIGHT} _flat_weights_names _all_weights"
    for origin in (nn.LSTM, nn.GRU):
        name = origin.__name__
        yield from _entries(_DYNAMIC, name, origin, f"{_RNN} dtype version", layers.recurrent)
        yield from _entries(_REFERENCE, name, origin, rounded, layers.reference)
    for family in (_QUANTIZABLE, _STATIC):
        yield from _entries(family, "LSTM", nn.LSTM, _RNN)
        yield from _entries(family, "MultiheadAttention", nn.MultiheadAttention, _ATTENTION)
    gates = f"{_CELL} split_gates initial_hidden_state_qparams initial_cell_state_qparams"
    gates += " hidden_state_dtype cell_state_dtype"
    yield from _entries(_QUANTIZABLE, "LSTMCell", nn.LSTMCell, gates)
    yield from _entries(_QUANTIZABLE, "rnn._LSTMLayer", None, "batch_first bidirectional")
    yield from _entries(_QUANTIZABLE, "rnn._LSTMSingleLayer")


def _pointwise() -> Iterator[Entry]:
    settings: dict[type[nn.Module], str] = {
        nn.BatchNorm2d: _NORM,
        nn.BatchNorm3d: _NORM,
        nn.InstanceNorm1d: _NORM,
        nn.InstanceNorm2d: _NORM,
        nn.InstanceNorm3d: _NORM,
        nn.GroupNorm: "num_groups num_channels eps affine",
        nn.LayerNorm: "normalized_shape eps elementwise_affine",
        nn.Dropout: "p inplace",
        nn.ELU: f"alpha inplace {_OUTPUT}",
        nn.Hardswish: "inplace",
        nn.LeakyReLU: "negative_slope inplace",
        nn.ReLU6: "inplace",
        nn.Sigmoid: "output_scale output_zero_point",
        nn.Softmax: f"dim {_OUTPUT}",
    }
    for origin, attributes in settings.items():
        yield from _entries(_STATIC, origin.__name__, origin, attributes)
    yield from _entries(_FUSED_STATIC, "BNReLU2d", nn.BatchNorm2d, _NORM)
    yield from _entries(_FUSED_STATIC, "BNReLU3d", nn.BatchNorm3d, _NORM)
    slopes = f"num_parameters weight {_OUTPUT}"
    yield from _entries(_STATIC, "PReLU", nn.PReLU, slopes, layers.prelu)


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
