"""The sends and receives of torch's process groups."""

from __future__ import annotations

import sys
from typing import Any

from hvdtest._checker.recording import frames
from hvdtest._checker.recording.board import fingerprint
from hvdtest._checker.recording.gate import Gate
from hvdtest._checker.recording.recorder import Recorder
from hvdtest._checker.torch import arguments
from hvdtest._checker.torch.flights import Flight, Flights
from hvdtest._checker.torch.groups import Group, Groups, Method, entry_point
from hvdtest._shared import calls as c

__tracebackhide__ = True

NAMES = ("send", "recv", "recv_anysource")
_BLOCKING = ("send", "recv", "send_object_list", "recv_object_list")
# Messages are counted for each of so many classes of peer and tag.
_CHANNELS = 1021


class Messages:
    def __init__(self, recorder: Recorder, groups: Groups, flights: Flights) -> None:
        self._recorder, self._groups, self._flights = recorder, groups, flights
        self._gate = Gate(recorder)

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
        self, group: Group, call: c.Call, is_programs: bool, method: Method, args: list[Any]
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
        flight = Flight(recorder, self._flights, comm, call, is_on_gloo=group.is_gloo)
        if not is_send:
            self._flights.note_use(args)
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
            self._gate.hold(comm, call, bool, None, is_urgent=True)
