"""What ranks reduce: values that differ by rank and sum exactly, and ResNet-50's tensor sizes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random import default_rng
from numpy.typing import NDArray

# A prime, so that a misplaced chunk shows.
_PERIOD = 8191
# Sums stay at or below this, which every dtype holds exactly.
LARGEST_SUM = 127


def contribution(rank: int, size: int, imaginary: bool) -> NDArray[Any]:
    """One period of a rank's data. In very large jobs the ranks take turns to be non-zero."""
    turns = -(-2 * size // LARGEST_SUM)
    largest = LARGEST_SUM // -(-size // turns)
    values = default_rng(rank).integers(1, largest, _PERIOD, endpoint=True)
    values *= np.arange(_PERIOD) % turns == rank % turns
    return values + 1j * values[::-1] if imaginary else values


class Pattern:
    """An endless sequence. It works a period at a time, so no temporary shows as extra memory."""

    def __init__(self, period: NDArray[Any], dtype: str) -> None:
        self._twice = np.tile(period.astype(dtype), 2)

    @classmethod
    def of_rank(cls, rank: int, size: int, dtype: str) -> "Pattern":
        return cls(contribution(rank, size, "complex" in dtype), dtype)

    @classmethod
    def of_sum(cls, size: int, dtype: str) -> "Pattern":
        total = sum(contribution(rank, size, "complex" in dtype) for rank in range(size))
        return cls(np.asarray(total), dtype)

    @classmethod
    def of_constant(cls, value: int, dtype: str) -> "Pattern":
        return cls(np.full(_PERIOD, value), dtype)

    def write(self, array: NDArray[Any], start: int = 0) -> None:
        for part, values in self._beside(array, start):
            part[:] = values

    def differences(self, array: NDArray[Any], start: int = 0) -> int:
        # NumPy compares 16-bit floats slowly, and here equal values have equal bits.
        kind = np.dtype(np.uint16) if array.itemsize == 2 else array.dtype
        pairs = self._beside(array, start)
        return sum(int(np.count_nonzero(a.view(kind) != b.view(kind))) for a, b in pairs)

    def _beside(
        self, array: NDArray[Any], start: int
    ) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        period = self._twice[start % _PERIOD :]
        for index in range(0, array.size, _PERIOD):
            part = array[index : index + _PERIOD]
            yield part, period[: part.size]


def gradient_counts() -> list[int]:
    """160 tensors in the order of a backward pass: every parameter but the classifier's bias."""

    def convolution(inputs: int, outputs: int, side: int) -> list[int]:
        return [inputs * outputs * side * side, outputs, outputs]  # With its batch norm.

    counts, inputs = convolution(3, 64, 7), 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            counts += convolution(inputs, width, 1)
            counts += convolution(width, width, 3)
            counts += convolution(width, 4 * width, 1)
            if block == 0:
                counts += convolution(inputs, 4 * width, 1)
            inputs = 4 * width
    return [inputs * 1000, *reversed(counts)]
