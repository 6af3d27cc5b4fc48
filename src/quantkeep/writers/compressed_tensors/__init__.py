"""Writing the format of compressed-tensors."""
