"""Running a library's constructors on a stranger's config: without a network, at a bounded cost.

Every restriction holds for the calling thread alone.
"""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from quantkeep.container import limits
from quantkeep.container.reader import Checkpoint
from quantkeep.errors import UnsupportedError, listing

_Built = TypeVar("_Built")

_COUNTS = {
    r"(layers?|depths?|blocks|stages|types|layers_per_block)$": limits.MAX_LAYERS,
    r"(experts|labels)$": limits.MAX_TENSORS,
}
"""Keys that count what a config class or a constructor lists before it makes any module."""
_HUGE = 1 << 20
_STAND_IN = 1 << 16
_NETWORK_EVENTS = frozenset(
    f"socket.{name}"
    for name in ("connect", "getaddrinfo", "gethostbyname", "gethostbyaddr", "sendto", "sendmsg")
)
_FACTORIES = frozenset(
    {torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn, torch.eye}
    | {torch.arange, torch.linspace, torch.logspace}
)
_PRODUCTS = frozenset(
    {torch.outer, torch.einsum, torch.matmul, torch.Tensor.matmul, torch.Tensor.mul}
    | {torch.Tensor.div, torch.Tensor.sub, torch.Tensor.repeat}
)
"""How constructors make a table that is larger than what they make it from."""


class Refused(UnsupportedError):
    """The config asked for a host, or for more than its checkpoint could fill."""


class _Stop(Exception):
    """No HTTP client takes this for a failure to retry."""


@dataclass
class _Allowance:
    parts: int
    nbytes: int
    used_parts: int = 0
    used_bytes: int = 0
    cause: str | None = None
    """Libraries wrap and swallow exceptions, so the reason is kept here."""

    def stop(self, cause: str) -> NoReturn:
        self.cause = cause
        raise _Stop(cause)

    def charge(self, parts: int = 0, nbytes: int = 0) -> None:
        self.used_parts += parts
        self.used_bytes += nbytes
        if self.used_parts > self.parts:
            self.stop(f"is past the limit of {self.parts:,} modules and tensors for these weights")
        if self.used_bytes > self.nbytes:
            self.stop(f"is past the limit of {self.nbytes:,} bytes of tensors for these weights")


_current: ContextVar[_Allowance | None] = ContextVar("allowance", default=None)


def build_confined(
    build: Callable[[dict[str, Any]], _Built],
    config: dict[str, Any],
    where: object,
    checkpoint: Checkpoint | None = None,
) -> _Built:
    """Return ``build(config)``, or raise ``Refused``. The allowance grows with ``checkpoint``."""
    _require_few(config, where)
    # Nothing can interrupt `[x] * n`. So a rehearsal with a harmless n tells whether a huge number
    # counts something, or is a mere size such as a RoPE base.
    if huge := sorted({key for key, value in _leaves(config) if _is_huge(value)}):
        try:
            with confined(where, checkpoint, huge):
                built = build(_with_stand_ins(config))
                if _count_items(built) - _count_items(config) >= _STAND_IN // 8:
                    raise _refusal(where, f"is past the limit of {_HUGE:,} items", huge)
        except Refused:
            raise
        except Exception:
            pass  # The stand-ins may not suit the other values.
    with confined(where, checkpoint):
        return build(config)


@contextmanager
def confined(
    where: object, checkpoint: Checkpoint | None = None, suspects: list[str] | None = None
) -> Iterator[None]:
    """Let the block reach no host, and build no more than ``checkpoint`` could fill."""
    entries, stored = limits.MAX_TENSORS, sys.maxsize
    if checkpoint is not None:
        entries = len(checkpoint.homes) + len(checkpoint.manifest.modules)
        stored = sum(checkpoint.entry(key).nbytes for key in checkpoint.homes)
    allowance = _Allowance(
        limits.FREE_PARTS + limits.PARTS_PER_ENTRY * entries,
        limits.FREE_BYTES + limits.BYTES_PER_BYTE * stored,
    )

    def count(*registered: Any) -> None:
        if _current.get() is allowance:
            allowance.charge(parts=1)

    _watch_network()
    token = _current.set(allowance)
    try:
        with (
            nn.modules.module.register_module_module_registration_hook(count),
            _Metered(allowance),
        ):
            yield
    except Exception as error:
        if allowance.cause is None:
            raise
        raise _refusal(where, allowance.cause, suspects) from error
    finally:
        _current.reset(token)


