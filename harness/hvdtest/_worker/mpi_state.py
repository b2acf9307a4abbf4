"""What a worker asks of mpi4py on its own account. It never starts MPI to do so."""

from __future__ import annotations

import sys
import threading
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from hvdtest._worker import hvdlib_state

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

# Some libraries poll their slower transports only on every few calls.
_PROBES = 16
_NAMES = ("Is_initialized", "Is_finalized", "Is_thread_main", "Query_thread", "Status")
# Taken before a test can put a mock in their place.
_unpatched = SimpleNamespace()


def _running() -> Any:
    if not vars(_unpatched):
        members = getattr(sys.modules.get("mpi4py.MPI"), "__dict__", {})
        used = [type(members.get("COMM_WORLD")), *map(members.get, _NAMES)]
        if any(getattr(member, "__module__", "") != "mpi4py.MPI" for member in used):
            return None
        vars(_unpatched).update(members)
    return _unpatched if _unpatched.Is_initialized() and not _unpatched.Is_finalized() else None


def world_size() -> int | None:
    return None if (mpi := _running()) is None else int(mpi.COMM_WORLD.size)


def make_progress() -> bool:
    """Let MPI serve peers, whose sends and one-sided calls need it. False if it cannot."""
    if (mpi := _running()) is None:
        return False
    if mpi.Query_thread() != mpi.THREAD_MULTIPLE:
        shared = threading.active_count() > 1 or hvdlib_state.is_initialized()
        if shared or not mpi.Is_thread_main():
            return False
    # A probe that matches a waiting message may return without making progress.
    rare_tag = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB) - 1
    for _ in range(_PROBES):
        mpi.COMM_WORLD.Iprobe(mpi.ANY_SOURCE, rare_tag)
    return True


def drop_messages(communicator: Intracomm) -> list[str]:
    """Take the messages that nobody received out of matching, and describe them."""
    if (mpi := _running()) is None or not communicator:
        return []
    dropped = []
    status = mpi.Status()
    misses = 0
    while misses < _PROBES:
        # Never received: the sender of a large one may have released its buffer.
        if communicator.Improbe(status=status) is None:
            misses += 1
        else:
            dropped.append(f"from rank {status.source} with tag {status.tag}")
    return dropped
