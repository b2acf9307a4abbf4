"""Holding a call back from its library, until the peers' calls are known to agree with it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from hvdtest._checker.recording.board import Entry, VaryingEntry
from hvdtest._checker.recording.communicator import Communicator
from hvdtest._checker.recording.places import Place, locate
from hvdtest._checker.recording.recorder import Recorder
from hvdtest._checker.recording.signatures import sign
from hvdtest._checker.recording.waits import VERDICTS
from hvdtest._shared import calls as c
from hvdtest._shared.calls import Call, Terms

__tracebackhide__ = True

_T = TypeVar("_T")
# From a communicator's stream. It is even, so one call's three entries never share a row.
_SIZES = 1024


class Gate:
    """`progress` lets the library work meanwhile, if it needs that.

    `function_at` names the function through which the program has called a method, if any.
    """

    def __init__(
        self, recorder: Recorder, function_at: Callable[[Place], str | None] = lambda _: None
    ) -> None:
        self._recorder, self._waits, self._function_at = recorder, recorder.waits, function_at

    def enter(
        self,
        comm: Communicator,
        number: int,
        terms: Terms,
        name: str,
        caller: FrameType | None,
        progress: Callable[[], object] | None,
    ) -> None:
        """Hold a blocking collective until all members have come to it."""
        entry = self.post(comm, number, terms)
        self.await_agreement(comm, number, terms, name, caller, progress, entry)

    def await_agreement(
        self,
        comm: Communicator,
        number: int,
        terms: Terms,
        name: str,
        caller: FrameType | None,
        progress: Callable[[], object] | None,
        entry: Entry | None,
        *,
        has_begun: bool = False,
    ) -> None:
        """A collective on which the members are soon seen to agree is only counted, not logged."""
        recorder = self._recorder
        is_holding = recorder.holds and not comm.is_waived
        if entry is not None and (
            entry.is_agreed() or (is_holding and self._waits.spin(entry.is_agreed))
        ):
            recorder.agreed[comm.id] = number + 1
            return
        place = locate(caller)
        call = self._call(comm, number, terms, self._function_at(place) or name, place, blocks=True)
        if is_holding:
            self._hold_collective(comm, call, entry, progress, has_begun=has_begun)
        else:
            recorder.log(call)

    def start(
        self,
        comm: Communicator,
        number: int,
        terms: Terms,
        name: str,
        place: Place,
        progress: Callable[[], object] | None,
    ) -> tuple[Call, Entry | None]:
        """Log any other collective. It is held only if a member is seen to differ."""
        recorder, call = self._recorder, self._call(comm, number, terms, name, place, blocks=False)
        entry = self.post(comm, number, terms)
        if entry is not None and entry.is_disputed() and recorder.holds and not comm.is_waived:
            self._hold_collective(comm, call, entry, progress, has_begun=False)
        else:
            recorder.log(call)
        return call, entry

    def _call(
        self,
        comm: Communicator,
        number: int,
        terms: Terms,
        name: str,
        place: Place,
        *,
        blocks: bool,
    ) -> Call:
        operation, root, op, sent, received, _, _ = terms
        origin = self._recorder.origin
        return c.make_call(
            (
                c.COLLECTIVE, comm.id, number, name, place.sites, origin, root, c.ANY,
                sent, received, operation, op, blocks, place.may_be_cached,
            )
        )  # fmt: skip

    def run(self, comm: Communicator, method: Callable[..., _T], args: Any, kwargs: Any) -> _T:
        """Call the library with a collective that has been counted."""
        try:
            return method(*args, **kwargs)
        except BaseException:  # Its peers may or may not have seen it.
            self._recorder.waive(comm, c.COLLECTIVE)
            raise

    def post(self, comm: Communicator, number: int, terms: Terms) -> Entry | None:
        """Count a collective, and show it to the other members if they are on this host."""
        comm.count = number + 1
        recorder = self._recorder
        if (board := recorder.board) is None:
            return None
        signature, counts, sizes = sign(comm, terms[:5], recorder.origin, recorder.last_interrupt)
        if counts is None:
            return board.post(comm.id, number, signature, comm.pick)
        balance = board.post(~comm.id, number, counts, comm.pick)
        even = None if sizes is None else board.post(comm.id + _SIZES, number, sizes, comm.pick)
        return VaryingEntry(board.post(comm.id, number, signature, comm.pick), balance, even)

    def _hold_collective(
        self,
        comm: Communicator,
        call: Call,
        entry: Entry | None,
        progress: Callable[[], object] | None,
        *,
        has_begun: bool,
    ) -> None:
        """Log `call`, and wait until the members are seen to agree or the controller answers."""
        waiting = self._waits.waiting(call.name, call.sites, (call,), is_held=not has_begun)
        try:
            with waiting:
                if entry is None or entry.is_undecidable():
                    self._recorder.log_and_ask(call, waiting.wait)
                    self._waits.poll(waiting, entry.is_agreed if entry else bool, progress)
                else:
                    self._recorder.log(call)
                    self._waits.poll(waiting, entry.is_agreed, progress, asks=entry.is_undecidable)
        except BaseException as error:
            comm.count = call.number
            if not isinstance(error, VERDICTS):
                self._recorder.waive(comm, c.COLLECTIVE)
            raise
        if isinstance(waiting.answer, c.Release) and waiting.answer.waived:
            comm.is_waived = True
            self._recorder.make_owed_calls()
            self._recorder.stop_if_made_up(call)

    def await_members(
        self,
        parent: Communicator,
        members: tuple[int, ...],
        tag: int,
        terms: Terms,
        name: str,
        progress: Callable[[], object] | None,
    ) -> None:
        """Hold a call that makes a communicator, and is collective over its `members` alone."""
        if (comm := parent.forming.get((members, tag))) is None:
            identity = hash((parent.id, members, tag))
            declared = c.Declared(identity, "", members, parent.library, parent=parent.id)
            comm = parent.forming[members, tag] = self._recorder.declare(declared)
        self.enter(comm, comm.count, terms, name, sys._getframe(1), progress)
