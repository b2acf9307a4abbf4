"""System calls that `os` and `signal` lack in a Python built for old systems, such as conda's."""

import ctypes
import os

_MFD_CLOEXEC = 1
# Calls this new have one number on x86-64 and ARM. glibc wraps them only from 2.36.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def memfd_create(name: str) -> int:
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, (_PIDFD_OPEN, pid, 0))))


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _checked(_libc.syscall(*map(ctypes.c_long, (_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0))))
