"""Everything that crosses the control channel.

A rank is two processes with a connection each: the *worker* runs tests, and its *supervisor*
watches it. The *controller* runs no multi-rank test; it directs the ranks and reports. One test is

    Run -> SyncPoint(SET_UP) -> Proceed -> Arrived(CALLED) -> Finished

Messages hold plain data, so the controller never imports a test's modules to read one.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum, StrEnum, auto
from typing import Any, Literal, NamedTuple

from hvdtest._shared.case import Case, Spec

Phase = Literal["setup", "call", "teardown"]  # As pytest's `report.when`.


class Role(StrEnum):
    CONTROLLER = auto()
    WORKER = auto()
    SUPERVISOR = auto()


class Outcome(StrEnum):
    """How a phase ended on one rank."""

    PASSED = auto()
    SKIPPED = auto()
    XFAILED = auto()
    FAILED = auto()
    FAILED_AFTER_BODY = auto()  # The body ran to its end, as in a strict xfail that passed.
    SECONDARY = auto()  # It failed only because another rank went away.
    UNANSWERED = auto()  # Another rank did not take part in its `world.gather`.
    INJECTED = auto()  # A declared fault raised the error.


class Purpose(StrEnum):
    """Why ranks exchange values on the control channel."""

    GATHER = auto()
    AGREE = auto()  # Whether all ranks are about to run hypothesis.
    DRAW = auto()  # Rank 0's choices for an example.
    EXAMPLE = auto()  # How an example ended.


class RuntimeAction(StrEnum):
    """What a rank is to do with hvdlib's runtime."""

    ABORT = auto()
    RESTART = auto()
    SHUTDOWN = auto()


class Step(IntEnum):
    STARTED = 0
    SET_UP = 1
    CALLED = 2  # Also after a set-up that did not pass.
    TORN_DOWN = 3


class Position(NamedTuple):
    """How far a rank has come in a test. Plugins that rerun tests make several attempts."""

    attempt: int
    step: Step


@dataclass(frozen=True)
class Result:
    """One phase or subtest on one rank. A silent pass has no report, except on the first rank."""

    outcome: Outcome = Outcome.PASSED
    report: dict[str, Any] | None = None
    when: Phase = "call"
    duration: float = 0.0
    attempt: int = 1
    subtest: bool = False
    rerun_as: str | None = None  # The outcome that a plugin gave a failure that it tries again.


@dataclass(frozen=True)
class PeerError:
    """An exception that the other ranks raise too."""

    rank: int
    name: str
    text: str
    pickled_class: bytes | None


@dataclass(frozen=True)
class Records:
    """What a rank has to add to the run's report, beside results."""

    warnings: tuple[RecordedWarning, ...] = ()
    suite_properties: tuple[tuple[str, str], ...] = ()
    test_attributes: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class LibraryState:
    """hvdlib on one rank. A *persistent* runtime was started for more than one test."""

    initialized: bool = False
    persistent: bool = False
    pending: bool = False
    dirty: bool = False  # It is broken, or holds something that the test left.
    has_persistent_sets: bool = False  # Process sets that outlive the test by right.


@dataclass(frozen=True)
class RecordedWarning:
    category: str
    message: str
    filename: str
    lineno: int


# From a worker.


@dataclass(frozen=True)
class Capturing:
    """Where to open pytest's capture files, which hold the last output of a crashed rank."""

    paths: dict[str, str]


@dataclass(frozen=True)
class Collected:
    cases: list[Case]
    reports: list[dict[str, Any]]
    failures: list[str]
    deselected: list[str]
    records: Records
    error: str | None


@dataclass(frozen=True)
class Reported:
    """The result of a phase so far, to be shown if this rank never finishes the test."""

    result: Result


@dataclass(frozen=True)
class Arrived:
    position: Position
    outcome: Outcome = Outcome.PASSED


@dataclass(frozen=True)
class SyncPoint:
    """As `Arrived`, but waits for `Proceed`. With `retries`, `error` is one to try again after."""

    serial: int
    position: Position
    outcome: Outcome = Outcome.PASSED
    retries: bool = False
    error: PeerError | None = None
    uses_hvdlib: bool = False


@dataclass(frozen=True)
class InWideFixture:
    """While `now`, this rank sets up a fixture that outlives the test."""

    now: bool


@dataclass(frozen=True)
class Timer:
    """pytest-timeout's limit of `limit` seconds has `left` to go; `None` once it is cancelled."""

    limit: float
    left: float | None


@dataclass(frozen=True)
class Finished:
    """`results` are what the rank's pytest logged."""

    results: tuple[Result, ...]
    library: LibraryState
    leaks: tuple[str, ...]
    has_communicator: bool
    mpi_size: int | None
    records: Records
    shouldfail: str | bool
    shouldstop: str | bool
    steps: int  # The points at which a seed could act.
    has_wide_fixtures: bool  # Some with a teardown outlive the test.


@dataclass(frozen=True)
class CleanedUp:
    error: str | None
    dropped: tuple[str, ...]


