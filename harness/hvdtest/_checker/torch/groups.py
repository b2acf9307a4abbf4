"""The process groups that the checker knows, and how many collectives each has begun.

C++ code, as in DDP and the functional collectives, calls a C++ backend unseen. Gloo counts those
calls too, so its count gives a collective's position.
"""

from __future__ import annotations

import functools
import re
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch.distributed as dist

from hvdtest._checker.recording.board import fingerprint
from hvdtest._checker.recording.communicator import Communicator
from hvdtest._checker.recording.gate import Gate
from hvdtest._checker.recording.places import locate
from hvdtest._checker.recording.recorder import Recorder
from hvdtest._checker.recording.waits import VERDICTS
from hvdtest._checker.torch import internals
from hvdtest._shared import calls as c

__tracebackhide__ = True

LIBRARY = "torch"
# With a timeout as short as this, a test may be about the timeout.
_SHORT_TIMEOUT = 5.0
# The backends whose groups are made only once all members have come.
_BLOCKS = re.compile("gloo|hvdlib")
_NAMES_IN_AN_EPOCH = 1_000_000

Method = Callable[..., Any]
Wrap = Callable[[str, Method], Method]


@dataclass(eq=False)
class Group:
    """Calls on other devices than the host return before they run, so they are never held."""

    host: Communicator
    devices: Communicator
    reference: Callable[[], Any]
    count_calls: Callable[[], int]  # Gloo's own count.
    is_in_call: bool = False
    is_monitoring: bool = False
    uncounted: int = 0  # What Gloo has counted beside the collectives since the last restart.
    # Held around each call of Gloo, which only starts it, so that the count can be attributed.
    counting: threading.RLock = field(default_factory=threading.RLock)
    messages: dict[tuple[str, int], int] = field(default_factory=dict)  # In this test.
    agreed: set[object] = field(default_factory=set)  # Blocking collectives, in this test.
    made_up: int = 0  # Collectives that the listener has begun.
    unfinished: list[Any] = field(default_factory=list)  # Works that nobody will wait for.

    def __post_init__(self) -> None:
        self.is_gloo = self.host.is_gloo
        # Other backends may block as they start a call, and must not hold the listener up.
        self.starting = self.counting if self.is_gloo else threading.RLock()

    def count(self) -> int:
        """Of the collectives that Gloo has begun."""
        with self.counting:
            return self.count_calls() - self.uncounted

    def call_uncounted(self, method: Method, args: Any, kwargs: Any) -> Any:
        """Some versions of Gloo count messages too, which differ from rank to rank."""
        if not self.is_gloo:
            return method(*args, **kwargs)
        with self.counting:
            before = self.count_calls()
            try:
                return method(*args, **kwargs)
            finally:
                self.uncounted += self.count_calls() - before


