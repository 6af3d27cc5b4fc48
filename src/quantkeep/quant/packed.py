"""``QuantizedTensor``: a packed weight that behaves as its float values."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from typing import Any

import torch
from torch import nn
from torch.compiler import is_exporting
from torch.utils._pytree import tree_map_only

from quantkeep.errors import UnsupportedError
from quantkeep.quant import exported, products
from quantkeep.quant.recipe import Recipe, decode, parse
from quantkeep.quant.torchscript import is_writing_onnx, refuse_in_torchscript_files
from quantkeep.tensors.memory import DTYPE_BY_NAME, is_wide_float, span
from quantkeep.weights.description import FLOAT8
from quantkeep.weights.kernels.decode import is_ordinary
from quantkeep.weights.labels import facts_of
from quantkeep.weights.weight import chunks, fill

aten = torch.ops.aten
_PRODUCTS = {aten.mm.default, aten.addmm.default, aten.linear.default}
_LAYERS = (nn.functional.linear, torch.addmm, torch.conv1d, torch.conv2d, torch.conv3d)
Window = tuple[tuple[int, ...], tuple[int, ...], int]
"""The shape, strides and offset of a view of the float values."""


def _also_as_a_parameter(new: Callable[..., Any]) -> Any:
    """Accelerate makes a parameter that it has moved with ``type(old)(moved, requires_grad=)``."""

    @wraps(new)
    def either(cls: type, *args: Any, **kwargs: Any) -> Any:
        if "requires_grad" in kwargs:
            return nn.Parameter(*args, **kwargs)
        return new(cls, *args, **kwargs)

    return either


class QuantizedTensor(torch.Tensor):
    """A quantized weight that stays packed, and is dequantized each time that it is used.

    It has the shape and dtype of the float weight. Any operation that only reads it sees the float
    values, and gradients reach the other operands. Views, copies and moves stay packed. Writing to
    it raises. ``quantize``, ``freeze`` and ``load(portable=True)`` make these.

    >>> from quantkeep import quantize
    >>> weight = quantize(nn.Linear(64, 8), "int4").weight
    >>> weight.scheme, weight.dequantize().shape
    ('int4 g64', torch.Size([8, 64]))
    """

    _text: str
    _window: Window | None

    @_also_as_a_parameter
    def __new__(
        cls, parts: Sequence[torch.Tensor], recipe: str, window: Window | None = None
    ) -> "QuantizedTensor":
        parsed = parse(recipe)
        shape, strides, offset = window or (parsed.shape, None, None)
        self: QuantizedTensor = torch.Tensor._make_wrapper_subclass(
            QuantizedTensor,
            shape,
            strides,
            offset,
            dtype=DTYPE_BY_NAME[parsed.dtype],
            device=parts[0].device,
        )
        # Torch finds inner tensors by attribute. Roles come from files, so they name none.
        vars(self).update(zip(_names(recipe), parts, strict=True))
        self._text, self._window = recipe, window
        return self

    @property
    def scheme(self) -> str:
        """A short label, such as ``"int4 g64"``."""
        return parse(self._text).scheme

    def dequantize(self) -> torch.Tensor:
        """Return the values as a plain tensor."""
        return aten.dequantize.self(self)

    def tolist(self) -> list[Any]:
        return self.dequantize().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        where = f"dtype={self.dtype}, device={self.device}"
        return f"QuantizedTensor({self.scheme}, shape={list(self.shape)}, {where})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, Window | None]]:
        return list(_names(self._text)), (self._text, self._window)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, torch.Tensor], context: tuple[str, Window | None], *geometry: object
    ) -> "QuantizedTensor":
        return QuantizedTensor([inner[name] for name in _names(context[0])], *context)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        flags = isinstance(self, nn.Parameter), self.requires_grad
        # Plain pickle cannot bring back a tensor of 8-bit floats.
        parts = [(p.view(torch.uint8) if p.itemsize == 1 else p, p.dtype) for p in parts_of(self)]
        return _rebuild, (parts, recipe_of(self)[0].text, self._window, *flags)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        parts, _, *rest = copy.deepcopy(self.__reduce_ex__(None)[1], memo)
        return _rebuild(parts, self._text, *rest)

    def fsdp_pre_all_gather(
        self, mesh: Any, whole: torch.Size, strides: object, module: object, policy: Any
    ) -> tuple[list[torch.Tensor], int | None]:
        """FSDP2 gathers the packed rows. From uneven shards or one rank, it takes only floats."""
        rows = -(-whole[0] // mesh.size())
        if rows * mesh.size() == whole[0] and mesh.size() > 1:
            return [part.view(torch.uint8) for part in _row_parts(self)], whole[0]
        padded = torch.zeros(
            rows, *whole[1:], dtype=policy.param_dtype or self.dtype, device=self.device
        )
        padded[: len(self)] = _values(self)
        return [padded], None

    def fsdp_post_all_gather(
        self,
        gathered: Sequence[torch.Tensor],
        rows: int | None,
        dtype: torch.dtype,
        *,
        out: Any = None,
    ) -> tuple[torch.Tensor, list[torch.Tensor]] | None:
        if out is not None:
            return None  # It is made of the same memory, which FSDP2 has filled again.
        if rows is None:
            return gathered[0], []
        found = iter(gathered)
        whole = with_rows(self, lambda part: next(found).view(part.dtype), rows)
        return QuantizedTensor(parts_of(whole), parse(whole._text).composed(dtype).text), []

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func in _LAYERS and torch.is_grad_enabled():
                is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined]
                args = args if is_traced else [_let_go(item) for item in args]
            # Autograd splits this into two operations, which for one token take as long again.
            elif (
                func is nn.functional.linear
                and not kwargs
                and is_ordinary(args[0])
                and not torch.is_autocast_enabled("cpu")
                and (result := _by_kernel(aten.linear.default, *args)) is not None
            ):
                return result
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _PRODUCTS and not kwargs:
            result = _by_kernel(func, *args)
            return func(*map(_values, args)) if result is None else result
        # A view must be of the same kind as its base, which may be older than inference mode.
        if func.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
            with torch.inference_mode(False), torch._C._AutoDispatchBelowADInplaceOrView():
                return cls.__torch_dispatch__(func, types, args, kwargs)
        if (handler := HANDLERS.get(func)) and (result := handler(*args, **kwargs)) is not None:
            return result
        if func._schema.is_mutable:
            _refuse_writing(func, args, kwargs)
        elif func.is_view:
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            return _view(func, *args, **kwargs)
        return func(*map(_values, args), **{key: _values(value) for key, value in kwargs.items()})


def _rebuild(
    parts: list[tuple[torch.Tensor, torch.dtype]],
    text: str,
    window: Window | None,
    parameter: bool,
    trains: bool,
) -> torch.Tensor:
    """Files of ``torch.save`` name this function, so it keeps its place and its arguments."""
    tensor = QuantizedTensor([part.view(dtype) for part, dtype in parts], text, window)
    return nn.Parameter(tensor, trains) if parameter else tensor.requires_grad_(trains)


torch.serialization.add_safe_globals([_rebuild])
refuse_in_torchscript_files(QuantizedTensor)


@lru_cache(maxsize=4096)
def _names(text: str) -> tuple[str, ...]:
    return tuple(f"_part{at}" for at in range(len(parse(text).roles)))


def parts_of(tensor: QuantizedTensor) -> list[torch.Tensor]:
    return list(map(vars(tensor).__getitem__, _names(tensor._text)))


def recipe_of(tensor: QuantizedTensor) -> tuple[Recipe, Window | None]:
    """The recipe as it is stored, and the view."""
    recipe = parse(tensor._text)
    return recipe.with_kernels(False) if recipe.kernels else recipe, tensor._window


def is_switched(tensor: QuantizedTensor) -> bool:
    return parse(tensor._text).kernels


def use_kernels(tensor: QuantizedTensor) -> None:
    """Switch a weight to torch's packed products, in place, if one of them takes it."""
    text = parse(tensor._text).with_kernels(True).text
    if not tensor._window and products.operands_of(parts_of(tensor), text):
        tensor._text = text


