"""Computing values from a description: in C, and to the same bits in torch."""
