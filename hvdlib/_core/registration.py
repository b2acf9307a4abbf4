"""Adding and removing process sets, which all ranks must do alike.

An elastic run carries its sets over to the next `init`. Rank 0 has been in the job longest, so its
sets count. One that names a rank which the job no longer has lies *dormant*, and keeps its id for
when the job has grown again.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NoReturn

from _hvdbase.ranks import name_ranks, who_gave_what
from hvdlib._core.objects import allgather_object, broadcast_object
from hvdlib._core.process_set import ProcessSet, binding_of, expire, global_process_set
from hvdlib._core.runtime import Runtime, current_runtime
from hvdlib._errors import MismatchError

_NAME = "hvdlib: add or remove a process set"


class RepeatedSetError(ValueError):
    """A set with these ranks is already registered."""


def add_process_set(process_set: ProcessSet | Iterable[int] | Any) -> ProcessSet:
    """Registers a process set, and returns it.

    Every rank of the job must call it, member or not, and add the same sets in the same order.
    In an elastic job, a new or resumed worker may add a set that the job has, and gets that one.

    Args:
        process_set: A `ProcessSet`, or the ranks or mpi4py communicator to make one from.

    Raises:
        ValueError: The ranks are not distinct ranks of the job, or a set with these ranks is
            already registered. The global set counts as one.
        MismatchError: The ranks passed different sets.
    """
    runtime = current_runtime()
    given = process_set if isinstance(process_set, ProcessSet) else None
    try:
        process_set = given or ProcessSet(process_set)
    except ValueError as error:
        if runtime.is_catching_up:
            raise
        _refuse_together(error)
    # A worker that joins late, and a function that is resumed, add what the job has already.
    if (set_id := runtime.restored.pop(tuple(process_set.ranks or ()), None)) is not None:
        return runtime.replace(set_id, given)
    if runtime.is_catching_up:
        raise unknown_to_running_job(process_set.ranks)
    register_all(runtime, [process_set])
    return process_set


def unknown_to_running_job(ranks: list[int] | None) -> ValueError:
    return ValueError(
        f"the job that this worker joins has no process set of ranks {ranks}. A set whose ranks "
        "depend on size() must be added within the function that elastic.run resumes"
    )


def remove_process_set(process_set: ProcessSet) -> bool:
    """Unregisters a process set. Every rank of the job must call it, member or not.

    Returns:
        True if the set was removed. False for the global set and for one that is not registered.

    Raises:
        ValueError: A member has not synchronized all its handles on the set.
        MismatchError: The ranks passed different sets.
    """
    runtime = current_runtime()
    if not isinstance(process_set, ProcessSet):
        _refuse_together(ValueError(f"process_set must be a ProcessSet, not {process_set!r}"))
    binding = binding_of(process_set)
    if binding is None or process_set is global_process_set:
        _agree("remove the global set, or one that is not registered", None)
        for set_id in [n for n, dormant in runtime.dormant.items() if dormant is process_set]:
            runtime.forget_restored(set_id)
        return False
    # The sets of a split communicator are removed together, as they were added.
    action = "remove the set of " + (
        "a communicator" if process_set.mpi_comm is not None else f"ranks {binding.ranks}"
    )
    binding.session.finish_followed(True)
    answers = _agree(action, (binding.id, binding.key in binding.session.handles().values()))
    if busy := [rank for rank, (_, in_flight) in enumerate(answers) if in_flight]:
        raise ValueError(
            f"cannot {action}: {name_ranks(busy)} did not synchronize every operation on it"
        )
    for set_id in sorted({set_id for set_id, _ in answers}):
        if (named := binding_of(runtime.process_sets[set_id])) is not None:
            runtime.unregister(named)
    return True


def register_all(runtime: Runtime, process_sets: list[ProcessSet]) -> None:
    for process_set in process_sets:
        if process_set.mpi_comm is None:
            ranks = process_set.ranks or []
            _agree(f"add the set of ranks {ranks}", None)
            _check(runtime, [ranks])
            runtime.register(process_set, list(ranks))
        else:
            _register_communicators(runtime, process_set)


def _register_communicators(runtime: Runtime, process_set: ProcessSet) -> None:
    """After a split, ranks hold different communicators or none. Each becomes a set."""
    if runtime.job.mpi is None:
        raise NotImplementedError("a ProcessSet of a communicator needs a job started with MPI")
    own = sorted(runtime.job.mpi.ranks_in(process_set.mpi_comm))
    given = _agree("add the set of a communicator", own)
    distinct = [list(ranks) for ranks in sorted({tuple(ranks) for ranks in given if ranks})] or [[]]
    _check(runtime, distinct)
    for ranks in distinct:
        stands_for_it = ranks == (own or distinct[0])
        runtime.register(process_set if stands_for_it else ProcessSet(ranks), ranks)


def _agree(action: str, detail: Any) -> list[Any]:
    """Returns each rank's detail. Nothing may be refused before this, or the peers would wait."""
    answers = allgather_object((action, detail), name=_NAME)
    actions = ["join()" if answer is None else answer[0] for answer in answers]
    if len(set(actions)) > 1:
        raise MismatchError(
            f"ranks disagree about a process set{who_gave_what(actions)}", range(len(actions))
        )
    return [detail for _, detail in answers]


def _refuse_together(error: ValueError) -> NoReturn:
    with suppress(MismatchError):
        _agree(f"a refused call ({error})", None)
    raise error


def _check(runtime: Runtime, sets: list[list[int]]) -> None:
    size = runtime.job.size
    for ranks in sets:
        if not ranks or len(set(ranks)) != len(ranks) or ranks[0] < 0 or ranks[-1] >= size:
            raise ValueError(f"a process set needs distinct ranks from 0 to {size - 1}: {ranks}")
        for set_id, known in runtime.process_sets.items():
            if known.ranks == ranks:
                which = "the global one" if set_id == 0 else f"id {set_id}"
                raise RepeatedSetError(
                    f"a process set of ranks {ranks} is already registered: {which}"
                )


def numbered(listed: list[ProcessSet]) -> dict[int, ProcessSet]:
    """The sets that a worker of an elastic job gave to `init`. They need not fit its size."""
    seen = []
    for process_set in listed:
        ranks = process_set.ranks
        if not ranks or len(set(ranks)) != len(ranks) or ranks[0] < 0 or ranks in seen:
            raise ValueError(
                f"in an elastic job, process sets are different lists of distinct ranks: {ranks}"
            )
        seen.append(ranks)
    return dict(enumerate(listed, 1))


def restore_sets(runtime: Runtime, own: Mapping[int, ProcessSet], *, must_match: bool) -> None:
    """`own` are this rank's sets by id. Those that rank 0 lacks are refused, or stay stale."""
    by_ranks = {tuple(process_set.ranks or ()): process_set for process_set in own.values()}
    table = {set_id: process_set.ranks for set_id, process_set in own.items()}
    for set_id, ranks in broadcast_object(table, 0, "hvdlib: restore process sets").items():
        process_set = by_ranks.pop(tuple(ranks), None) or ProcessSet(ranks)
        if ranks[-1] < runtime.job.size:
            runtime.register(process_set, ranks, set_id)
        else:
            expire(process_set)
            runtime.dormant[set_id] = process_set
        runtime.restored[tuple(ranks)] = set_id
    if must_match and by_ranks:
        raise unknown_to_running_job(list(next(iter(by_ranks))))
