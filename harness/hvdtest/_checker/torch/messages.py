"""The sends and receives of torch's process groups."""

from __future__ import annotations

import sys
from typing import Any

import torch.distributed as dist

from hvdtest._checker.recording import frames, places
from hvdtest._checker.recording.board import fingerprint
from hvdtest._checker.recording.recorder import Recorder
from hvdtest._checker.recording.waits import VERDICTS, always
from hvdtest._checker.torch import arguments
from hvdtest._checker.torch.flights import Flight, Flights
from hvdtest._checker.torch.groups import Group, Groups, Method, entry_point
from hvdtest._checker.torch.native_wait import wait_for_peer
from hvdtest._checker.torch.work import DoneWork
from hvdtest._errors import InjectedFaultError
from hvdtest._shared import calls as c

__tracebackhide__ = True

NAMES = ("send", "recv", "recv_anysource")
_BLOCKING = ("send", "recv", "send_object_list", "recv_object_list")
# Messages are counted for each of so many classes of peer and tag.
_CHANNELS = 1021


class Messages:
    def __init__(self, recorder: Recorder, groups: Groups, flights: Flights) -> None:
        self._recorder, self._groups, self._flights = recorder, groups, flights
        self._done = DoneWork()

    def wrap(self, name: str, method: Method) -> Method:
        kind = c.SEND if name == "send" else c.RECEIVE
        recorder, method = self._recorder, self._groups.uncounted(method)

        def checked(pg: Any, /, *args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe().f_back
            if (group := self._groups.checked(pg, caller)) is None:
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
            function, user = entry_point(caller)
            is_unbuffered = kind == c.SEND and recorder.is_strict and not group.is_gloo
            sent, received = (data, None) if kind == c.SEND else (None, data)
            call = c.make_call(
                (
                    *(kind, group.host.id, next(recorder.numbers), function or name),
                    *(places.sites(user), recorder.origin, peer, int(tag), sent, received),
                    *("", c.UNBUFFERED if is_unbuffered else None, False, False),
                )
            )
            self._announce(group, call, listed := [pg, *args])
            if function in _BLOCKING and peers:
                return self._run(group, call, method, listed)
            is_programs = frames.owner(user) is frames.USER and function not in _BLOCKING
            return self._start(group, call, is_programs, method, listed)

        return checked

    def _announce(self, group: Group, call: c.Call, args: list[Any]) -> None:
        recorder, comm, is_send = self._recorder, group.host, call.kind == c.SEND
        if recorder.reach:
            recorder.step(None, blocks=False, takes_turn=is_send)
        if call.peer == c.ANY:
            comm.receives[call.number] = call
        else:
            wildcards = list(comm.receives.values()) if comm.receives and not is_send else ()
            if wildcards and any(each.tag == call.tag for each in wildcards):
                recorder.waive(comm, c.SEND)  # The wildcard may take this one's message.
            recorder.log(call)
            self._compare(group, call)
        if not is_send:
            self._flights.note_use(args)

    def _run(self, group: Group, call: c.Call, method: Method, args: list[Any]) -> Any:
        """For a blocking function with a known peer, which needs no flight."""
        recorder = self._recorder
        try:
            if not isinstance(work := method(*args), dist.Work):
                return work
            if recorder.reach:
                recorder.reach(c.LIBRARY_WAIT)
            wait_for_peer(recorder, call, call.name, call.sites, work.wait)
        except Exception as error:
            if not isinstance(error, (*VERDICTS, InjectedFaultError)):
                recorder.waive(group.host, c.SEND)
            self._flights.has_unseen_writes = True
            raise
        return self._done

    def _start(
        self, group: Group, call: c.Call, is_programs: bool, method: Method, args: list[Any]
    ) -> Any:
        recorder, comm, is_send = self._recorder, group.host, call.kind == c.SEND
        flight = Flight(recorder, self._flights, comm, call, is_on_gloo=group.is_gloo)
        if is_programs:
            flight.protect(args[1][0] if is_send else None, args, not is_send)
        try:
            work = method(*args)
        except Exception:
            comm.receives.pop(call.number, None)
            recorder.waive(comm, c.SEND)
            raise
        return flight.begin(work, is_programs=is_programs)

    def _compare(self, group: Group, call: c.Call) -> None:
        """Gloo aborts the process if a message is too long, so the later end looks at the other."""
        if (board := self._recorder.board) is None:
            return
        comm = group.host
        ends = (comm.rank, call.peer) if call.kind == c.SEND else (call.peer, comm.rank)
        stream = hash((comm.id, ends, call.tag, call.origin.test))
        group.messages[key := (call.kind, stream % _CHANNELS)] += 1
        kind, size = call.sent or call.received or (None, 0)
        pick = comm.pick_one[call.peer]
        entry = board.post(stream, group.messages[key], hash((fingerprint(kind), size)), pick)
        if self._recorder.holds and entry.is_disputed():
            waits = self._recorder.waits
            with waits.waiting(call.name, call.sites, (call,), is_held=True) as waiting:
                waits.poll(waiting, bool, None, asks=always)
