"""torch.distributed as one of the recorder's libraries.

The methods of process groups are intercepted, below torch's functions and above any backend. C++
code, as in DDP and the functional collectives, calls a C++ backend unseen. Gloo counts those calls
too, so its count gives a collective's position.
"""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch.distributed as dist

from hvdtest._checker.recording import frames
from hvdtest._checker.recording.board import fingerprint
from hvdtest._checker.recording.communicator import Communicator
from hvdtest._checker.recording.operations import Operation, Operations
from hvdtest._checker.recording.recorder import Recorder
from hvdtest._checker.torch import arguments, counterparts, internals
from hvdtest._checker.torch.flights import Flight
from hvdtest._shared import calls as c

__tracebackhide__ = True

LIBRARY = "torch"
_C10D = sys.modules[internals.MODULE].__file__
# Frames between a function of torch.distributed and its caller.
_DECORATORS = ("torch.distributed.c10d_logger", "typing_extensions", "warnings")
# With a timeout as short as this, a test may be about the timeout.
_SHORT_TIMEOUT = 5.0
# Messages are counted for each of so many classes of peer and tag.
_CHANNELS = 1021

Method = Callable[..., Any]


@dataclass(eq=False)
class _Group:
    """Calls on other devices than the host return before they run, so they are never held."""

    host: Communicator
    devices: Communicator
    reference: Callable[[], Any]
    is_gloo: bool
    is_in_call: bool = False
    is_monitoring: bool = False
    uncounted: int = 0  # What Gloo has counted beside the collectives since the last restart.
    # Held around each call of Gloo, which only starts it, so that the count can be attributed.
    counting: threading.RLock = field(default_factory=threading.RLock)
    messages: Counter[tuple[str, int]] = field(default_factory=Counter)

    def count(self, pg: Any) -> int:
        """Of the collectives that Gloo has begun."""
        with self.counting:
            return internals.count_calls(pg) - self.uncounted


