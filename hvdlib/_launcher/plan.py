"""What to run, where, and by which means."""

from dataclasses import dataclass

from hvdlib._launcher.hosts import Host


@dataclass(frozen=True)
class Plan:
    command: list[str]
    hosts: list[Host]
    environment: dict[str, str]  # Common to all ranks.
    mpirun: str | None  # Its path, if it is to start the ranks.
    mpi_arguments: list[str]
    ssh_arguments: list[str]
    interfaces: str
    start_timeout: float  # For these two, 0 is no limit.
    link_timeout: float
    output_folder: str | None
    timestamps: bool
    verbose: bool

    @property
    def size(self) -> int:
        return self.hosts[-1].ranks.stop
