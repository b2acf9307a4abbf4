"""mpi4py's point-to-point calls.

So that an error can be raised in them, a blocking send is started and then tested, and a blocking
receive is made only once a probe has found its message.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from operator import index
from types import FrameType
from typing import Any

from mpi4py import MPI

from hvdtest._checker.mpi.buffers import Buffers
from hvdtest._checker.mpi.communicators import Comm, Communicators
from hvdtest._checker.mpi.patching import Method, patch
from hvdtest._checker.mpi.requests import Persistent, Request, Requests, Status
from hvdtest._checker.recording.communicator import Communicator
from hvdtest._checker.recording.operations import Operation
from hvdtest._checker.recording.places import locate
from hvdtest._checker.recording.recorder import Recorder
from hvdtest._shared import calls as c

__tracebackhide__ = True

ANY_SOURCE, ANY_TAG, PROC_NULL = MPI.ANY_SOURCE, MPI.ANY_TAG, MPI.PROC_NULL
# Each blocking send, and the call that starts one like it.
_BLOCKING = {"Send": "Isend", "Ssend": "Issend", "Rsend": "Irsend", "Bsend": "Ibsend"}
_BLOCKING |= {"send": "isend", "ssend": "issend", "bsend": "ibsend"}
_SENDS = (*_BLOCKING, *_BLOCKING.values(), "Send_init", "Ssend_init", "Rsend_init", "Bsend_init")
# What strict checks make of the sends that MPI is free to buffer.
_UNBUFFERED = {"Isend": "Issend", "isend": "issend", "Send_init": "Ssend_init"}


class Messages:
    def __init__(
        self, recorder: Recorder, comms: Communicators, buffers: Buffers, requests: Requests
    ) -> None:
        self._recorder, self._comms, self._buffers = recorder, comms, buffers
        self._requests = requests

    def install(self) -> None:
        comm = [MPI.Comm]
        patch(comm, _SENDS, self._sender)
        patch(comm, ["Recv", "recv"], self._receiver)
        patch(comm, ["Irecv", "irecv", "Recv_init"], self._poster)
        patch(comm, _EXCHANGES, self._exchanger)
        patch(
            comm, ["Isendrecv", "Isendrecv_replace", "Psend_init", "Precv_init"], self._unfollowed
        )

    def describe(
        self,
        kind: str,
        comm: Communicator | None,
        name: str,
        caller: FrameType | None,
        envelope: tuple[Any, Any],
        content: Any,
    ) -> c.Call | None:
        """`None` if there is no peer, or MPI will refuse the call."""
        if comm is None:
            return None
        try:
            peer, tag = index(envelope[0]), index(envelope[1])
            data = c.PICKLE if name.islower() else self._buffers.data(content)
        except Exception:
            return None
        recorder, is_send = self._recorder, kind == c.SEND
        if not (0 <= peer < comm.size or (peer == ANY_SOURCE and not is_send)):
            return None
        if not (tag >= 0 or (tag == ANY_TAG and not is_send)):
            return None
        where = (kind, comm.id, next(recorder.numbers), name, locate(caller).sites, recorder.origin)
        if is_send:
            return c.make_call((*where, peer, tag, data, None, *c.OF_MESSAGE))
        return c.make_call((*where, max(peer, c.ANY), max(tag, c.ANY), None, data, *c.OF_MESSAGE))

    def _unseen(self, comm: Communicator | None, peer: Any, result: Any) -> Any:
        """After a call that was expected to fail or do nothing."""
        if comm is not None and peer != PROC_NULL:
            self._recorder.waive(comm, c.SEND)
        return result

    def step(self, comm: Communicator, *, blocks: bool, sends: bool) -> None:
        self._recorder.step(self._comms.progress[comm.id], blocks=blocks, takes_turn=sends)

    # Sending.

    def _sender(self, name: str, method: Method) -> Method:
        recorder, requests = self._recorder, self._requests
        blocks, is_persistent = name in _BLOCKING, name.endswith("_init")
        start_name = _BLOCKING.get(name, name)

        def send(self_: Any, content: Any, dest: Any, tag: Any) -> Any:
            caller = sys._getframe(1).f_back
            comm = self._comms.checked(self_, caller)
            call = self.describe(c.SEND, comm, name, caller, (dest, tag), content)
            if comm is None or call is None:
                result = method(self_, content, dest, tag)
                if is_persistent and recorder.is_on:
                    requests.define(result, None)
                return self._unseen(comm, dest, result)
            if recorder.reach and not is_persistent:
                self.step(comm, blocks=blocks, sends=True)
            call, request = self._start(start_name, self_, call, content)
            if is_persistent:
                progress = self._comms.progress[comm.id]
                requests.define(request, Persistent(comm, call, content, progress))
                return request
            recorder.log(call)
            if blocks:
                return self._finish(call, request)
            guards = () if name.islower() else (requests.guard(content),)
            requests.add(Operation(request, call, comm, guards))
            return request

        def of_buffer(self_: Any, /, buf: Any, dest: Any, tag: Any = 0) -> Any:
            return send(self_, buf, dest, tag)

        def of_object(self_: Any, /, obj: Any, dest: Any, tag: Any = 0) -> Any:
            return send(self_, obj, dest, tag)

        return of_object if name.islower() else of_buffer

    def _start(self, name: str, comm: Any, call: c.Call, content: Any) -> tuple[c.Call, Any]:
        if self._recorder.is_strict and name in _UNBUFFERED:
            name, call = _UNBUFFERED[name], call._replace(op=c.UNBUFFERED)
        return call, getattr(Comm, name)(comm, content, call.peer, call.tag)

    def _finish(self, call: c.Call, request: Any) -> None:
        if not Request.Test(request):
            try:
                self._recorder.waits.wait(call.name, lambda: Request.Test(request), lambda: (call,))
            except BaseException:
                self._requests.keep(request)
                raise

    # Receiving.

    def _receiver(self, name: str, method: Method) -> Method:
        def receive(self_: Any, buf: Any, source: Any, tag: Any, status: Any) -> Any:
            caller = sys._getframe(1).f_back
            comm = self._comms.checked(self_, caller)
            call = self.describe(c.RECEIVE, comm, name, caller, (source, tag), buf)
            if comm is None or call is None:
                return self._unseen(comm, source, method(self_, buf, source, tag, status))
            if self._recorder.reach:
                self.step(comm, blocks=True, sends=False)
            if not Comm.Iprobe(self_, source, tag):
                if name == "Recv":
                    _try_receive(self_, buf, source, tag)
                self.await_message(self_, call, source, tag)
            return self._take(
                comm, call, status, functools.partial(method, self_, buf, source, tag)
            )

        def of_buffer(
            self_: Any,
            /,
            buf: Any,
            source: Any = ANY_SOURCE,
            tag: Any = ANY_TAG,
            status: Any = None,
        ) -> Any:
            return receive(self_, buf, source, tag, status)

        def of_object(
            self_: Any,
            /,
            buf: Any = None,
            source: Any = ANY_SOURCE,
            tag: Any = ANY_TAG,
            status: Any = None,
        ) -> Any:
            return receive(self_, buf, source, tag, status)

        return of_object if name.islower() else of_buffer

    def await_message(self, comm: Any, call: c.Call, source: int, tag: int) -> None:
        if not Comm.Iprobe(comm, source, tag):
            probe = functools.partial(Comm.Iprobe, comm, source, tag)
            self._recorder.waits.wait(call.name, probe, lambda: (call,))

    def _take(
        self, comm: Communicator, call: c.Call, status: Any, receive: Callable[[Any], Any]
    ) -> Any:
        is_own, status = status is None, Status() if status is None else status
        try:
            result = receive(status)
        except Exception:
            if is_own and status.source >= 0:  # It did not fit, or could not be unpickled.
                self._recorder.log(comm.match(call, status.source, status.tag))
            else:
                self._recorder.waive(comm, c.SEND)
            raise
        self._recorder.log(comm.match(call, status.source, status.tag))
        return result

    def _poster(self, name: str, method: Method) -> Method:
        requests, is_persistent = self._requests, name.endswith("_init")

        def post(self_: Any, buf: Any, source: Any, tag: Any) -> Any:
            caller = sys._getframe(1).f_back
            comm = self._comms.checked(self_, caller)
            call = self.describe(c.RECEIVE, comm, name, caller, (source, tag), buf)
            if comm is None or call is None or is_persistent:
                request = method(self_, buf, source, tag)
                if is_persistent and self._recorder.is_on:
                    progress = comm and self._comms.progress[comm.id]
                    known = (
                        Persistent(comm, call, buf, progress)
                        if comm and call and progress
                        else None
                    )
                    requests.define(request, known)
                return request if call else self._unseen(comm, source, request)
            late = None
            if self._recorder.reach:
                self.step(comm, blocks=False, sends=False)
                late = None if name.islower() else requests.deliver_late(buf)
            request = method(self_, late[0] if late else buf, source, tag)
            comm.receives[call.number] = call
            guards, delivery = ((late[1],), (late[2],)) if late else ((), ())
            requests.add(Operation(request, call, comm, guards, delivery))
            return request

        def of_buffer(self_: Any, /, buf: Any, source: Any = ANY_SOURCE, tag: Any = ANY_TAG) -> Any:
            return post(self_, buf, source, tag)

        def of_object(
            self_: Any, /, buf: Any = None, source: Any = ANY_SOURCE, tag: Any = ANY_TAG
        ) -> Any:
            return post(self_, buf, source, tag)

        return of_object if name.islower() else of_buffer

    def _exchanger(self, name: str, method: Method) -> Method:
        receive = Comm.recv if name.islower() else Comm.Recv
        bind = _EXCHANGES[name]

        def checked(self_: Any, /, *args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe().f_back
            if (comm := self._comms.checked(self_, caller)) is None:
                return method(self_, *args, **kwargs)
            try:
                content, dest, sendtag, buf, source, tag, status = bind(*args, **kwargs)
                if not name.islower():
                    _try_receive(self_, buf, source, tag)
            except Exception:
                content = dest = sendtag = buf = source = tag = status = None
            sending = self.describe(c.SEND, comm, name, caller, (dest, sendtag), content)
            receiving = self.describe(c.RECEIVE, comm, name, caller, (source, tag), buf)
            if not ((sending or dest == PROC_NULL) and (receiving or source == PROC_NULL)):
                return self._unseen(comm, None, method(self_, *args, **kwargs))
            if self._recorder.reach:
                self.step(comm, blocks=True, sends=True)
            if sending:
                start = "isend" if name.islower() else "Isend"
                sending, request = self._start(start, self_, sending, content)
                self._recorder.log(sending)
            take = functools.partial(receive, self_, buf, source, tag)
            try:
                if receiving:
                    self.await_message(self_, receiving, source, tag)
                result = self._take(comm, receiving, status, take) if receiving else take(status)
            except BaseException:
                if sending:
                    self._requests.keep(request)
                raise
            if sending:
                self._finish(sending, request)
            return result

        return checked

    def _unfollowed(self, name: str, method: Method) -> Method:
        """Partitioned requests match only each other, and Isendrecv's status is not reliable."""

        def checked(self_: Any, /, *args: Any, **kwargs: Any) -> Any:
            comm = self._comms.checked(self_, sys._getframe().f_back)
            request = method(self_, *args, **kwargs)
            if not name.endswith("_init"):
                return self._unseen(comm, None, request)
            self._requests.define(request, None)
            return request

        return checked


