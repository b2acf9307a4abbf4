"""Subsets of a job's ranks."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from hvdlib import _native
from hvdlib._bootstrap.start import is_communicator
from hvdlib._core import hooks
from hvdlib._errors import HorovodInternalError

_Query = TypeVar("_Query", bound=Callable[..., Any])


def observed(query: _Query) -> _Query:
    """For numbers that a compiled graph would keep, although a later `init` may change them."""

    @functools.wraps(query)
    def read(*arguments: Any) -> Any:
        answer = query(*arguments)
        # Any other set is known by its ranks, and so cannot change.
        if not arguments or arguments[0] is global_process_set:
            for listener in hooks.query_listeners:
                listener(query.__get__(*arguments) if arguments else query, answer)
        return answer

    return cast(_Query, read)


@dataclass(frozen=True, slots=True)
class Binding:
    """A process set as one `init` registered it."""

    session: _native.Session
    id: int  # the program's number for it, reused after removal
    key: int  # the engine's, never reused
    ranks: list[int]
    index: int | None  # of this rank; None if it is no member
    native_set: object  # the same for the native module, which reads it by name; None likewise


class ProcessSet:
    """A subset of the ranks that runs collectives among itself.

    Register it on every rank of the job, with `add_process_set` or `init(process_sets=...)`. Then
    pass it as `process_set` on its members. `global_process_set` holds all ranks, and is the
    default. After `shutdown`, a set raises `ValueError` until it is registered again.

    Args:
        ranks_or_comm: The members' ranks, or an mpi4py communicator. A communicator needs a job
            that was started through MPI.

    Attributes:
        ranks: The members' ranks in ascending order, or None if they are not known yet.
        mpi_comm: The communicator that the set was made from, or None.
    """

    __module__ = "hvdlib"

    def __init__(self, ranks_or_comm: Iterable[int] | Any) -> None:
        self.mpi_comm: Any = ranks_or_comm if is_communicator(ranks_or_comm) else None
        self.ranks: list[int] | None = None
        if self.mpi_comm is None:
            try:
                self.ranks = sorted(map(operator.index, ranks_or_comm))
            except TypeError:
                raise ValueError(
                    "a ProcessSet takes integer ranks or an mpi4py communicator, "
                    f"not {ranks_or_comm!r}"
                ) from None
        self._binding: Binding | None = None
        self._native_set: object = None  # the binding's, which the fast path reads by this name
        self._stale = False

    @property
    def process_set_id(self) -> int | None:
        """The set's number, or None if it is not registered. The global set has the number 0."""
        return None if self._binding is None else self._binding.id

    @observed
    def size(self) -> int | None:
        """Returns the number of members, or None if the set is not registered."""
        self._refuse_if_stale()
        return None if self._binding is None else len(self._binding.ranks)

    @observed
    def rank(self) -> int | None:
        """Returns this rank's index among the members, or None if the set is not registered.

        Raises:
            ValueError: This rank is not a member.
        """
        self._refuse_if_stale()
        if self._binding is not None and self._binding.index is None:
            raise unusable(self)
        return None if self._binding is None else self._binding.index

    def included(self) -> bool | None:
        """Returns whether this rank is a member, or None if the members are not known yet."""
        self._refuse_if_stale()
        if self.ranks is None:
            return None
        own = global_process_set.rank()
        if own is None:
            raise ValueError(NOT_INITIALISED)
        return own in self.ranks

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"

    def __reduce__(self) -> str | tuple[Any, ...]:
        # A registration means nothing to another process, so a pickled set comes back without it.
        return "global_process_set" if self is global_process_set else (ProcessSet, (self.ranks,))

    def __deepcopy__(self, memo: dict[int, Any]) -> ProcessSet:
        # Copies of a model or optimizer go on using the same registration.
        return self

    def _refuse_if_stale(self) -> None:
        if self._stale:
            raise unusable(self)


NOT_INITIALISED = "hvdlib is not initialised; call init() first"

global_process_set = ProcessSet([])
global_process_set.ranks = None


def binding_of(process_set: object) -> Binding | None:
    """None unless it is a process set that the running job has registered."""
    return getattr(process_set, "_binding", None)


def bind(process_set: ProcessSet, binding: Binding | None) -> None:
    process_set._binding, process_set._stale = binding, False
    process_set._native_set = binding and binding.native_set


def expire(process_set: ProcessSet) -> None:
    """Its job has ended, so it is stale until it is registered again."""
    process_set._binding, process_set._native_set, process_set._stale = None, None, True


def is_stale(process_set: ProcessSet) -> bool:
    return process_set._stale


def unusable(process_set: object) -> Exception:
    """Why this rank cannot run a collective on `process_set`."""
    if not isinstance(process_set, ProcessSet):
        return ValueError(f"process_set must be a ProcessSet, not {process_set!r}")
    size = global_process_set.size()
    if process_set._stale and size and process_set.ranks and process_set.ranks[-1] >= size:
        return ValueError(
            f"the process set of ranks {process_set.ranks} belongs to an earlier init(), and "
            f"cannot exist now that the job has {size} rank(s)"
        )
    if process_set._stale:
        return ValueError(
            f"the process set of ranks {process_set.ranks} belongs to an earlier init(); "
            "register it again with add_process_set() or init(process_sets=...)"
        )
    if global_process_set._binding is None:
        return HorovodInternalError(NOT_INITIALISED)
    if process_set._binding is None:
        return ValueError(
            f"the process set of ranks {process_set.ranks} is not registered; "
            "call add_process_set() on every rank"
        )
    return ValueError(
        f"rank {global_process_set.rank()} is not in the process set of ranks {process_set.ranks}"
    )


def usable(process_set: ProcessSet) -> Binding:
    binding: Binding | None = getattr(process_set, "_binding", None)
    if binding is None or binding.index is None:
        raise unusable(process_set)
    return binding


def has_peers(process_set: ProcessSet) -> bool:
    """False on a rank outside the set, and in a set of one. Raises if it is not registered."""
    binding = process_set._binding or usable(process_set)
    return binding.index is not None and len(binding.ranks) > 1
