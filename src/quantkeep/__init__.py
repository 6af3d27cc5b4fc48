"""Save and restore any quantized PyTorch model: exactly, without pickle, never half-written.

The names in ``__init__.pyi``, and in the ``__all__`` of ``adapters`` and ``distributed``, are the
public surface. Each is imported on first use, so that looking at files never imports torch.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
