"""Copying bytes that nothing will read soon."""

from contextlib import suppress

import numpy

from quantkeep.container.threads import copy_bytes
from quantkeep.weights.kernels import decode

with suppress(ImportError):  # Then the width is 0.
    from quantkeep.weights.kernels import _kernel


def copy_past_cache(target: memoryview, source: memoryview) -> None:
    """An ordinary store first reads the line that it fills, which is a third of a copy's traffic.

    ``memcpy`` spares that only in a call that outgrows the cache, and most tensors do not.
    """
    if decode.WIDTH and len(target) == source.nbytes:
        to, start = (numpy.frombuffer(view, numpy.uint8).ctypes.data for view in (target, source))
        _kernel.copy(to, start, len(target))
    else:
        copy_bytes(target, source)
