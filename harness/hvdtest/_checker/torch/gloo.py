"""Gloo's blocking collectives, which are compared while they run where that is safe.

Ranks that enter Gloo at the same instant make its I/O thread spin for a whole time slice, so that
holding every call would make a loop several times slower. A call therefore begins at once if it
repeats one that all members have agreed on in this test, and no member is seen to differ. Of two
ranks that differ, the later sees it and is held, so only calls that are alike ever meet in Gloo.
If the others never join, the controller has them make the call up.
"""

from __future__ import annotations

from types import FrameType
from typing import Any

from hvdtest._checker.recording.gate import Gate
from hvdtest._checker.recording.recorder import Recorder
from hvdtest._checker.torch.callers import C10D
from hvdtest._checker.torch.groups import Group, Method
from hvdtest._shared import calls as c

__tracebackhide__ = True

_MOST_REMEMBERED = 1000


class BlockingCollectives:
    def __init__(self, recorder: Recorder, gate: Gate) -> None:
        self._recorder, self._gate = recorder, gate
        # Calls that were interrupted, each with its group, whose destructor would wait for it.
        self._interrupted: list[tuple[Any, Any]] = []

    def run(
        self,
        group: Group,
        terms: c.Terms,
        name: str,
        caller: FrameType | None,
        method: Method,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Return the work of `method` once all members have come to the call."""
        gate, comm, key = self._gate, group.host, (name, terms[:5], self._recorder.origin)
        # A method may have forms of arguments that torch's functions do not use.
        is_plain = caller is not None and caller.f_code.co_filename == C10D
        is_repeat = is_plain and key in group.agreed
        while True:
            with group.counting:
                number, made_up = group.count(), group.made_up
                entry = gate.post(comm, number, terms)
                if is_repeat and entry is not None and not entry.is_disputed():
                    work = gate.run(comm, method, args, kwargs)
                    break
            gate.await_agreement(comm, number, terms, name, caller, None, entry)
            with group.counting:
                if group.made_up == made_up:  # Or else that call has taken this position.
                    work = gate.run(comm, method, args, kwargs)
                    if is_plain and not name.endswith("coalesced") and c.can_be_made_up(terms):
                        self._remember(group, key)
                    return work
        try:
            gate.await_agreement(comm, number, terms, name, caller, None, entry, has_begun=True)
        except BaseException:
            self._interrupted.append((work, args[0]))
            raise
        return work

    def _remember(self, group: Group, key: object) -> None:
        if len(group.agreed) >= _MOST_REMEMBERED:
            group.agreed.clear()
        group.agreed.add(key)

    def end_test(self) -> None:
        self._interrupted = [each for each in self._interrupted if not each[0].is_completed()]
