"""``torch.fx`` graph modules, as tracing, FX quantization and ``torch.export`` make them.

FX turns a graph into Python source and runs it, so a stored graph is one step from code. What it
may call is in ``targets`` or comes from the caller (``adapters.wrapped``), and what it may spell is
in ``names``. The same checks run at save and at load, so nothing is written that no load takes.
"""

from quantkeep.adapters.fx.guards import GUARDS
from quantkeep.adapters.fx.module import GRAPH_MODULE
from quantkeep.adapters.protocol import Adapter

ADAPTER = Adapter("torch", [GRAPH_MODULE, GUARDS])