def _let_go(item: Any) -> Any:
    """Offloading hooks move a layer after its forward, which torch refuses if autograd holds it."""
    is_frozen = isinstance(item, QuantizedTensor) and not item.requires_grad
    return item.detach() if is_frozen else item


def _by_kernel(func: Any, *args: Any) -> torch.Tensor | None:
    """Return ``None`` unless this is plain inputs times all of a switched weight."""
    if func is aten.addmm.default:
        bias, inputs, weight = args
    else:
        inputs, weight, bias = (*args, None)[:3]
    if not isinstance(weight, QuantizedTensor) or not (recipe := parse(weight._text)).kernels:
        return None
    if isinstance(inputs, QuantizedTensor) or len(recipe.shape) != 2 or _is_exported(weight):
        return None
    (rows, columns), window = recipe.shape, weight._window
    if window and window != ((columns, rows), (1, columns), 0):
        return None
    turned = bool(window) != (func is aten.linear.default)
    width = columns if turned else rows
    # Torch has the words for operands that do not fit.
    if inputs.shape[-1:] != (width,) or inputs.dtype != weight.dtype or not inputs.is_cpu:
        return None
    if func is aten.linear.default:
        result = products.product(inputs.reshape(-1, width), parts_of(weight), weight._text, turned)
        result = result.view(*inputs.shape[:-1], result.shape[1])
    elif inputs.ndim == 2:
        result = products.product(inputs, parts_of(weight), weight._text, turned)
    else:
        return None
    return result if bias is None else result + _values(bias)


