"""A stand-in for torch.distributed's "nccl" backend, for sums of float32."""

import torch
import torch.distributed as dist
from cupy import cuda
from cupy.cuda import nccl


def _buffers(*tensors):
    assert all(t.is_cuda and t.is_contiguous() and t.dtype == torch.float32 for t in tensors)
    return [tensor.data_ptr() for tensor in tensors]


class Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, _):
        super().__init__(rank, size)
        cuda.Device(torch.accelerator.current_device_index()).use()
        if rank == 0:
            store.set("id", nccl.get_unique_id())
        self._comm = nccl.NcclCommunicator(size, store.get("id"), rank)

    def _queue(self, function, tensors, count, *numbers):
        stream = torch.cuda.current_stream().cuda_stream
        function(*_buffers(*tensors), count, nccl.NCCL_FLOAT32, *numbers, stream)

    def allreduce(self, tensors, _=None):
        self._queue(self._comm.allReduce, tensors * 2, tensors[0].numel(), nccl.NCCL_SUM)

    def broadcast(self, tensors, options):
        self._queue(self._comm.broadcast, tensors * 2, tensors[0].numel(), options.rootRank)

    def reduce(self, tensors, options):
        count = tensors[0].numel()
        self._queue(self._comm.reduce, tensors * 2, count, nccl.NCCL_SUM, options.rootRank)

    def send(self, tensors, peer, _):
        """It forms a group with the receive that must follow it."""
        nccl.groupStart()
        self._queue(self._comm.send, tensors, tensors[0].numel(), peer)

    def recv(self, tensors, peer, _):
        self._queue(self._comm.recv, tensors, tensors[0].numel(), peer)
        nccl.groupEnd()

    def all_gather_single(self, output, tensor, _):
        self._queue(self._comm.allGather, [tensor, output], tensor.numel())

    def reduce_scatter_single(self, output, tensor, _):
        self._queue(self._comm.reduceScatter, [tensor, output], output.numel(), nccl.NCCL_SUM)

    def all_to_all_single(self, output, tensor, *_):
        nccl.groupStart()
        for function, whole in [(self._comm.send, tensor), (self._comm.recv, output)]:
            for peer, part in enumerate(whole.chunk(self.size())):
                self._queue(function, [part], part.numel(), peer)
        nccl.groupEnd()

    def barrier(self, opts):
        self.allreduce([torch.zeros(1, device="cuda")])
        torch.cuda.synchronize()


def init_process_group(backend, _real=dist.init_process_group, **options):
    if backend == "nccl":
        dist.Backend.register_backend(backend := "simulated", Group, devices=["cuda"])
    _real(backend, **options)
