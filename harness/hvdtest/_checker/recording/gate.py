"""Holding a call back from its library, until the peers' calls are known to agree with it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from hvdtest._checker.recording import frames
from hvdtest._checker.recording.board import Entry, fingerprint
from hvdtest._checker.recording.communicator import Communicator
from hvdtest._checker.recording.recorder import Recorder
from hvdtest._checker.recording.waits import ASK_AFTER, VERDICTS
from hvdtest._shared import calls as c
from hvdtest._shared.calls import Call, Terms

__tracebackhide__ = True

_T = TypeVar("_T")


class Gate:
    """`progress` lets the library work meanwhile, if it needs that."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._waits = recorder, recorder.waits

    def enter(
        self,
        comm: Communicator,
        number: int,
        terms: Terms,
        name: str,
        caller: FrameType | None,
        progress: Callable[[], object] | None,
    ) -> None:
        """Hold a blocking collective until all members have come to it.

        One on which they are soon seen to agree is only counted, which is most of the saving.
        """
        comm.count = number + 1
        entry = self._post(comm, number, terms)
        is_holding = self._recorder.holds and not comm.is_waived
        if entry is not None and (
            entry.is_agreed() or (is_holding and self._waits.spin(entry.is_agreed))
        ):
            self._recorder.agreed[comm.id] = number + 1
            return
        call = terms.as_call(
            comm.id, number, name, frames.sites(caller), self._recorder.origin, blocks=True
        )
        self._recorder.log(call)
        if is_holding:
            self._hold_before_start(comm, call, entry, progress)

    def start(
        self,
        comm: Communicator,
        number: int,
        terms: Terms,
        name: str,
        caller: FrameType | None,
        progress: Callable[[], object] | None,
    ) -> tuple[Call, Entry | None]:
        """Log any other collective. It is held only if a member is seen to differ."""
        comm.count = number + 1
        call = terms.as_call(
            comm.id, number, name, frames.sites(caller), self._recorder.origin, blocks=False
        )
        self._recorder.log(call)
        entry = self._post(comm, number, terms)
        if (
            entry is not None
            and entry.is_disputed()
            and self._recorder.holds
            and not comm.is_waived
        ):
            self._hold_before_start(comm, call, entry, progress)
        return call, entry

    def run(self, comm: Communicator, method: Callable[..., _T], args: Any, kwargs: Any) -> _T:
        """Call the library with a collective that has been counted."""
        try:
            return method(*args, **kwargs)
        except BaseException:  # Its peers may or may not have seen it.
            self._recorder.waive(comm, c.COLLECTIVE)
            raise

    def _post(self, comm: Communicator, number: int, terms: Terms) -> Entry | None:
        if (board := self._recorder.board) is None:
            return None
        operation, root, op, sent, received = terms[:5]
        kind, size = sent or received or (None, 0)
        signature = (fingerprint(operation, op, kind, self._recorder.origin), root)
        if not operation.endswith(c.VARYING):
            # A rank that would receive other than it sends must not seem to agree.
            own = comm.rank + 1 if sent and received and sent != received else 0
            return board.post(comm.id, number, hash((signature, size, own)), comm.pick)
        counts = board.post(~comm.id, number, comm.balance(sent, received), comm.pick)
        return board.post(comm.id, number, hash(signature), comm.pick, counts)

    def _hold_before_start(
        self,
        comm: Communicator,
        call: Call,
        entry: Entry | None,
        progress: Callable[[], object] | None,
    ) -> None:
        is_agreed = bool if entry is None else entry.is_agreed
        is_urgent = entry is None or entry.is_disputed()
        try:
            self.hold(comm, call, is_agreed, progress, is_urgent=is_urgent)
        except BaseException as error:
            comm.count = call.number
            if not isinstance(error, VERDICTS):
                self._recorder.waive(comm, c.COLLECTIVE)
            raise

    def hold(
        self,
        comm: Communicator,
        call: Call,
        is_ready: Callable[[], object],
        progress: Callable[[], object] | None,
        *,
        is_urgent: bool,
    ) -> None:
        """Before the library is called, wait until `is_ready` or the controller answers."""
        with self._waits.waiting(call.name, call.sites, (call,), is_held=True) as waiting:
            self._waits.poll(waiting, is_ready, progress, ask_after=0 if is_urgent else ASK_AFTER)
        if isinstance(waiting.answer, c.Release) and waiting.answer.waived:
            comm.is_waived = True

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
