"""Everything that crosses the control channel.

A rank is two processes with a connection each: the *worker* runs tests, and its *guardian*
watches it. The *controller* runs no multi-rank test; it directs the ranks and reports. One test is

    Run -> Arrived(setup) -> Call -> Arrived(call) -> TearDown -> Arrived(teardown)

and the controller sends each order only once every rank has answered the one before. Messages hold
plain data, so the controller never imports a test's modules to read one.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from hvdtest._case import Case

Phase = Literal["setup", "call", "teardown"]

# "echo" is a failure that another rank brought about, "excused" one that does not count.
Outcome = Literal["passed", "xpassed", "skipped", "xfailed", "failed", "echo", "excused"]


@dataclass(frozen=True)
class LibraryState:
    """hvdlib on one rank. A *lasting* runtime was started for more than one test."""

    initialized: bool = False
    lasting: bool = False
    pending: bool = False
    soiled: bool = False  # It is broken, or holds something that the test left.
    holds_sets: bool = False  # Process sets that outlive the test by right.


@dataclass(frozen=True)
class RecordedWarning:
    category: str
    message: str
    filename: str
    lineno: int


# From a worker.


@dataclass(frozen=True)
class Hello:
    rank: int
    role: Literal["worker", "guardian"]


@dataclass(frozen=True)
class Capturing:
    """Where to open pytest's capture files, which hold the last words of a crashed rank."""

    paths: dict[str, str]


@dataclass(frozen=True)
class Collected:
    nodeids: list[str]
    cases: list[Case]
    reports: list[dict[str, Any]]
    failures: list[str]
    deselected: list[str]
    warnings: list[RecordedWarning]
    error: str | None


@dataclass(frozen=True)
class Arrived:
    """This rank has finished a phase, or the order it was given between tests."""

    outcome: Outcome = "passed"
    report: dict[str, Any] | None = None
    library: LibraryState = LibraryState()
    leaks: tuple[str, ...] = ()
    subtests: tuple[Arrived, ...] = ()
    warnings: tuple[RecordedWarning, ...] = ()


@dataclass(frozen=True)
class Gather:
    """A contribution to an exchange. `ending` says how a hypothesis example ended here."""

    purpose: Literal["gather", "draw", "example"]
    payload: bytes
    ending: Arrived | None = None


@dataclass(frozen=True)
class Firing:
    """The fault with this index is about to happen."""

    index: int


@dataclass(frozen=True)
class Busy:
    """Python code is still advancing on this rank."""


@dataclass(frozen=True)
class Starting:
    """This rank is waiting in `hvdlib.init`, for the `count`-th time since `Watch`."""

    count: int


@dataclass(frozen=True)
class Reporting:
    """While `now`, this rank formats a traceback. That can be slow, but waits for no peer."""

    now: bool


@dataclass(frozen=True)
class Pending:
    operations: tuple[str, ...]


@dataclass(frozen=True)
class Quit:
    """`pytest.exit()`, Ctrl-C or an internal error is ending this rank's session."""

    reason: str
    status: int | None


@dataclass(frozen=True)
class Goodbye:
    coverage: bytes | None
    error: str | None


# From a guardian.


@dataclass(frozen=True)
class Died:
    """`status` is negative for a signal, and `None` when unknown."""

    status: int | None
    stack: str = ""
    aborted: bool = False  # It called MPI_Abort, with `status` as the code.


@dataclass(frozen=True)
class Stack:
    text: str


# From the controller.


@dataclass(frozen=True)
class Welcome:
    basetemp: str
    files: frozenset[str] | None
    launched_size: int | None
    coverage: dict[str, Any] | None


@dataclass(frozen=True)
class Opened:
    """Answers `Capturing`: the files now outlive the worker."""


@dataclass(frozen=True)
class Resize:
    """The following tests use the first `size` ranks."""

    size: int


@dataclass(frozen=True)
class Run:
    case: Case
    following: str | None
    folder: str


@dataclass(frozen=True)
class Call:
    pass


@dataclass(frozen=True)
class TearDown:
    abort: str | None
    all_fixtures: bool
    failed: bool


@dataclass(frozen=True)
class Recover:
    restart: bool
    all_fixtures: bool


@dataclass(frozen=True)
class Gathered:
    payloads: list[bytes | None]
    aborted: bool


@dataclass(frozen=True)
class Refused:
    """The exchange that this rank waits in can no longer complete."""

    reason: str


@dataclass(frozen=True)
class Fire:
    pass


@dataclass(frozen=True)
class Watch:
    """Send `Busy` while the test advances, until this rank next sends anything else."""


@dataclass(frozen=True)
class Abort:
    reason: str


@dataclass(frozen=True)
class JoinAndAbort:
    """There is no runtime to abort until `hvdlib.init` completes, and that takes every rank."""


@dataclass(frozen=True)
class Inspect:
    """A worker answers with `Pending`, a guardian with `Stack`."""


@dataclass(frozen=True)
class Signal:
    number: int


@dataclass(frozen=True)
class Finish:
    pass


@dataclass(frozen=True)
class Exit:
    """Unless `orderly`, the guardian kills the worker rather than waiting for it."""

    status: int
    orderly: bool
