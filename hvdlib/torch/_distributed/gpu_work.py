"""Calls on GPU tensors. As with NCCL's, waiting for one makes the current stream wait."""

from __future__ import annotations

import torch
from torch import Tensor

from hvdlib import _native
from hvdlib.torch._distributed import c10d
from hvdlib.torch._distributed.completer import Completer
from hvdlib.torch._distributed.copies import CopyBack
from hvdlib.torch._distributed.work import Work
from hvdlib.torch._tensors import side_stream


@c10d.never_compiled
class GpuWork(Work):
    """For its future it is done once it is launched, and the future's waiters follow an event."""

    def __init__(
        self,
        native: _native.GroupWork,
        tensors: list[Tensor],
        completer: Completer,
        timeout: float,
        device: torch.device,
        copy_back: CopyBack | None,
    ) -> None:
        self._device, self._copy_back, self._call = device, copy_back, native
        super().__init__(native, tensors, completer, timeout)

    def _finish(self, seconds: float) -> None:
        if seconds > 0:  # Only the host can keep a time limit.
            self._call.wait(seconds)
        else:
            self._call.follow(torch.cuda.current_stream(self._device).cuda_stream)
        if self._copy_back is not None:
            self._copy_back()

    def _is_done(self) -> bool:
        return self._call.is_launched()

    def _future_devices(self) -> list[torch.device]:
        return [self._device]

    def _can_skip_future(self) -> bool:
        return self._call.is_done() and self._copy_back is None

    def _set_future(self) -> None:
        """On a stream of its own, or a backward pass would wait for each bucket."""
        if self._completer.is_own_thread():
            torch.cuda.set_device(self._device)  # or leaving the block would open GPU 0
        with torch.cuda.stream(side_stream(self._device, "futures")):
            try:
                self._finish(0)
            except Exception as error:
                c10d.fail_future(self._futures[0], error)
            else:
                self._futures[0].set_result(self._tensors)
