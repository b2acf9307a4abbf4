"""What to run, where, and by which means."""

from dataclasses import dataclass

from hvdlib._launcher.config.hosts import Host


@dataclass(frozen=True)
class Elasticity:
    first: int  # How many workers the job needs in order to start,
    least: int  # and to go on.
    most: int
    slots: dict[str, int]  # By host, unless `discovery` is a command that lists them.
    discovery: list[str]
    slots_per_host: int
    timeout: float  # 0 is no limit.
    reset_limit: int | None
    cooldown: tuple[float, float] | None


@dataclass(frozen=True)
class Plan:
    command: list[str]
    hosts: list[Host]
    environment: dict[str, str]  # Common to all ranks.
    mpirun: str | None  # Its path, if it is to start the ranks.
    mpi_arguments: list[str]
    ssh_arguments: list[str]
    interfaces: str
    start_timeout: float  # For these three, 0 is no limit.
    link_timeout: float
    grace_period: float
    output_folder: str | None
    timestamps: bool
    verbose: bool
    elasticity: Elasticity | None  # If set, `hosts` is empty.

    @property
    def size(self) -> int:
        return self.elasticity.first if self.elasticity else self.hosts[-1].ranks.stop