class Adapter:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._operations = Operations(recorder, self._abandon)
        self._groups: dict[int, _Group] = {}  # By the identity of torch's object.
        self._default: _Group | None = None
        self._patched: set[type] = set()
        self._made: Counter[object] = Counter()
        self._epoch = 0
        self._unfinished: dict[int, list[Any]] = {}  # By communicator.
        recorder.libraries[LIBRARY] = self

    # Groups.

    def create(self, given: Mapping[str, Any], create: Callable[[], Any]) -> Any:
        recorder, listed = self._recorder, given["global_ranks_in_group"]
        members, backend = tuple(listed or range(given["group_size"])), str(given["backend"])
        if not listed:
            self._default = None
            is_known = (given["group_rank"], len(members)) == (recorder.rank, recorder.size)
        else:
            is_known = self._default is not None and recorder.rank in members
        if not is_known or "fake" in backend:
            return create()
        sites, name = frames.sites(sys._getframe().f_back), str(given["group_name"])
        times_out = (
            0 < (given.get("timeout") or dist.default_pg_timeout).total_seconds() <= _SHORT_TIMEOUT
        )
        if self._default and recorder.is_on and not times_out and "gloo" in backend:
            terms = c.Terms(f"new_group {name}")
            recorder.await_members(self._default.host, members, 0, terms, "new_group", None)
        made = create()
        self._made[name, members] += 1
        identity = hash((fingerprint(name), members, self._made[name, members], self._epoch))
        declared = functools.partial(
            c.Declared,
            name="new_group" if listed else "the default group",
            members=members,
            library=LIBRARY,
            sites=sites if listed else (),
            times_out=times_out,
        )
        self._adopt(made[0], declared(identity), declared(identity + 1), is_default=not listed)
        return made

    def _adopt(self, pg: Any, host: c.Declared, devices: c.Declared, *, is_default: bool) -> None:
        if not isinstance(pg, dist.ProcessGroup):
            return
        self._patch(type(pg))
        is_gloo = type(pg) is dist.ProcessGroup and internals.is_gloo(pg)
        declare = self._recorder.declare
        group = _Group(declare(host), declare(devices), weakref.ref(pg), is_gloo)
        self._groups[id(pg)] = group
        self._default = group if is_default else self._default
        weakref.finalize(pg, self._remove, id(pg)).atexit = False

    def _remove(self, key: int) -> None:
        if (group := self._groups.pop(key, None)) is not None:
            for comm in (group.host, group.devices):
                self._recorder.forget(comm)
                self._unfinished.pop(comm.id, None)

    def _patch(self, kind: type) -> None:
        if kind in self._patched:
            return
        self._patched.add(kind)
        wrappers: dict[str, Callable[[str, Method], Method]] = {}
        wrappers |= dict.fromkeys(arguments.COLLECTIVES, self._collective)
        wrappers |= dict.fromkeys(("send", "recv", "recv_anysource"), self._message)
        wrappers |= dict.fromkeys(("shutdown", "abort", "set_timeout"), self._unsettler)
        wrappers["monitored_barrier"] = self._monitor
        for name, wrap in wrappers.items():
            if (method := getattr(kind, name, None)) and not hasattr(method, "is_checked"):
                inner = self._uncounted(method) if wrap == self._message else method
                wrapper: Any = functools.wraps(method)(wrap(name, inner))
                wrapper.is_checked = True
                internals.never_compiled(wrapper)
                setattr(kind, name, wrapper)

    def _uncounted(self, method: Method) -> Method:
        """Some versions of Gloo count messages too, which differ from rank to rank."""

        def run(pg: Any, /, *args: Any, **kwargs: Any) -> Any:
            if (group := self._groups.get(id(pg))) is None or not group.is_gloo:
                return method(pg, *args, **kwargs)
            with group.counting:
                before = internals.count_calls(pg)
                try:
                    return method(pg, *args, **kwargs)
                finally:
                    group.uncounted += internals.count_calls(pg) - before

        return run

    def _monitor(self, name: str, method: Method) -> Method:
        """It sends messages and waits for them, which is too long to hold the lock."""

        def checked(pg: Any, /, *args: Any, **kwargs: Any) -> Any:
            if (group := self._groups.get(id(pg))) is None or not group.is_gloo:
                return method(pg, *args, **kwargs)
            with group.counting:
                collectives, group.is_monitoring = group.count(pg), True
            try:
                return method(pg, *args, **kwargs)
            finally:
                with group.counting:
                    group.uncounted = internals.count_calls(pg) - collectives
                    group.is_monitoring = False

        return checked

    def _unsettler(self, name: str, method: Method) -> Method:
        """After these, the group's calls end in ways that the checker cannot foresee."""

        def checked(pg: Any, /, *args: Any, **kwargs: Any) -> Any:
            if name != "shutdown" and (group := self._groups.get(id(pg))):
                for kind in (c.COLLECTIVE, c.SEND):
                    self._recorder.waive(group.host, kind, for_good=True)
                self._recorder.flush()
            self._remove(id(pg))
            return method(pg, *args, **kwargs)

        return checked

    def _checked(self, pg: Any, caller: FrameType | None) -> _Group | None:
        if not self._recorder.is_on or frames.owner(caller) is frames.OWN:
            return None
        return self._groups.get(id(pg))

    # Collectives.

    def _collective(self, name: str, method: Method) -> Method:
        def checked(pg: Any, /, *args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe().f_back
            if (group := self._checked(pg, caller)) is None:
                return method(pg, *args, **kwargs)
            if (
                group.is_in_call or group.is_monitoring
            ):  # In another thread, so their order is not known.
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
        group: _Group,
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
        function, user = _entry_point(caller)
        try:
            terms = arguments.COLLECTIVES[name](comm, *args[1:], **kwargs)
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
        number = group.count(pg) if is_counted else comm.count
        if is_on_host and not (is_async or is_timed):
            recorder.enter(comm, number, terms, function or name, user, None)
            return self._call(group, comm, method, args, kwargs)
        call, entry = recorder.start(comm, number, terms, function or name, user, None)
        # C++ may keep a work that torch's own code hands it, or be the caller of a Python group.
        is_followed = is_async and is_on_host and not is_timed and frames.owner(user) is frames.USER
        flight = None
        if is_followed and (function or type(pg) is dist.ProcessGroup):
            flight = Flight(recorder, self._operations, comm, call)
            flight.entry = entry
            self._prepare(flight, group, terms, args)
        work = self._call(group, comm, method, args, kwargs)
        return work if flight is None or work is None else flight.begin(work, is_programs=True)

    def _call(
        self, group: _Group, comm: Communicator, method: Method, args: list[Any], kwargs: Any
    ) -> Any:
        if not group.is_gloo:
            return self._recorder.run(comm, method, args, kwargs)
        with group.counting:
            return self._recorder.run(comm, method, args, kwargs)

    def _prepare(self, flight: Flight, group: _Group, terms: c.Terms, args: list[Any]) -> None:
        if terms.source is not None:
            flight.guard(terms.source)
        if terms.sent is None and terms.received is None:
            return
        if self._recorder.completes_late():
            args[1] = flight.stand_ins(args[1])
        elif group.is_gloo and _is_written_unnoticed(terms, args):
            flight.watch(args[1][0])

    # Messages.

    def _message(self, name: str, method: Method) -> Method:
        kind = c.SEND if name == "send" else c.RECEIVE
        recorder = self._recorder

        def checked(pg: Any, /, *args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe().f_back
            if (group := self._checked(pg, caller)) is None:
                return method(pg, *args, **kwargs)
            try:
                (tensor,), *peers, tag = args
                peer, data = int(peers[0]) if peers else c.ANY, arguments.data(tensor)
                is_known = not kwargs and tag >= 0 and (not peers or 0 <= peer < group.host.size)
            except (TypeError, ValueError):
                is_known = False
            if not is_known or not tensor.is_cpu:  # NCCL has no tags, and launches in batches.
                if not is_known:
                    recorder.waive(group.host, c.SEND)
                return method(pg, *args, **kwargs)
            function, user = _entry_point(caller)
            is_unbuffered = kind == c.SEND and recorder.is_strict and not group.is_gloo
            call = c.Call(
                kind,
                group.host.id,
                next(recorder.numbers),
                function or name,
                frames.sites(user),
                recorder.origin,
                peer,
                int(tag),
                data if kind == c.SEND else None,
                None if kind == c.SEND else data,
                op=c.UNBUFFERED if is_unbuffered else None,
            )
            is_programs = frames.owner(user) is frames.USER and function not in _BLOCKING
            return self._post(group, call, is_programs, method, [pg, *args])

        return checked

    def _post(
        self, group: _Group, call: c.Call, is_programs: bool, method: Method, args: list[Any]
    ) -> Any:
        recorder, comm, is_send = self._recorder, group.host, call.kind == c.SEND
        if recorder.reach:
            recorder.step(None, blocks=False, takes_turn=is_send)
        if call.peer == c.ANY:
            comm.receives[call.number] = call
        else:
            if not is_send and any(each.tag == call.tag for each in list(comm.receives.values())):
                recorder.waive(comm, c.SEND)  # The wildcard may take this one's message.
            recorder.log(call)
            self._compare(group, call)
        flight = Flight(recorder, self._operations, comm, call)
        if is_programs and is_send:
            flight.guard(args[1][0])
        elif is_programs and recorder.completes_late():
            args[1] = flight.stand_ins(args[1])
        elif is_programs and group.is_gloo:
            flight.watch(args[1][0])
        try:
            work = method(*args)
        except Exception:
            comm.receives.pop(call.number, None)
            recorder.waive(comm, c.SEND)
            raise
        return None if work is None else flight.begin(work, is_programs=is_programs)

    def _compare(self, group: _Group, call: c.Call) -> None:
        """Gloo aborts the process if a message is too long, so the later end looks at the other."""
        if (board := self._recorder.board) is None:
            return
        comm = group.host
        ends = (comm.rank, call.peer) if call.kind == c.SEND else (call.peer, comm.rank)
        stream = hash((comm.id, ends, call.tag, call.origin.test))
        group.messages[key := (call.kind, stream % _CHANNELS)] += 1
        size = (call.sent or call.received or (None, 0))[1]
        pick = comm.pick_one[call.peer]
        entry = board.post(stream, group.messages[key], hash(size), pick)
        if self._recorder.holds and entry.is_disputed():
            self._recorder.hold(comm, call, bool, None, is_urgent=True)

    # As a library of the recorder.

    def refresh(self) -> None:
        """Receives are logged when they are posted, or when their source is known."""

    def counts(self) -> dict[int, int]:
        groups = ((group, group.reference()) for group in list(self._groups.values()))
        counts = {}
        for group, pg in groups:
            # The listener must never wait for the test.
            if group.is_gloo and pg is not None and group.counting.acquire(blocking=False):
                counts |= {} if group.is_monitoring else {group.host.id: group.count(pg)}
                group.counting.release()
        return counts

    def end_test(self) -> bool:
        for group in list(self._groups.values()):
            group.messages.clear()
        return self._operations.end_test()

    def restart(self, command: c.Restart) -> None:
        """Ranks may have made different groups in a test that failed."""
        self._made.clear()
        self._epoch = command.epoch
        for group in list(self._groups.values()):
            pg = group.reference()
            if group.is_gloo and pg is not None and group.host.id in command.comms:
                group.uncounted = internals.count_calls(pg)

    def _abandon(self, operation: Operation) -> None:
        self._recorder.log(c.Abandoned(operation.call, self._recorder.origin.test))
        if not operation.handle.is_completed():
            self._keep(operation.comm.id, operation.handle)

    def _keep(self, comm: int, work: Any) -> None:
        if comm in self._recorder.communicators:
            self._unfinished.setdefault(comm, []).append(work)

    def make_counterpart(self, call: c.Call, caller: int) -> None:
        for group in list(self._groups.values()):
            if group.host.id == call.comm and (pg := group.reference()) is not None:
                self._keep(call.comm, counterparts.start(pg, group.host, call, caller))


_BLOCKING = ("send", "recv", "send_object_list", "recv_object_list")


def _entry_point(frame: FrameType | None) -> tuple[str | None, FrameType | None]:
    """The outermost function of torch.distributed that `frame` is in, and its caller."""
    name = None
    while frame is not None:
        if frame.f_code.co_filename == _C10D:
            name = frame.f_code.co_name
        elif frame.f_globals.get("__name__") not in _DECORATORS:
            break
        frame = frame.f_back
    return name, frame


def _is_joining(user: FrameType | None) -> bool:
    return user is not None and user.f_globals.get("__name__") in (
        "torch.nn.parallel.distributed",
        "torch.distributed.algorithms.join",
    )


def _is_host_barrier(group: _Group, options: Any) -> bool:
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
