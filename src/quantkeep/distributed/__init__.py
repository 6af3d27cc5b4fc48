"""Storage for ``torch.distributed.checkpoint``, in quantkeep's format."""

from quantkeep.distributed.reader import StorageReader
from quantkeep.distributed.writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter"]
