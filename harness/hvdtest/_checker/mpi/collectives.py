"""mpi4py's collectives, among them those that make communicators."""

from __future__ import annotations

import functools
import re
import sys
from operator import index
from types import FrameType
from typing import Any

from mpi4py import MPI

from hvdtest._checker.mpi.arguments import Arguments
from hvdtest._checker.mpi.buffers import Buffers
from hvdtest._checker.mpi.communicators import LIBRARY, Comm, Communicators, members_of
from hvdtest._checker.mpi.patching import Method, patch
from hvdtest._checker.mpi.requests import Requests
from hvdtest._checker.recording import frames
from hvdtest._checker.recording.communicator import Communicator
from hvdtest._checker.recording.gate import Gate
from hvdtest._checker.recording.operations import Operation
from hvdtest._checker.recording.places import locate
from hvdtest._checker.recording.recorder import Recorder
from hvdtest._shared import calls as c
from hvdtest._shared.calls import Terms

__tracebackhide__ = True

_CLASSES = (MPI.Comm, MPI.Intracomm, MPI.Topocomm, MPI.Cartcomm)
_CREATORS = (
    *("Dup", "Clone", "Dup_with_info", "Idup", "Idup_with_info", "Create", "Split", "Split_type"),
    *("Create_cart", "Create_graph", "Create_dist_graph", "Create_dist_graph_adjacent", "Sub"),
)
_VARYING = re.compile("(v|w|[Rr]educe_scatter)(_init)?$|eighbor")
# Methods that make the same call of MPI.
_SAME = {"barrier": "Barrier", "Clone": "Dup", "Dup_with_info": "Dup", "Idup_with_info": "Idup"}


