import ctypes
import threading
from functools import cache
from types import SimpleNamespace

from cupy._driver import call, library, pointer


class _Current(threading.local):
    def __init__(self):
        self.devices, self.streams, self.stream = [0], [], None


_current = _Current()


def _count_devices():
    if status := library.cuDeviceGetCount(ctypes.byref(count := ctypes.c_int())):
        raise RuntimeError(f"cuDeviceGetCount gave {status}")
    return count.value


runtime = SimpleNamespace(getDeviceCount=_count_devices, CUDARuntimeError=RuntimeError)


@cache
def _context(ordinal):
    context = pointer()
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), ordinal)
    return context


class Device:
    """A context is current only inside `with`, so hvdlib cannot rely on finding one."""

    def __init__(self, id=None):
        self.id = _current.devices[-1] if id is None else id

    def use(self):
        _current.devices[-1] = self.id

    def __enter__(self):
        _current.devices.append(self.id)
        call("cuCtxPushCurrent_v2", _context(self.id))
        return self

    def __exit__(self, *_):
        _current.devices.pop()
        call("cuCtxPopCurrent_v2", ctypes.byref(pointer()))


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0
        if not null:
            handle = pointer()
            with Device():
                call("cuStreamCreateWithPriority", ctypes.byref(handle), int(non_blocking), 0)
            self.ptr = handle.value

    def synchronize(self):
        with Device():
            call("cuStreamSynchronize", pointer(self.ptr))

    def __enter__(self):
        _current.streams.append(self)
        return self.use()

    def __exit__(self, *_):
        _current.streams.pop()
        _current.stream = _current.streams[-1] if _current.streams else None

    def use(self):
        """As in CuPy, the end of any `with` block forgets this."""
        _current.stream = self
        return self


def get_current_stream():
    return _current.stream or Stream(null=True)


stream = SimpleNamespace(get_current_stream=get_current_stream)
