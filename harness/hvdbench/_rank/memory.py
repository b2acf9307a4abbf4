"""This process's resident memory."""

import contextlib
import ctypes
import re

import numpy as np


def _status(field: str) -> int:
    with open("/proc/self/status") as status:
        match = re.search(rf"^{field}:\s*(\d+) kB", status.read(), re.MULTILINE)
    return int(match[1]) * 1024 if match else 0


def resident() -> int:
    return _status("VmRSS")


def peak() -> int:
    return _status("VmHWM")


def reset_peak() -> bool:
    try:
        with open("/proc/self/clear_refs", "w") as control:
            control.write("5")
    except OSError:
        return False
    return True


def return_freed() -> None:
    """A freed array that glibc keeps resident would be charged to the next collective."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def warm_allocator() -> None:
    """glibc maps large blocks afresh until it has seen a larger one freed, as any real program
    soon does. Before that, an MPI's temporary buffers cost page faults on every call."""
    np.empty(31 << 20, np.uint8)
