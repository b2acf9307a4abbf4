"""Keeps hvdlib's files and sockets from being taken for the standard streams."""

import os
from contextlib import suppress


def fill_standard_descriptors() -> None:
    """Opens /dev/null as each of stdin, stdout and stderr that is closed. Call it before opening.

    The next file or socket would otherwise get that number, and with it whatever is printed. They
    stay open, because MPI and CUDA open descriptors of their own at any later time.
    """
    with suppress(OSError):  # with no descriptor left, the caller's own error says more
        while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(descriptor, True)
        os.close(descriptor)
