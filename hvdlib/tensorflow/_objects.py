"""Collectives on Python objects. They run at once, even in a v1 graph, so `session` is unused."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hvdlib import _objects
from hvdlib._errors import HorovodInternalError
from hvdlib._process_set import ProcessSet, global_process_set
from hvdlib.tensorflow._eager import in_job, translated


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """The object of `root_rank`. What the other ranks pass is ignored."""
    with _as_tensorflows_errors():
        return _objects.broadcast_object(obj, root_rank, name, process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    return lambda obj: broadcast_object(obj, root_rank, session, name, process_set)


def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Every member's object, in rank order."""
    with _as_tensorflows_errors():
        return _objects.allgather_object(obj, name, process_set)


@contextmanager
def _as_tensorflows_errors() -> Iterator[None]:
    began_in_job = in_job()
    try:
        yield
    except (HorovodInternalError, ValueError) as error:
        raise translated(error, began_in_job) from error
