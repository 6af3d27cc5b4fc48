"""From files to a model, a state dict or a ``Source``."""
