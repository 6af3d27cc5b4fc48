"""Bounds on what a checkpoint may declare. Writers keep to them and readers enforce them."""

MAX_HEADER_BYTES = 100_000_000
MAX_TENSORS = 1_000_000
MAX_NESTING = 64
MAX_LAYERS = 10_000
"""In a config that a model is built from."""

# What building a model from a config may cost. Real models come with the tensors that fill them,
# so each allowance is a fixed part and a multiple of what the checkpoint holds.
FREE_PARTS = 5_000
PARTS_PER_ENTRY = 16
"""Modules and tensors built, for each tensor or module that is stored."""
FREE_BYTES = 256 << 20
BYTES_PER_BYTE = 64
"""Bytes allocated off the meta device, as for masks, for each byte that is stored."""
