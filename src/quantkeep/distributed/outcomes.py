"""Handing results to DCP, and turning what it raises on every rank back into its cause."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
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


@contextmanager
def on_all_ranks(action: str, group: Any) -> Iterator[None]:
    """Raise on every rank of a gloo group if the block does on any."""
    own = None
    try:
        yield
    except Exception as error:
        own = error
    if group is not None:
        failures: list[Exception | None] = [None] * group.size()
        with first_cause(action):
            dist.all_reduce(failed := torch.tensor(int(own is not None), device="cpu"), group=group)
            if failed:
                told: Exception | None = own
                if own is not None and not isinstance(own, QuantkeepError):
                    told = StorageError(f"Could not {action}: rank {group.rank()} raised {own!r}.")
                dist.all_gather_object(failures, told, group)
        own = own or next(filter(None, failures), None)
    if own is not None:
        raise own
