"""What the ranks and the controller tell each other about calls of mpi4py and torch.distributed.

A rank logs its calls and sends them in batches. It holds a collective until its peers have come to
the same one, and asks the controller when it cannot see that for itself.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

ANY: Final = -1  # A wildcard source or tag, and the root of a collective that has none.
# Kinds of call, and phases of a test. Plain values, as enums are slow to pickle.
COLLECTIVE: Final = "collective"
SEND: Final = "send"
RECEIVE: Final = "receive"
BODY: Final = "body"
FIXTURE: Final = "fixture"
WIDE_FIXTURE: Final = "wide fixture"
# Ends the operation of a collective whose sizes may differ from rank to rank.
VARYING: Final = "*"
# The op of a send that strict checks keep the library from buffering.
UNBUFFERED: Final = "unbuffered"
# The op of a receive by a matching probe, whose datatype comes later.
PROBED: Final = "probed"
COMM_WORLD: Final = 0  # Its id.
WORLD_COMM: Final = "world.comm"  # The name of the `world` fixture's communicator.
# What seeds and faults are told of.
LIBRARY_STEP: Final = "library step"
LIBRARY_WAIT: Final = "library wait"

# An element type such as "float64", or `None` for any; and bytes, alike or by peer.
Data = tuple[str | None, int | tuple[int, ...]]
PICKLE: Final[Data] = ("pickle", 0)
# Files and lines, innermost first.
Sites = tuple[tuple[str, int], ...]


class Origin(NamedTuple):
    """The test in which a call is made, by the controller's number; -1 outside tests."""

    test: int = -1
    phase: str = WIDE_FIXTURE


class Call(NamedTuple):
    """`peer` is the destination, source or root, as a rank of the communicator.

    `number` is a collective's position on its communicator, or else unique on the rank.
    """

    kind: str
    comm: int
    number: int
    name: str  # As the user wrote it.
    sites: Sites
    origin: Origin
    peer: int = ANY
    tag: int = ANY
    sent: Data | None = None
    received: Data | None = None
    operation: str = ""  # The same for names that may pair up.
    op: str | None = None
    blocks: bool = False  # A collective that returns only once all members have come to it.
    may_be_cached: bool = False  # A collective that the program may make once for all tests.

    def accepts(self, source: int, tag: int) -> bool:
        return self.peer in (ANY, source) and self.tag in (ANY, tag)


OF_MESSAGE: Final = ("", None, False, False)  # The fields after `received`.
# As `Call(*fields)`, in a third of the time.
make_call: Callable[[tuple[Any, ...]], Call] = functools.partial(tuple.__new__, Call)


class Terms(NamedTuple):
    """What the members must agree on in a collective.

    `source` and `target` are arguments of which it reads, or writes, every byte.
    """

    operation: str = ""
    root: int = ANY
    op: str | None = None
    sent: Data | None = None
    received: Data | None = None
    source: Any = None
    target: Any = None


make_terms: Callable[[tuple[Any, ...]], Terms] = functools.partial(tuple.__new__, Terms)


@dataclass(frozen=True)
class Declared:
    """A communicator or process group. `members` are ranks of the test."""

    comm: int
    name: str
    members: tuple[int, ...]
    library: str
    sites: Sites = ()
    parent: int | None = None  # Set if it stands for the members of one that is being made.
    times_out: bool = False  # Its calls give up so soon that a test may be waiting for that.
    is_gloo: bool = False


@dataclass(frozen=True)
class Freed:
    comm: int


@dataclass(frozen=True)
class Waived:
    """The log of one communicator, or of all, no longer tells what MPI has seen."""

    comm: int | None
    kind: str  # COLLECTIVE, or SEND for messages.
    for_good: bool = False


@dataclass(frozen=True)
class Abandoned:
    """A request that the program dropped before completing it."""

    call: Call
    test: int


@dataclass(frozen=True)
class Overwritten:
    """A buffer changed between `call` and its completion at `sites`."""

    call: Call
    sites: Sites
    test: int


@dataclass(frozen=True)
class Typed:
    """A probed message's receive, in the place of the probe with its number."""

    call: Call


Event = Call | Declared | Freed | Waived | Abandoned | Overwritten | Typed


def pack(events: list[Event]) -> list[Any]:
    """Plain tuples are pickled several times as fast."""
    return [event[:] if type(event) is Call else event for event in events]


def unpack(events: list[Any]) -> list[Event]:
    return [make_call(event) if type(event) is tuple else event for event in events]


class Wait(NamedTuple):
    """A thread that is blocked in `name` until all of `needs` complete, or any one."""

    serial: int
    name: str
    sites: Sites
    needs: tuple[Call, ...]
    needs_all: bool
    is_main: bool
    is_held: bool  # The library has not been called yet.
    is_native: bool  # It is inside the library, where no error can be raised.


@dataclass(frozen=True)
class RankState:
    survey: int | None  # `None` at the end of a test.
    waits: tuple[Wait, ...]
    is_running: bool  # Some thread may yet make a call of its own accord.
    is_at_link: bool  # The main thread waits for the controller.
    is_in_ddp: bool  # The main thread is in a backward pass, or in DistributedDataParallel.
    receives: tuple[Call, ...]  # Posted, and not yet logged.
    counts: dict[int, int]  # Collectives begun, where the library counts them.
    may_be_in_call: bool = False  # After a test: in a thread, or through a collective's request.


make_wait: Callable[[tuple[Any, ...]], Wait] = functools.partial(tuple.__new__, Wait)


# From a worker.


@dataclass(frozen=True)
class Calls:
    """`ask` waits for `Release` or `Interrupt`."""

    events: list[Any]  # Packed.
    agreed: dict[int, int]  # By communicator: up to where collectives may be missing, as agreed.
    epoch: int  # Of the last restart before these counts were read.
    has_compiled_callers: bool
    state: RankState | None = None
    ask: Wait | None = None


# From the controller.


@dataclass(frozen=True)
class Survey:
    serial: int


@dataclass(frozen=True)
class Release:
    """With `waived`, this communicator's collectives are no longer held."""

    serial: int
    waived: bool = False


@dataclass(frozen=True)
class Interrupt:
    """Raise in these waits. Every rank gets it, since nothing posted before `epoch` may agree."""

    serials: tuple[int, ...]
    text: str
    is_secondary: bool
    epoch: int
    tests: frozenset[int]  # In which it is raised.


@dataclass(frozen=True)
class Counterpart:
    """Make the call that `call`, of the member `caller`, waits for, with data that nobody reads."""

    call: Call
    caller: int
    library: str


@dataclass(frozen=True)
class MadeUp:
    """Some members will make up this collective, so its test cannot go on with the communicator."""

    call: Call


def can_be_made_up(call: Call | Terms) -> bool:
    """Whether the log has all that another member needs to make this collective of torch's."""
    sizes = [data[1] for data in (call.sent, call.received) if data]
    return call.operation == "barrier" or (bool(sizes) and all(isinstance(n, int) for n in sizes))


@dataclass(frozen=True)
class Restart:
    """Between tests: count the collectives of `comms` from zero, and hold them again.

    `destroyed` is given after an interruption, with the groups that some member has destroyed.
    """

    epoch: int
    comms: frozenset[int]
    destroyed: frozenset[int] | None = None
