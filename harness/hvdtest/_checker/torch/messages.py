"""The sends and receives of torch's process groups."""

from __future__ import annotations

import functools
import sys
from typing import Any

from torch import Tensor
from torch.distributed import Work

from hvdtest._checker.recording.board import fingerprint
from hvdtest._checker.recording.communicator import Communicator
from hvdtest._checker.recording.places import Place, locate
from hvdtest._checker.recording.recorder import Recorder
from hvdtest._checker.recording.waits import VERDICTS, always
from hvdtest._checker.torch import arguments
from hvdtest._checker.torch.callers import read_caller
from hvdtest._checker.torch.flights import Flights, MessageFlight
from hvdtest._checker.torch.groups import Group, Groups, Method
from hvdtest._checker.torch.native_wait import await_verdict, wait_for_peer
from hvdtest._checker.torch.work import DoneWork
from hvdtest._errors import InjectedFaultError
from hvdtest._shared import calls as c

__tracebackhide__ = True

NAMES = ("send", "recv", "recv_anysource")
_BLOCKING = ("send", "recv", "send_object_list", "recv_object_list")
# Messages are counted for each of so many classes of peer and tag.
_CHANNELS = 1021


class Route:
    """What is the same each time that one line sends, or receives, data of one shape."""

    def __init__(
        self,
        name: str,
        comm: Communicator,
        place: Place,
        peer: int | None,
        data: c.Data | None,
        is_strict: bool,
    ) -> None:
        caller, is_send = read_caller(place), name == "send"
        self.kind = c.SEND if is_send else c.RECEIVE
        self.name, self.sites = caller.function or name, place.sites
        if peer is not None and not 0 <= peer < comm.size:
            raise ValueError(peer)
        self.peer = c.ANY if peer is None else peer
        op = c.UNBUFFERED if is_send and is_strict and not comm.is_gloo else None
        self.content = (*((data, None) if is_send else (None, data)), "", op, False, False)
        self.blocks = caller.function in _BLOCKING and peer is not None
        self.is_programs = caller.is_users and caller.function not in _BLOCKING
        ends = (comm.rank, self.peer) if is_send else (self.peer, comm.rank)
        self.stream = hash((comm.id, ends))
        kind, size = data or (None, 0)
        self.signature = hash((fingerprint(kind), size))


_route = functools.lru_cache(1024)(Route)


class Messages:
    def __init__(self, recorder: Recorder, groups: Groups, flights: Flights) -> None:
        self._recorder, self._groups, self._flights = recorder, groups, flights
        self._done = DoneWork()

    def wrap(self, name: str, method: Method) -> Method:
        recorder, groups = self._recorder, self._groups.known

        def checked(*args: Any, **kwargs: Any) -> Any:
            if (group := groups.get(id(args[0]))) is None:
                return method(*args, **kwargs)
            if not recorder.sees(caller := sys._getframe().f_back):
                return group.call_uncounted(method, args, kwargs)
            try:
                (tensor,), tag = args[1], args[-1]
                data, place = arguments.data(tensor), locate(caller)
                peer = int(args[2]) if len(args) > 3 else None
                route = _route(name, group.host, place, peer, data, recorder.is_strict)
                is_known = not kwargs and tag >= 0
            except (TypeError, ValueError, IndexError):
                is_known = False
            if not (is_known and tensor.is_cpu):  # NCCL has no tags, and launches in batches.
                if not is_known:
                    recorder.waive(group.host, c.SEND)
                return group.call_uncounted(method, args, kwargs)
            call = self._announce(group, route, int(tag), tensor)
            try:
                if not route.blocks:
                    return self._start(group, route, call, method, list(args))
                if not isinstance(work := self._post(group, call, method, args), Work):
                    return work
                if recorder.reach:
                    recorder.reach(c.LIBRARY_WAIT)
                wait_for_peer(recorder, call, route.name, route.sites, work.wait)
            except Exception as error:
                self._note_error(group.host, call, error)
                raise
            return self._done

        return checked

    def _announce(self, group: Group, route: Route, tag: int, tensor: Tensor) -> c.Call:
        recorder, comm, kind, peer = self._recorder, group.host, route.kind, route.peer
        origin, number = recorder.origin, next(recorder.numbers)
        where = (kind, comm.id, number, route.name, route.sites, origin, peer, tag)
        call = c.make_call(where + route.content)
        if recorder.reach:
            recorder.step(None, blocks=False, takes_turn=kind == c.SEND)
        if peer == c.ANY:
            comm.receives[number] = call
        else:
            if comm.receives and kind == c.RECEIVE:
                self._waive_if_contested(comm, tag)
            recorder.log(call)
            # Gloo aborts the process if a message is too long, so the later end looks first.
            if (board := recorder.board) is not None:
                stream = hash((route.stream, tag, origin.test))
                channel = (kind, stream % _CHANNELS)
                group.messages[channel] = position = group.messages.get(channel, 0) + 1
                if board.differs(stream, position, route.signature, comm.members[peer]):
                    self._hold(call)
        if self._flights.guarded and kind == c.RECEIVE:
            self._flights.note_use(tensor)
        return call

    def _start(
        self, group: Group, route: Route, call: c.Call, method: Method, args: list[Any]
    ) -> Any:
        flight = MessageFlight(self._recorder, self._flights, group.host, call)
        if route.is_programs:
            flight.protect(args)
        return flight.begin(self._post(group, call, method, args), is_programs=route.is_programs)

    def _post(self, group: Group, call: c.Call, method: Method, args: Any) -> Any:
        """Gloo fails here, and not in the wait, if the peer has already disconnected."""
        try:
            return group.call_uncounted(method, args, {})
        except RuntimeError as error:
            with self._recorder.waits.waiting(call.name, call.sites, (call,)) as waiting:
                await_verdict(self._recorder, waiting, error)
            raise

    def _waive_if_contested(self, comm: Communicator, tag: int) -> None:
        """A wildcard receive may take this one's message."""
        if any(each.tag == tag for each in list(comm.receives.values())):
            self._recorder.waive(comm, c.SEND)

    def _hold(self, call: c.Call) -> None:
        if self._recorder.holds:
            waits = self._recorder.waits
            with waits.waiting(call.name, call.sites, (call,), is_held=True) as waiting:
                waits.poll(waiting, bool, None, asks=always)

    def _note_error(self, comm: Communicator, call: c.Call, error: Exception) -> None:
        comm.receives.pop(call.number, None)
        if not isinstance(error, (*VERDICTS, InjectedFaultError)):
            self._recorder.waive(comm, c.SEND)
        self._flights.has_unseen_writes = True
