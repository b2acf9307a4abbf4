"""Starting and ending a job."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from hvdlib import _native
from hvdlib._bootstrap.identity import close_liveness_sockets, was_launched
from hvdlib._bootstrap.membership_client import MembershipClient, own_membership
from hvdlib._bootstrap.start import start
from hvdlib._core import hooks, timeline
from hvdlib._core.call_stacks import description
from hvdlib._core.exit import main_thread
from hvdlib._core.process_set import ProcessSet
from hvdlib._core.registration import RepeatedSetError, numbered, register_all, restore_sets
from hvdlib._core.runtime import (
    Runtime,
    active_runtime,
    current_runtime,
    drop_runtime,
    open_runtime,
)
from hvdlib._errors import PeerLostError, describe
from hvdlib._settings import read_settings

_lock = threading.RLock()  # a signal handler may shut down during init
_last_job_stalled = False


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
if was_launched():  # It may fail before `init`, while its peers wait there.
    main_thread.watch()


def init(
    comm: Iterable[int] | Any = None, process_sets: Iterable[ProcessSet] | str | None = None
) -> None:
    """Starts hvdlib and connects to the other ranks. Every rank calls it.

    Without a launcher, the process is rank 0 of 1. The `HVDLIB_*` settings are read here. A second
    call before `shutdown` does nothing. If it raises, hvdlib is not initialised, unless the only
    fault was that one of `process_sets` repeats another.

    Args:
        comm: Limits the job to a list of the launcher's ranks, or to an mpi4py communicator. An
            elastic job does not take it.
        process_sets: Process sets to register, in order. Horovod's value `"dynamic"` is accepted
            and has no effect, since `add_process_set` always works.

    Raises:
        ValueError: An argument or a setting is invalid.
    """
    with _lock:
        if _has_own_runtime():
            return
        if hooks.observer is not None:
            hooks.observer("init")
        try:
            _join(list(comm) if isinstance(comm, Iterator) else comm, _listed_sets(process_sets))
        except RepeatedSetError:
            raise  # as in Horovod, the job goes on without that set and those after it
        except BaseException as error:
            if _has_own_runtime():
                _leave(f"failed in init() with {describe(error)}")
            raise
        finally:
            # Last in, first out: this runs before the handlers of whatever init has loaded.
            atexit.unregister(_shut_down_at_exit)
            atexit.register(_shut_down_at_exit)


def rejoin(failure: str, progressed: bool) -> None:
    """Shuts down, and starts again with the ranks that there are now and the same process sets."""
    with _lock:
        runtime = current_runtime()
        sets = {n: each for n, each in (runtime.process_sets | runtime.dormant).items() if n != 0}
        _leave(f"left after {failure}" if failure else "shut down")
        if (membership := own_membership()) is None:
            comm, listed = runtime.init_arguments
            restore_sets(_start(comm, (comm, listed), {}), sets, must_match=False)
        else:
            _join_generation(membership, sets, failure, progressed, is_first=False)


def _join(comm: Any, listed: list[ProcessSet]) -> None:
    if (membership := own_membership()) is None:
        runtime = _start(comm, (comm, listed), {"the number of process_sets": len(listed)})
        register_all(runtime, listed)
    elif comm is None or comm == []:
        _join_generation(membership, numbered(listed), "", False, is_first=True)
    else:
        raise ValueError("in an elastic job hvdrun chooses the ranks, so init() takes no comm")


def _join_generation(
    membership: MembershipClient,
    sets: dict[int, ProcessSet],
    failure: str,
    progressed: bool,
    *,
    is_first: bool,
) -> None:
    while True:
        assignment = membership.await_assignment(failure, progressed)
        try:
            runtime = _start(assignment, (None, list(sets.values())), {})
            restore_sets(runtime, sets, must_match=is_first)
        except PeerLostError as error:
            failure, progressed = describe(error), False
            _leave(f"failed in init() with {failure}")
        else:
            runtime.is_catching_up = is_first and assignment.is_late
            return


def _start(comm: Any, arguments: tuple[Any, Any], agreed: dict[str, Any]) -> Runtime:
    settings = read_settings(os.environ)
    description.use(settings.check)
    job = start(settings, comm, agreed)
    runtime = open_runtime(job, settings, arguments)
    if job.size > 1 or was_launched():
        main_thread.watch(settings.stall_seconds[1])
    if job.mpi is not None:
        from hvdlib._bootstrap.mpi import before_finalize

        before_finalize(_leave_with_mpi)
    timeline.follow(job, settings.timeline, timeline.gather)
    return runtime


def shutdown() -> None:
    """Leaves the job. It needs no barrier, and runs by itself when the process exits.

    Operations that every rank has submitted still complete. The call waits for them until 10 s pass
    without progress. Peers that need this rank for any other operation get a `PeerLostError`.
    You may call `init` again afterwards.

    If the main thread ends while other threads or child processes still run, the rank leaves the
    job without waiting for the process to exit. It does so at once if the main thread raised. If it
    returned, the rank stays while a thread may still call a collective. Otherwise it leaves once a
    peer has been waiting and `HVDLIB_DEADLOCK_TIME_SECONDS` have passed, or at once if only
    children and queues are left. A rank that is itself a child of `multiprocessing` leaves the job
    when it fails, and its parent must end it.
    """
    if hooks.observer is not None and is_initialized():
        hooks.observer("shutdown")
    _leave("shut down", is_orderly=sys.exc_info()[0] is None)


def is_initialized() -> bool:
    """Returns whether `init` has been called, and `shutdown` has not been called since."""
    return active_runtime() is not None


def _has_own_runtime() -> bool:
    """False in a forked child that has only its parent's."""
    return (runtime := active_runtime()) is not None and not runtime.job.session.inherited()


def _listed_sets(process_sets: Iterable[ProcessSet] | str | None) -> list[ProcessSet]:
    # Horovod needs "dynamic" to allow what hvdlib always allows.
    if process_sets is None or str(process_sets).strip().lower() == "dynamic":
        return []
    if isinstance(process_sets, str) or not isinstance(process_sets, Iterable):
        raise ValueError(f"process_sets must be a list or 'dynamic', not {process_sets!r}")
    return [item if isinstance(item, ProcessSet) else ProcessSet(item) for item in process_sets]


def _leave(how: str, is_orderly: bool = False) -> None:
    global _last_job_stalled
    with _lock:
        runtime = active_runtime()
        if runtime is None:
            return
        try:
            runtime.job.leave(how, is_orderly)
        finally:
            if active_runtime() is runtime:  # unless a signal handler has started another job
                drop_runtime()
            if not runtime.job.session.inherited():
                _last_job_stalled = runtime.job.session.stalled()
                timeline.leave(runtime.job)


def _leave_with_mpi() -> None:
    """MPI.Finalize waits for the peers, so they must not wait for this rank. `rank()` stays."""
    with _lock:
        close_liveness_sockets()
        if (runtime := active_runtime()) is not None and runtime.job.mpi is not None:
            runtime.job.session.shutdown("finalized MPI")


def _shut_down_at_exit() -> None:
    close_liveness_sockets()
    error = getattr(sys, "last_value", None)
    try:
        _leave("exited" if error is None else f"raised {describe(error)}", error is None)
    finally:
        if (error is not None or _last_job_stalled) and "mpi4py.MPI" in sys.modules:
            _limit_mpi_finalize()


def _limit_mpi_finalize() -> None:
    """It waits for every rank, even one that is stopped or stuck in another library."""
    from hvdlib._bootstrap.mpi import limit_finalize

    _native.limit_finalization()
    limit_finalize()
