"""What the `world` fixture gives a test."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

if TYPE_CHECKING:
    import pytest
    from mpi4py.MPI import Intracomm

_T = TypeVar("_T")


class WorldBackend(Protocol):
    """What `World` delegates to: a worker's link to its peers, or a single process."""

    rank: int
    size: int

    def communicator(self) -> Intracomm: ...
    def folder(self) -> Path: ...
    def gather(self, value: _T, /) -> list[_T]: ...
    def step(self) -> None: ...


class World:
    """The ranks that run the current test. This is the type of the `world` fixture.

    Tests and fixtures of any scope may request it. A test that does so ends on all its ranks before
    the next one starts. In a test that runs in pytest's own process, the size is 1.
    """

    __module__ = "hvdtest"

    def __init__(self, backend: WorldBackend) -> None:
        self._backend = backend

    def __repr__(self) -> str:
        # Assertion messages quote this, and would not fold if it named the rank.
        return "world"

    @property
    def rank(self) -> int:
        """This process's number, from 0 to `size - 1`."""
        return self._backend.rank

    @property
    def size(self) -> int:
        """How many processes run the test."""
        return self._backend.size

    @property
    def comm(self) -> Intracomm:
        """An mpi4py communicator of exactly these ranks.

        Every rank must take part in the first access, which creates it. A test fails if it leaves
        a message on it. With checks off, the message is dropped with a warning.

        Raises:
            RuntimeError: There are several ranks, and no MPI launcher started them.
        """
        __tracebackhide__ = True
        return self._backend.communicator()

    @property
    def tmp_path(self) -> Path:
        """A folder that is new for each test and the same on every rank."""
        return self._backend.folder()

    def gather(self, value: _T) -> list[_T]:
        """Returns every rank's `value`, in rank order, on every rank.

        It uses hvdtest's own connection, so it can check the library under test. A rank that a
        `Fault` has removed contributes `None`.

        Args:
            value: Any picklable object, of up to 2 GiB divided by `size`.

        Raises:
            PeerStoppedError: A rank left the test without calling this.
        """
        __tracebackhide__ = True
        return self._backend.gather(value)

    def barrier(self) -> None:
        """Sleeps until every rank has called this. It raises `PeerStoppedError` like `gather`."""
        __tracebackhide__ = True
        self._backend.gather(None)

    def step(self) -> None:
        """Marks a point where a `Fault` may fire, or a seed may delay this rank."""
        __tracebackhide__ = True
        self._backend.step()


class SingleProcessWorld:
    """The backend of an ordinary test, which runs in pytest's own process."""

    rank = 0
    size = 1

    def __init__(self, folders: pytest.TempPathFactory) -> None:
        self._folders = folders
        self._folder: Path | None = None

    def pytest_runtest_logstart(self) -> None:
        self._folder = None

    def communicator(self) -> Intracomm:
        from mpi4py import MPI

        return MPI.COMM_SELF

    def folder(self) -> Path:
        if self._folder is None:
            self._folder = self._folders.mktemp("world")
        return self._folder

    def gather(self, value: _T, /) -> list[_T]:
        return [value]

    def step(self) -> None:
        """Do nothing: tests with faults or seeds never run in pytest's own process."""
