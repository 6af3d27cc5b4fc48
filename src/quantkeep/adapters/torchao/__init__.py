"""torchao: its tensors, its fake quantizers and its pt2e observers."""
