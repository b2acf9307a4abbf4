"""An allreduce of CUDA tensors for which only the stream waits, with numbers for the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from hvdlib._core.dispatch import ALLREDUCE, Sum
from hvdlib._core.handles import follow
from hvdlib._core.harness_api import abort
from hvdlib._core.numpy_api import allreduce
from hvdlib._core.process_set import ProcessSet
from hvdlib._errors import HorovodInternalError
from hvdlib.torch._collectives import collectives
from hvdlib.torch._tensors import current_stream, uncompiled


@uncompiled
def followed_allreduce(
    tensors: Sequence[Tensor],
    process_set: ProcessSet,
    notes: Sequence[float] = (),
    *,
    name: str | None = None,
    op: int = Sum,
    prescale: float = 1.0,
    postscale: float = 1.0,
) -> tuple[list[Tensor], list[float]]:
    """Returns results for the current stream, and the sums of `notes`, which stay on the host.

    The notes go only when the tensors have matched. After a mismatch, a second operation would be
    left over, and pair up with the next call of a rank that is on the CPU or somewhere else.
    """
    stream, how = current_stream(tensors[0]).cuda_stream, (None, op, prescale, postscale)
    handle = collectives.call(ALLREDUCE, tensors, how, name, process_set, later=list)
    try:
        results = follow(handle, stream)
        if not notes:
            return results, []
        sums: Any = allreduce(np.array(notes, np.float64), op=Sum, process_set=process_set)
    except HorovodInternalError:
        raise
    except BaseException as error:
        # As with a blocking call, the ranks cannot resume alike.
        abort(f"was interrupted by {type(error).__name__} during an allreduce")
        raise
    return results, sums.tolist()
