"""Import this instead of torch, for a torch whose "cuda" device is the simulated one."""

import ctypes
import os

# First, because torch asks only once whether it was built with CUDA.
ctypes.CDLL(os.environ["SIMULATED_TORCH_DEVICE"])

import torch  # noqa: E402


class Stream(torch.Stream):
    def __new__(cls, *arguments, **options):
        return super().__new__(cls, *arguments, **(options or {"device": "cuda"}))

    @property
    def cuda_stream(self):
        return self.stream_id


def _current_stream(device=None):
    stream = torch.accelerator.current_stream(device)
    return Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )


torch.cuda._lazy_init = lambda: None
torch.cuda.Stream = Stream
torch.cuda.current_stream = _current_stream
torch.cuda.stream = lambda stream: stream
torch.cuda.set_device = torch.accelerator.set_device_index
torch.cuda.device_count = lambda: 8
torch.cuda.is_available = lambda: True
torch._C._cuda_getDeviceCount = lambda: 8
torch._C._cuda_getCurrentRawStream = lambda device: _current_stream(device).cuda_stream
