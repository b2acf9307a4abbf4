"""Keeping MPI from reusing the context of a freed communicator that may hold a message.

MPICH and Open MPI hand such a message to the next communicator that gets the context, in whatever
test that is. A request that is never started keeps the context taken.
"""

from __future__ import annotations

import threading
from typing import Any

from mpi4py import MPI

from hvdtest._checker.mpi.patching import unpatched

_Comm, _Request = unpatched(MPI.Intracomm), unpatched(MPI.Request)
# MPICH has some 2,000 contexts in all.
_MOST_RESERVED = 32


class FreedContexts:
    def __init__(self) -> None:
        self._requests: dict[int, Any] = {}  # By the communicator's id, oldest first.
        self._lock = threading.RLock()

    def reserve(self, identity: int, comm: MPI.Intracomm) -> None:
        """Call before `comm` is freed. It lasts until enough others have been."""
        with self._lock:
            self._requests[identity] = _Comm.Recv_init(comm, bytearray(), _Comm.Get_rank(comm), 0)
            if len(self._requests) > _MOST_RESERVED:
                _Request.Free(self._requests.pop(next(iter(self._requests))))

    def reserve_for_good(self, identity: int) -> None:
        with self._lock:
            self._requests.pop(identity, None)  # mpi4py frees no request by itself.