def _refusal(where: object, cause: str, keys: list[str] | None = None) -> Refused:
    named = f" (see {listing(keys)})" if keys else ""
    return Refused(
        f"{where}: the config {cause}{named}. Correct it, or build the float model yourself and "
        "pass that to quantkeep.load."
    )


# Cost.


class _Metered(TorchFunctionMode):
    def __init__(self, allowance: _Allowance) -> None:
        super().__init__()
        self._allowance = allowance

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            self._allowance.charge(parts=1)
            if torch.device(kwargs.get("device") or torch.get_default_device()).type != "meta":
                nbytes = _result_bytes(func, args, kwargs | {"device": "meta"})
                self._allowance.charge(nbytes=nbytes)
        elif func in _PRODUCTS and any(_is_large(value) for value in args):
            shapes = [v.to("meta") if isinstance(v, torch.Tensor) else v for v in args]
            self._allowance.charge(nbytes=_result_bytes(func, shapes, kwargs))
        return func(*args, **kwargs)


def _is_large(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_meta and value.numel() > 4096


def _result_bytes(func: Any, args: Any, kwargs: dict[str, Any]) -> int:
    with suppress(RuntimeError, TypeError):  # The real call reports what is wrong.
        return func(*args, **kwargs).nbytes
    return 0


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item, str(name))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item, key)
    else:
        yield key, value


def _require_few(config: Any, where: object) -> None:
    """A list's counts add up, and repeat whatever names stand beside them."""
    for key, value in config.items() if isinstance(config, dict) else ():
        for inner in value if isinstance(value, list) else [value]:
            _require_few(inner, where)
        limit = next((most for kind, most in _COUNTS.items() if re.search(kind, str(key))), None)
        if limit is None or isinstance(value, dict):
            continue
        items = [item for name, item in _leaves(value) if not name]
        numbers = [item for item in items if isinstance(item, int)]
        indices = str(key).endswith(("layers", "blocks")) and len(set(numbers)) == len(numbers)
        count = max(numbers, default=0) if indices else sum(map(abs, numbers))
        count *= max(1, sum(isinstance(item, str) for item in items))
        if count > limit:
            raise _refusal(where, f"value {key} of {count:,} is past the limit of {limit:,}")


def _is_huge(value: Any) -> bool:
    return isinstance(value, int) and value > _HUGE


def _with_stand_ins(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_stand_ins(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_stand_ins(item) for item in value]
    return _STAND_IN if _is_huge(value) else value


def _count_items(built: Any) -> int:
    if isinstance(built, nn.Module):
        return _count_items(getattr(built, "config", None))
    if hasattr(built, "to_dict"):
        return _count_items(built.to_dict())
    if isinstance(built, dict | list | tuple):
        return 1 + sum(map(_count_items, built.values() if isinstance(built, dict) else built))
    return 1


# The network.


def _refuse_host(address: object) -> None:
    if allowance := _current.get():
        allowance.stop(f"makes its library ask for {address}, and no file may choose a host")


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _NETWORK_EVENTS:
        _refuse_host(arguments[0] if event.startswith("socket.get") else arguments[1])


def _before_request(request: Any) -> None:
    _refuse_host(request.url.path)


@cache
def _watch_sockets() -> None:
    sys.addaudithook(_audit)  # It cannot be removed, and does nothing outside `confined`.


def _watch_network() -> None:
    _watch_sockets()
    # A request over a connection that is open already raises no audit event.
    if hub := sys.modules.get("huggingface_hub"):
        with suppress(ImportError, ValueError, OSError):  # No client can be made, so none is open.
            if not hasattr(session := hub.get_session(), "event_hooks"):
                session.close()  # One of requests is this thread's own, and connects again.
            elif _before_request not in (hooks := session.event_hooks["request"]):
                hooks.insert(0, _before_request)
