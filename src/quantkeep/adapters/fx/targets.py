"""The tables of what a stored graph may call: computations on tensors and numbers, nothing else."""

import math
import operator
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch

from quantkeep.adapters.upstream import Upstream
from quantkeep.tensors.types import require_known

# Importing either of these two registers its operators with torch.
_DECOMPOSED = Upstream("torch.ao.quantization.fx._decomposed")["quantized_decomposed_lib"]
_TORCHAO_OPERATORS = Upstream("torchao.quantization.quant_primitives")["quantize_affine"]
_private = Upstream("torch._higher_order_ops.wrap", "torch.fx._symbolic_trace")


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


ATTRIBUTES = _words("""
    H T data device dtype imag indices is_cuda is_nested is_quantized last_hidden_state layout
    logits mH mT ndim pooler_output real requires_grad shape values
""")
"""What ``getattr`` may read from a value."""

_NAMESPACES = ("aten", "quantized", "quantized_decomposed")
# An operator needs a string or a raw handle to reach anything outside its tensors, as from_file
# does. So one that takes either is out unless it is named here, whatever a later torch adds.
_REACHES_OUT = re.compile(r"\b(str|Storage|Stream|Any|PyObject)\b")
_DIMENSION_NAMES = re.compile(r"str(\[\d*\])?\?? (\w*dim\w*|names)\b")
"""Where torch has named tensors, most operators have an overload that takes these."""
_TAKES_AN_OPTION = _words("""
    _assert_async _assert_scalar conv1d conv2d conv3d div div_ divide divide_ einsum fft_fft
    fft_fft2 fft_fftn fft_ifft fft_ifft2 fft_ifftn fft_irfft fft_irfft2 fft_irfftn fft_rfft
    fft_rfft2 fft_rfftn gelu gelu_ index_reduce index_reduce_ linalg_matrix_norm linalg_norm
    meshgrid nanquantile pad pad_sequence quantile scatter scatter_ scatter_reduce scatter_reduce_
    searchsorted stft
""")
# Private operators, kernels of one backend and the like trust their caller with sizes and indices.
_UNCHECKED = re.compile(
    r"^_|^(set|resize|record_stream|retain_grad|unsafe)(_|$)"
    r"|backward|sparse|cudnn|miopen|mkldnn|fbgemm|legacy"
)
_EXPORTED_PRIVATE = _words("""
    __and__ __iand__ __ilshift__ __ior__ __irshift__ __ixor__ __lshift__ __or__ __rshift__ __xor__
    _adaptive_avg_pool2d _adaptive_avg_pool3d _assert_async _assert_scalar _assert_tensor_metadata
    _choose_qparams_per_token_asymmetric_impl _local_scalar_dense _log_softmax
    _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _safe_softmax _softmax _to_copy _unsafe_view
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d _weight_norm
""")
_TORCHAO = _words("""
    choose_qparams_affine choose_scale_float8 dequantize_affine
    dequantize_affine_float8_non_decomposed quantize_affine quantize_affine_float8_non_decomposed
""")
_PYTHON_METHODS = _words("""
    bfloat16 bool byte char contiguous cpu cuda dim double element_size float half int long
    ndimension nelement new_tensor numel short size stride tolist type unique
""")
_PYTHON_FUNCTIONS = _words("""
    _assert as_tensor numel sym_float sym_int sym_ite sym_max sym_min sym_not sym_sqrt sym_sum
    tensor unique
""")
_OPERATORS = _words("""
    abs add and_ contains eq floordiv ge getitem gt iadd iand ifloordiv ilshift imatmul imod imul
    invert ior ipow irshift is_ is_not isub itruediv ixor le lshift lt matmul mod mul ne neg not_
    or_ pos pow rshift setitem sub truediv xor
""")
_BUILTINS = (abs, bool, divmod, float, getattr, int, len, max, min, pow, round, sum)


