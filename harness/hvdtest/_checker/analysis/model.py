"""What the ranks' logs say of their communicators. It keeps only calls that are not yet paired."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from hvdtest._checker.analysis import messages
from hvdtest._checker.analysis.collectives import Order
from hvdtest._checker.analysis.messages import Channels
from hvdtest._shared import calls as c
from hvdtest._shared.calls import Call

_MOST_NOTED = 1000


class Comm:
    def __init__(self, declared: c.Declared, parent: Comm | None) -> None:
        self.declared, self.parent = declared, parent
        self.members = declared.members
        self.places = {rank: place for place, rank in enumerate(declared.members)}
        self.known_to: set[int] = set()
        self.freed_by: set[int] = set()
        self.is_waived_for_good = False
        self.epoch = 0  # In which `order` began.
        self.crossings: deque[Mapping[int, Call]] = deque(maxlen=_MOST_NOTED)
        self.order = Order(declared.members, self.crossings)
        self.channels = Channels()

    @property
    def is_mpi(self) -> bool:
        return self.declared.library == "mpi"

    @property
    def is_shared(self) -> bool:
        """Whether all members log their calls on it, under this id."""
        if self.parent is not None:
            return self.parent.is_shared
        return self.declared.comm == c.COMM_WORLD or len(self.known_to) == len(self.members)

    def begun_in_gloo(
        self, test: int, waits: Iterable[tuple[int, c.Wait]]
    ) -> list[tuple[int, Call]]:
        """The unpaired collectives up to `test` that Gloo is running, if all can be made up."""
        is_held = {(rank, call): wait.is_held for rank, wait in waits for call in wait.needs}

        def has_begun(rank: int, call: Call) -> bool:
            return not is_held.get((rank, call), call.blocks or call.origin.test > test)

        begun = self.order.unpaired(has_begun) if self.declared.is_gloo else []
        return begun if all(c.can_be_made_up(call) for _, call in begun) else []


@dataclass(frozen=True)
class Mismatch:
    """A send and its receive, by rank."""

    comm: Comm
    calls: tuple[tuple[int, Call], tuple[int, Call]]
    difference: str

    @property
    def test(self) -> int:
        return max(call.origin.test for _, call in self.calls)


@dataclass(frozen=True)
class Crossing:
    """A message from one test to another, which may have been meant for neither."""

    comm: Comm
    send: Call
    receive: Call

    @property
    def tests(self) -> list[int]:
        return sorted((self.send.origin.test, self.receive.origin.test))


@dataclass(frozen=True)
class Misuse:
    """What one rank has noticed about a request."""

    comm: Comm | None
    rank: int
    event: c.Abandoned | c.Overwritten

    @property
    def test(self) -> int:
        return self.event.test


class Model:
    def __init__(self) -> None:
        self.comms: dict[int, Comm] = {}
        self.noted: list[Mismatch | Misuse] = []
        self.crossings: list[Crossing] = []
        self.receives: dict[int, tuple[Call, ...]] = {}  # Each rank's posted ones.
        self.has_compiled_callers = False
        self._probed: dict[tuple[int, int], Call] = {}  # Sends, by their probe's rank and number.
        self.needs_restart = self.was_interrupted = False

    def read(self, rank: int, message: c.Calls) -> None:
        self.has_compiled_callers |= message.has_compiled_callers
        touched: set[Comm] = set()
        for event in c.unpack(message.events):
            if not isinstance(event, Call):
                self._apply(rank, event, touched)
            elif (comm := self.comms.get(event.comm)) is None:
                continue
            elif event.kind == c.COLLECTIVE:
                if comm.epoch <= message.epoch:
                    comm.order.add(rank, event)
                    touched.add(comm)
            elif other := comm.channels.add(comm.places[rank], event):
                self._compare(comm, event, other)
        for identity, count in message.agreed.items():
            if (comm := self.comms.get(identity)) and comm.epoch <= message.epoch:
                comm.order.note_agreed(rank, count)
                touched.add(comm)
        if (state := message.state) is not None:
            self.receives[rank] = state.receives
            for identity, count in state.counts.items():
                if (comm := self.comms.get(identity)) and comm.epoch <= message.epoch:
                    comm.order.reached[rank] = max(comm.order.reached[rank], count)
                    touched.add(comm)
        for comm in touched:
            comm.order.advance()
            self._drop_if_over(comm)

    def _apply(self, rank: int, event: c.Event, touched: set[Comm]) -> None:
        match event:
            case c.Declared(identity):
                if identity not in self.comms:
                    parent = None if event.parent is None else self.comms.get(event.parent)
                    self.comms[identity] = Comm(event, parent)
                self.comms[identity].known_to.add(rank)
            case c.Freed(identity) if comm := self.comms.get(identity):
                comm.freed_by.add(rank)
                touched.add(comm)
            case c.Waived(None, kind):
                self.waive(self.comms.values(), kind)
            case c.Waived(int(identity), kind, for_good) if comm := self.comms.get(identity):
                comm.is_waived_for_good |= for_good
                self.waive([comm], kind)
            case c.Abandoned(call) | c.Overwritten(call):
                self._note(Misuse(self.comms.get(call.comm), rank, event))
            case c.Typed(call) if comm := self.comms.get(call.comm):
                if send := self._probed.pop((rank, call.number), None):
                    self._compare_data(comm, send, call)
                else:
                    comm.channels.replace(comm.places[rank], call)

    def _compare(self, comm: Comm, call: Call, other: Call) -> None:
        send, receive = (call, other) if call.kind == c.SEND else (other, call)
        if send.origin.test != receive.origin.test and len(self.crossings) < _MOST_NOTED:
            self.crossings.append(Crossing(comm, send, receive))
        if receive.op == c.PROBED:
            self._probed[comm.members[send.peer], receive.number] = send
            if len(self._probed) > _MOST_NOTED:
                del self._probed[next(iter(self._probed))]
        self._compare_data(comm, send, receive)

    def _compare_data(self, comm: Comm, send: Call, receive: Call) -> None:
        if send.sent != receive.received and (
            difference := messages.difference(send, receive, allows_shorter=comm.is_mpi)
        ):
            ends = (comm.members[receive.peer], send), (comm.members[send.peer], receive)
            self._note(Mismatch(comm, ends, difference))

    def _note(self, noted: Mismatch | Misuse) -> None:
        if len(self.noted) < _MOST_NOTED:
            self.noted.append(noted)

    def _drop_if_over(self, comm: Comm) -> None:
        if comm.is_shared and comm.freed_by == comm.known_to and not (comm.order or comm.channels):
            self.comms.pop(comm.declared.comm, None)

    def waive(self, comms: Iterable[Comm], kind: str) -> None:
        for comm in comms:
            (comm.order if kind == c.COLLECTIVE else comm.channels).waive()
        self.needs_restart = True

    def is_doubtful(self, comm: Comm) -> bool:
        """Whether calls that no log has may pair up with those on `comm`."""
        return not comm.is_shared or (comm.is_mpi and self.has_compiled_callers)

    def is_abandoned(self, rank: int, call: Call) -> bool:
        events = (e.event for e in self.noted if isinstance(e, Misuse) and e.rank == rank)
        return any(isinstance(event, c.Abandoned) and event.call == call for event in events)

    def is_awaited(self, comm: Comm, sender: int, send: Call) -> bool:
        """Whether a receive is posted that may take this message."""
        return any(
            receive.comm == send.comm and receive.accepts(comm.places[sender], send.tag)
            for receive in self.receives.get(comm.members[send.peer], ())
        )

    def tidy(self) -> None:
        """While no rank runs a test, and all logs are in."""
        for comm in list(self.comms.values()):
            is_waived = comm.order.is_waived or comm.channels.is_waived
            self.needs_restart |= is_waived and not comm.is_waived_for_good
            if comm.is_mpi:  # Their messages were sent unseen.
                for place, call in comm.channels.unpaired(c.RECEIVE):
                    comm.channels.remove(place, call)
            if comm.freed_by == comm.known_to and not comm.channels:
                del self.comms[comm.declared.comm]

    def restart(self, epoch: int, in_calls: set[int]) -> c.Restart:
        """Check again what was waived, where no call may be under way."""
        self.needs_restart = False
        for comm in self._restartable(in_calls):
            if comm.channels.is_waived:
                comm.channels = Channels()
        destroyed = frozenset(identity for identity, comm in self.comms.items() if comm.freed_by)
        was_interrupted, self.was_interrupted = self.was_interrupted, False
        restarted = self.restart_collectives(epoch, in_calls)
        return c.Restart(epoch, restarted, destroyed if was_interrupted else None)

    def restart_collectives(self, epoch: int, in_calls: set[int]) -> frozenset[int]:
        waived = [comm for comm in self._restartable(in_calls) if comm.order.is_waived]
        for comm in waived:
            comm.order, comm.epoch = Order(comm.members, comm.crossings), epoch
        return frozenset(comm.declared.comm for comm in waived)

    def _restartable(self, in_calls: set[int]) -> list[Comm]:
        comms = (comm for comm in self.comms.values() if not comm.is_waived_for_good)
        return [comm for comm in comms if in_calls.isdisjoint(comm.members)]
