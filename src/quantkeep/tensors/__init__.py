"""Tensors and plain values to records and back: identity, ties, subclasses and the codec."""
