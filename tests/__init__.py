import gc

# Each full collection walks all that the libraries imported, in every process that a test starts.
gc.set_threshold(200_000)
