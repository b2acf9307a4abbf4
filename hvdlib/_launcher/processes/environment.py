"""A rank's environment: its identity in the job, and what it inherits."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence

from _hvdbase.launchers import HVDLIB_IDENTITY
from hvdlib._bootstrap.host import cpu_quota
from hvdlib._launcher.config.hosts import Host

# These describe this host or this login, and the other host has its own.
_NOT_FORWARDED = re.compile(
    r"""
      _ | HOME | USER | LOGNAME | SHELL | SHLVL | MAIL | HOSTNAME | HOST | PWD | OLDPWD | TMPDIR
    | DISPLAY | XAUTHORITY | KRB5CCNAME | (SSH|XDG|DBUS|SLURM|PMI)_.* | .*\W.*
    """,
    re.VERBOSE,
)


def job_environment(inherited: Mapping[str, str]) -> dict[str, str]:
    # Those of an enclosing job would win over the new ones. Other launchers' do not, and mpirun
    # needs Slurm's.
    common = {name: text for name, text in inherited.items() if name not in HVDLIB_IDENTITY}
    # Ranks write to pipes, where Python would hold their output back until a buffer fills.
    common.setdefault("PYTHONUNBUFFERED", "1")
    return common


def forwarded(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in environment.items() if not _NOT_FORWARDED.fullmatch(name)}


def with_thread_share(
    environment: Mapping[str, str], ranks_on_host: int, *, may_be_bound: bool = False
) -> dict[str, str]:
    """Gives a rank its share of the cores of this host, unless the user has chosen.

    OpenBLAS, MKL, BLIS and PyTorch all read OMP_NUM_THREADS, and prefer a variable of their own
    if that is set. Under mpirun this process `may_be_bound` to some of its parent's cores.
    """
    if environment.get("OMP_NUM_THREADS", "").strip():
        return dict(environment)
    own = shared = len(os.sched_getaffinity(0))
    if may_be_bound:
        with contextlib.suppress(OSError):
            shared = max(own, len(os.sched_getaffinity(os.getppid())))
    share = min(own, int(min(shared, cpu_quota()) / ranks_on_host))
    return {**environment, "OMP_NUM_THREADS": str(max(1, share))}


def rank_variables(hosts: Sequence[Host]) -> list[dict[str, str]]:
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
