"""Calls on GPU tensors. As with NCCL's, waiting for one makes the current stream wait."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from hvdlib import _native
from hvdlib.torch._distributed import c10d
from hvdlib.torch._distributed.completer import Completer
from hvdlib.torch._distributed.copies import CopyBack
from hvdlib.torch._distributed.work import Work, asks_for_future
from hvdlib.torch._tensors import side_stream


@c10d.never_compiled
class GpuWork(Work):
    _future: Any = None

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

    def get_future(self) -> Any:
        """It is complete on return, and carries an event. Callbacks thus run in the program's
        order, on which hooks such as PowerSGD's rely when they start further collectives."""
        is_for_python = asks_for_future(sys._getframe().f_back)
        if not is_for_python and self._needs_typed_future():
            self.wait()
            return c10d.typed_future(self._tensors)
        if self._future is None:
            self._future = self._launched_future()
        return self._future if is_for_python else self._future.then(torch.futures.Future.value)

    def _launched_future(self) -> Any:
        future: Any = torch.futures.Future(devices=[self._device])
        # On a stream of its own, or a backward pass would wait for each bucket.
        with torch.cuda.stream(side_stream(self._device, "futures")):
            try:
                self._finish(0)
            except Exception as error:
                c10d.fail_future(future, error)
            else:
                future.set_result(self._tensors)
        return future
