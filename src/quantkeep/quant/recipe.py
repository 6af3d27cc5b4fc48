"""All that a ``QuantizedTensor`` knows besides its parts, and decoding by it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import msgspec
import torch
from torch.compiler import is_exporting

from quantkeep.quant import exported
from quantkeep.tensors.memory import DTYPE_BY_NAME, dtype_name
from quantkeep.weights.composed import COMPOSED
from quantkeep.weights.description import Codes
from quantkeep.weights.encodings import Encoded
from quantkeep.weights.encodings.quantkeep import ROWS
from quantkeep.weights.kernels.decode import decode_into
from quantkeep.weights.schemes import SCHEMES, Grids, Scheme, affine_of
from quantkeep.weights.weight import Weight, materialize

_DIRECT_VALUES = 1 << 21


class Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A layer record that has the roles of its parts, in their order."""

    scheme: str
    dtype: str
    shape: tuple[int, ...]
    roles: tuple[str, ...]
    encoding: str
    attributes: dict[str, Any]
    kernels: bool = False
    """Whether products run on torch's packed kernels. It is a process's choice, and not saved."""

    @property
    def text(self) -> str:
        """The compiler needs something that it can hash and pass to an operator."""
        return msgspec.json.encode(self).decode()

    @property
    def uncast(self) -> "Recipe":
        """The recipe below one that only casts."""
        if self.encoding != COMPOSED or self.attributes["updates"] or self.attributes["turned"]:
            return self
        return msgspec.structs.replace(self, **self.attributes["base"] | {"shape": self.shape})

    @property
    def splits_by_row(self) -> bool:
        """Whether each row of the weight is one row of its codes and of its grids."""
        return self.uncast.encoding == ROWS and not self.uncast.attributes["transposed"]

    def weight(self, parts: Sequence[torch.Tensor], key: str = "a QuantizedTensor") -> Weight:
        encoded = self.encoded(parts)
        return Weight(key, self.shape, encoded.dtype, encoded, None, scheme=self.scheme)

    def encoded(self, parts: Sequence[torch.Tensor]) -> Encoded:
        named = dict(zip(self.roles, parts, strict=True))
        return Encoded(self.encoding, named, self.attributes, self.shape, DTYPE_BY_NAME[self.dtype])

    def with_kernels(self, kernels: bool) -> "Recipe":
        return msgspec.structs.replace(self, kernels=kernels)

    def reshaped(self, shape: tuple[int, ...]) -> "Recipe":
        attributes = self.attributes
        if self.encoding == COMPOSED:
            attributes = attributes | {"base": attributes["base"] | {"shape": shape}}
        return msgspec.structs.replace(self, shape=shape, attributes=attributes)

    def composed(
        self, dtype: torch.dtype, updates: Sequence["Recipe"] = (), turned: bool = False
    ) -> "Recipe":
        """Return the recipe of this weight after updates, transposing and a cast."""
        name = dtype_name(dtype)
        if self.uncast is not self:
            return self.uncast.composed(dtype, updates, turned)
        if self.encoding == COMPOSED and not (updates or turned):
            return msgspec.structs.replace(self, dtype=name)
        if self.encoding and name == self.dtype and not (updates or turned):
            return self
        roles = [f"+{at}.{role}" for at, update in enumerate(updates) for role in update.roles]
        attributes = {"base": _fields(self), "updates": [*map(_fields, updates)], "turned": turned}
        shape = self.shape[::-1] if turned else self.shape
        roles = [*self.roles, *roles]
        return Recipe(self.scheme, name, shape, (*roles,), COMPOSED, attributes, self.kernels)


def _fields(recipe: Recipe) -> dict[str, Any]:
    return {name: getattr(recipe, name) for name in ("encoding", "attributes", "shape", "dtype")}


@lru_cache(maxsize=4096)
def parse(text: str) -> Recipe:
    return msgspec.json.decode(text, type=Recipe)


def decode(parts: list[torch.Tensor], text: str) -> torch.Tensor:
    if type(parts[0]) is torch.Tensor and not parts[0].is_meta:
        return _decode(parts, text)
    if is_exporting() and (values := exported.decoded(parse(text).encoded(parts))) is not None:
        return values
    return torch.ops.quantkeep.decode(parts, text)  # It is being traced, or has no data.


def _decode(parts: list[torch.Tensor], text: str) -> torch.Tensor:
    recipe = parse(text)
    if (scheme := _direct_scheme(text)) is None or not parts[0].is_cpu:
        return materialize(recipe.weight(parts))
    # A forward decodes every weight, and for small ones the general way would take most of it.
    named = dict(zip(recipe.roles, parts, strict=True))
    codes = Codes(named["codes"], scheme.table, "low" if scheme.bits == 4 else None)
    grids = Grids(named["scale"], named.get("zero"), named.get("divisor"))
    values = torch.empty(recipe.shape, dtype=DTYPE_BY_NAME[recipe.dtype], device="cpu")
    decode_into(affine_of(scheme, codes, grids), values)
    return values


@lru_cache(maxsize=4096)
def _direct_scheme(text: str) -> Scheme | None:
    recipe = parse(text)
    if recipe.encoding != ROWS or not recipe.splits_by_row or len(recipe.shape) != 2:
        return None
    rows, columns = recipe.shape
    scheme = replace(
        SCHEMES[recipe.attributes["scheme"]], group_size=recipe.attributes["group_size"]
    )
    return scheme if columns % 2 == 0 and 0 < rows * columns <= _DIRECT_VALUES else None


def _decode_shape(parts: list[torch.Tensor], text: str) -> torch.Tensor:
    return parts[0].new_empty(parse(text).shape, dtype=DTYPE_BY_NAME[parse(text).dtype])


torch.library.define("quantkeep::decode", "(Tensor[] parts, str recipe) -> Tensor")
torch.library.impl("quantkeep::decode", "default", _decode)
torch.library.register_fake("quantkeep::decode", _decode_shape)
