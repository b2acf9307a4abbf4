"""A test as the controller knows it."""

from __future__ import annotations

from dataclasses import dataclass, field

from hvdtest._faults import Fault, is_fatal


@dataclass(frozen=True)
class Spec:
    """What the marker and the settings ask for one test."""

    size: int = 1
    timeout: float | None = None
    fresh: bool = False
    env: dict[str, str | None] = field(default_factory=dict)
    mpi: bool = True
    seed: int | None = None
    faults: tuple[Fault, ...] = ()
    check: str = "on"  # Of calls: on, off or strict.
    simulated_gpus: bool = False  # A process cannot change its driver, so these have their own.

    @property
    def is_ordinary(self) -> bool:
        """Whether pytest's own process can run the test."""
        return self == Spec(mpi=self.mpi, check=self.check)

    @property
    def is_checked(self) -> bool:
        """A test that removes a rank is about what the library itself does then."""
        return self.check != "off" and not any(map(is_fatal, self.faults))


@dataclass(frozen=True, eq=False)
class Case:
    """Compared by identity, since pytest lets one id occur twice."""

    nodeid: str
    location: tuple[str, int | None, str]
    path: str
    spec: Spec
    problem: str | None = None  # What is wrong with the marker.
    marked: bool = False  # It has the `ranks` marker.
    uses_world: bool = False
    reruns: int = 0  # As pytest-rerunfailures allows.
    nodes: tuple[str, ...] = ()  # Its collectors and itself, as --collect-only shows them.

    @property
    def function(self) -> str:
        """The id without its parameters."""
        path, _, rest = self.nodeid.partition("::")
        return f"{path}::{rest.partition('[')[0]}"
