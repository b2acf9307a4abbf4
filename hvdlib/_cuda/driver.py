"""The calls of the CUDA driver that list GPUs. None of them creates a context.

As a program, it initialises the driver at the given path and prints what that sees. It then runs
without site packages, so it imports only the standard library.
"""

from __future__ import annotations

import ctypes
import json
import os
import sys
import uuid
from typing import NamedTuple

SUCCESS = 0
_RTLD_DI_LINKMAP = 2


class Gpu(NamedTuple):
    uuid: str  # as nvidia-smi prints it
    name: str


class DriverError(Exception):
    """`status` is the name of a CUresult."""

    def __init__(self, function: str, status: str) -> None:
        super().__init__(f"{function} failed with {status}")
        self.status = status


class _LinkMap(ctypes.Structure):
    _fields_ = (("address", ctypes.c_size_t), ("name", ctypes.c_char_p))


class Driver:
    """Raises OSError if there is none. Loading it does not read CUDA_VISIBLE_DEVICES."""

    def __init__(self, path: str = "libcuda.so.1") -> None:
        self._library = ctypes.CDLL(path)

    def path(self) -> str:
        """The program may have loaded it from a folder that a child would not search."""
        entry = ctypes.POINTER(_LinkMap)()
        handle = ctypes.c_void_p(self._library._handle)
        dlinfo = ctypes.CDLL("libdl.so.2").dlinfo
        dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(entry))
        return os.fsdecode(entry.contents.name)

    def initialise(self) -> None:
        """Fixes the visible GPUs for the life of the process, and forbids CUDA in its forks."""
        self._call("cuInit", 0)

    def is_initialised(self) -> bool:
        return bool(self._library.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == SUCCESS)

    def gpus(self) -> list[Gpu]:
        return [Gpu(self._uuid(device), self._name(device)) for device in self._devices()]

    def in_use(self) -> list[int]:
        """The indices of the GPUs whose primary context, which frameworks use, exists here."""
        flags, active, used = ctypes.c_uint(), ctypes.c_int(), []
        state = ctypes.byref(flags), ctypes.byref(active)
        for index, device in enumerate(self._devices()):
            self._call("cuDevicePrimaryCtxGetState", device, *state)
            if active.value:
                used.append(index)
        return used

    def _devices(self) -> list[ctypes.c_int]:
        count = ctypes.c_int()
        self._call("cuDeviceGetCount", ctypes.byref(count))
        devices = [ctypes.c_int() for _ in range(count.value)]
        for index, device in enumerate(devices):
            self._call("cuDeviceGet", ctypes.byref(device), index)
        return devices

    def _uuid(self, device: ctypes.c_int) -> str:
        """The first version gives the whole GPU's, even for a MIG instance."""
        found = []
        for function in ("cuDeviceGetUuid", "cuDeviceGetUuid_v2"):
            if hasattr(self._library, function):
                self._call(function, raw := ctypes.create_string_buffer(16), device)
                found.append(uuid.UUID(bytes=raw.raw))
        return f"{'GPU' if found[0] == found[-1] else 'MIG'}-{found[-1]}"

    def _name(self, device: ctypes.c_int) -> str:
        name = ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", name, len(name), device)
        return name.value.decode(errors="replace")

    def _call(self, function: str, *arguments: object) -> None:
        if (status := getattr(self._library, function)(*arguments)) != SUCCESS:
            name = ctypes.c_char_p()
            self._library.cuGetErrorName(status, ctypes.byref(name))
            raise DriverError(function, name.value.decode() if name.value else f"status {status}")


def _answer(path: str) -> dict[str, object]:
    driver = Driver(path)
    try:
        driver.initialise()
        return {"gpus": driver.gpus()}
    except DriverError as error:
        return {"status": error.status, "error": str(error)}


if __name__ == "__main__":
    print("\n" + json.dumps(_answer(sys.argv[1])))