def _try_receive(comm: Any, buf: Any, source: Any, tag: Any) -> None:
    """Raise what mpi4py would about these arguments, before anything is sent or waited for."""
    Request.Free(Comm.Recv_init(comm, buf, source, tag))


def _sendrecv(
    sendbuf: Any,
    dest: Any,
    sendtag: Any = 0,
    recvbuf: Any = None,
    source: Any = ANY_SOURCE,
    recvtag: Any = ANY_TAG,
    status: Any = None,
) -> tuple[Any, ...]:
    return sendbuf, index(dest), sendtag, recvbuf, index(source), recvtag, status


def _sendrecv_object(sendobj: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    return _sendrecv(sendobj, *args, **kwargs)


def _sendrecv_replace(
    buf: Any,
    dest: Any,
    sendtag: Any = 0,
    source: Any = ANY_SOURCE,
    recvtag: Any = ANY_TAG,
    status: Any = None,
) -> tuple[Any, ...]:
    """A copy is sent. Only a bare array is known to hold all of its message."""
    if not (view := memoryview(buf)).c_contiguous or view.readonly:
        raise ValueError(buf)
    copy = [view.tobytes(), MPI.Datatype.fromcode(view.format)]
    return _sendrecv(copy, dest, sendtag, buf, source, recvtag, status)


_EXCHANGES: dict[str, Callable[..., tuple[Any, ...]]] = {
    "Sendrecv": _sendrecv,
    "sendrecv": _sendrecv_object,
    "Sendrecv_replace": _sendrecv_replace,
}
