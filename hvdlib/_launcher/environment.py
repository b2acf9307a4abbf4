"""What a rank is told about its place in the job, and what else it inherits."""

import re
from collections.abc import Mapping, Sequence

from hvdlib._launcher.hosts import Host

# These describe an enclosing job, and would make a rank take itself for part of that one.
_NOT_INHERITED = re.compile(r"HVDLIB_(OWNER|RANKS|RANK|SIZE|SECRET|ADDRESS|WORKER)")
# These describe this host or this login, and the other host has its own.
_NOT_FORWARDED = re.compile(
    r"""
      _ | HOME | USER | LOGNAME | SHELL | SHLVL | MAIL | HOSTNAME | HOST | PWD | OLDPWD | TMPDIR
    | DISPLAY | XAUTHORITY | KRB5CCNAME | (SSH|XDG|DBUS|SLURM|PMI)_.* | .*\W.*
    """,
    re.VERBOSE,
)


def job_environment(inherited: Mapping[str, str]) -> dict[str, str]:
    common = {name: text for name, text in inherited.items() if not _NOT_INHERITED.fullmatch(name)}
    # Ranks write to pipes, where Python would hold their output back until a buffer fills.
    common.setdefault("PYTHONUNBUFFERED", "1")
    return common


def forwarded(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in environment.items() if not _NOT_FORWARDED.fullmatch(name)}


def places(hosts: Sequence[Host]) -> list[dict[str, str]]:
    """The variables that differ between ranks, in rank order."""
    size = sum(len(host.ranks) for host in hosts)
    # For each local rank, the hosts that have one.
    crosses: dict[int, list[Host]] = {}
    for host in hosts:
        for local in range(len(host.ranks)):
            crosses.setdefault(local, []).append(host)
    return [
        {
            "HVDLIB_RANK": str(rank),
            "HVDLIB_SIZE": str(size),
            "HOROVOD_RANK": str(rank),
            "HOROVOD_SIZE": str(size),
            "HOROVOD_LOCAL_RANK": str(local),
            "HOROVOD_LOCAL_SIZE": str(len(host.ranks)),
            "HOROVOD_CROSS_RANK": str(crosses[local].index(host)),
            "HOROVOD_CROSS_SIZE": str(len(crosses[local])),
            "HOROVOD_HOSTNAME": host.hostname,
        }
        for host in hosts
        for local, rank in enumerate(host.ranks)
    ]
