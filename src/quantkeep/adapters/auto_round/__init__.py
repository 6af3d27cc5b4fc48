"""auto-round: a model as ``quantize`` leaves it, as an export packs it, and as it is loaded."""

from quantkeep.adapters.auto_round import experts, packed, tuned
from quantkeep.adapters.protocol import Adapter

ADAPTER = Adapter("auto-round", [*tuned.TYPES, *packed.TYPES, *experts.TYPES])
