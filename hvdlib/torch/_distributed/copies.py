"""Results that the engine could not write to the program's tensors itself."""

from __future__ import annotations

import torch
from torch import Tensor

from hvdlib._core.handles import once
from hvdlib.torch._tensors import current_stream

Copies = list[tuple[Tensor, Tensor]]  # each of the program's tensors, and its result


class CopyBack:
    """The first call makes the copies. On a GPU, the current stream of each call waits for them."""

    def __init__(self, copies: Copies) -> None:
        self._copies = copies
        self._events: dict[torch.device, torch.cuda.Event] = {}
        self._run_once = once(self._run)

    def _run(self) -> None:
        """As with torch's own backends, autograd does not count this as a change."""
        for tensor, result in self._copies:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(result.view(tensor.shape))
            if result.is_cuda:
                result.record_stream(current_stream(result))
        on_gpus = {tensor.device for tensor, _ in self._copies if tensor.is_cuda}
        self._events = {d: torch.cuda.current_stream(d).record_event() for d in on_gpus}
        self._copies = []

    def __call__(self) -> None:
        self._run_once()
        for device, event in self._events.items():
            torch.cuda.current_stream(device).wait_event(event)
