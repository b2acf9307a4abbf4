"""Which rank of a launched job this process is, and keeping that from its children."""

from __future__ import annotations

import contextlib
import functools
import inspect
import multiprocessing.util
import os
import re
import socket
import struct
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from _hvdbase.launchers import Launcher, find_launchers, is_identity, without_torch_job


@dataclass(frozen=True)
class Identity:
    """`job` is the same on all ranks of one host, and differs between jobs that run there."""

    rank: int
    size: int
    launcher: Launcher
    job: str
    one_host: bool


ONLY_RANK = Identity(0, 1, Launcher.HVDRUN, "", one_host=True)
_claimed = False


def unclaimed(env: Mapping[str, str]) -> Identity | None:
    """As `detect`, but a pytest that a test runs within a worker's own process is no rank."""
    return None if _claimed else detect(env)


def detect(env: Mapping[str, str]) -> Identity | None:
    """Find the innermost launcher. Raises `ValueError` if its variables make no sense."""
    for launcher in find_launchers(env):
        if (job := _job_id(launcher, env)) is not None:
            rank, size = launcher.rank_and_size(env)
            return Identity(rank, size, launcher, job, _is_one_host(launcher, env))
    return None


def _job_id(launcher: Launcher, env: Mapping[str, str]) -> str | None:
    """`None` if the variables do not suffice for the ranks to find each other."""
    match launcher:
        case Launcher.HVDRUN if launcher.rank_variable in env and launcher.size_variable in env:
            return env.get("HVDLIB_SECRET")
        case Launcher.TORCHRUN:
            names = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
            return ascii([env.get(name) for name in (*names, "MASTER_ADDR", "MASTER_PORT")])
        case Launcher.OPEN_MPI if launcher.rank_variable in env:
            return env.get("PMIX_NAMESPACE", "") + env.get("PMIX_SERVER_TMPDIR", str(os.getppid()))
        case Launcher.PMI if launcher.rank_variable in env:
            return str(_hydra_proxy(env))
        case Launcher.SRUN:
            return f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
    return None


def _is_one_host(launcher: Launcher, env: Mapping[str, str]) -> bool:
    if launcher is Launcher.SRUN:
        return env.get("SLURM_STEP_NUM_NODES") == "1"
    local_size = env.get(launcher.local_size_variable)
    return launcher is Launcher.HVDRUN or local_size == env.get(launcher.size_variable)


def _hydra_proxy(env: Mapping[str, str]) -> int:
    """Hydra gives no job id, but its proxy made the PMI socket, whatever wrapper lies between."""
    try:
        with socket.fromfd(int(env["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as sock:
            credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    except (AttributeError, KeyError, OSError, ValueError):
        return os.getppid()
    return int(struct.unpack("3i", credentials)[0])


def claim(for_torch: Mapping[str, str]) -> None:
    """Keep this rank's identity from the processes it starts, for the rest of its life.

    A child that initialised MPI or hvdlib as this rank would hang or abort the job. The variables
    cannot simply be deleted, because the test itself may not have initialised either yet.
    `for_torch` are the variables that this rank has for `torch.distributed`, or will get.
    """
    global _claimed
    _claimed = True
    start = subprocess.Popen.__init__
    signature = inspect.signature(start)

    @functools.wraps(start)
    def start_without_identity(*args: Any, **options: Any) -> None:
        call = signature.bind(*args, **options)
        env = call.arguments.get("env")
        call.arguments["env"] = _without_inherited(os.environ if env is None else env, for_torch)
        start(*call.args, **call.kwargs)

    subprocess.Popen.__init__ = start_without_identity  # type: ignore[method-assign]
    os.system = _hidden(for_torch)(os.system)
    multiprocessing.util.spawnv_passfds = _hidden(for_torch)(multiprocessing.util.spawnv_passfds)


def _without_inherited(env: Mapping[Any, Any], for_torch: Mapping[str, str]) -> dict[Any, Any]:
    """Drop what was copied from `os.environ`, but keep an identity that the caller made."""
    own_job = env.get("HVDLIB_SECRET") not in (None, os.environ.get("HVDLIB_SECRET"))
    inherited = {item for item in os.environ.items() if is_identity(item[0])}
    if own_job:  # Its numbers may equal this rank's by chance.
        numbers = re.compile("HVDLIB_(RANK|SIZE)|HOROVOD_.*")
        inherited = {item for item in inherited if not numbers.fullmatch(item[0])}
    # A test that has changed one of torch's is starting a job of its own, which needs the others.
    if all(env.get(name, value) == value for name, value in for_torch.items()):
        names = os.environ.keys() - without_torch_job(os.environ) | for_torch.keys()
        inherited |= {item for item in os.environ.items() if item[0] in names}
    return {name: value for name, value in env.items() if (name, value) not in inherited}


@contextlib.contextmanager
def _hidden(for_torch: Mapping[str, str]) -> Iterator[None]:
    names = os.environ.keys() - _without_inherited(os.environ, for_torch)
    identity = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(identity)
