"""Choosing a form for each weight of a source, and accounting for all that a target loses."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from quantkeep.errors import UnsupportedError, listing
from quantkeep.formats.architecture import path_of
from quantkeep.tensors.memory import dtype_name
from quantkeep.weights.activations import activation_of
from quantkeep.weights.compare import gaps
from quantkeep.weights.description import Affine
from quantkeep.weights.kernels.decode import decode_into
from quantkeep.weights.schemes import Scheme
from quantkeep.weights.source import Source
from quantkeep.weights.weight import Weight, blame, describe, float_runs
from quantkeep.writers import forms
from quantkeep.writers.forms import Form, Matrix
from quantkeep.writers.plan import ConvertReport

DROPPED = "its activation quantization cannot be carried over"


class Choice(NamedTuple):
    """How one packed tensor is written. A stack of experts has a matrix for each."""

    form: Form
    weights: Sequence[Weight]
    matrices: Sequence[Matrix]

    def runs(self, with_codes: bool = True) -> Iterator[Affine]:
        for weight, matrix in zip(self.weights, self.matrices, strict=True):
            with blame(weight):
                yield from forms.fitted(matrix, self.form, with_codes)

    def mapped(
        self, make: Callable[[Affine], torch.Tensor], with_codes: bool
    ) -> Iterator[torch.Tensor]:
        return map(make, self.runs(with_codes))


class Fallback(NamedTuple):
    """What values are rounded to where no form holds their codes."""

    scheme: Scheme
    form: Form


@dataclass
class Chooser:
    source: Source
    target: str
    losses: dict[str, str] = field(default_factory=dict)
    _homes: dict[str, None] = field(default_factory=dict)
    _matrices: dict[str, Matrix | str] = field(default_factory=dict)
    _packed: dict[str, None] = field(default_factory=dict)
    _unproven: list[Choice] = field(default_factory=list)

    def matrix(self, weight: Weight) -> Matrix | str:
        """Return a linear layer's codes, or the reason why it has none to keep."""
        if weight.key not in self._matrices:
            self.source.check(weight)
            with blame(weight):
                self._matrices[weight.key] = _obstacle(weight) or forms.matrix_of(
                    weight, self.source.release
                )
        return self._matrices[weight.key]

    def choose(
        self, weights: Sequence[Weight], among: Sequence[Form], fallback: Fallback | None
    ) -> Choice | None:
        """Take the first form that holds all these weights, or else the one that loses least.

        ``None`` stands for floats.
        """
        if all(weight.is_plain for weight in weights):
            return None
        found = [self.matrix(weight) for weight in weights]
        matrices = [matrix for matrix in found if isinstance(matrix, Matrix)]
        cause = next((matrix for matrix in found if isinstance(matrix, str)), None)
        nearest = None
        for form in () if cause else among:
            choice = Choice(form, weights, matrices)
            if (rounds := _roundings(choice)) == set():
                return self._taken(choice, all(forms.is_identical(x, form) for x in matrices))
            if rounds and not nearest:
                nearest = choice, " and ".join(sorted(rounds))
        if nearest:
            choice, what = nearest
            # Only a grid that no value depends on may have been rounded, as in a group of zeros.
            if not any(any(self._gaps(choice, at)) for at in range(len(weights))):
                return self._taken(choice, True)
            fit = "are not whole numbers" if "zero" in what else "do not fit {}"
            loss = f"its {what} {fit.format(dtype_name(choice.form.dtype))}, so they are rounded"
            return self._lost(choice, loss, matrices)
        cause = cause or _misfit(matrices[0], among)
        if fallback is None or weights[0].shape[1] % fallback.form.group:
            self.lose([weight.key for weight in weights], f"{cause}, so it becomes floats")
            self._homes |= dict.fromkeys(map(_home, matrices))
            return None
        scheme, form = fallback
        fresh = [forms.rounded(x, scheme, form.dtype, self.source.release) for x in weights]
        loss = f"{cause}, so it is rounded to {form.name}"
        return self._lost(Choice(form, weights, fresh), loss, matrices)

    def keep(self, weights: Sequence[Weight]) -> None:
        """Note weights whose stored bytes are the target's already."""
        self._packed |= dict.fromkeys(weight.key for weight in weights)

    def lose(self, names: Sequence[str], reason: str) -> None:
        self.losses |= dict.fromkeys(names, reason)

    def _taken(self, choice: Choice, identical: bool) -> Choice:
        self.keep(choice.weights)
        self._unproven += [] if identical else [choice]
        return choice

    def _lost(self, choice: Choice, reason: str, own: Sequence[Matrix]) -> Choice:
        self.lose([weight.key for weight in choice.weights], reason)
        self._homes |= dict.fromkeys(map(_home, own))
        return self._taken(choice, False)

    def _gaps(self, choice: Choice, at: int) -> Iterator[float]:
        weight = choice.weights[at]

        def written() -> Iterator[torch.Tensor]:
            for rows in forms.fitted(choice.matrices[at], choice.form):
                decode_into(rows, values := torch.empty(rows.codes.shape, dtype=weight.dtype))
                yield values

        with blame(weight):
            yield from gaps(float_runs(weight, None, self.source.release), written())

    def report(self, allow_lossy: bool) -> ConvertReport:
        """Refuse the losses or measure them, once all weights are chosen for."""
        source = self.source
        for key in source.weights.keys() - self._matrices.keys():
            source.check(source.weights[key])
        losses = dict.fromkeys(source.calibrated, DROPPED) | self.losses
        if losses and not allow_lossy:
            raise refusal(self.target, losses, [x for x in self._homes if x != self.target])
        errors = {
            weight.key: max(self._gaps(choice, at))
            for choice in self._unproven
            for at, weight in enumerate(choice.weights)
        }
        rounding = [path_of(key) for key, weight in source.weights.items() if activation_of(weight)]
        return ConvertReport(
            tuple(self._packed),
            tuple(key for key in source.weights if key not in self._packed),
            tuple(dict.fromkeys([*source.calibrated, *rounding])),
            {key: error for key, error in errors.items() if error},
            losses,
        )


