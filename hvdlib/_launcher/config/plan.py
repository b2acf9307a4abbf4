"""What to run, where, and by which means, with the limits of an elastic job."""

import argparse
import os
import shlex
import shutil
from dataclasses import dataclass

from hvdlib._launcher.config.hosts import MOST_RANKS, Host, place_ranks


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


def asks_for_elasticity(options: argparse.Namespace) -> bool:
    return bool(options.min_np or options.max_np or options.host_discovery_script is not None)


def read_elasticity(
    options: argparse.Namespace, slots: dict[str, int], timeout: float
) -> Elasticity:
    """`slots` are those to use if there is no discovery script."""
    first, script = options.num_proc, options.host_discovery_script
    least, most = options.min_np or first, options.max_np or MOST_RANKS
    if options.controller not in (None, "gloo"):
        raise ValueError(f"an elastic job cannot use --{options.controller}: MPI ends with a rank")
    if max(first, most) > MOST_RANKS:
        raise ValueError(f"hvdrun starts at most {MOST_RANKS} ranks, not {max(first, most)}")
    if least > first:
        raise ValueError(f"--min-np {least} is more than -np {first}")
    if most < first:
        raise ValueError(f"--max-np {most} is less than -np {first}")
    cooldown = options.blacklist_cooldown_range
    if cooldown is not None and cooldown[0] > cooldown[1]:
        raise ValueError("--blacklist-cooldown-range takes the shorter time first")
    if script is None:
        place_ranks(first, slots)
    return Elasticity(
        first=first,
        least=least,
        most=most,
        slots=slots if script is None else {},
        discovery=[] if script is None else _command(script),
        slots_per_host=options.slots_per_host or 1,
        timeout=timeout,
        reset_limit=options.reset_limit,
        cooldown=None if cooldown is None else (cooldown[0], cooldown[1]),
    )


def _command(text: str) -> list[str]:
    """A path, whatever is in its name, or else words as a shell would split them."""
    try:
        program, *arguments = [text] if os.path.isfile(text) else shlex.split(text) or [""]
    except ValueError as error:
        raise ValueError(f"--host-discovery-script: {str(error).lower()}") from None
    program = os.path.expanduser(program)
    if os.path.isfile(program):
        if not os.access(program, os.X_OK):
            raise ValueError(f"--host-discovery-script: {program} is not executable; use chmod +x")
        program = os.path.abspath(program)
    elif not shutil.which(program):
        raise ValueError(f"--host-discovery-script: there is no file or command {program!r}")
    return [program, *arguments]