class Collectives:
    def __init__(
        self, recorder: Recorder, comms: Communicators, buffers: Buffers, requests: Requests
    ) -> None:
        self._recorder, self._comms, self._buffers = recorder, comms, buffers
        self._requests, self._gate = requests, Gate(recorder)
        self._terms = Arguments(buffers, comms.edges).by_name()

    def install(self) -> None:
        patch(_CLASSES, self._terms, self._collective)
        patch(_CLASSES, _CREATORS, self._creator)
        patch(_CLASSES, ["Create_group"], self._creator_in_group)
        patch(_CLASSES, ["Free", "Disconnect"], self._destructor)  # `free` calls `Free`.
        patch(_CLASSES, ["Set_attr"], self._attribute_setter)

    def _collective(self, name: str, method: Method) -> Method:
        recorder, comms, describe = self._recorder, self._comms, self._terms[name]
        is_persistent = name.endswith("_init")
        blocks = not name.startswith("I")  # MPI may block in making a persistent request.
        operation = _SAME.get(name, name)
        if _VARYING.search(name):
            operation += c.VARYING

        def checked(self_: Any, /, *args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe().f_back
            if (comm := comms.checked(self_, caller)) is None:
                return self._unchecked(is_persistent, method, self_, args, kwargs)
            try:
                terms = describe(operation, comm, *args, **kwargs)
            except Exception:
                terms = None
            if terms is None:  # It may fail on this rank alone, while the others go on.
                recorder.waive(comm, c.COLLECTIVE)
                return self._unchecked(is_persistent, method, self_, args, kwargs)
            progress = comms.progress[comm.id]
            if recorder.reach:
                recorder.step(progress, blocks=blocks, takes_turn=not blocks)
            if blocks:
                self._gate.enter(comm, comm.count, terms, name, caller, progress)
                result = self._gate.run(comm, method, (self_, *args), kwargs)
                if is_persistent:
                    self._requests.define(result, None)
                return result
            call, _ = self._gate.start(comm, comm.count, terms, name, locate(caller), progress)
            return self._start(comm, call, terms, method, (self_, *args), kwargs)

        return checked

    def _unchecked(
        self, is_persistent: bool, method: Method, comm: Any, args: Any, kwargs: Any
    ) -> Any:
        result = method(comm, *args, **kwargs)
        if is_persistent:
            self._requests.define(result, None)
        return result

    def _start(
        self,
        comm: Communicator,
        call: c.Call,
        terms: Terms,
        method: Method,
        args: Any,
        kwargs: Any,
    ) -> Any:
        source, target = terms.source, terms.target
        guards = [self._requests.guard(source)] if source is not None else []
        delivery = []
        if target is not None and (late := self._requests.deliver_late(target)):
            stand_in, guard, pair = late
            args = [stand_in if each is target else each for each in args]
            kwargs = {key: stand_in if each is target else each for key, each in kwargs.items()}
            guards.append(guard)
            delivery.append(pair)
        request = self._gate.run(comm, method, args, kwargs)
        operation = Operation(request, call, comm, guards, delivery)
        operation.buffers = (args, kwargs)
        self._requests.add(operation)
        return request

    def _creator(self, name: str, method: Method) -> Method:
        """Also while checks are off, since a later test may use what it makes."""
        recorder, comms, terms = self._recorder, self._comms, Terms(_SAME.get(name, name))

        def checked(self_: Any, /, *args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe().f_back
            if frames.owner(caller) is frames.OWN or (parent := comms.find(self_)) is None:
                return method(self_, *args, **kwargs)
            progress = comms.progress[parent.id]
            if not name.startswith("I"):
                if recorder.is_on:
                    self._gate.enter(parent, parent.count, terms, name, caller, progress)
                made = self._gate.run(parent, method, (self_, *args), kwargs)
                return self._adopt(made, parent, 0, name, caller)
            # It cannot be marked before it exists, and its id cannot wait until then.
            identity = parent.child_id(parent.members)
            if not recorder.is_on:
                return method(self_, *args, **kwargs)
            call, _ = self._gate.start(parent, parent.count, terms, name, locate(caller), progress)
            comm, request = self._gate.run(parent, method, (self_, *args), kwargs)
            declared = c.Declared(identity, name, parent.members, LIBRARY, call.sites)
            operation = Operation(request, call, parent)
            operation.then = functools.partial(comms.add, comm, declared)
            self._requests.add(operation)
            return comm, request

        return checked

    def _creator_in_group(self, name: str, method: Method) -> Method:
        recorder, comms = self._recorder, self._comms

        def checked(self_: Any, /, group: Any, tag: Any = 0) -> Any:
            caller = sys._getframe().f_back
            parent = None if frames.owner(caller) is frames.OWN else comms.find(self_)
            if parent is None or not (isinstance(group, MPI.Group) and group):
                return method(self_, group, tag)
            is_world = caller is not None and caller.f_globals["__name__"].startswith("hvdtest.")
            shown, tag = c.WORLD_COMM if is_world else name, index(tag)
            if recorder.is_on and recorder.rank in (members := members_of(group)):
                progress = comms.progress[parent.id]
                self._gate.await_members(parent, members, tag, Terms(name), shown, progress)
            return self._adopt(method(self_, group, tag), parent, tag, shown, caller)

        return checked

    def _adopt(
        self, comm: Any, parent: Communicator, tag: int, name: str, caller: FrameType | None
    ) -> Any:
        if comm:
            # MPICH gives a topology that leaves out the last ranks the whole group of its parent.
            members = members_of(group := Comm.Get_group(comm))[: Comm.Get_size(comm)]
            group.Free()
            identity = parent.child_id(members, tag)
            self._comms.add(
                comm, c.Declared(identity, name, members, LIBRARY, locate(caller).sites)
            )
        return comm

    def _destructor(self, name: str, method: Method) -> Method:
        def checked(self_: Any, /) -> None:
            self._comms.destroy(self_, method, is_free=name != "Disconnect")

        return checked

    def _attribute_setter(self, name: str, method: Method) -> Method:
        def checked(self_: Any, /, keyval: Any, attrval: Any) -> None:
            method(self_, keyval, attrval)
            if frames.owner(sys._getframe().f_back) is not frames.OWN:
                self._comms.note_attribute(self_)

        return checked
