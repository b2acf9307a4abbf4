"""The loop that resumes a training function."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from hvdlib._bootstrap.membership_client import MembershipClient, own_membership
from hvdlib._core.handles import finish_followed
from hvdlib._core.lifecycle import is_initialized, rejoin
from hvdlib._core.numpy_api import barrier
from hvdlib._core.runtime import current_runtime
from hvdlib._errors import (
    MOST_RESETS_WITHOUT_PROGRESS,
    HorovodInternalError,
    HostsUpdatedInterrupt,
    MismatchError,
    PeerLostError,
    describe,
)
from hvdlib._net.elastic_messages import FromWorker
from hvdlib.elastic._state import State, count_commits, resume

F = TypeVar("F", bound=Callable[..., Any])

# From a TensorFlow graph, only the text of an error comes out.
_FAILED_CALL = re.compile(
    r"\b(allreduce|allgather|broadcast|alltoall|reducescatter|join)\b.* failed: "
)


def run(func: F) -> F:
    """Decorates a training function, so that it is called again whenever the workers change.

    The function's first argument must be a `State`. The decorator saves the state, syncs it from
    rank 0, calls the function, and returns its result. It starts over in two cases:

    - A collective fails with `HorovodInternalError`, or with TensorFlow's `UnknownError`. The
      state is first restored to the last commit.
    - `commit` or `check_host_updates` raises `HostsUpdatedInterrupt`. The state is kept.

    In both, the workers get new ranks and the state's reset callbacks run. A `MismatchError` is a
    mistake in the program, and ends the job. The function either returns on all workers or is
    resumed on all, so the code after it always has a rank 0.

    Example::

        @hvd.elastic.run
        def train(state):
            while state.step < 1000:
                take_step()
                state.step += 1
                state.commit()

        train(hvd.elastic.ObjectState(step=0))
    """

    @functools.wraps(func)
    def resumed(state: State, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(state, State):
            raise TypeError(f"the first argument must be an elastic state, not {state!r}")
        return _run_to_end(state, lambda: func(state, *args, **kwargs))

    return cast(F, resumed)


def _run_to_end(state: State, call: Callable[[], Any]) -> Any:
    current_runtime().is_catching_up = False
    membership = own_membership()
    if membership is not None:
        membership.send(FromWorker.ENTERED)
    finish_followed()
    state.save()  # The program may have loaded a checkpoint since it made the state.
    failure, is_reset, failures_in_a_row = "", False, 0
    while True:
        commits = count_commits(state)
        try:
            # Only now, when nothing that was in flight can write to the restored tensors.
            if failure:
                state.restore()
            if is_reset:
                state.on_reset()
            return _attempt(state, call, membership)
        except HostsUpdatedInterrupt:
            failure = ""
        except Exception as error:
            if membership is not None and _is_mismatch(error):
                membership.send(FromWorker.MISMATCH, error=describe(error))
            if not _is_recoverable(error):
                raise
            failure = describe(error)
            failures_in_a_row = 1 if _progressed(state, commits) else failures_in_a_row + 1
            # In an elastic job the launcher counts, since it knows which workers were killed.
            if membership is None and failures_in_a_row > MOST_RESETS_WITHOUT_PROGRESS:
                raise
        rejoin(failure, _progressed(state, commits))
        is_reset = True


def _attempt(state: State, call: Callable[[], Any], membership: MembershipClient | None) -> Any:
    if membership is not None:
        membership.send(FromWorker.TRAINING)
    resume(state)
    if membership is not None:
        membership.send(FromWorker.SYNCED)
        barrier()  # Once the function has begun on any rank, every rank holds the state.
    result = call()
    finish_followed()  # If the last step fails on a GPU, it can still be repeated.
    if is_initialized():
        # A rank that returns too early shows in a stall report here.
        barrier()
    if membership is not None and not membership.agree_to_finish() and is_initialized():
        raise PeerLostError("a worker was lost before all had finished")
    return result


def _progressed(state: State, commits: int) -> bool:
    """One commit is not enough: a function may begin with one, and then fail as before."""
    return count_commits(state) > commits + 1


def _is_recoverable(error: Exception) -> bool:
    if not is_initialized() or isinstance(error, MismatchError):
        return False
    return isinstance(error, HorovodInternalError) or (
        _is_from_tensorflow(error, "UnknownError") and bool(_FAILED_CALL.search(str(error)))
    )


def _is_mismatch(error: Exception) -> bool:
    return isinstance(error, MismatchError) or (
        _is_from_tensorflow(error, "FailedPreconditionError") and "ranks disagree" in str(error)
    )


def _is_from_tensorflow(error: Exception, name: str) -> bool:
    errors = getattr(sys.modules.get("tensorflow"), "errors", None)
    return isinstance(error, getattr(errors, name, ()))