@dataclass(frozen=True)
class Gather:
    """A contribution to an exchange. `ending` says how a hypothesis example ended here."""

    serial: int
    purpose: Purpose
    payload: bytes
    ending: Result | None = None


@dataclass(frozen=True)
class Firing:
    """The fault with this index is about to happen."""

    index: int


@dataclass(frozen=True)
class Busy:
    """Python code is still advancing on this rank."""


@dataclass(frozen=True)
class WaitingInInit:
    """This rank is waiting in `hvdlib.init`, for the `count`-th time since `Watch`."""

    count: int


@dataclass(frozen=True)
class WaitingForAll:
    """An hvdlib operation among all ranks has long been pending here."""


@dataclass(frozen=True)
class FormattingTraceback:
    """This rank has begun to format a traceback. That can be slow, but waits for no peer."""


@dataclass(frozen=True)
class Pending:
    operations: tuple[str, ...]


@dataclass(frozen=True)
class Quit:
    """`pytest.exit()`, Ctrl-C or an internal error is ending this rank's session."""

    reason: str
    status: int | None


@dataclass(frozen=True)
class SessionEnded:
    """`status` is the exit status if the suite's own hooks chose it, and `output` may say why."""

    coverage: bytes | None
    error: str | None
    status: int | None
    failed: bool  # pytest's status was not 0 before those hooks.
    output: str
    summary: str  # What conftest files add to the terminal's summary.
    records: Records


@dataclass(frozen=True)
class Output:
    """Whole lines: a live log's, or else a debugger's."""

    text: str
    is_labelled: bool = True


@dataclass(frozen=True)
class Prompt:
    """The debugger waits for `Typed`."""

    serial: int
    text: str


@dataclass(frozen=True)
class Resumed:
    """The debugger has let the rank go on."""


# From a supervisor.


@dataclass(frozen=True)
class Died:
    """`status` is negative for a signal, and `None` when unknown."""

    status: int | None
    stack: str = ""
    aborted: bool = False  # It called MPI_Abort, with `status` as the code.
    cause: str = ""  # Why hvdtest itself has ended it.


@dataclass(frozen=True)
class Stack:
    text: str


# From the controller.


@dataclass(frozen=True)
class Configure:
    basetemp: str
    files: frozenset[str] | None
    launched_size: int | None
    coverage: dict[str, Any] | None
    options: dict[str, Any]  # Those that the controller has drawn at random.
    master: tuple[str, int]  # For torch.distributed.
    checks_calls: bool
    labels_output: bool  # pytest does not capture it.
    why_without_mpi: str  # Holds only for ranks whose launcher does not start MPI.


@dataclass(frozen=True)
class Opened:
    """Answers `Capturing`: the files now outlive the worker."""


@dataclass(frozen=True)
class Run:
    """`index` and `following` count in this rank's own collection."""

    spec: Spec
    number: int  # Of the test in this group, the same for all ranks.
    index: int
    following: int | None
    folder: str
    first: bool  # This is the lowest of the ranks that run the test.
    has_failed: bool  # On a rank that began it earlier.


@dataclass(frozen=True)
class Proceed:
    """`error` replaces this rank's pass. `hvdlib` says what to do about the runtime first."""

    serial: int
    error: PeerError | None = None
    hvdlib: RuntimeAction | None = None


@dataclass(frozen=True)
class CleanUp:
    """Given between tests, when no rank runs one."""

    reset_shared_state: bool = (
        False  # The last test may have left communicators and stores in any state.
    )
    all_fixtures: bool = False
    hvdlib: RuntimeAction | None = None


@dataclass(frozen=True)
class Idle:
    """No rank runs a test, so MPI needs no progress until the next command."""


@dataclass(frozen=True)
class Gathered:
    serial: int
    payloads: list[bytes | None]
    aborted: bool


@dataclass(frozen=True)
class GatherFailed:
    """The exchange that this rank waits in can no longer complete."""

    serial: int
    reason: str


@dataclass(frozen=True)
class Typed:
    """`line` is empty at the end of input."""

    serial: int
    line: str


@dataclass(frozen=True)
class StopTimer:
    """A rank is being debugged, so pytest-timeout's signal must not come."""


@dataclass(frozen=True)
class Fire:
    pass


@dataclass(frozen=True)
class Watch:
    """Send `Busy` while the test advances, until this rank has finished it."""


@dataclass(frozen=True)
class Abort:
    reason: str


@dataclass(frozen=True)
class JoinAndAbort:
    """There is no runtime to abort until `hvdlib.init` completes, and that takes every rank."""


@dataclass(frozen=True)
class Inspect:
    """A worker answers with `Pending`, a supervisor with `Stack`."""


@dataclass(frozen=True)
class Signal:
    number: int


@dataclass(frozen=True)
class Finish:
    pass


@dataclass(frozen=True)
class Exit:
    """Unless `orderly`, the supervisor kills the worker rather than waiting for it."""

    status: int
    orderly: bool
