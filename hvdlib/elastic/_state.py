"""What a job needs in order to resume."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from hvdlib._bootstrap.membership_client import own_membership
from hvdlib._core.dispatch import Sum
from hvdlib._core.handles import finish_followed
from hvdlib._core.numpy_api import allreduce
from hvdlib._core.objects import broadcast_object
from hvdlib._core.queries import rank
from hvdlib._errors import HostsUpdatedInterrupt
from hvdlib._net.elastic_messages import ToWorker


class State:
    """The base class of what an elastic job needs in order to resume.

    A subclass defines `save`, `restore` and `sync`, and may define `reset`.

    Args:
        bcast_object: The function that broadcasts a Python object from rank 0.
        get_rank: The function that returns this worker's rank.
    """

    __module__ = "hvdlib.elastic"

    def __init__(
        self,
        bcast_object: Callable[..., Any] = broadcast_object,
        get_rank: Callable[[], int] = rank,
    ) -> None:
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._reset_callbacks: list[Callable[[], object]] = []
        self._wants_reset = False
        self._commits = 0
        self._is_resuming = False

    def save(self) -> None:
        """Keeps a copy of the state in this rank's memory. It does not communicate."""
        raise NotImplementedError(f"{type(self).__name__} must define save()")

    def restore(self) -> None:
        """Sets the state back to the copy that `save` kept."""
        raise NotImplementedError(f"{type(self).__name__} must define restore()")

    def sync(self) -> None:
        """Gives every rank the state of rank 0."""
        raise NotImplementedError(f"{type(self).__name__} must define sync()")

    def reset(self) -> None:
        """Runs after the workers have changed, before the reset callbacks. It does nothing here."""

    def commit(self) -> None:
        """Saves the state, and then calls `check_host_updates`. Every rank must call it.

        Once it has returned on any rank, the job never resumes from an earlier point. If a worker
        dies during a commit, that commit counts if the new rank 0 had saved it.

        On GPUs it first waits for the reductions that are still running, so it never saves what a
        failed one has left.

        Raises:
            HostsUpdatedInterrupt: Workers are waiting to join or leave. `run` catches it.
        """
        finish_followed()  # One that fails on a GPU leaves garbage in what is to be saved.
        self.save()
        self._commits += 1
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Lets waiting workers join or leave, without saving the state. Every rank must call it.

        Raises:
            HostsUpdatedInterrupt: On all ranks, if workers are waiting. `run` catches it.
        """
        membership = own_membership()
        heard = self._wants_reset or (
            membership is not None and membership.has_received(ToWorker.CHANGED)
        )
        if allreduce(np.array(int(heard)), name="hvdlib: commit", op=Sum):
            finish_followed()  # The ranks go on from the state as it is, and will save it.
            raise HostsUpdatedInterrupt(skip_sync=False)

    def on_hosts_updated(self, timestamp: object = None, update_res: object = None) -> None:
        """Makes the next `check_host_updates` raise. The arguments are ignored."""
        self._wants_reset = True

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Adds functions to call, without arguments, each time that the workers have changed.

        Use them for whatever depends on `size()`, such as the learning rate. They run before the
        state is synced. A worker that is just joining does not run them.
        """
        listed = list(callbacks)
        if invalid := [callback for callback in listed if not callable(callback)]:
            raise TypeError(f"a reset callback must be callable, not {invalid[0]!r}")
        self._reset_callbacks += listed

    def on_reset(self) -> None:
        """Calls `reset` and then the reset callbacks. `run` calls it after the workers change."""
        self._wants_reset = False
        self.reset()
        for callback in self._reset_callbacks:
            callback()


def resume(state: State) -> None:
    """Syncs, and saves only when a subclass's part is there too, or a failure would leave a mix."""
    state._is_resuming = True
    try:
        state.sync()
    finally:
        state._is_resuming = False
    state.save()


def count_commits(state: State) -> int:
    return state._commits


class ObjectState(State):
    """An elastic state of plain Python values.

    Each keyword becomes an attribute, which is saved as a deep copy and synced by pickling. See
    `State` for `bcast_object` and `get_rank`.

    Raises:
        ValueError: A keyword has the name of a method, such as `commit`.
    """

    __module__ = "hvdlib.elastic"

    def __init__(
        self,
        bcast_object: Callable[..., Any] = broadcast_object,
        get_rank: Callable[[], int] = rank,
        **kwargs: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._saved_objects: dict[str, Any] = copy.deepcopy(kwargs)
        self._refuse_taken(kwargs)
        vars(self).update(kwargs)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def save(self) -> None:
        self._saved_objects = copy.deepcopy(self._objects())

    def restore(self) -> None:
        vars(self).update(copy.deepcopy(self._saved_objects))

    def sync(self) -> None:
        received = self._bcast_object(self._objects())
        self._saved_objects = {name: self._saved_objects.get(name) for name in received}
        vars(self).update(received)
        if not self._is_resuming:
            self.save()

    def _objects(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._saved_objects}

    def _refuse_taken(self, names: Iterable[str]) -> None:
        if taken := [name for name in names if callable(getattr(ObjectState, name, None))]:
            raise ValueError(f"{taken[0]!r} is a method of every state; choose another name")
