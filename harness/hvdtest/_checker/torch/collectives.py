"""The collectives of torch's process groups."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

import torch.distributed as dist

from hvdtest._checker.recording import frames
from hvdtest._checker.recording.board import Entry
from hvdtest._checker.recording.communicator import Communicator
from hvdtest._checker.recording.gate import Gate
from hvdtest._checker.recording.recorder import Recorder
from hvdtest._checker.torch import arguments, internals
from hvdtest._checker.torch.flights import Flight, Flights
from hvdtest._checker.torch.gloo import BlockingCollectives
from hvdtest._checker.torch.groups import Group, Groups, Method, entry_point
from hvdtest._shared import calls as c

__tracebackhide__ = True

_UNLOCKED = contextlib.nullcontext()


class Collectives:
    def __init__(self, recorder: Recorder, groups: Groups, flights: Flights) -> None:
        self._recorder, self._groups, self._flights = recorder, groups, flights
        self._gate = Gate(recorder)
        self.on_gloo = BlockingCollectives(recorder, self._gate)

    def wrap(self, name: str, method: Method) -> Method:
        def checked(pg: Any, /, *args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe().f_back
            if (group := self._groups.checked(pg, caller)) is None:
                return method(pg, *args, **kwargs)
            # Then it is in another thread, and the order of the two is not known.
            if group.is_in_call or group.is_monitoring:
                self._recorder.waive(group.host, c.COLLECTIVE)
                return method(pg, *args, **kwargs)
            group.is_in_call = True
            try:
                return self._run(group, name, method, caller, [pg, *args], kwargs)
            finally:
                group.is_in_call = False

        return checked

    def _run(
        self,
        group: Group,
        name: str,
        method: Method,
        caller: FrameType | None,
        args: list[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        recorder, pg = self._recorder, args[0]
        options = kwargs.get("opts", args[-1])
        tensor = arguments.first_tensor(args)
        is_on_host = tensor.is_cpu if tensor is not None else _is_host_barrier(group, options)
        comm = group.host if is_on_host else group.devices
        is_counted = is_on_host and group.is_gloo
        function, user = entry_point(caller)
        try:
            terms = arguments.COLLECTIVES[name](comm, *args[1:], **kwargs)
            _check_own_part(terms, comm.rank)
        except Exception:
            terms = None
        # Ranks that have joined make in Python the calls that the others make in C++.
        is_unpaired = type(pg) is dist.ProcessGroup and _is_joining(user)
        if terms is None or (is_unpaired and not is_counted):
            if not is_counted:
                recorder.waive(comm, c.COLLECTIVE)
            return method(*args, **kwargs)
        is_async = getattr(options, "asyncOp", True)
        is_timed = name == "barrier" and _has_timeout(options, kwargs)
        if recorder.reach:
            recorder.step(None, blocks=not is_async, takes_turn=is_async)
        self._flights.note_use(args)
        if is_on_host and not (is_async or is_timed):
            if is_counted:
                begin = functools.partial(self._gate.run, comm, method, args, kwargs)
                is_plain = function is not None and not name.endswith("coalesced")
                work = self.on_gloo.run(
                    group, pg, terms, function or name, user, begin, may_be_made_up=is_plain
                )
            else:
                self._gate.enter(comm, comm.count, terms, function or name, user, None)
                work = self._gate.run(comm, method, args, kwargs)
            if name == "barrier":
                self._flights.complete(self._flights.collectives(comm))
            return work
        self._flights.has_unseen_writes = True
        # C++ may keep a work that torch's own code hands it, or be the caller of a Python group.
        is_followed = is_async and is_on_host and not is_timed and frames.owner(user) is frames.USER
        is_followed = is_followed and (bool(function) or type(pg) is dist.ProcessGroup)
        is_followed = is_followed and not internals.graphs_may_wait()
        flight = None
        while True:
            made_up, number = group.made_up, group.count() if is_counted else comm.count
            call, entry = self._gate.start(comm, number, terms, function or name, user, None)
            with group.counting if group.is_gloo else _UNLOCKED:
                if group.made_up != made_up:  # That call has taken this position.
                    continue
                if is_followed:
                    flight = self._prepare(group, call, entry, terms, args)
                work = self._gate.run(comm, method, args, kwargs)
            break
        if is_timed and is_on_host:
            self._after_timed_barrier(comm, work, is_async=is_async)
        return work if flight is None else flight.begin(work, is_programs=True)

    def _prepare(
        self, group: Group, call: c.Call, entry: Entry | None, terms: c.Terms, args: list[Any]
    ) -> Flight:
        flight = Flight(self._recorder, self._flights, group.host, call, is_on_gloo=group.is_gloo)
        flight.entry = entry
        if terms.operation == "barrier":
            flight.earlier = self._flights.collectives(group.host)
        elif group.is_gloo and (terms.sent or terms.received):
            flight.protect(terms.source, args, _is_written_unnoticed(terms, args))
        return flight

    def _after_timed_barrier(self, comm: Communicator, work: Any, *, is_async: bool) -> None:
        """Nothing follows it, since it may be meant to time out."""
        if earlier := self._flights.collectives(comm):
            if not is_async and work is not None:
                work.wait()
            self._flights.complete(earlier)


def _check_own_part(terms: c.Terms, rank: int) -> None:
    """Raise if the backend will, before it communicates."""
    if terms.sent == terms.received or not (terms.sent and terms.received):
        return
    if not terms.operation.startswith("alltoall"):
        parts = (terms.sent, terms.received)
        if len({(kind, n if isinstance(n, int) else n[rank]) for kind, n in parts}) > 1:
            raise ValueError(terms)


def _is_joining(user: FrameType | None) -> bool:
    return user is not None and user.f_globals.get("__name__") in (
        "torch.nn.parallel.distributed",
        "torch.distributed.algorithms.join",
    )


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
