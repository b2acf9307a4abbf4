"""A stand-in for the part of CuPy that hvdlib and its tests use, on the simulated driver.

An array is a NumPy view of addresses that must never be read. Copies go on the current stream.
"""

import ctypes
import weakref
from types import SimpleNamespace

import numpy as np

from cupy import cuda
from cupy._driver import call, pointer, size


class _Memory:
    def __init__(self, count):
        self.device, self.address = cuda.Device(), 0
        if count:
            address = ctypes.c_void_p()
            call("cuMemAlloc_v2", ctypes.byref(address), size(count))
            self.address = address.value
            weakref.finalize(self, _release, self.device, cuda.get_current_stream(), address)
        self.__array_interface__ = {
            "data": (self.address or 64, False),
            "shape": (count,),
            "typestr": "|u1",
            "version": 3,
        }


def _release(device, stream, address):
    """As with CuPy's pool, only the stream that allocated may still be using the memory."""
    with device:
        call("cuMemFreeAsync", address, pointer(stream.ptr))


class ndarray:
    def __init__(self, outline, device):
        self._outline, self.device = outline, device

    def __getattr__(self, name):
        if name in ("shape", "dtype", "strides", "flags", "ndim", "size", "nbytes", "itemsize"):
            return getattr(self._outline, name)
        raise AttributeError(name)

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        return ndarray(self._outline[(*index, ...)], self.device)

    def reshape(self, *shape):
        assert self.flags.c_contiguous
        return ndarray(self._outline.reshape(*shape), self.device)

    @property
    def T(self):
        return ndarray(self._outline.T, self.device)

    @property
    def data(self):
        return SimpleNamespace(ptr=self._outline.ctypes.data)

    def get(self):
        with self.device:
            packed = self if self.flags.c_contiguous else self.copy()
            host = np.empty(self.shape, self.dtype)
            if host.size:
                call("cuMemcpyDtoHAsync_v2", *_ends(host.ctypes.data, packed.data.ptr, host.nbytes))
            return host

    def set(self, host):
        assert self.flags.c_contiguous
        host = np.asarray(host, order="C")
        assert (host.dtype, host.shape) == (self.dtype, self.shape)
        with self.device:
            if host.size:
                call("cuMemcpyHtoDAsync_v2", *_ends(self.data.ptr, host.ctypes.data, host.nbytes))

    def copy(self, order="C"):
        result = empty(self.shape, self.dtype)
        copyto(result, self)
        return result

    def astype(self, dtype, copy=True):
        return self if dtype == self.dtype and not copy else asarray(self.get().astype(dtype))

    def __dlpack__(self, *, stream=None):
        assert stream == -1, "the stand-in does not order streams for its consumer"
        is_bfloat16 = self.dtype.name == "bfloat16"
        capsule = (self._outline.view("uint16") if is_bfloat16 else self._outline).__dlpack__()
        header = _Header.from_address(_capsule_pointer(capsule, b"dltensor"))
        header.device_type, header.device_id = 2, self.device.id
        if is_bfloat16:
            header.code = 4
        return capsule

    def _addresses(self):
        addresses = np.full(self.shape, self.data.ptr, np.int64)
        for index, stride in zip(np.indices(self.shape), self.strides, strict=True):
            addresses += index * stride
        return addresses


class _Header(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _ends(to, source, count):
    return pointer(to), pointer(source), size(count), pointer(cuda.get_current_stream().ptr)


def empty(shape, dtype=float):
    with cuda.Device() as device:
        memory = _Memory(int(np.prod(shape, dtype=np.int64)) * np.dtype(dtype).itemsize)
    return ndarray(np.asarray(memory).view(dtype).reshape(shape), device)


def asarray(host):
    host = np.asarray(host)
    array = empty(host.shape, host.dtype)
    array.set(host)
    return array


def broadcast_to(array, shape):
    return ndarray(np.broadcast_to(array._outline, shape), array.device)


def copyto(to, source):
    assert (to.dtype, to.shape) == (source.dtype, source.shape)
    targets, sources = to._addresses(), source._addresses()
    *ends, stream = _ends(targets.ctypes.data, sources.ctypes.data, to.size)
    with to.device:
        call("simCopyElements", *ends, size(to.itemsize), stream)
