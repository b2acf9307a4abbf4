"""mpi4py's probes, and the receives of the messages that they take."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from hvdtest._checker.mpi.buffers import Buffers
from hvdtest._checker.mpi.communicators import Communicators
from hvdtest._checker.mpi.messages import ANY_SOURCE, ANY_TAG, Messages
from hvdtest._checker.mpi.patching import Method, patch
from hvdtest._checker.mpi.requests import Status
from hvdtest._checker.recording.places import locate
from hvdtest._checker.recording.recorder import Recorder
from hvdtest._shared import calls as c

__tracebackhide__ = True

_MOST_PROBED = 1000


class Probes:
    def __init__(
        self, recorder: Recorder, comms: Communicators, buffers: Buffers, messages: Messages
    ) -> None:
        self._recorder, self._comms, self._buffers = recorder, comms, buffers
        self._messages = messages
        # The last messages that probes have taken and nothing has received, by their identity.
        self._probed: dict[int, tuple[Any, c.Call]] = {}

    def install(self) -> None:
        probes = ["Probe", "probe", "Iprobe", "iprobe"]
        patch([MPI.Comm], [*probes, "Mprobe", "mprobe", "Improbe", "improbe"], self._prober)
        patch([MPI.Message], probes, self._message_prober)
        patch([MPI.Message], ["Recv", "Irecv"], self._message_receiver)

    def _prober(self, name: str, method: Method) -> Method:
        def checked(
            self_: Any, /, source: Any = ANY_SOURCE, tag: Any = ANY_TAG, status: Any = None
        ) -> Any:
            probe = functools.partial(method, self_, source, tag)
            return self._probe(name, "mprobe" in name.lower(), self_, (source, tag), status, probe)

        return checked

    def _message_prober(self, name: str, method: Method) -> Method:
        def checked(
            cls: type,
            /,
            comm: Any,
            source: Any = ANY_SOURCE,
            tag: Any = ANY_TAG,
            status: Any = None,
        ) -> Any:
            probe = functools.partial(method, cls, comm, source, tag)
            return self._probe(name, True, comm, (source, tag), status, probe)

        return checked

    def _probe(
        self,
        name: str,
        takes: bool,
        self_: Any,
        envelope: tuple[Any, Any],
        status: Any,
        probe: Callable[[Any], Any],
    ) -> Any:
        """One that `takes` its message out of matching counts as a receive of any type."""
        recorder, caller, blocks = self._recorder, sys._getframe(1).f_back, name[0] not in "Ii"
        is_needed = blocks or takes or recorder.schedule is not None
        comm = self._comms.checked(self_, caller) if is_needed else None
        call = self._messages.describe(c.RECEIVE, comm, name, caller, envelope, None)
        if comm is None or call is None:
            return probe(status)
        call = call._replace(received=None)
        if blocks:
            if recorder.reach:
                self._messages.step(comm, blocks=True, sends=False)
            self._messages.await_message(self_, call, *envelope)
        result = probe(status := Status() if status is None else status)
        if not result and recorder.schedule is not None:
            recorder.schedule.note_blocked()
        if result and takes:
            # Otherwise the log may pair it with another message of the same envelope.
            is_in_order = not (comm.receives or recorder.has_calling_threads)
            call = comm.match(call, status.source, status.tag)
            if is_in_order and name[0].isupper():
                self._probed[id(result)] = result, (call := call._replace(op=c.PROBED))
                if len(self._probed) > _MOST_PROBED:
                    self._probed.pop(next(iter(self._probed)), None)
            recorder.log(call)
        return result

    def _message_receiver(self, name: str, method: Method) -> Method:
        def checked(self_: Any, /, buf: Any, *args: Any, **kwargs: Any) -> Any:
            _, probe = self._probed.pop(id(self_), (None, None))
            result = method(self_, buf, *args, **kwargs)
            if probe is not None and self._recorder.sees(caller := sys._getframe().f_back):
                with contextlib.suppress(Exception):
                    data, sites = self._buffers.data(buf), locate(caller).sites
                    call = probe._replace(name=name, sites=sites, received=data, op=None)
                    self._recorder.log(c.Typed(call))
            return result

        return checked
