"""Finding out whether this process can call MPI without mpi4py, and so unseen."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import struct
import sys
from io import FileIO  # By name, like `mmap`: tests put mocks in the place of `open`.
from mmap import PROT_READ, mmap
from typing import Any

from hvdtest._checker.recording import frames

# Calls that could pair up with one of mpi4py's, in C and in Fortran.
_PAIRING = (
    r"p?mpi_i?([bsr]?send|m?recv|m?probe|start|wait|test|barrier|bcast|(all)?gather|scatter"
    r"|alltoall|(all)?reduce|(ex)?scan|neighbor|comm_(i?dup|split|create))"
)
_NAME = re.compile(_PAIRING, re.IGNORECASE)
_SYMBOL = re.compile(b"\0" + _PAIRING.encode(), re.IGNORECASE)
_MPI_ITSELF = re.compile(r"libp?mpi|mca_|libmca|libopen[-_]|libompi|MPI\.")
_DYNAMIC_SYMBOLS = 11


class CompiledCallers:
    """Once there are some, there always are."""

    def __init__(self) -> None:
        self.found = False
        self._libraries = 0
        self._scanned = (0, 0)

    def watch_ctypes(self) -> None:
        load, look_up = ctypes.CDLL.__init__, ctypes.CDLL.__getitem__

        @functools.wraps(load)
        def note_library(*args: Any, **kwargs: Any) -> None:
            load(*args, **kwargs)
            self._libraries += 1

        @functools.wraps(look_up)
        def note_function(library: ctypes.CDLL, name: str) -> Any:
            if _NAME.match(str(name)):
                caller: Any = sys._getframe(1)
                if caller.f_code.co_filename == ctypes.__file__:
                    caller = caller.f_back
                self.found |= frames.owner(caller) is not frames.OWN
            return look_up(library, name)

        for name, method in (("__init__", note_library), ("__getitem__", note_function)):
            setattr(ctypes.CDLL, name, method)

    def refresh(self) -> bool:
        loaded = (len(sys.modules), self._libraries)
        if not self.found and loaded != self._scanned:
            self._scanned = loaded
            self.found |= "cffi.api" in sys.modules or any(map(_calls_mpi, _mapped_code()))
        return self.found


def _mapped_code() -> set[str]:
    try:
        with FileIO("/proc/self/maps") as file:
            rows = [line.split(maxsplit=5) for line in file.readall().splitlines()]
    except OSError:  # The test has used up the descriptors.
        return set()
    return {os.fsdecode(row[5]) for row in rows if len(row) == 6 and b"x" in row[1]}


@functools.cache
def _calls_mpi(path: str) -> bool:
    if _MPI_ITSELF.match(os.path.basename(path)):
        return False
    try:
        with FileIO(path) as file, mmap(file.fileno(), 0, prot=PROT_READ) as elf:
            names = _symbol_names(elf)
    except (OSError, ValueError, IndexError, struct.error):  # No file, or no 64-bit ELF.
        return False
    return (b"MPI_" in names or b"\0mpi_" in names) and _SYMBOL.search(names) is not None


def _symbol_names(elf: mmap) -> bytes:
    (table,) = struct.unpack_from("Q", elf, 0x28)
    stride, count = struct.unpack_from("HH", elf, 0x3A)
    sections = [struct.unpack_from("IIQQQQI", elf, table + n * stride) for n in range(count)]
    for _, kind, *_, link in sections:
        if kind == _DYNAMIC_SYMBOLS:
            offset, size = sections[link][4:6]
            return elf[offset : offset + size]
    return b""
