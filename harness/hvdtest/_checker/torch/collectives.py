"""The collectives of torch's process groups."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

import torch.distributed as dist

from hvdtest._checker.recording.board import Entry
from hvdtest._checker.recording.communicator import Communicator
from hvdtest._checker.recording.gate import Gate
from hvdtest._checker.recording.places import locate
from hvdtest._checker.recording.recorder import Recorder
from hvdtest._checker.torch import arguments, internals
from hvdtest._checker.torch.callers import read_caller
from hvdtest._checker.torch.flights import CollectiveFlight, Flights
from hvdtest._checker.torch.gloo import BlockingCollectives
from hvdtest._checker.torch.groups import Group, Groups, Method
from hvdtest._shared import calls as c

__tracebackhide__ = True


class Collectives:
    def __init__(self, recorder: Recorder, groups: Groups, flights: Flights) -> None:
        self._recorder, self._groups, self._flights = recorder, groups, flights
        self._gate = Gate(recorder, lambda place: read_caller(place).function)
        self.on_gloo = BlockingCollectives(recorder, self._gate)

    def wrap(self, name: str, method: Method) -> Method:
        recorder, groups = self._recorder, self._groups.known

        def checked(*args: Any, **kwargs: Any) -> Any:
            group = groups.get(id(args[0]))
            if group is None or not recorder.sees(caller := sys._getframe().f_back):
                return method(*args, **kwargs)
            # Then it is in another thread, and the order of the two is not known.
            if group.is_in_call or group.is_monitoring:
                recorder.waive(group.host, c.COLLECTIVE)
                return method(*args, **kwargs)
            group.is_in_call = True
            try:
                return self._run(group, name, method, caller, args, kwargs)
            finally:
                group.is_in_call = False

        return checked

    def _run(
        self,
        group: Group,
        name: str,
        method: Method,
        caller: FrameType | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        recorder, flights = self._recorder, self._flights
        options = kwargs.get("opts", args[-1])
        tensor = arguments.first_tensor(args)
        is_on_host = tensor.is_cpu if tensor is not None else _is_host_barrier(group, options)
        comm = group.host if is_on_host else group.devices
        try:
            terms = arguments.COLLECTIVES[name](comm, *args[1:], **kwargs)
            if terms.sent != terms.received:
                _check_own_part(terms, comm.rank)
        except Exception:
            terms = None
        if terms is None or not (comm.is_gloo or _can_be_paired(args[0], caller)):
            if not comm.is_gloo:
                recorder.waive(comm, c.COLLECTIVE)
            return method(*args, **kwargs)
        is_async = getattr(options, "asyncOp", True)
        if recorder.reach:
            recorder.step(None, blocks=not is_async, takes_turn=is_async)
        if flights.guarded:
            flights.note_use(args[1:2])
        if name == "barrier" and is_on_host and _has_timeout(options, kwargs):
            work = self._start(group, comm, terms, name, caller, method, args, kwargs, False)
            self._after_timed_barrier(comm, work, is_async=is_async)
            return work
        if is_async or not is_on_host:
            is_followed = is_async and is_on_host
            return self._start(group, comm, terms, name, caller, method, args, kwargs, is_followed)
        if comm.is_gloo:
            work = self.on_gloo.run(group, terms, name, caller, method, args, kwargs)
        else:
            self._gate.enter(comm, comm.count, terms, name, caller, None)
            work = self._gate.run(comm, method, args, kwargs)
        if name == "barrier":
            flights.complete(flights.collectives(comm))
        return work

    def _start(
        self,
        group: Group,
        comm: Communicator,
        terms: c.Terms,
        name: str,
        caller: FrameType | None,
        method: Method,
        args: Any,
        kwargs: dict[str, Any],
        may_be_followed: bool,
    ) -> Any:
        """For a call that does not wait for its peers."""
        self._flights.has_unseen_writes = True
        place, flight = locate(caller), None
        function, is_users, _ = read_caller(place)
        # C++ may keep a work that torch's own code hands it, or be the caller of a Python group.
        is_followed = may_be_followed and is_users and not internals.graphs_may_wait()
        is_followed = is_followed and (function is not None or type(args[0]) is dist.ProcessGroup)
        while True:
            made_up, number = group.made_up, group.count() if comm.is_gloo else comm.count
            call, entry = self._gate.start(comm, number, terms, function or name, place, None)
            with group.starting:
                if group.made_up != made_up:  # That call has taken this position.
                    continue
                if is_followed:
                    flight = self._prepare(comm, call, entry, terms, args := list(args))
                work = self._gate.run(comm, method, args, kwargs)
            break
        return work if flight is None else flight.begin(work, is_programs=True)

    def _prepare(
        self, comm: Communicator, call: c.Call, entry: Entry | None, terms: c.Terms, args: list[Any]
    ) -> CollectiveFlight:
        flight = CollectiveFlight(self._recorder, self._flights, comm, call)
        flight.entry = entry
        if terms.operation == "barrier":
            flight.earlier = self._flights.collectives(comm)
        elif comm.is_gloo and (terms.sent or terms.received):
            if terms.source is not None:
                flight.guard(terms.source)
            flight.protect_outputs(args, is_unnoticed=_is_written_unnoticed(terms, args))
        return flight

    def _after_timed_barrier(self, comm: Communicator, work: Any, *, is_async: bool) -> None:
        """Nothing follows it, since it may be meant to time out."""
        if earlier := self._flights.collectives(comm):
            if not is_async and work is not None:
                work.wait()
            self._flights.complete(earlier)


def _check_own_part(terms: c.Terms, rank: int) -> None:
    """Raise if the backend will, before it communicates."""
    if terms.sent and terms.received and not terms.operation.startswith("alltoall"):
        parts = (terms.sent, terms.received)
        if len({(kind, n if isinstance(n, int) else n[rank]) for kind, n in parts}) > 1:
            raise ValueError(terms)


def _can_be_paired(pg: Any, caller: FrameType | None) -> bool:
    """A group in Python sees the calls of C++ code too."""
    return type(pg) is not dist.ProcessGroup or not read_caller(locate(caller)).is_joining


def _is_host_barrier(group: Group, options: Any) -> bool:
    device = getattr(options, "device", None)
    return group.is_gloo if device is None else bool(device.type == "cpu")


def _has_timeout(options: Any, kwargs: Mapping[str, Any]) -> bool:
    timeout = kwargs.get("timeout") or getattr(options, "timeout", None)
    return timeout is not None and timeout.total_seconds() > 0


def _is_written_unnoticed(terms: c.Terms, args: list[Any]) -> bool:
    """In other cases Gloo finishes with torch's own operations, which count as changes."""
    return (
        terms.operation in ("allreduce", "broadcast")
        and terms.op in (None, "SUM", "PRODUCT", "MIN", "MAX")
        and len(args[1]) == 1
        and "Coalesced" not in type(args[-1]).__name__
    )