def _values(item: Any) -> Any:
    if not isinstance(item, QuantizedTensor):
        return type(item)(map(_values, item)) if type(item) in (list, tuple) else item
    parts, (recipe, window) = parts_of(item), recipe_of(item)
    if window is None:
        return decode(parts, item._text)
    if _is_exported(item):
        return exported.viewed(decode(parts, item._text), *window)
    if window[0] == recipe.shape[::-1]:  # Each linear layer's forward asks for this.
        return decode(parts, item._text).as_strided(*window)
    (shape, strides, offset), row = window, math.prod(recipe.shape[1:])
    wanted = range(offset // row, -(-(offset + span(shape, strides)) // row))
    real = type(parts[0]) is torch.Tensor and not parts[0].is_meta
    if not real or not 0 < 2 * len(wanted) <= recipe.shape[0]:
        return decode(parts, item._text).as_strided(*window)
    # One expert of a stack should not cost the decoding of all.
    firsts, runs = zip(*chunks(recipe.weight(parts), wanted), strict=True)
    return torch.cat(runs).contiguous().as_strided(shape, strides, offset - firsts[0] * row)


def _is_exported(tensor: QuantizedTensor) -> bool:
    """The flag is the whole process's, and another thread may be running a real model."""
    return is_exporting() and type(parts_of(tensor)[0]) is not torch.Tensor


def _refuse_writing(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    for at, argument in enumerate(func._schema.arguments):
        given = args[at] if at < len(args) else kwargs.get(argument.name)
        targets = given if isinstance(given, list | tuple) else [given]
        writes = argument.alias_info and argument.alias_info.is_write
        if writes and any(isinstance(target, QuantizedTensor) for target in targets):
            raise UnsupportedError(
                f"{func} would write to a QuantizedTensor, which holds only codes. Dequantize it "
                "first, or train with fake_quantize."
            )


def _view(func: Any, tensor: QuantizedTensor, *args: Any, **kwargs: Any) -> Any:
    """Work out the view on a tensor without data, and keep only its geometry."""
    recipe = parse(tensor._text)
    with torch.utils._python_dispatch._disable_current_modes():
        whole = torch.empty(recipe.shape, dtype=tensor.dtype, device="meta")
        views = func(
            whole.as_strided(*tensor._window) if tensor._window else whole, *args, **kwargs
        )

    def wrap(view: torch.Tensor) -> QuantizedTensor:
        if view.dtype != tensor.dtype:
            raise UnsupportedError("A QuantizedTensor cannot be viewed as another dtype.")
        shape, offset = tuple(view.shape), int(view.storage_offset())
        if view.is_contiguous() and shape == recipe.shape:
            return QuantizedTensor(parts_of(tensor), tensor._text)
        if view.is_contiguous() and shape and shape[1:] == recipe.shape[1:]:
            first, rest = divmod(offset, math.prod(shape[1:]))
            # ONNX cannot slice 8-bit floats.
            if not rest and recipe.splits_by_row and not _is_exported(tensor):
                return with_rows(tensor, lambda part: part[first : first + shape[0]], shape[0])
        return QuantizedTensor(parts_of(tensor), tensor._text, (shape, view.stride(), offset))

    return tree_map_only(torch.Tensor, wrap, views)


def _has_rows(tensor: QuantizedTensor) -> bool:
    return not tensor._window and parse(tensor._text).splits_by_row


def _row_parts(tensor: QuantizedTensor) -> list[torch.Tensor]:
    """The codes, which come first, and each grid that has a row for each row of them."""
    parts, per_tensor = parts_of(tensor), facts_of(tensor.scheme).per_tensor
    return parts[:1] if per_tensor else [part for part in parts if part.ndim == 2]


def with_rows(
    tensor: QuantizedTensor, change: Callable[[torch.Tensor], torch.Tensor], count: int
) -> QuantizedTensor:
    """Apply one change of rows to each part that has them."""
    recipe = parse(tensor._text)
    changed = {id(part): change(part) for part in _row_parts(tensor)}
    parts = [changed.get(id(part), part) for part in parts_of(tensor)]
    return QuantizedTensor(parts, recipe.reshaped((count, *recipe.shape[1:])).text)


# Operations that keep a tensor packed. One that returns None leaves the call to the general rules.


def _alias(tensor: QuantizedTensor) -> QuantizedTensor:
    return QuantizedTensor(parts_of(tensor), tensor._text, tensor._window)


def _detached(tensor: QuantizedTensor) -> torch.Tensor:
    """The ONNX exporter of TorchScript detaches each weight, and then reads its memory."""
    return _values(tensor) if is_writing_onnx() else _alias(tensor)


def _transposed(tensor: QuantizedTensor) -> QuantizedTensor | None:
    if tensor._window or tensor.ndim != 2:
        return None
    rows, columns = tensor.shape
    return QuantizedTensor(parts_of(tensor), tensor._text, ((columns, rows), (1, columns), 0))


def _copy(
    tensor: QuantizedTensor,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    memory_format: torch.memory_format | None = None,
    **options: Any,
) -> QuantizedTensor | None:
    dtype = dtype or tensor.dtype
    # Diffusers' layerwise casting takes a parameter to FP8 and back, at each forward.
    if not (is_wide_float(dtype) or (dtype in FLOAT8 and isinstance(tensor, nn.Parameter))):
        return None
    if tensor._window and memory_format not in (None, torch.preserve_format):
        return None
    parts = [part.to(device or part.device, copy=True) for part in parts_of(tensor)]
    return QuantizedTensor(parts, parse(tensor._text).composed(dtype).text, tensor._window)


def _copy_into(target: Any, source: Any, non_blocking: bool = False) -> torch.Tensor | None:
    if is_ordinary(target) and not (target.is_neg() or source._window):
        recipe, parts = parse(source._text), parts_of(source)
        if target.shape == source.shape and is_ordinary(parts[0]):
            fill(target.detach(), recipe.weight(parts))
            return target
    if not (isinstance(target, QuantizedTensor) and isinstance(source, QuantizedTensor)):
        return None
    pairs = list(zip(parts_of(target), parts_of(source), strict=False))
    alike = all((old.shape, old.dtype) == (new.shape, new.dtype) for old, new in pairs)
    if target._window or recipe_of(target) != recipe_of(source) or not alike:
        return None
    products.forget(parts_of(target))
    for old, new in pairs:
        old.copy_(new, non_blocking)
    return target


def _new_zeros(
    tensor: QuantizedTensor, shape: Sequence[int], **options: Any
) -> QuantizedTensor | None:
    """FSDP2 makes room for a shard so. Anyone else gets floats, which can be written to."""
    if tuple(shape[1:]) != tensor.shape[1:] or options.get("dtype") not in (None, tensor.dtype):
        return None
    if not _has_rows(tensor) or not _is_sharding():
        return None
    return with_rows(tensor, lambda part: part.new_zeros(shape[0], part.shape[1]), shape[0])


def _is_sharding() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _empty_like(
    tensor: QuantizedTensor, dtype: Any = None, device: Any = None, **options: Any
) -> QuantizedTensor | None:
    """Only ``Module.to_empty`` wants a packed one, and it starts from the meta device."""
    if not tensor.is_meta or dtype not in (None, tensor.dtype):
        return None
    parts = [torch.empty_like(part, device=device) for part in parts_of(tensor)]
    return QuantizedTensor(parts, tensor._text, tensor._window)


def _embedding(table: Any, indices: torch.Tensor, *options: Any) -> torch.Tensor | None:
    if not isinstance(table, QuantizedTensor) or not _has_rows(table):
        return None
    if not isinstance(indices.numel(), int) or not indices.numel():
        return None
    picked = with_rows(table, lambda part: part.index_select(0, indices.flatten()), indices.numel())
    return _values(picked).view(*indices.shape, -1)


HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _detached,
    aten.alias.default: _alias,
    aten.t.default: _transposed,
    aten.clone.default: _copy,
    aten._to_copy.default: _copy,
    aten.copy_.default: _copy_into,
    aten.new_zeros.default: _new_zeros,
    aten.empty_like.default: _empty_like,
    aten.dequantize.self: _values,
    aten.embedding.default: _embedding,
}
