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
from hvdtest._checker.mpi.requests import Requests, Status
from hvdtest._checker.recording.operations import Operation, Operations
from hvdtest._checker.recording.places import locate
from hvdtest._checker.recording.recorder import Recorder
from hvdtest._shared import calls as c

__tracebackhide__ = True


class Probes:
    def __init__(
        self,
        recorder: Recorder,
        comms: Communicators,
        buffers: Buffers,
        messages: Messages,
        requests: Requests,
    ) -> None:
        self._recorder, self._comms, self._buffers = recorder, comms, buffers
        self._messages, self._requests = messages, requests
        self.taken = Operations(recorder, self._abandon)  # Messages that nothing has received.

    def install(self) -> None:
        probes = ["Probe", "probe", "Iprobe", "iprobe"]
        patch([MPI.Comm], [*probes, "Mprobe", "mprobe", "Improbe", "improbe"], self._prober)
        patch([MPI.Message], probes, self._message_prober)
        patch([MPI.Message], ["Recv", "Irecv", "recv", "irecv"], self._message_receiver)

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
            recorder.log(call := call._replace(op=c.PROBED) if is_in_order else call)
            self.taken.add(Operation(result, call, comm))
        return result

    def _message_receiver(self, name: str, method: Method) -> Method:
        recorder = self._recorder

        def checked(self_: Any, /, *args: Any, **kwargs: Any) -> Any:
            probed = self._take(self_)
            result = method(self_, *args, **kwargs)
            if probed is None or not recorder.sees(caller := sys._getframe().f_back):
                return result
            data, sites = None, locate(caller).sites
            if name[0].isupper():
                with contextlib.suppress(Exception):
                    data = self._buffers.data(args[0] if args else kwargs["buf"])
            call = probed.call._replace(name=name, sites=sites, received=data, op=None)
            if probed.call.op == c.PROBED:
                recorder.log(c.Typed(call))
            if name.lower() == "irecv":
                operation = Operation(result, call._replace(origin=recorder.origin), probed.comm)
                operation.is_matched = True
                self._requests.add(operation)
            return result

        return checked

    def _take(self, message: Any) -> Operation | None:
        """The program may have a second object for the same handle."""
        pending = self.taken.pending
        if (found := pending.pop(id(message), None)) is not None or not message:
            return found
        found = next((each for each in list(pending.values()) if each.handle == message), None)
        return found and pending.pop(id(found.handle), None)

    def _abandon(self, operation: Operation) -> None:
        if operation.handle and not self._recorder.compiled.refresh():
            self._recorder.log(c.Abandoned(operation.call, self._recorder.origin.test))
