"""Checksums of whole tensors, which are equal for equal bits on the same kind of device."""

from __future__ import annotations

import functools
import random
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hvdlib import _native

_ROW_WORDS = 1024
_ROW_BYTES = 4 * _ROW_WORDS
# Bounds the temporary memory on a GPU, which is three times this.
_BATCH_BYTES = 16 << 20


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """Each tensor is plain and fills its memory, in whatever order of dimensions."""
    sums = [0] * len(tensors)
    on_gpus: dict[torch.device, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if tensor.is_cpu:
            sums[index] = _native.checksum(tensor.data_ptr(), tensor.nbytes)
        elif tensor.numel():
            on_gpus[tensor.device].append(index)
    for device, indices in on_gpus.items():
        rows, start = _row_sums([tensors[index] for index in indices], device), 0
        for index in indices:
            own = rows[start : start - tensors[index].nbytes // -_ROW_BYTES]
            sums[index], start = _native.checksum(own.ctypes.data, own.nbytes), start + len(own)
    return sums


def in_memory_order(tensor: Tensor) -> Tensor:
    """A one-dimensional view of a tensor that fills its memory."""
    return tensor.detach().as_strided([tensor.numel()], [1])


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Its own strides if it fills its memory, and otherwise those of a copy."""
    return torch.empty_like(tensor, device="meta").stride()


def _row_sums(tensors: list[Tensor], device: torch.device) -> np.typing.NDArray[np.int64]:
    """Shrinks each row of 4 KiB to a weighted sum, so that little crosses to the host.

    A tensor starts a new row. Many share one launch of each kernel, and all share one wait.
    """
    factors, padding = _constants(device)
    batches: list[list[Tensor]] = [[]]
    room = _BATCH_BYTES
    for tensor in tensors:
        data = in_memory_order(tensor).view(torch.uint8)
        for part in (data[i : i + _BATCH_BYTES] for i in range(0, len(data), _BATCH_BYTES)):
            if len(part) > room:
                batches.append([])
                room = _BATCH_BYTES
            spare = -len(part) % _ROW_BYTES
            batches[-1] += [part, padding[:spare]] if spare else [part]
            room -= len(part) + spare
    rows = (torch.cat(batch).view(torch.int32).view(-1, _ROW_WORDS) for batch in batches)
    return torch.cat([(words * factors).sum(1) for words in rows]).cpu().numpy()


@functools.cache
def _constants(device: torch.device) -> tuple[Tensor, Tensor]:
    # No product overflows, so a change to one word always changes the sum.
    generator = random.Random(0)
    factors = [generator.getrandbits(31) | 1 for _ in range(_ROW_WORDS)]
    padding = torch.zeros(_ROW_BYTES, dtype=torch.uint8, device="cpu")
    return torch.tensor(factors, dtype=torch.int64, device="cpu").to(device), padding.to(device)
