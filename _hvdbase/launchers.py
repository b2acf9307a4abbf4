"""Which launcher started this process, as its environment tells, and how to start one's own."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Mapping
from enum import Enum

# hvdrun sets these, or the user in its place. They identify a rank, and are not settings.
HVDLIB_IDENTITY = tuple(
    f"HVDLIB_{name}"
    for name in ("RANK", "SIZE", "SECRET", "ADDRESS", "RANKS", "OWNER", "WORKER", "RUN_ID")
)
WORKER = "HVDLIB_WORKER"  # Stands for rank and size in an elastic job, where they change.
RUN_ID = "HVDLIB_RUN_ID"  # Set where hvdrun or Ray has removed the other launchers' variables.
TORCH_RUN_ID = "TORCHELASTIC_RUN_ID"
OWN_RUN_PREFIX = "hvdlib-"  # Of TORCH_RUN_ID, which hvdrun and Ray set too.
MASTER = ("MASTER_ADDR", "MASTER_PORT")
# Unlike the other launchers' variables, programs set these too, for jobs of their own.
_TORCH_PLACE = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|NODE_RANK|ROLE_NAME")
_OTHER_IDENTITY = re.compile(
    r"""
      HOROVOD_(LOCAL_|CROSS_)?(RANK|SIZE)
    | PMI_.* | PMIX_(?!MCA_).* | PRTE_(?!MCA_).* | HYDI_.* | HYDRA_(BSTRAP|PROXY)_.*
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

# Open MPI 4 and 5 refuse root and more ranks than cores, and pin a rank with all its threads to one
# core. As variables, these mean nothing to other MPIs and give way to the user's own choices.
OPEN_MPI_DEFAULTS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


class Launcher(Enum):
    """Its command, and its variables for rank, size, local rank and local size; "" if it has none.

    They are listed in the order in which they usually nest, with the innermost first.
    """

    HVDRUN = "hvdrun", "HVDLIB_RANK", "HVDLIB_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"
    TORCHRUN = "torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    OPEN_MPI = (
        "mpirun",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    )
    PMI = "mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"  # MPICH, Intel
    MVAPICH = "mpirun_rsh", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "", ""
    SRUN = "srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""
    PMIX = "a PMIx launcher", "PMIX_RANK", "", "", ""

    def __init__(self, command: str, rank: str, size: str, local_rank: str, local_size: str):
        self.command = command
        self.rank_variable, self.size_variable = rank, size
        self.local_rank_variable, self.local_size_variable = local_rank, local_size

    @property
    def may_start_mpi(self) -> bool:
        return self not in (Launcher.HVDRUN, Launcher.TORCHRUN)

    def rank_and_size(self, env: Mapping[str, str]) -> tuple[int, int]:
        """Raises `ValueError` if they are missing or make no sense."""
        rank, size = (env.get(n, "").strip() for n in (self.rank_variable, self.size_variable))
        if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
            raise ValueError(
                f"{self.rank_variable}={rank!r} and {self.size_variable}={size!r} must be whole "
                "numbers, with the rank below the size"
            )
        return int(rank), int(size)

    def has_set_variables(self, env: Mapping[str, str]) -> bool:
        if self is Launcher.TORCHRUN:  # Many programs set RANK.
            return not env.get(TORCH_RUN_ID, OWN_RUN_PREFIX).startswith(OWN_RUN_PREFIX)
        if self is Launcher.SRUN:  # A batch script has SLURM_PROCID too, but is no step.
            return self.size_variable in env
        # srun sets PMI's variables for its own step. Only an mpirun adds the local ones.
        is_step = env.get("SLURM_STEP_NUM_TASKS", "") == env.get("PMI_SIZE")
        if self is Launcher.PMI and is_step and self.local_size_variable not in env:
            return False
        return any(env.get(name, "").strip() for name in (self.rank_variable, self.size_variable))


def find_launchers(env: Mapping[str, str]) -> list[Launcher]:
    """Those that started this process or an ancestor of it, with the innermost first."""
    found = [launcher for launcher in Launcher if launcher.has_set_variables(env)]
    if RUN_ID not in env:
        return found
    # hvdrun passes on no variables of torchrun or mpirun, so one of its ranks has started those.
    inner = [
        launcher
        for launcher in found
        if launcher not in (Launcher.HVDRUN, Launcher.SRUN, Launcher.PMIX)
        and env.get(launcher.size_variable) != "1"
    ]
    return inner + [launcher for launcher in found if launcher not in inner]


def is_identity(variable: str) -> bool:
    """Whether a child that inherited the variable might take itself for this rank."""
    return variable in HVDLIB_IDENTITY or bool(_OTHER_IDENTITY.fullmatch(variable))


def without_torch_job(env: Mapping[str, str]) -> dict[str, str]:
    """Less what `torch.distributed` reads. A master that comes with no rank is the user's own."""
    master = MASTER if "RANK" in env else ()
    return {
        name: value
        for name, value in env.items()
        if not (_TORCH_PLACE.fullmatch(name) or name.startswith("TORCHELASTIC_") or name in master)
    }


def without_identity(env: Mapping[str, str]) -> dict[str, str]:
    """For a process that belongs to no job, or to a new one. The user's MPI settings stay."""
    return {name: value for name, value in without_torch_job(env).items() if not is_identity(name)}


def find_program(*names: str, python: str = sys.executable) -> str | None:
    """Beside that Python first, where an MPI's wheel puts the launcher that mpi4py needs."""
    folders = [os.path.dirname(python), *os.get_exec_path()]
    found = (shutil.which(name, path=folder) for folder in folders for name in names)
    return next(map(os.path.abspath, filter(None, found)), None)


def find_mpirun(python: str = sys.executable) -> str | None:
    return find_program("mpirun", "mpiexec", python=python)
