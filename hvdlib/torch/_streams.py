"""The order of hvdlib's work on torch's CUDA streams."""

from __future__ import annotations

import torch
from torch import Tensor


def current(tensor: Tensor) -> torch.cuda.Stream:
    return torch.cuda.current_stream(tensor.device)


def complete(result: Tensor) -> None:
    """Waits for a GPU result that the current stream makes, so that any stream may read it."""
    if result.is_cuda:
        current(result).synchronize()


def follow(producer: torch.cuda.Stream, tensor: Tensor) -> None:
    """Lets the current stream use a tensor that `producer` is still computing."""
    stream = current(tensor)
    if stream != producer:
        stream.wait_stream(producer)
        if not tensor.is_sparse:
            tensor.record_stream(stream)
