"""Checkpoints that several ranks write and read, through ``torch.distributed.checkpoint``."""
