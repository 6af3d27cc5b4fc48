"""Bounds on what a checkpoint may declare. Writers keep to them and readers enforce them."""

MAX_HEADER_BYTES = 100_000_000
MAX_TENSORS = 1_000_000
MAX_NESTING = 64
MAX_LAYERS = 10_000
"""In a config that a model is built from."""
