"""Handing results to DCP, and turning what it raises on every rank back into its cause."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.distributed.checkpoint import CheckpointException
from torch.futures import Future

from quantkeep.errors import QuantkeepError, StorageError


def finished(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


@contextmanager
def first_cause(action: str) -> Iterator[None]:
    try:
        yield
    except CheckpointException as failure:
        rank, (cause, _) = min(failure.failures.items())
        if isinstance(cause, QuantkeepError | KeyboardInterrupt):
            raise cause from None
        raise StorageError(f"Could not {action}: rank {rank} raised {cause!r}.") from failure
    except RuntimeError as error:  # A process group has no error of its own for a lost peer.
        raise StorageError(f"Could not {action}, as a rank was lost ({error}).") from error
