"""Shared memory on which the ranks of one host show each other their calls.

It only spares them a question to the controller, so entries may be lost or collide. A row has a
word for each rank: a key, which says what position on what communicator, and a signature.
"""

from __future__ import annotations

import functools
import mmap
import os
import threading
import zlib
from collections.abc import Callable, Sequence
from operator import itemgetter
from pathlib import Path

_ROWS = 2048
_HALF = 31
_MASK = (1 << _HALF) - 1
_lock = threading.Lock()

Picker = Callable[[memoryview], tuple[int, ...]]


@functools.lru_cache(256)
def fingerprint(*names: object) -> int:
    """Python's own hash of a string differs between processes."""
    return zlib.crc32(repr(names).encode())


def picker(ranks: Sequence[int]) -> Picker:
    """`itemgetter` gives no tuple for one."""
    return itemgetter(*ranks) if len(ranks) > 1 else lambda row: (row[ranks[0]],)


def _fence() -> None:
    """An atomic operation: of two ranks that post and then look, one sees the other."""
    if _lock.acquire(False):
        _lock.release()


class Entry:
    """What this rank has posted of a collective."""

    __slots__ = ("_pick", "_row", "_word")

    def __init__(self, row: memoryview, pick: Picker, word: int) -> None:
        self._row, self._pick, self._word = row, pick, word

    def is_agreed(self) -> bool:
        words = self._pick(self._row)
        return words.count(self._word) == len(words)

    def is_disputed(self) -> bool:
        _fence()
        own = self._word
        for word in self._pick(self._row):  # noqa: SIM110
            if 0 < word ^ own <= _MASK:
                return True
        return False

    def is_undecidable(self) -> bool:
        """Whether agreement cannot come any more, so that only the controller can tell."""
        return self.is_disputed()

    def is_balanced(self) -> bool | None:
        """Whether the signatures add up to zero, once all have posted."""
        words = self._pick(self._row)
        return not sum(words) & _MASK if min(words) >> _HALF == max(words) >> _HALF else None


class VaryingEntry(Entry):
    """Agreement needs balanced `counts`. With `sizes`, any doubt of them is a dispute."""

    __slots__ = ("_counts", "_sizes", "_terms")

    def __init__(self, terms: Entry, counts: Entry, sizes: Entry | None) -> None:
        self._terms, self._counts, self._sizes = terms, counts, sizes

    def is_agreed(self) -> bool:
        return self._terms.is_agreed() and self._counts.is_balanced() is True

    def is_disputed(self) -> bool:
        if self._terms.is_disputed():
            return True
        if self._sizes is None:
            return False
        return self._sizes.is_disputed() or self._counts.is_balanced() is False

    def is_undecidable(self) -> bool:
        return self.is_disputed() or self._counts.is_balanced() is False


class Board:
    def __init__(self, path: Path, rank: int, size: int) -> None:
        self.epoch = 0
        self._rank = rank
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            os.ftruncate(descriptor, length := 8 * size * (_ROWS + 1))
            words = memoryview(mmap.mmap(descriptor, length)).cast("q")
        finally:
            os.close(descriptor)
        self._rows = [words[row * size : (row + 1) * size] for row in range(_ROWS)]
        self.statuses = words[_ROWS * size :]

    def post(self, stream: int, position: int, signature: int, pick: Picker) -> Entry:
        """The positions of one stream take successive rows."""
        row = self._rows[(stream + position) % _ROWS]
        key = hash((stream, position, self.epoch)) & _MASK | 1
        row[self._rank] = word = key << _HALF | signature & _MASK
        return Entry(row, pick, word)

    def differs(self, stream: int, position: int, signature: int, peer: int) -> bool:
        """Post one end of a message, and say whether the other is there with another signature."""
        row = self._rows[(stream + position) % _ROWS]
        key = hash((stream, position, self.epoch)) & _MASK | 1
        row[self._rank] = word = key << _HALF | signature & _MASK
        _fence()
        return 0 < row[peer] ^ word <= _MASK