@cache
def _operators() -> dict[str, tuple[str, ...]]:
    """Map ``torch.ops.aten.add.Tensor`` and ``torch.ops.aten.add`` to their paths in torch.ops."""
    _DECOMPOSED.find()
    found: dict[str, list[str]] = {f"torchao::{name}": ["default"] for name in _TORCHAO}
    refused = set()
    for full_name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = full_name.partition(".")
        namespace, _, name = packet.partition("::")
        if namespace not in _NAMESPACES:
            continue
        found.setdefault(packet, []).append(overload or "default")
        if (_UNCHECKED.search(name) and name not in _EXPORTED_PRIVATE) or (
            _REACHES_OUT.search(
                _DIMENSION_NAMES.sub("", str(torch._C._get_schema(packet, overload)))
            )
            and name not in _TAKES_AN_OPTION
        ):
            refused.add(packet)
    paths = [
        (*packet.split("::"), *tail)
        for packet in found.keys() - refused
        for tail in [(), *((overload,) for overload in found[packet])]
    ]
    return {".".join(("torch.ops", *path)): path for path in paths}


@cache
def _aten_names() -> frozenset[str]:
    return frozenset(path[1] for path in _operators().values() if path[0] == "aten")


@cache
def methods() -> frozenset[str]:
    public = {name for name in _aten_names() if not name.startswith("_")}
    return _PYTHON_METHODS | public.intersection(dir(torch.Tensor))


def _python_functions() -> Iterator[tuple[str, Any]]:
    functional = vars(torch.nn.functional)
    for name, value in functional.items():
        defined_here = getattr(value, "__module__", None) in ("torch.nn.functional", "torch._C._nn")
        if (defined_here or name in _aten_names()) and not name.startswith("_"):
            yield f"torch.nn.functional.{name}", value
    for name in sorted(_aten_names() | _PYTHON_FUNCTIONS):
        yield f"torch.{name}", vars(torch).get(name)
        family, _, rest = name.partition("_")
        if family in ("fft", "linalg", "special"):
            yield f"torch.{family}.{rest}", vars(vars(torch)[family]).get(rest)
    yield from ((f"torch.Tensor.{name}", getattr(torch.Tensor, name)) for name in sorted(methods()))
    yield from ((f"operator.{name}", vars(operator)[name]) for name in sorted(_OPERATORS))
    yield from ((f"math.{name}", value) for name, value in vars(math).items() if name[0] != "_")
    yield from ((f"builtins.{function.__name__}", function) for function in _BUILTINS)
    yield "torch.fx.assert_is_none", _private["_assert_is_none"].find()
    # These call a subgraph, which is a child module and is checked as one.
    for name in ("wrap_with_set_grad_enabled", "wrap_with_autocast"):
        yield f"torch.ops.higher_order.{name}", _private[name].find()
    yield "torch.ops.higher_order.cond", torch.ops.higher_order.cond


@cache
def functions() -> dict[str, Callable[..., Any]]:
    """The call targets other than the dispatcher's operators, by their names in checkpoints."""
    return {
        name: value
        for name, value in _python_functions()
        if callable(value) and (not isinstance(value, type) or value in _BUILTINS)
    }


@cache
def _function_names() -> dict[int, str]:
    return {id(value): name for name, value in reversed(functions().items())}


def name_of(target: Any) -> str | None:
    """Return the name under which the tables hold a function, if they do."""
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        name = f"torch.ops.{target}"
        return name if name in _operators() else None
    return _function_names().get(id(target))


def require_function(name: str) -> None:
    if name not in _operators():
        require_known([name], functions(), "A function in a graph")


def function(name: str) -> Any:
    """Look up a name that ``require_function`` has passed."""
    if name in functions():
        return functions()[name]
    path = _operators()[name]
    if path[0] == "torchao":
        _TORCHAO_OPERATORS.resolve()
    return operator.attrgetter(".".join(path))(torch.ops)
