"""A row's buffers, the calls that are timed on them, and the check of the results."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from hvdbench._rank.data import Pattern
from hvdbench._rank.library import Call, Library, Loop, Style, repeated


class Case(Protocol):
    held_bytes: int  # Of the arrays that the case keeps.
    result_bytes: int  # Of a result that the library allocates in each call.
    loop: Loop

    def check(self) -> int:
        """Count wrong elements in a call on this rank's own data, and leave all ready to time."""


class Sums:
    """In-place sums of one array, or of many at once.

    They are timed on zeros, since any other value overflows when summed over and over.
    """

    result_bytes = 0

    def __init__(
        self, library: Library, counts: Sequence[int], dtype: str, style: Style, burst: bool
    ) -> None:
        self._library, self._dtype, self._style, self._burst = library, dtype, style, burst
        self._counts = counts
        self.held_bytes = sum(counts) * np.dtype(dtype).itemsize
        self._arrays = [library.arrays.empty(count, dtype) for count in counts]
        self._load(Pattern.of_zeros(dtype))

    def check(self) -> int:
        library, zeros = self._library, Pattern.of_zeros(self._dtype)
        left_by_timing = self._differences(self._arrays, zeros)
        self._load(Pattern.of_rank(library.rank, library.size, self._dtype))
        results = self.loop(1)
        total = Pattern.of_sum(library.size, self._dtype)
        wrong = self._differences(results if self._burst else [results], total)
        self._load(zeros)
        return max(wrong, left_by_timing)

    def _load(self, pattern: Pattern) -> None:
        """Each array starts at another place in the pattern, so that an exchange of two shows."""
        library = self._library
        self._arrays = [
            library.arrays.write(array, partial(pattern.write, start=index))
            for index, array in enumerate(self._arrays)
        ]
        if self._burst:
            self.loop = library.burst(self._arrays, self._style)
        else:
            (only,) = self._arrays
            self.loop = library.collective(Call("allreduce", self._style, only, lambda: only))

    def _differences(self, results: Sequence[Any], pattern: Pattern) -> int:
        wrong = 0
        for index, (result, count) in enumerate(zip(results, self._counts, strict=True)):
            data = self._library.arrays.read(result)
            wrong += pattern.differences(data, index) if data.size == count else count
        return wrong


class Exchange:
    """A collective other than allreduce. `count` is the length of the larger of its two sides."""

    def __init__(self, library: Library, collective: str, count: int, dtype: str) -> None:
        self._library, self._collective, self._dtype = library, collective, dtype
        self._part = count // library.size
        self._count = self._part if collective == "reducescatter" else count
        sent = self._part if collective == "allgather" else count
        self._input = library.arrays.empty(sent, dtype)
        self._output: Any = None
        self._load()
        item = np.dtype(dtype).itemsize
        fresh = self._output is None and collective != "broadcast"
        self.held_bytes = (sent + (0 if self._output is None else self._count)) * item
        self.result_bytes = self._count * item if fresh else 0

    def check(self) -> int:
        self._load()
        data = self._library.arrays.read(self.loop(1))
        if data.size != self._count:
            return self._count
        rank, size, dtype = self._library.rank, self._library.size, self._dtype
        if self._collective == "broadcast":
            return Pattern.of_rank(0, size, dtype).differences(data)
        start = 0 if self._collective == "allgather" else rank * self._part
        if self._collective == "reducescatter":
            return Pattern.of_sum(size, dtype).differences(data, start)
        parts = enumerate(data.reshape(size, -1))
        return sum(Pattern.of_rank(r, size, dtype).differences(part, start) for r, part in parts)

    def _load(self) -> None:
        library = self._library
        own = Pattern.of_rank(library.rank, library.size, self._dtype)
        self._input = library.arrays.write(self._input, own.write)
        self.loop = library.collective(
            Call(self._collective, Style.PLAIN, self._input, self._blank_output)
        )

    def _blank_output(self) -> Any:
        """An earlier result must not pass for the next."""
        arrays = self._library.arrays
        if self._output is None:
            self._output = arrays.empty(self._count, self._dtype)
        return arrays.write(self._output, Pattern.of_zeros(self._dtype).write)


class MemoryPass:
    """Reads and writes every byte once, in place, which is the least that an allreduce must do."""

    result_bytes = 0

    def __init__(self, size: int) -> None:
        self._words = np.empty(-(-size // 8), np.float64)
        self.held_bytes = self._words.nbytes
        self.loop = repeated(partial(np.negative, self._words, self._words))

    def check(self) -> int:
        pattern = Pattern.of_rank(0, 1, "float64")
        pattern.write(self._words)
        self.loop(1)
        return self._words.size - pattern.differences(self._words)