def _obstacle(weight: Weight) -> str | None:
    if weight.is_plain:
        return "it is floats, in one tensor with quantized experts"
    if weight.updates:
        return "it has an adapter to merge"
    description = describe(weight)
    if description.input_scale is not None and not (description.input_scale == 1).all():
        return "it has smoothing scales"
    if weight.turned or description.transposed:
        return "its scales run along its outputs"
    return None


def _roundings(choice: Choice) -> set[str] | None:
    found: set[str] = set()
    for weight, matrix in zip(choice.weights, choice.matrices, strict=True):
        with blame(weight):
            if (rounds := forms.roundings(matrix, choice.form)) is None:
                return None
        found |= rounds
    return found


def _misfit(matrix: Matrix, among: Sequence[Form]) -> str:
    if matrix.scattered:
        return "its groups are not runs of neighbours, as after activation order"
    if not matrix.bounds:
        kinds = {"fp8": "FP8", "fp4": "FP4"}
        kind = kinds.get(matrix.element, "not evenly spaced")
        return f"its codes are {kind}, and no type holds them with these scales"
    integers = [form for form in among if form.table is None]
    if integers and not any(matrix.takes_groups_of(form.group) for form in integers):
        own = f"groups of {matrix.wide} in rows of {matrix.columns}"
        return f"its {own} cannot be cut into groups of {min(x.group for x in integers)}"
    return "no type holds its integers with their zero points"


def _home(matrix: Matrix) -> str:
    """The target that is likeliest to keep a matrix as it is."""
    if matrix.scattered:
        return "gptq"
    if matrix.element == "other":
        return "bitsandbytes"
    first = next(matrix.runs(False))
    is_whole = first.zero is None or first.zero.equal(first.zero.round())
    return "compressed-tensors" if is_whole and first.offset is None else "mlx"


def refusal(target: str, losses: Mapping[str, str], homes: Sequence[str] = ()) -> UnsupportedError:
    by_reason: dict[str, list[str]] = {}
    for name, reason in losses.items():
        by_reason.setdefault(reason, []).append(repr(name))
    causes = " ".join(f"{listing(names)}: {reason}." for reason, names in by_reason.items())
    nearest = f" The nearest target that keeps such codes is {listing(homes)}." * bool(homes)
    return UnsupportedError(
        f"{target} cannot hold every layer as it is. {causes}{nearest} To go on and measure the "
        "error, allow a lossy conversion (--allow-lossy)."
    )