class Groups:
    """`wrappers` are applied to the methods of each class of group, as its first one is made."""

    def __init__(self, recorder: Recorder) -> None:
        self.known: dict[int, Group] = {}  # By the identity of torch's object.
        self.wrappers: dict[str, Wrap] = {"monitored_barrier": self._monitor}
        self.wrappers |= dict.fromkeys(("shutdown", "abort", "set_timeout"), self._unsettler)
        self._recorder, self._gate = recorder, Gate(recorder)
        # Destroyed, but connected as long as the program refers to them: peers may still wait.
        self._retired: dict[int, Group] = {}
        self._default: Group | None = None
        self._owner: int | None = None  # The test that has made the default group for itself.
        self._made: Counter[object] = Counter()
        self._epoch = 0

    def create(self, given: Mapping[str, Any], create: Callable[[], Any]) -> Any:
        recorder, listed = self._recorder, given["global_ranks_in_group"]
        members, backend = tuple(listed or range(given["group_size"])), str(given["backend"])
        if not listed:
            self._default = None
            is_own = recorder.origin.phase != c.WIDE_FIXTURE
            self._owner = recorder.origin.test if is_own else None
            is_known = (given["group_rank"], len(members)) == (recorder.rank, recorder.size)
        else:
            is_known = self._default is not None and recorder.rank in members
        if not is_known or "fake" in backend:
            return create()
        sites, name = locate(sys._getframe().f_back).sites, str(given["group_name"])
        timeout = given.get("timeout") or dist.default_pg_timeout
        times_out = timeout.total_seconds() <= _SHORT_TIMEOUT
        if self._default and recorder.is_on and not times_out and _BLOCKS.search(backend):
            terms = c.Terms(f"new_group {name}")
            try:
                self._gate.await_members(self._default.host, members, 0, terms, "new_group", None)
            except VERDICTS:
                if name.isdigit():  # The members that never came have not used it up.
                    internals.name_groups_from(int(name))
                raise
        made = create()
        self._made[name, members] += 1
        identity = hash((fingerprint(name), members, self._made[name, members], self._epoch))
        declared = functools.partial(
            c.Declared,
            name="new_group" if listed else "the default group",
            members=members,
            library=LIBRARY,
            sites=sites if listed else (),
            times_out=times_out,
        )
        self._adopt(made[0], declared(identity), declared(identity + 1), is_default=not listed)
        return made

    def _adopt(self, pg: Any, host: c.Declared, devices: c.Declared, *, is_default: bool) -> None:
        if not isinstance(pg, dist.ProcessGroup):
            return
        self._patch(type(pg))
        counter = internals.gloo_counter(pg) if type(pg) is dist.ProcessGroup else None
        declare, host = self._recorder.declare, replace(host, is_gloo=bool(counter))
        group = Group(declare(host), declare(devices), weakref.ref(pg), counter or int)
        self.known[id(pg)] = group
        self._default = group if is_default else self._default
        weakref.finalize(pg, self._remove, id(pg)).atexit = False

    def _retire(self, key: int) -> None:
        if (group := self.known.pop(key, None)) is not None:
            for comm in (group.host, group.devices):
                self._recorder.forget(comm)
            group.unfinished.clear()
            if group.is_gloo:
                self._retired[key] = group

    def _remove(self, key: int) -> None:
        """Let go of the backend, which closes its connections when nothing refers to it."""
        self._retire(key)
        if (group := self._retired.pop(key, None)) is not None:
            group.count_calls = int
            group.unfinished.clear()

    def with_id(self, comm: int) -> Group | None:
        groups = [*list(self.known.values()), *list(self._retired.values())]
        return next((group for group in groups if group.host.id == comm), None)

    def _patch(self, kind: type) -> None:
        for name, wrap in self.wrappers.items():
            if (method := getattr(kind, name, None)) and not hasattr(method, "is_checked"):
                wrapper: Any = functools.wraps(method)(wrap(name, method))
                wrapper.is_checked = True
                internals.never_compiled(wrapper)
                setattr(kind, name, wrapper)

    def _monitor(self, name: str, method: Method) -> Method:
        """It sends messages and waits for them, which is too long to hold the lock."""

        def checked(pg: Any, /, *args: Any, **kwargs: Any) -> Any:
            if (group := self.known.get(id(pg))) is None or not group.is_gloo:
                return method(pg, *args, **kwargs)
            with group.counting:
                collectives, group.is_monitoring = group.count(), True
            try:
                return method(pg, *args, **kwargs)
            finally:
                with group.counting:
                    group.uncounted = group.count_calls() - collectives
                    group.is_monitoring = False

        return checked

    def _unsettler(self, name: str, method: Method) -> Method:
        """After these, the group's calls end in ways that the checker cannot foresee."""

        def checked(pg: Any, /, *args: Any, **kwargs: Any) -> Any:
            if name != "shutdown" and (group := self.known.get(id(pg))):
                for kind in (c.COLLECTIVE, c.SEND):
                    self._recorder.waive(group.host, kind, for_good=True)
                self._recorder.flush()
            self._retire(id(pg))
            return method(pg, *args, **kwargs)

        return checked

    def counts(self) -> dict[int, int]:
        """Not of a group in a call, which Gloo may count before the log has it."""
        counts: dict[int, int] = {}
        for group in list(self.known.values()):
            # The listener must never wait for the test.
            if group.is_gloo and group.counting.acquire(blocking=False):
                try:
                    if not (group.is_monitoring or group.is_in_call):
                        counts[group.host.id] = group.count()
                finally:
                    group.counting.release()
        return counts

    def destroy_abandoned(self) -> None:
        """The checker's error may have kept a test from destroying its default group."""
        if self._owner in self._recorder.interrupted_tests and dist.is_initialized():
            dist.destroy_process_group()

    def restart(self, command: c.Restart) -> None:
        """Ranks may have made different groups in a test that failed."""
        self._made.clear()
        self._epoch = command.epoch
        if command.destroyed is not None and self._default is not None:
            if self._default.host.id in command.destroyed:
                self.destroy_abandoned()
            if dist.is_initialized():
                internals.name_groups_from(command.epoch * _NAMES_IN_AN_EPOCH)
        for group in list(self.known.values()):
            if group.is_gloo and group.host.id in command.comms:
                group.uncounted = group.count_calls()
