"""The environment variables by which a launcher tells a process which rank it is."""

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

_MPI_IDENTITY = re.compile(
    r"""
      PMI_.* | PMIX_(?!MCA_).* | PRTE_(?!MCA_).* | HYDI_.* | HYDRA_(BSTRAP|PROXY)_.*
    | MPI_LOCAL(NRANKS|RANKID) | MV2_COMM_WORLD_.*
    | OMPI_(COMM_WORLD_.*|WORLD_.*|UNIVERSE_SIZE|ARGV|COMMAND|FILE_LOCATION|TOOL_NAME)
    | OMPI_(NUM_APP_CTX|APP_CTX_NUM_PROCS|FIRST_RANKS)
    | OMPI_MCA_(ess.*|pmix|num_procs|initial_wdir|shmem_RUNTIME_QUERY_hint)
    | OMPI_MCA_orte_(.*_uri|ess_.*|.*session_dir|launch|app_num|num_.*|precondition_transports)
    | TORCHELASTIC_.*
    | SLURM_(PROCID|LOCALID|NODEID|GTIDS|TASK_PID|STEPID|STEP_.*|SRUN_COMM_.*|PMI.*)
    """,
    re.VERBOSE,
)
_HVDLIB_IDENTITY = re.compile(r"HVDLIB_(RANK|SIZE|SECRET|ADDRESS|RANKS|OWNER|WORKER)")


@dataclass(frozen=True)
class Identity:
    """`job` is the same on all ranks of one host, and differs between jobs that run there."""

    rank: int
    size: int
    launcher: str
    job: str
    one_host: bool


_claimed = False


def unclaimed(env: Mapping[str, str]) -> Identity | None:
    """As `detect`, but a pytest that a test runs within a worker's own process is no rank."""
    return None if _claimed else detect(env)


def detect(env: Mapping[str, str]) -> Identity | None:
    """Find the innermost launcher. Raises `ValueError` if its variables make no sense."""

    def read(launcher: str, rank: str, size: str, job: str, one_host: bool) -> Identity:
        values = env.get(rank, ""), env.get(size, "")
        if not all(map(str.isdecimal, values)) or int(values[0]) >= int(values[1]):
            raise ValueError(f"{rank}={values[0]!r} and {size}={values[1]!r} name no rank of a job")
        return Identity(int(values[0]), int(values[1]), launcher, job, one_host)

    if {"HVDLIB_RANK", "HVDLIB_SIZE", "HVDLIB_SECRET"} <= env.keys():
        return read("hvdrun", "HVDLIB_RANK", "HVDLIB_SIZE", env["HVDLIB_SECRET"], True)
    if "TORCHELASTIC_RUN_ID" in env:
        parts = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT")
        job = ascii([env.get(name) for name in parts])
        one_host = env.get("LOCAL_WORLD_SIZE") == env.get("WORLD_SIZE")
        return read("torchrun", "RANK", "WORLD_SIZE", job, one_host)
    if "OMPI_COMM_WORLD_RANK" in env:
        job = env.get("PMIX_NAMESPACE", "") + env.get("PMIX_SERVER_TMPDIR", str(os.getppid()))
        one_host = env.get("OMPI_COMM_WORLD_LOCAL_SIZE") == env.get("OMPI_COMM_WORLD_SIZE")
        return read("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", job, one_host)
    # srun also sets PMI_RANK. A batch script has SLURM_PROCID, but is no step.
    if "SLURM_STEP_NUM_TASKS" in env and "MPI_LOCALNRANKS" not in env:
        job = f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
        one_host = env.get("SLURM_STEP_NUM_NODES") == "1"
        return read("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", job, one_host)
    if "PMI_RANK" in env:
        one_host = env.get("MPI_LOCALNRANKS") == env.get("PMI_SIZE")
        return read("mpirun", "PMI_RANK", "PMI_SIZE", str(_hydra_proxy(env)), one_host)
    return None


def _hydra_proxy(env: Mapping[str, str]) -> int:
    """Hydra gives no job id, but its proxy made the PMI socket, whatever wrapper lies between."""
    try:
        with socket.fromfd(int(env["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as sock:
            credentials = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    except (AttributeError, KeyError, OSError, ValueError):
        return os.getppid()
    return int(struct.unpack("3i", credentials)[0])


def without_identity(env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` without any launcher's identity, but with the user's own MPI settings."""
    return {name: value for name, value in env.items() if not _is_identity(name)}


def _is_identity(name: str) -> bool:
    return bool(_MPI_IDENTITY.fullmatch(name) or _HVDLIB_IDENTITY.fullmatch(name))


def claim() -> None:
    """Keep this rank's identity from the processes it starts, for the rest of its life.

    A child that initialised MPI or hvdlib as this rank would hang or abort the job. The variables
    cannot simply be deleted, because the test itself may not have initialised either yet.
    """
    global _claimed
    _claimed = True
    start = subprocess.Popen.__init__
    signature = inspect.signature(start)

    @functools.wraps(start)
    def start_without_identity(*args: Any, **options: Any) -> None:
        call = signature.bind(*args, **options)
        env = call.arguments.get("env")
        call.arguments["env"] = (
            without_identity(os.environ) if env is None else _without_inherited(env)
        )
        start(*call.args, **call.kwargs)

    subprocess.Popen.__init__ = start_without_identity  # type: ignore[method-assign]
    os.system = _hidden()(os.system)
    multiprocessing.util.spawnv_passfds = _hidden()(multiprocessing.util.spawnv_passfds)


def _without_inherited(env: Mapping[Any, Any]) -> dict[Any, Any]:
    """Drop what was copied from `os.environ`, but keep an identity that the caller made."""
    own_job = env.get("HVDLIB_SECRET") not in (None, os.environ.get("HVDLIB_SECRET"))
    kept = ("HVDLIB_RANK", "HVDLIB_SIZE") if own_job else ()
    inherited = {item for item in os.environ.items() if _is_identity(item[0])}
    return {
        name: value for name, value in env.items() if name in kept or (name, value) not in inherited
    }


@contextlib.contextmanager
def _hidden() -> Iterator[None]:
    identity = {name: os.environ.pop(name) for name in list(os.environ) if _is_identity(name)}
    try:
        yield
    finally:
        os.environ.update(identity)
