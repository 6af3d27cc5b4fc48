"""Storage for ``torch.distributed.checkpoint``, in quantkeep's format."""

from quantkeep.api.ranks.reader import StorageReader
from quantkeep.api.ranks.writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter"]
