"""Matching modules against the patterns of a config, in time that is linear in the modules.

Tools write a pattern for each layer that differs, so trying all on all would be quadratic. Most
begin with words and dots, such as ``.*layers.3.experts.7.`` before ``(gate|up)_proj``. Those
beginnings form a tree. Only the rest is left to a regular expression, which runs against a clock.
"""

import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import regex

MAX_SECONDS = 0.5
SECONDS_PER_MODULE = 0.0005
"""Matching may take this long in all, or this long for each module if that is more."""
MAX_LENGTH = 30_000
"""Of an expression with its counted repetitions written out, since compiling cannot be stopped."""

_BEGINNING = re.compile(r"(\^?)((?:\.\*\??)?)((?:[\w.-]|\\[.-])*)(?![*+?{])", re.ASCII)
_OPAQUE = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]?", re.DOTALL)
_COMMENTS = re.compile(r"\(\?(#|[a-z]*x)")
_COUNT = re.compile(r"\{0*(\d{1,12})")


class _Ending(NamedTuple):
    position: int
    dots: tuple[int, ...]
    """Where the beginning has an escaped dot. The tree lets any character stand for one."""
    rest: str


@dataclass(slots=True)
class _Node:
    children: dict[str, "_Node"] = field(default_factory=dict)
    lengths: tuple[int, ...] = ()
    """Of the children's words."""
    endings: list[_Ending] = field(default_factory=list)


class Patterns:
    """Finds the first pattern that matches, as ``re.match`` or with ``anywhere`` ``re.search``."""

    def __init__(self, patterns: Iterable[str], *, anywhere: bool = False) -> None:
        self._texts, self._anywhere = list(patterns), anywhere
        self._anchored, self._floating, self._whole = _Node(), _Node(), list[int]()
        self._compiled: dict[str, regex.Pattern[str]] = {}
        self._left, self._modules = MAX_SECONDS, 0
        for position, text in enumerate(self._texts):
            self._add(position, text)

    def _add(self, position: int, text: str) -> None:
        found = _BEGINNING.match(text)
        if not found or not found[3].strip(".") or _has_branches(rest := text[found.end() :]):
            self._whole.append(position)
            return
        node = self._floating if found[2] or (self._anywhere and not found[1]) else self._anchored
        marked = found[3].replace("\\.", "\0").replace("\\", "")
        for word in marked.replace("\0", ".").split("."):
            if word not in node.children:
                node.children[word] = _Node()
                node.lengths += () if len(word) in node.lengths else (len(word),)
            node = node.children[word]
        dots = tuple(dot.start() for dot in re.finditer("\0", marked)) if "\0" in marked else ()
        node.endings.append(_Ending(position, dots, rest))

    def first(self, module: str) -> int | None:
        """Return the position of the first pattern that matches."""
        if not self._texts:
            return None
        self._modules += 1
        earned = SECONDS_PER_MODULE * (self._modules * SECONDS_PER_MODULE > MAX_SECONDS)
        # Processor time, so that a busy machine refuses nothing. It cannot be saved up.
        deadline = time.thread_time() + min(self._left + earned, MAX_SECONDS)
        best = len(self._texts)
        for position, text, start in self._candidates(module, deadline):
            if position < best and self._matches(position, text, module, start, deadline):
                best = position
        self._left = deadline - time.thread_time()
        if self._left <= 0:
            raise _too_slow("its list of layer patterns", module)
        return best if best < len(self._texts) else None

    def _candidates(self, module: str, deadline: float) -> Iterator[tuple[int, str, int | None]]:
        """Yield each pattern whose beginning fits, with its rest and where that must match."""
        pending, root = [(self._anchored, 0, 0)], self._floating
        for length in root.lengths:
            for start in range(len(module) - length + 1):
                if (child := root.children.get(module[start : start + length])) is not None:
                    pending.append((child, start, start + length + 1))
        for steps, (node, start, at) in enumerate(pending, 1):
            if steps % 1024 == 0 and time.thread_time() > deadline:
                raise _too_slow("its list of layer patterns", module)
            for position, dots, rest in node.endings:
                if all(module[start + dot] == "." for dot in dots):
                    yield position, rest, at - 1
            for length in node.lengths:
                child = node.children.get(module[at : at + length])
                if child is not None and at + length <= len(module):
                    pending.append((child, start, at + length + 1))
        yield from ((position, self._texts[position], None) for position in self._whole)

    def _matches(
        self, position: int, text: str, module: str, start: int | None, deadline: float
    ) -> bool:
        if start is not None and text in ("", ".*", "$"):
            return text != "$" or start == len(module)
        what = self._texts[position]
        if text not in self._compiled:
            self._compiled[text] = _compile(text, what)
        compiled = self._compiled[text]
        run = compiled.search if start is None and self._anywhere else compiled.match
        try:
            # A negative timeout would be none.
            if (left := deadline - time.thread_time()) > 0:
                return run(module, start, timeout=left, concurrent=False) is not None
        except (TimeoutError, MemoryError):
            pass
        raise _too_slow(f"the layer pattern {what[:200]!r}", module)


def _too_slow(what: str, module: str) -> ValueError:
    return ValueError(
        f"matching {module[:200]!r} against {what} goes past the time limit, as when a pattern "
        "nests repetitions. Name the layers in the config, or use fewer and simpler patterns"
    )


def _has_branches(text: str) -> bool:
    """Whether a ``|`` lies outside all groups, so that no beginning is common to the matches."""
    depth = 0
    for char in _OPAQUE.sub("", text) if "|" in text else "":
        depth += (char == "(") - (char == ")")
        if char == "|" and depth <= 0:
            return True
    return False


def _written_out(text: str) -> float:
    """The length of an expression once each ``{n}`` is n copies of what precedes it."""
    sizes, last = [0.0], 0.0
    bare = _OPAQUE.sub("_", text)
    for at, char in enumerate(bare):
        if char == "(":
            sizes.append(0)
        elif count := _COUNT.match(bare, at):
            sizes[-1] += last * int(count[1])
        else:
            last = sizes.pop() + 1 if char == ")" and len(sizes) > 1 else 1
            sizes[-1] += last
    return sum(sizes)


def _compile(text: str, pattern: str) -> "regex.Pattern[str]":
    what = f"the layer pattern {pattern[:200]!r}"
    if len(text) > MAX_LENGTH or not _written_out(text) <= MAX_LENGTH:
        raise ValueError(
            f"{what} is past the limit of {MAX_LENGTH:,} characters, with its repetitions written "
            "out. Split it, or name the layers"
        )
    try:
        # The tools use re. Only regex has a timeout, but it also allows recursion.
        re.compile(text)
        if _COMMENTS.search(text):
            raise re.error("comments would hide its length")
        return regex.compile(text, regex.VERSION0)
    except (re.error, regex.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{what} is no regular expression that is read: {error}") from error
