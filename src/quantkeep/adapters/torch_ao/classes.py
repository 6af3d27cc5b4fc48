"""The table of torch.ao's module classes, observers aside."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn
from torch.ao.nn import intrinsic, qat, quantizable, quantized
from torch.ao.nn.intrinsic import qat as intrinsic_qat, quantized as intrinsic_quantized
from torch.ao.nn.intrinsic.quantized import dynamic as intrinsic_dynamic
from torch.ao.nn.qat import dynamic as qat_dynamic
from torch.ao.nn.quantizable.modules import rnn as quantizable_rnn
from torch.ao.nn.quantized import dynamic, reference
from torch.ao.nn.quantized.dynamic.modules import rnn as dynamic_rnn
from torch.ao.nn.quantized.modules import embedding_ops, linear
from torch.ao.quantization import stubs

from quantkeep.adapters.torch_ao import layers


class Entry(NamedTuple):
    tag: str
    cls: type[nn.Module]
    origin: type[nn.Module] | None
    """The class that stands in its place in the float model, if one must."""
    attributes: tuple[str, ...]
    layers: Callable[[Any], layers.Layers] | None


# Tags are made of these names, so they must never change.
_FAMILIES = {
    stubs: "stub",
    intrinsic: "fused",
    qat: "qat",
    intrinsic_qat: "qat",
    qat_dynamic: "qat_dynamic",
    quantizable: "quantizable",
    quantizable_rnn: "quantizable",
    quantized: "quantized",
    intrinsic_quantized: "quantized",
    linear: "quantized",
    embedding_ops: "quantized",
    dynamic: "dynamic",
    dynamic_rnn: "dynamic",
    intrinsic_dynamic: "dynamic",
    reference: "reference",
}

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
    namespace: ModuleType,
    names: str,
    origin: type[nn.Module] | None = None,
    attributes: str = "",
    describe: Callable[[Any], layers.Layers] | None = None,
) -> Iterator[Entry]:
    for name in names.split():
        tag = f"torch_ao.{_FAMILIES[namespace]}.{name}"
        yield Entry(tag, getattr(namespace, name), origin, tuple(attributes.split()), describe)


def _scaffolding() -> Iterator[Entry]:
    yield from _entries(stubs, "QuantStub DeQuantStub")
    yield from _entries(quantized, "Quantize", None, "dtype")
    yield from _entries(quantized, "DeQuantize FloatFunctional FXFloatFunctional")
    yield from _entries(quantized, "QFunctional", None, _OUTPUT)
    yield from _entries(linear, "LinearPackedParams", None, "dtype _packed_params")
    yield from _entries(embedding_ops, "EmbeddingPackedParams", None, "dtype _packed_weight")
    yield from _entries(dynamic_rnn, "PackedParameter", None, "param")


def _linears() -> Iterator[Entry]:
    packed = nn.Linear, f"{_LINEAR} {_OUTPUT} version negative_slope", layers.linear
    trained = nn.Linear, f"{_LINEAR} freeze_bn", layers.trained
    yield from _entries(quantized, "Linear", *packed)
    yield from _entries(intrinsic_quantized, "LinearReLU LinearLeakyReLU LinearTanh", *packed)
    yield from _entries(dynamic, "Linear", *packed)
    yield from _entries(intrinsic_dynamic, "LinearReLU", *packed)
    yield from _entries(qat, "Linear", *trained)
    yield from _entries(qat_dynamic, "Linear", *trained)
    yield from _entries(intrinsic_qat, "LinearReLU LinearBn1d", *trained)
    yield from _entries(reference, "Linear", nn.Linear, f"{_LINEAR} {_ROUNDED}", layers.reference)


def _convolutions() -> Iterator[Entry]:
    packed = _PACKED_CONV, layers.convolution
    trained = f"{_FLOAT_CONV} {_FROZEN}", layers.trained
    rounded = f"{_FLOAT_CONV} {_ROUNDED}", layers.reference
    plain = {"1d": nn.Conv1d, "2d": nn.Conv2d, "3d": nn.Conv3d}
    for origin in (*plain.values(), nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d):
        yield from _entries(quantized, origin.__name__, origin, *packed)
        yield from _entries(dynamic, origin.__name__, origin, *packed)
        yield from _entries(reference, origin.__name__, origin, *rounded)
    for n, origin in plain.items():
        yield from _entries(intrinsic_quantized, f"ConvReLU{n}", origin, *packed)
        yield from _entries(qat, f"Conv{n}", origin, *trained)
        yield from _entries(intrinsic_qat, f"ConvBn{n} ConvBnReLU{n} ConvReLU{n}", origin, *trained)
    yield from _entries(intrinsic_quantized, "ConvAdd2d ConvAddReLU2d", nn.Conv2d, *packed)


def _embeddings() -> Iterator[Entry]:
    packed = f"{_EMBEDDING} {_BAG} dtype pruned_weights", layers.embedding
    rounded = f"{_FLOAT_EMBEDDING} {_ROUNDED}", layers.reference
    for origin in (nn.Embedding, nn.EmbeddingBag):
        yield from _entries(quantized, origin.__name__, origin, *packed)
        yield from _entries(qat, origin.__name__, origin, _FLOAT_EMBEDDING, layers.trained)
        yield from _entries(reference, origin.__name__, origin, *rounded)


def _sequences() -> Iterator[Entry]:
    packed_cell = f"{_CELL} weight_dtype bias_ih bias_hh _packed_weight_ih _packed_weight_hh"
    origin: type[nn.Module]
    for origin in (nn.RNNCell, nn.LSTMCell, nn.GRUCell):
        name = origin.__name__
        yield from _entries(dynamic, name, origin, packed_cell, layers.cell)
        yield from _entries(reference, name, origin, f"{_CELL} is_decomposed", layers.reference)
    rounded = f"{_RNN} proj_size is_decomposed _flat_weights_names _all_weights"
    for origin in (nn.LSTM, nn.GRU):
        name = origin.__name__
        yield from _entries(dynamic, name, origin, f"{_RNN} dtype version", layers.recurrent)
        yield from _entries(reference, name, origin, rounded, layers.reference)
    for namespace in (quantizable, quantized):
        yield from _entries(namespace, "LSTM", nn.LSTM, _RNN)
        yield from _entries(namespace, "MultiheadAttention", nn.MultiheadAttention, _ATTENTION)
    gates = f"{_CELL} split_gates initial_hidden_state_qparams initial_cell_state_qparams"
    gates += " hidden_state_dtype cell_state_dtype"
    yield from _entries(quantizable, "LSTMCell", nn.LSTMCell, gates)
    yield from _entries(quantizable_rnn, "_LSTMLayer", None, "batch_first bidirectional")
    yield from _entries(quantizable_rnn, "_LSTMSingleLayer")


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
        yield from _entries(quantized, origin.__name__, origin, attributes)
    yield from _entries(intrinsic_quantized, "BNReLU2d", nn.BatchNorm2d, _NORM)
    yield from _entries(intrinsic_quantized, "BNReLU3d", nn.BatchNorm3d, _NORM)
    slopes = f"num_parameters weight {_OUTPUT}"
    yield from _entries(quantized, "PReLU", nn.PReLU, slopes, layers.prelu)


SINGLE = [
    *_scaffolding(),
    *_linears(),
    *_convolutions(),
    *_embeddings(),
    *_sequences(),
    *_pointwise(),
]

FUSED = [
    *_entries(intrinsic, "LinearReLU LinearLeakyReLU LinearTanh LinearBn1d", nn.Linear),
    *_entries(intrinsic, "ConvReLU1d ConvBn1d ConvBnReLU1d", nn.Conv1d),
    *_entries(intrinsic, "ConvReLU2d ConvBn2d ConvBnReLU2d ConvAdd2d ConvAddReLU2d", nn.Conv2d),
    *_entries(intrinsic, "ConvReLU3d ConvBn3d ConvBnReLU3d", nn.Conv3d),
    *_entries(intrinsic, "BNReLU2d", nn.BatchNorm2d),
    *_entries(intrinsic, "BNReLU3d", nn.BatchNorm3d),
]
"""Sequences of float modules. Each takes the place of its first."""
