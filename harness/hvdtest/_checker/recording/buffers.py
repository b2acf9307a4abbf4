"""Noticing that a buffer has changed while its operation was in flight."""

from __future__ import annotations

# Copying and comparing this much takes a few microseconds.
_SMALL = 32 << 10
_EDGE = 8 << 10
_SAMPLES = 256
# For larger buffers: in each test, and for all sizes: at any one time.
_ALLOWANCE = 32 << 20


class Copies:
    """Bounds the time and memory that guards take."""

    def __init__(self) -> None:
        self.held = 0
        self._allowance = _ALLOWANCE

    def renew(self) -> None:
        self._allowance = _ALLOWANCE

    def guard(self, memory: memoryview) -> Guard | None:
        """`memory` is a contiguous view of bytes."""
        if self.held > _ALLOWANCE:
            return None
        is_whole = len(memory) <= max(_SMALL, self._allowance)
        if is_whole and len(memory) > _SMALL:
            self._allowance -= len(memory)
        return Guard(self, memory, is_whole=is_whole)


class Guard:
    __slots__ = ("_copies", "_copy", "_is_whole", "_memory")

    def __init__(self, copies: Copies, memory: memoryview, *, is_whole: bool) -> None:
        self._copies, self._memory, self._is_whole = copies, memory, is_whole
        self._copy = self._read()
        copies.held += len(self._copy)

    def __del__(self) -> None:
        self._copies.held -= len(self._copy)

    def has_changed(self) -> bool:
        return self._read() != self._copy

    def _read(self) -> bytes:
        memory = self._memory
        if self._is_whole:
            return memory.tobytes()
        stride = len(memory) // _SAMPLES | 1  # Odd, so that it meets every byte of an element.
        return b"".join((memory[:_EDGE], memory[-_EDGE:], memory[::stride].tobytes()))
