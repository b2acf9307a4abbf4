"""Keeping MPI from reusing the context of a freed communicator that may hold a message.

MPICH and Open MPI hand such a message to the next communicator that gets the context, in whatever
test that is. A request that is never started keeps the context taken.
"""

from __future__ import annotations

import contextlib
import threading
from typing import Any

from mpi4py import MPI

from hvdtest._checker.mpi.patching import unpatched

_Comm, _Request = unpatched(MPI.Intracomm), unpatched(MPI.Request)
# MPICH has some 2,000 contexts in all.
_MOST_RESERVED = 32


class FreedContexts:
    def __init__(self) -> None:
        self.handles: set[int] = set()  # MPI takes them for valid as long as they are reserved.
        # A request and the communicator's handle, by its id and oldest first.
        self._reserved: dict[int, tuple[Any, int]] = {}
        self._lock = threading.RLock()

    def reserve(self, identity: int, comm: MPI.Intracomm) -> None:
        """Call before `comm` is freed. It lasts until enough others have been."""
        with self._lock, contextlib.suppress(MPI.Exception):  # It may have been revoked.
            request = _Comm.Recv_init(comm, bytearray(), _Comm.Get_rank(comm), 0)
            self._reserved[identity] = (request, comm.handle)
            self.handles.add(comm.handle)
            if len(self._reserved) > _MOST_RESERVED:
                request, handle = self._reserved.pop(next(iter(self._reserved)))
                self.handles.discard(handle)
                _Request.Free(request)

    def reserve_for_good(self, identity: int) -> None:
        with self._lock:
            self._reserved.pop(identity, None)  # mpi4py frees no request by itself.
