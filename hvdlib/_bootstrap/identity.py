"""Which job a process belongs to, as its launcher's environment tells, and who is left in it."""

from __future__ import annotations

import hashlib
import operator
import os
import socket
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from hvdlib._base.errors import PeerLostError
from hvdlib._net import notices
from hvdlib._net.deadline import Deadline, refuse_if_any
from hvdlib._net.notices import is_held

WORKER = "HVDLIB_WORKER"  # Takes the place of rank and size in an elastic job.
_OWN = ("HVDLIB_RANK", "HVDLIB_SIZE", "HVDLIB_SECRET")
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_MPI_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMI_FD", "PMIX_RANK", "PMIX_NAMESPACE")
_OTHER_PLACES = ("TORCHELASTIC_RUN_ID", "SLURM_PROCID", "SLURM_STEP_ID")


@dataclass(frozen=True)
class Identity:
    """A place in a job that starts without MPI."""

    rank: int = 0
    size: int = 1
    secret: str = field(default="", repr=False)
    launcher: str = "hvdrun"
    address: str = ""  # Of the rendezvous, if not in HVDLIB_ADDRESS.


def own_identity() -> Identity | None:
    """What the innermost launcher set, unless the job is to start through MPI."""
    rank, size, secret = (os.environ.get(variable, "").strip() for variable in _OWN)
    if rank or size:
        own = Identity(*_place("HVDLIB_RANK", "HVDLIB_SIZE"), secret)
        if not secret and own.size > 1:
            raise ValueError("HVDLIB_SECRET must be set, to one random string on all ranks")
        return own
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        return Identity(*_place("RANK", "WORLD_SIZE"), secret, "torchrun")
    # Slurm has no secret to offer, so only the user's can replace MPI.
    if secret and "SLURM_STEP_NUM_TASKS" in os.environ and os.environ.keys().isdisjoint(_MPI_RANKS):
        step = ascii((secret, os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_STEP_ID")))
        return Identity(*_place("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), step, "srun")
    return None


def _place(rank_variable: str, size_variable: str) -> tuple[int, int]:
    rank, size = (os.environ.get(name, "").strip() for name in (rank_variable, size_variable))
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
        raise ValueError(
            f"{rank_variable}={rank!r} and {size_variable}={size!r} must be whole numbers, "
            "with the rank below the size"
        )
    return int(rank), int(size)


def claimed_mpi_size() -> tuple[str, int] | None:
    """The variable in which an MPI launcher gave the job's size, and that size."""
    for variable in _MPI_SIZES:
        if (size := os.environ.get(variable, "")).isdecimal():
            return variable, int(size)
    return None


def in_mpi_job() -> bool:
    """Whether this is one of several MPI processes. Never initialises MPI."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1:
        return True
    claim = claimed_mpi_size()
    return claim[1] > 1 if claim else "PMIX_RANK" in os.environ


def was_launched() -> bool:
    """Whether a launcher started this process as a rank, as far as can be told before `init`."""
    owner = os.environ.get("HVDLIB_OWNER", "").partition(":")[0]
    variables = ("HVDLIB_RANK", WORKER, *_MPI_SIZES, "PMIX_RANK", "TORCHELASTIC_RUN_ID")
    return owner in ("", str(os.getpid())) and not os.environ.keys().isdisjoint(variables)


@contextmanager
def starting_mpi() -> Iterator[None]:
    """Around MPI_Init, which waits for ever for a rank that has exited. hvdrun sees both."""
    secret, rank, size = (
        os.environ.get(name, "") for name in ("HVDLIB_SECRET", "HOROVOD_RANK", "HOROVOD_SIZE")
    )
    if not (secret and rank.isdecimal() and size.isdecimal()):
        yield
        return
    if "mpi4py.MPI" not in sys.modules:
        refuse_if_any(notices.exited(secret, range(int(size))))
    with notices.hold(notices.starting_mpi(secret, int(rank))):
        yield


def claim_identity() -> None:
    """Stops this process's children, which inherit its variables, from joining as this rank."""
    values = list(map(os.environ.get, (*_OWN, WORKER, *_MPI_SIZES, *_MPI_RANKS, *_OTHER_PLACES)))
    fingerprint = hashlib.sha256(ascii(values).encode()).hexdigest()[:16]
    pid, _, claimed = os.environ.get("HVDLIB_OWNER", "").partition(":")
    if claimed == fingerprint and pid != str(os.getpid()):
        raise ValueError(
            f"this process is a child of a rank (process {pid}) and would join the job in its "
            "place. Call hvdlib.init() only in the rank, or give the child an environment "
            "without the launcher's variables and HVDLIB_OWNER"
        )
    os.environ["HVDLIB_OWNER"] = f"{os.getpid()}:{fingerprint}"


def chosen_ranks(comm: Iterable[Any] | None, rank: int, size: int) -> tuple[int, ...]:
    """The launcher's ranks that form the job: `comm`, else HVDLIB_RANKS, else all."""
    source = "HVDLIB_RANKS" if comm is None else "comm"
    given = os.environ.get("HVDLIB_RANKS", "") if comm is None else comm
    try:
        if comm is None:
            ranks = tuple(map(int, str(given).replace(",", " ").split()))
        else:
            ranks = tuple(map(operator.index, comm))
    except (TypeError, ValueError):
        other = "" if comm is None else " or be an mpi4py communicator"
        raise ValueError(f"{source} must list ranks{other}, not {given!r}") from None
    ranks = ranks or tuple(range(size))
    if len(set(ranks)) != len(ranks) or not all(0 <= other < size for other in ranks):
        raise ValueError(f"{source} must list distinct ranks from 0 to {size - 1}: {list(ranks)}")
    if rank not in ranks:
        raise ValueError(f"rank {rank} called init() but is not in {source}: {list(ranks)}")
    return ranks


# Between one `init` and the next, no connection tells a rank that a peer has exited. So each holds
# a *lifeline*, an abstract socket address that carries no data, until it exits. A peer whose
# lifeline was once seen and is now gone will not call `init` again.
_own_lifelines: dict[str, socket.socket] = {}
_seen_lifelines: set[str] = set()


@contextmanager
def watching_peers(
    secret: str, members: Sequence[int], rank: int, deadline: Deadline
) -> Iterator[None]:
    """Around a meeting of `members`, among whom this process has the index `rank`."""
    digests = (hashlib.sha256(ascii(("lifeline", secret, m)).encode()) for m in members)
    lifelines = ["\0hvdlib-lifeline-" + digest.hexdigest()[:32] for digest in digests]
    if len(members) > 1 and lifelines[rank] not in _own_lifelines:
        _own_lifelines[lifelines[rank]] = notices.hold(lifelines[rank])
    known = [(peer, line) for peer, line in enumerate(lifelines) if line in _seen_lifelines]
    deadline.exited_ranks = lambda: (
        notices.exited(secret, members) or [peer for peer, line in known if not is_held(line)]
    )
    try:
        yield
    except PeerLostError:
        deadline.refuse_if_any_exited()  # the peer that hung up may only have noticed it sooner
        raise
    _seen_lifelines.update(filter(is_held, set(lifelines) - _seen_lifelines))


def release_lifelines() -> None:
    while _own_lifelines:
        _own_lifelines.popitem()[1].close()


os.register_at_fork(after_in_child=release_lifelines)
