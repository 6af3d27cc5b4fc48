"""NVIDIA ModelOpt: converted modules, their quantizers, packed weights and the mode history.

ModelOpt's own restore replays the history over a whole model, which packs the skeleton's weights
only to overwrite them, and sets any attribute that the history names. Here each module is rebuilt
from its live state, and the history is carried along for ModelOpt's own later use.
"""

from quantkeep.adapters.modelopt import history, modules, quantizers, weights
from quantkeep.adapters.protocol import Adapter

ADAPTER = Adapter(
    "nvidia-modelopt", [*weights.TYPES, *quantizers.TYPES, *modules.TYPES, *history.TYPES]
)
