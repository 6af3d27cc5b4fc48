"""Other tools' checkpoints, read into the manifest that quantkeep would have written.

Readers look at headers, configs and a few small tensors. They import no torch and no quantization
library. Each names an encoding, and ``weights.encodings`` does the decoding.
"""
