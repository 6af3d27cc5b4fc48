"""``merge_adapters``."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from quantkeep.errors import UnsupportedError, UsageError, listing
from quantkeep.models.attachments import adopt, unwrap
from quantkeep.models.config import update_config
from quantkeep.models.groups import require_own_weights
from quantkeep.models.merging import Merger, Outcome
from quantkeep.models.parallel import is_sharded
from quantkeep.models.pipelines import Models, gathered
from quantkeep.models.rollback import rolled_back_on_error
from quantkeep.models.tuners import has_adapters
from quantkeep.models.unwrapping import Unwrapping, require_unshared
from quantkeep.versions import blaming_old_libraries


@dataclass(frozen=True)
class LayerMerge:
    """One tensor that a merge changed. The figures are as in ``MergeReport``."""

    name: str
    scheme: str
    """The one that it has now. A float tensor has none."""
    lost: float
    kept: float


@dataclass(frozen=True)
class MergeReport:
    """What ``merge_adapters`` did, and what the rounding cost."""

    lost: float
    """The norm of the rounding error over that of the update. At 0 the merge is exact. From 1 on,
    the weights are no nearer to the exact sum than they were without the update."""
    kept: float
    """The change in the weights, projected on the update. Near 1, the update is there under the
    rounding's noise. Near 0, the weights have rounded back to what they were."""
    layers: tuple[LayerMerge, ...]
    """The worst first."""
    merged: tuple[str, ...]
    """The adapters that were active."""
    dropped: tuple[str, ...]
    """The others, which went with PEFT's wrappers."""
    calibrated: tuple[str, ...]
    """The changed layers whose activation scales were calibrated without the update."""

    def __str__(self) -> str:
        lines = [f"Merged {len(self.layers)} tensors: lost {self.lost:.1%}, kept {self.kept:.1%}."]
        for worst in self.layers[:1]:
            lines += [
                f"The worst, {worst.name} ({worst.scheme or 'float'}), lost {worst.lost:.1%}."
            ]
        if self.dropped:
            lines += [f"Dropped the inactive adapters {listing(self.dropped)}."]
        if self.calibrated:
            lines += [f"The activation scales of {len(self.calibrated)} layers predate the update."]
        return "\n".join(lines)


@blaming_old_libraries()
def merge_adapters(model: Any) -> MergeReport:
    """Add the active LoRA adapters to the weights, and round each sum in its layer's own scheme.

    It works in place. PEFT's wrappers go, and a ``PeftModel`` becomes the model inside it. If this
    raises, the model is unchanged. An update that is small beside a scheme's steps does not survive
    the rounding, so read the report.

    Args:
        model: A model with PEFT's LoRA or DoRA layers, or a diffusers pipeline of such.

    >>> from peft import LoraConfig, get_peft_model
    >>> from quantkeep import quantize
    >>> config = LoraConfig(target_modules=["0"], init_lora_weights=False)
    >>> model = get_peft_model(quantize(nn.Sequential(nn.Linear(64, 64)), "int8"), config)
    >>> merge_adapters(model).lost < 0.05, model[0].weight.scheme
    (True, 'int8 per-row')
    """
    root, held = _models_of(model)
    require_own_weights(root, "merge into")
    if is_sharded(root):
        raise UnsupportedError(
            "Cannot merge into a sharded model. Save it, and merge in one process that loads it."
        )
    require_unshared(root)
    with rolled_back_on_error(root), torch.no_grad():
        found, merger = Unwrapping(), Merger()
        bare = found.visit(root, "")
        if not found.active:
            raise UsageError(
                "This model has no active LoRA adapter, so there is none to merge. Add one with "
                "PEFT, or enable it."
            )
        targets = merger.with_fused_layers(bare, list(found.targets.values()))
        outcomes = {target: merger.merge(target) for target in targets}
        for host in found.hosts:
            update_config(host)
        for wrapper in held:  # It would go on saving an adapter that is no longer there.
            adopt(wrapper, found.visit(wrapper, ""))
    layers = [LayerMerge(t.key, o.scheme, *_shares([o])) for t, o in outcomes.items() if t.updates]
    return MergeReport(
        *_shares(outcomes.values()),
        tuple(sorted(layers, key=lambda layer: -layer.lost)),
        tuple(found.active),
        tuple(name for name in found.adapters if name not in found.active),
        tuple(dict.fromkeys(t.path for t, o in outcomes.items() if o.calibrated)),
    )


def _models_of(model: Any) -> tuple[nn.Module, list[nn.Module]]:
    """Return one module around all that is to change, and the models that the caller holds."""
    if isinstance(root := gathered(model), Models):
        adapted = {name: item for name, item in root.items() if has_adapters(item)}
        return Models(adapted), list(map(unwrap, adapted.values()))
    if not isinstance(root, nn.Module):
        raise UsageError(f"Expected a module or a pipeline, but got a {type(model).__name__}.")
    return root, [unwrap(root)]


def _shares(outcomes: Collection[Outcome]) -> tuple[float, float]:
    if not (update := sum(outcome.update for outcome in outcomes)):
        return 0.0, 1.0
    error, along = sum(x.error for x in outcomes), sum(x.along for x in outcomes)
    return math.sqrt(error / update), along / update
