"""Puts in its own place the real torch, whose "cuda" device is then the simulated one."""

import ctypes
import os
import sys

# First, because torch asks only once whether it was built with CUDA.
ctypes.CDLL(os.environ["SIMULATED_TORCH_DEVICE"])

del sys.modules["torch"]
_path = sys.path[:]
sys.path[:] = [entry for entry in _path if entry != os.path.dirname(__file__)]
import torch  # noqa: E402

sys.path[:] = _path
import torch_nccl  # noqa: E402
from cupy import cuda  # noqa: E402


class Stream(torch.Stream):
    def __new__(cls, *arguments, **options):
        if not arguments and "stream_id" not in options:
            options["device"] = options.get("device") or "cuda"
        return super().__new__(cls, *arguments, **options)

    @property
    def cuda_stream(self):
        return self.stream_id


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    def record(self, stream=None):
        super().record(_current_stream() if stream is None else stream)

    def wait(self, stream=None):
        super().wait(_current_stream() if stream is None else stream)


def _default_stream(device=None):
    now = _current_stream(device)
    return Stream(stream_id=0, device_index=now.device_index, device_type=now.device_type)


def _current_stream(device=None):
    return _copy(torch.accelerator.current_stream(device))


def _copy(stream):
    """As a context manager, one object cannot serve two threads."""
    return Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )


torch.cuda._lazy_init = lambda: None
torch.cuda.Stream = Stream
torch.cuda.Event = Event
torch.cuda.default_stream = _default_stream
torch.cuda.current_device = torch.accelerator.current_device_index
torch.cuda.current_stream = _current_stream
torch.cuda.stream = _copy
torch.cuda.set_device = torch.accelerator.set_device_index
torch.cuda.device_count = cuda.runtime.getDeviceCount
torch.cuda.is_available = lambda: True
torch.cuda.get_device_capability = lambda device=None: (9, 0)
torch._C._cuda_getDeviceCount = cuda.runtime.getDeviceCount
torch._C._cuda_getCurrentRawStream = lambda device: (
    torch._C._accelerator_getStream(device).stream_id
)
torch.cuda.synchronize = torch.accelerator.synchronize
torch.distributed.init_process_group = torch_nccl.init_process_group
