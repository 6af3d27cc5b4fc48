"""torch.ao in eager mode: dynamic and static quantization and QAT, prepared or converted."""

from quantkeep.adapters.protocol import Adapter
from quantkeep.adapters.torch_ao import modules, observers, packed, qconfigs

ADAPTER = Adapter("torch", [*qconfigs.TYPES, *observers.TYPES, *packed.TYPES, *modules.TYPES])
