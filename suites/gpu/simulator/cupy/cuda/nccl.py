"""CuPy's binding of NCCL on the simulated one. Each call returns once it has been queued."""

import ctypes

from cupy import cuda
from cupy._driver import pointer, size

available = True
NCCL_INT8, NCCL_UINT8, NCCL_INT32, NCCL_UINT32, NCCL_INT64, NCCL_UINT64 = range(6)
NCCL_FLOAT16, NCCL_FLOAT32, NCCL_FLOAT64 = range(6, 9)
NCCL_SUM, NCCL_PROD, NCCL_MAX, NCCL_MIN, NCCL_AVG = range(5)
_IN_PROGRESS = 7

_library = ctypes.CDLL("libnccl.so.2")
_communicators = []


def _call(name, *arguments):
    with cuda.Device():
        state = ctypes.c_int(getattr(_library, name)(*arguments))
        while state.value == _IN_PROGRESS:
            _library.ncclCommGetAsyncError(_communicators[-1], ctypes.byref(state))
    assert state.value == 0, f"{name} gave {state.value}"


def get_unique_id():
    _call("ncclGetUniqueId", unique := ctypes.create_string_buffer(128))
    return unique.raw


def groupStart():
    _call("ncclGroupStart")


def groupEnd():
    _call("ncclGroupEnd")


def _forwarded(function, buffers):
    def method(self, *arguments):
        count, *numbers, stream = arguments[buffers:]
        addresses = map(pointer, arguments[:buffers])
        _call(function, *addresses, size(count), *numbers, self._handle, pointer(stream))

    return method


class NcclCommunicator:
    """A process has one."""

    def __init__(self, ranks, unique, rank):
        self._handle = pointer()
        _communicators.append(self._handle)
        _call("simNcclInitRank", ctypes.byref(self._handle), ranks, unique, rank)

    allGather = _forwarded("ncclAllGather", 2)
    allReduce = _forwarded("ncclAllReduce", 2)
    broadcast = _forwarded("ncclBroadcast", 2)
    reduce = _forwarded("ncclReduce", 2)
    reduceScatter = _forwarded("ncclReduceScatter", 2)
    recv = _forwarded("ncclRecv", 1)
    send = _forwarded("ncclSend", 1)
