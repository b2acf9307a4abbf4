"""torch.distributed as one of the recorder's libraries.

The methods of process groups are intercepted, below torch's functions and above any backend.
"""

from __future__ import annotations

from hvdtest._checker.recording.operations import Operation
from hvdtest._checker.recording.recorder import Recorder
from hvdtest._checker.torch import arguments, counterparts, messages
from hvdtest._checker.torch.collectives import Collectives
from hvdtest._checker.torch.flights import Flights
from hvdtest._checker.torch.groups import LIBRARY, Groups
from hvdtest._shared import calls as c


class Adapter:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._flights = flights = Flights(recorder, self._abandon)
        self._groups = groups = Groups(recorder)
        self._collectives = Collectives(recorder, groups, flights)
        self.create, self.counts, self.restart = groups.create, groups.counts, groups.restart
        self.destroy_abandoned = groups.destroy_abandoned
        for names, calls in (
            (arguments.COLLECTIVES, self._collectives),
            (messages.NAMES, messages.Messages(recorder, groups, flights)),
        ):
            groups.wrappers |= dict.fromkeys(names, calls.wrap)
        recorder.libraries[LIBRARY] = self

    def refresh(self) -> None:
        """Receives are logged when they are posted, or when their source is known."""

    def end_test(self) -> bool:
        for group in list(self._groups.known.values()):
            group.messages.clear()
            group.agreed.clear()
        self._collectives.on_gloo.end_test()
        return self._flights.end_test()

    def make_counterpart(self, call: c.Call, caller: int) -> None:
        if (group := self._groups.with_id(call.comm)) is None or (pg := group.reference()) is None:
            return
        with group.counting:
            if call.kind == c.COLLECTIVE and group.is_gloo:
                if group.count() > call.number:  # This rank has begun it.
                    return
                group.made_up += 1
            group.unfinished.append(counterparts.start(pg, group.host, call, caller))

    def _abandon(self, operation: Operation) -> None:
        call, group = operation.call, self._groups.with_id(operation.call.comm)
        # Other backends keep collectives in order, so a later one may be waited for instead.
        is_followed = call.kind == c.COLLECTIVE and call.number + 1 < operation.comm.count
        if not is_followed or operation.comm.is_gloo:
            self._recorder.log(c.Abandoned(call, self._recorder.origin.test))
        if not operation.handle.is_completed() and group:
            group.unfinished.append(operation.handle)
