"""The ``quantkeep`` command."""
